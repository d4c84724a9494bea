"""A MaskablePPO script, ported whole: train on Taxi, evaluate under the mask, log, keep the best, load it.

    python examples/from_sb3_contrib.py [--frames N] [--seed S] [--device cuda] [--output FOLDER]

It needs TorchRL 0.15 and ``pip install ".[demo]"``, but not sb3-contrib. A run writes ``best_policy.pt`` and
a CSV file for each metric to a new folder. It ends with the mean return of the saved policy, beside the best
that any policy can reach from the same start states.

This is the script that it replaces. Comments in the code name the part that each piece stands for.

    def taxi():
        return ActionMasker(gymnasium.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))

    envs = make_vec_env(lambda: TransformReward(taxi(), lambda reward: 0.1 * reward), 16)
    model = MaskablePPO(
        "MlpPolicy", envs, n_steps=128, batch_size=256, n_epochs=4, learning_rate=3e-3, ent_coef=0.01, seed=0
    )
    model.set_logger(configure(folder, ["csv"]))
    keep_best = MaskableEvalCallback(
        make_vec_env(taxi, 50), n_eval_episodes=50, eval_freq=10 * 128, best_model_save_path=folder
    )
    model.learn(200_000, callback=keep_best)
    best = MaskablePPO.load(f"{folder}/best_model")
    print(evaluate_policy(best, make_vec_env(taxi, 50), n_eval_episodes=50))
"""

from __future__ import annotations

import argparse
import math
import time
from functools import partial
from pathlib import Path

import gymnasium
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector, Evaluator
from torchrl.envs import EnvBase, GymEnv, GymWrapper, RewardScaling, SerialEnv
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.record import CSVLogger
from tqdm import tqdm

from torchrl_shapes import MaskedCategorical, ReadActionMask, wrap

TASK, STATES, ACTIONS, TIME_LIMIT = "Taxi-v4", 500, 6, 200
N_ENVS, N_STEPS, BATCH_SIZE, N_EPOCHS = 16, 128, 256, 4
BATCHES_PER_EVALUATION = 10


def make_training_env() -> EnvBase:
    """``make_vec_env`` and ``ActionMasker``. Taxi puts its mask in ``info``, where the transform finds it."""
    taxis = SyncVectorEnv([partial(gymnasium.make, TASK)] * N_ENVS, autoreset_mode=AutoresetMode.DISABLED)
    env = GymWrapper(taxis, categorical_action_encoding=True).append_transform(ReadActionMask())
    return env.append_transform(RewardScaling(loc=0.0, scale=0.1))  # TransformReward


def make_evaluation_env(count: int) -> EnvBase:
    """Taxis with the true rewards. Unlike a Gymnasium vector, a ``SerialEnv`` lets the finished ones wait."""

    def taxi() -> EnvBase:
        return GymEnv(TASK, categorical_action_encoding=True, device="cpu").append_transform(ReadActionMask())

    return SerialEnv(count, taxi).append_transform(ReadActionMask())


