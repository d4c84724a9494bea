"""Masked PPO on Gymnasium's Taxi, in a layout that plain TorchRL cannot train on.

The environment declares its action as ``[1]`` and its mask as ``[1, 6]``; the network gives logits ``[6]``.

    python -m torchrl_shapes.demo [--frames N] [--seed S] [--device cuda] [--plot curve.png]
"""

from __future__ import annotations

import argparse
import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchrl.envs
import torchrl.modules
import torchrl.objectives
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, ExplorationType, GymWrapper, UnsqueezeTransform, set_exploration_type
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_shapes import MaskedCategorical, ReadActionMask, wrap

try:
    import gymnasium
    from tqdm import tqdm
except ImportError as error:
    raise ImportError('The demo needs its extra. In a clone, run: pip install ".[demo]"') from error

STATES, ACTIONS = 500, 6
FRAMES_PER_BATCH = 2048
OPTIMUM = 7.93  # The mean return of the best policy over the 300 start states.
# From TorchRL 0.13, a collector warns that it may add transforms to its environment, unless told not to.
_AUTO = "auto_register_policy_transforms"
COLLECTOR_OPTIONS = {_AUTO: False} if _AUTO in inspect.signature(Collector.__init__).parameters else {}


def make_env(seed: int, taxis: int = 16) -> EnvBase:
    """Taxis that each have action ``[1]`` and mask ``[1, 6]``. A single one has no batch dim."""
    make, mode = partial(gymnasium.make, "Taxi-v4"), gymnasium.vector.AutoresetMode.DISABLED
    source = make() if taxis == 1 else gymnasium.vector.SyncVectorEnv([make] * taxis, autoreset_mode=mode)
    env = GymWrapper(source, categorical_action_encoding=True)
    env = env.append_transform(ReadActionMask())  # From the int8 array in Taxi's info.
    env.append_transform(UnsqueezeTransform(-2, in_keys=["action_mask"]))
    env.append_transform(UnsqueezeTransform(-1, in_keys=[], in_keys_inv=["action"]))
    env.append_transform(torchrl.envs.RewardScaling(loc=0.0, scale=0.1))
    env.set_seed(seed)
    return env