class Mlp(nn.Sequential):
    """One half of ``"MlpPolicy"``: two tanh layers of 64 on the one-hot state, with orthogonal weights."""

    def __init__(self, outputs: int, last_gain: float) -> None:
        layers = nn.Linear(STATES, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
        for layer, gain in zip(layers, (math.sqrt(2), math.sqrt(2), last_gain), strict=True):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        super().__init__(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        return super().forward(nn.functional.one_hot(state, STATES).float())


def make_actor() -> ProbabilisticActor:
    return ProbabilisticActor(
        TensorDictModule(Mlp(ACTIONS, last_gain=0.01), ["observation"], ["logits"]),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )


def load_actor(path: Path, device: torch.device) -> ProbabilisticActor:
    """``MaskablePPO.load``. The file holds only the actor's weights, so it can play but not resume a run."""
    actor = make_actor().to(device)
    actor.load_state_dict(torch.load(path, map_location=device, weights_only=True))
    return actor


def evaluate(actor: nn.Module, env: EnvBase, seed: int) -> TensorDictBase:
    """``evaluate_policy``: the "episode_reward" and "episode_length" of the likeliest legal actions.

    Each taxi plays one episode, and the seed fixes where it starts. ``Evaluator.evaluate`` would by default
    keep the first episodes to end, and so miss those in which the policy is stuck.
    """
    evaluator = Evaluator(env, actor, num_trajectories=env.batch_size[0], max_steps=TIME_LIMIT)
    return evaluator.evaluate_episodes(seed=seed)


def start_states(env: EnvBase, seed: int) -> torch.Tensor:
    """Where the episodes of ``evaluate`` begin."""
    env.set_seed(seed)
    return env.reset()["observation"]


def optimal_returns() -> torch.Tensor:
    """The best possible return from each state, by value iteration on Taxi's own table."""
    table = gymnasium.make(TASK).unwrapped.P
    outcomes = [[table[state][action][0] for action in range(ACTIONS)] for state in range(STATES)]
    _, successor, reward, ends = torch.tensor(outcomes).unbind(-1)
    value = torch.zeros(STATES)
    for _ in range(TIME_LIMIT):
        value = (reward + (1 - ends) * value[successor.long()]).amax(-1)
    return value


def update(loss: nn.Module, optimizer: torch.optim.Optimizer, steps: TensorDictBase) -> TensorDictBase:
    """``MaskablePPO.train``. Returns the loss's terms and metrics, averaged over the minibatches."""
    history = []
    for _ in range(N_EPOCHS):
        for index in torch.randperm(len(steps)).split(BATCH_SIZE):
            terms = loss(steps[index])
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 0.5)  # max_grad_norm
            optimizer.step()
            history.append(terms.detach())
    return torch.stack(history).apply(torch.mean, batch_size=[])


def train(frames: int, evaluation_env: EnvBase, seed: int, device: torch.device, folder: Path) -> Path:
    """``MaskablePPO.learn`` with its logger and callback. Returns the file that holds the best policy."""
    torch.manual_seed(seed)
    actor = make_actor().to(device)
    critic = ValueOperator(Mlp(1, last_gain=1.0), in_keys=["observation"]).to(device)
    gae = wrap(GAE(gamma=0.99, lmbda=0.95, value_network=critic)).to(device)
    loss = wrap(
        ClipPPOLoss(
            actor,
            critic,
            clip_epsilon=0.2,  # clip_range
            entropy_coeff=0.01,  # ent_coef
            critic_coeff=0.5,  # vf_coef
            loss_critic_type="l2",
            normalize_advantage=True,
        )
    ).to(device)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3, eps=1e-5)

    env = make_training_env()
    env.set_seed(seed)
    frames_per_batch = N_ENVS * N_STEPS
    batches = math.ceil(frames / frames_per_batch)
    collector = Collector(
        env,
        actor,
        frames_per_batch=frames_per_batch,
        total_frames=batches * frames_per_batch,
        policy_device=device,
        env_device="cpu",
        storing_device="cpu",
        auto_register_policy_transforms=False,
    )
    logger = CSVLogger(folder.name, log_dir=str(folder.parent))
    best_return, best_file = -math.inf, folder / "best_policy.pt"

    with tqdm(total=batches * frames_per_batch, unit="frame", unit_scale=True) as bar:
        for count, batch in enumerate(collector, 1):
            with torch.no_grad():
                steps = gae(batch.to(device)).reshape(-1)
            metrics = {f"train/{name}": value for name, value in update(loss, optimizer, steps).items()}

            if count % BATCHES_PER_EVALUATION == 0 or count == batches:  # MaskableEvalCallback
                results = evaluate(actor, evaluation_env, seed)
                metrics["eval/mean_reward"] = mean_return = results["episode_reward"].mean().item()
                metrics["eval/mean_ep_length"] = results["episode_length"].float().mean().item()
                if mean_return > best_return:
                    best_return = mean_return
                    torch.save(actor.state_dict(), best_file)
                bar.set_postfix_str(f"return {mean_return:.2f}, best {best_return:.2f}", refresh=False)

            logger.log_metrics(metrics, step=count * frames_per_batch)
            bar.update(frames_per_batch)
    collector.shutdown()
    return best_file


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="A MaskablePPO script for Taxi, ported to TorchRL.")
    parser.add_argument("--frames", type=int, default=200_000, help="to train on (default: %(default)s)")
    parser.add_argument("--episodes", type=int, default=50, help="in an evaluation (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="for the networks (default: %(default)s)")
    parser.add_argument("--output", type=Path, help="a new or empty folder (default: outputs/taxi-<time>)")
    args = parser.parse_args(argv)
    if args.frames < 1 or args.episodes < 1 or args.seed < 0:
        parser.error("--frames and --episodes must be 1 or more, and --seed 0 or more")
    folder = args.output or Path("outputs", time.strftime("taxi-%Y%m%d-%H%M%S"))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"--output: {folder} is not an empty folder, and the logger would mix two runs")
    device = torch.device(args.device)
    torch.set_num_threads(1)  # The networks are too small to gain from more.

    env = make_evaluation_env(args.episodes)
    best_file = train(args.frames, env, args.seed, device, folder)

    seed = args.seed + 1  # Draw the start states again, because the earlier ones chose the policy.
    returns = evaluate(load_actor(best_file, device), env, seed)["episode_reward"]
    optimum = optimal_returns()[start_states(env, seed)]
    print(f"loaded {best_file}; the logs are in {folder / 'scalars'}")
    print(f"episodes played optimally: {(returns == optimum).sum()} of {args.episodes}")
    print(f"mean return: {returns.mean():.2f} (optimum {optimum.mean():.2f})")


if __name__ == "__main__":
    main()