def make_network(outputs: int, gain: float) -> nn.Module:
    """A 500-64-64 tanh network on the one-hot state. The embedding is its first layer, without the zeros."""
    first, hidden, last = nn.Embedding(STATES, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for weight, weight_gain in ((first.weight, 2**0.5), (hidden.weight, 2**0.5), (last.weight, gain)):
        nn.init.orthogonal_(weight, weight_gain)
    for bias in (hidden.bias, last.bias):
        nn.init.zeros_(bias)
    return nn.Sequential(first, nn.Tanh(), hidden, nn.Tanh(), last)


def make_actor(distribution_class: type) -> ProbabilisticActor:
    return ProbabilisticActor(
        TensorDictModule(make_network(ACTIONS, gain=0.01), ["observation"], ["logits"]),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=distribution_class,
        return_log_prob=True,
    )


def make_critic() -> ValueOperator:
    return ValueOperator(make_network(1, gain=1.0), in_keys=["observation"])


def train(
    env: EnvBase,
    policy: nn.Module,
    loss: nn.Module,
    prepare: Callable[[TensorDictBase], TensorDictBase],
    *,
    batches: int,
    frames_per_batch: int = FRAMES_PER_BATCH,
    minibatch: int = 256,
    epochs: int = 4,
    lr: float = 3e-3,
    device: torch.device | None = None,
) -> Iterator[TensorDictBase]:
    """An ordinary on-policy loop, which the notebooks use too. Yields each batch after learning from it.

    ``prepare`` adds advantages to a collected batch, and returns it as the rows to draw minibatches from.
    ``device`` is that of the networks, if they are not on the CPU. Each batch is moved there.
    """

    def act(tensordict: TensorDictBase) -> TensorDictBase:
        return policy(tensordict.to(device)).cpu()

    optimizer = torch.optim.Adam(loss.parameters(), lr=lr)
    sizes = {"frames_per_batch": frames_per_batch, "total_frames": batches * frames_per_batch}
    for batch in Collector(env, act if device else policy, **sizes, **COLLECTOR_OPTIONS):
        with torch.no_grad():
            rows = prepare(batch.to(device) if device else batch)
        for _ in range(epochs):
            for index in torch.randperm(len(rows), device=device).split(minibatch):
                terms = loss(rows[index])
                optimizer.zero_grad()
                losses = [term for name, term in terms.items() if name.startswith("loss_")]
                torch.stack(losses).sum().backward()
                nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
        yield batch


def greedy_return(actor: nn.Module, device: torch.device | None = None) -> float:
    """The exact mean return of the greedy policy over all start states, from Taxi's transition table."""
    taxi: Any = gymnasium.make("Taxi-v4").unwrapped
    masks = torch.stack([torch.from_numpy(taxi.action_mask(state)) for state in range(STATES)]).bool()
    states = TensorDict(observation=torch.arange(STATES), action_mask=masks, batch_size=[STATES])
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        actions = actor(states.to(device) if device else states)["action"].flatten().tolist()
    _, successor, reward, ends = torch.tensor([taxi.P[state][a][0] for state, a in enumerate(actions)]).T
    value = torch.zeros(STATES)
    for _ in range(200):  # Taxi's time limit.
        value = reward + (1 - ends) * value[successor.long()]
    return float(value[torch.from_numpy(taxi.initial_state_distrib > 0)].mean())


def show_plain_torchrl(seed: int) -> None:
    actor, critic = make_actor(torchrl.modules.MaskedCategorical), make_critic()
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = GAE(gamma=0.99, lmbda=0.95, value_network=critic)(make_env(seed, 1).rollout(12, actor))
    print("Twelve steps of one taxi:")
    for key in ("action", "action_log_prob", "action_mask", "advantage"):
        print(f"  {key:16}{list(batch[key].shape)}")
    try:
        ClipPPOLoss(actor, critic)(batch)
        print("Plain TorchRL accepts this batch.")
    except (RuntimeError, ValueError) as error:
        print(f"Plain TorchRL: {type(error).__name__}: {error}")


def save_curve(curve: dict[int, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(curve), list(curve.values()), label="masked PPO")
    axes.axhline(OPTIMUM, color="gray", linestyle=":", label=f"optimum, {OPTIMUM}")
    axes.set(title="Taxi-v4, action [1], mask [1, 6]", xlabel="frames", ylabel="greedy return")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torchrl_shapes.demo", description="Masked PPO on Taxi-v4."
    )
    parser.add_argument("--frames", type=int, default=100_000, help="frames to train on (default: 100000)")
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: 0)")
    parser.add_argument("--device", default="cpu", help="for the networks, loss and batch (default: cpu)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save the learning curve as an image")
    args = parser.parse_args(argv)
    if args.frames < 1:
        parser.error("--frames must be 1 or more")
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")
    try:
        device = torch.zeros((), device=args.device).device
        torch.zeros((), device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:  # Each kind of device fails in its own way.
        parser.error(f"--device: PyTorch cannot use {args.device!r} here: {str(error).splitlines()[0]}")
    torch.set_num_threads(1)  # Networks this small only lose time to more.
    show_plain_torchrl(args.seed)

    print("Training with torchrl_shapes.MaskedCategorical and wrap(ClipPPOLoss(...)):", flush=True)
    torch.manual_seed(args.seed)
    actor, critic = make_actor(MaskedCategorical).to(device), make_critic().to(device)
    loss = wrap(ClipPPOLoss(actor, critic, entropy_coeff=0.01, normalize_advantage=True)).to(device)
    gae = wrap(GAE(gamma=0.99, lmbda=0.95, value_network=critic)).to(device)
    batches = math.ceil(args.frames / FRAMES_PER_BATCH)
    env, elsewhere = make_env(args.seed), None if device.type == "cpu" else device
    run = train(env, actor, loss, lambda batch: gae(batch).reshape(-1), batches=batches, device=elsewhere)
    curve: dict[int, float] = {}
    with tqdm(total=batches * FRAMES_PER_BATCH, unit="frame", unit_scale=True) as bar:
        for count, _ in enumerate(run, 1):
            curve[count * FRAMES_PER_BATCH] = score = greedy_return(actor, elsewhere)
            bar.set_postfix_str(f"greedy return {score:.2f}", refresh=False)
            bar.update(FRAMES_PER_BATCH)
    if args.plot:
        save_curve(curve, args.plot)
        print(f"learning curve saved to {args.plot}")
    print(f"best greedy return: {max(curve.values()):.2f}")  # The greedy return is not monotone.


if __name__ == "__main__":
    main()
