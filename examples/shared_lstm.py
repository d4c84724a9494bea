"""Three agents share one LSTM, and learn a task that needs memory with masked PPO.

Each agent is shown one of six doors at the first step, and then waits. A few steps later the mask offers it
that door and two others, and it earns 1 if it opens the right one. A policy with memory can always do so.
To a policy without memory the three doors look alike, so it earns 1/3 on average whatever it does.

The script trains the same networks with and without the LSTM, and prints their returns beside those figures.

    python examples/shared_lstm.py [--batches 50] [--seed 0] [--device cpu]

It needs TorchRL 0.15 and tqdm. To share an LSTM in your own environment, copy `SharedLSTM` and append
the transforms of `make_env`.
"""

import argparse

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector, Evaluator
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, InitTracker, StepCounter, TensorDictPrimer
from torchrl.modules import LSTMModule, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

from torchrl_shapes import MaskedCategorical, ReadActionMask, check, to_sequences, wrap

AGENTS, DOORS, OFFERED = 3, 6, 3
SHORTEST, LONGEST = 3, 6  # An episode's steps. They vary, so the environments reset at different times.
ENVS, STEPS, HIDDEN = 64, 16, 32


def agents(name: str) -> tuple[str, str]:
    return ("agents", name)


class Doors(EnvBase):
    """A batch of the task. An action is a door, or `DOORS` to wait."""

    def __init__(self, envs: int, seed: int) -> None:
        super().__init__(batch_size=[envs], device="cpu")
        team = (envs, AGENTS)

        def for_agents(**specs: Binary | Categorical | Unbounded) -> Composite:
            return Composite(agents=Composite(specs, shape=team), shape=[envs])

        self.observation_spec = for_agents(
            observation=Unbounded((*team, DOORS)),
            action_mask=Binary(shape=(*team, DOORS + 1), dtype=torch.bool),
        )
        self.action_spec = for_agents(action=Categorical(DOORS + 1, team))
        self.reward_spec = for_agents(reward=Unbounded((*team, 1)))
        self.door = torch.zeros(team, dtype=torch.long)
        self.steps_left = torch.zeros(envs, 1, dtype=torch.long)
        self._set_seed(seed)

    def _set_seed(self, seed: int) -> None:
        self.rng = torch.Generator().manual_seed(seed)

    def _reset(self, tensordict: TensorDictBase | None) -> TensorDictBase:
        everywhere = torch.ones_like(self.steps_left, dtype=torch.bool)
        fresh = everywhere if tensordict is None else tensordict.get("_reset", everywhere)
        door = torch.randint(DOORS, self.door.shape, generator=self.rng)
        length = torch.randint(SHORTEST, LONGEST + 1, self.steps_left.shape, generator=self.rng)
        self.door, self.steps_left = door.where(fresh, self.door), length.where(fresh, self.steps_left)
        return self._observe(show_door=True)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.steps_left = self.steps_left - 1
        reward = (tensordict[agents("action")] == self.door).float().unsqueeze(-1)
        return self._observe(show_door=False).set(agents("reward"), reward)

    def _observe(self, show_door: bool) -> TensorDictBase:
        right = nn.functional.one_hot(self.door, DOORS).float()
        # The right door always ranks first, and the others follow in a random order.
        ranking = right + torch.rand(right.shape, generator=self.rng)
        choosing = (self.steps_left == 1).unsqueeze(-1)
        mask = torch.zeros(*self.door.shape, DOORS + 1, dtype=torch.bool)
        mask = mask.scatter(-1, ranking.topk(OFFERED).indices, True) & choosing
        mask[..., DOORS:] = ~choosing
        team = TensorDict(observation=right * show_door, action_mask=mask, batch_size=self.door.shape)
        return TensorDict(agents=team, done=self.steps_left <= 0, batch_size=self.batch_size)


class SharedLSTM(LSTMModule):
    """One set of weights, and a state for each agent.

    `LSTMModule` takes one vector a step, and reads time along the last batch dim. So the agents become the
    first batch dim, which suits both a collector's `[envs]` and a loss's `[sequences, time]`.
    """

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        folded = data.select("is_init").expand(AGENTS, *data.shape)
        folded.update({key: data[key].movedim(data.ndim, 0) for key in self.in_keys if key != "is_init"})
        folded = super().forward(folded)
        return data.update({key: folded[key].movedim(0, data.ndim) for key in self.out_keys})

    def make_tensordict_primer(self) -> TensorDictPrimer:
        state = Unbounded((AGENTS, self.lstm.num_layers, self.lstm.hidden_size))
        team = Composite({key[-1]: state.clone() for key in self.in_keys[1:3]}, shape=[AGENTS])
        return TensorDictPrimer(Composite(agents=team), expand_specs=True)


def make_networks(memory: bool) -> tuple[ProbabilisticActor, TensorDictSequential]:
    """The actor and the critic, which have one trunk. Without memory, a plain layer replaces the LSTM."""
    embed = TensorDictModule(nn.Linear(DOORS, HIDDEN), [agents("observation")], [agents("embedding")])
    if memory:
        core = SharedLSTM(
            HIDDEN,
            HIDDEN,
            in_keys=[agents("embedding"), agents("h"), agents("c")],
            out_keys=[agents("features"), ("next", *agents("h")), ("next", *agents("c"))],
        )
    else:
        layer = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh())
        core = TensorDictModule(layer, [agents("embedding")], [agents("features")])

    def with_head(width: int, name: str) -> TensorDictSequential:
        head = TensorDictModule(nn.Linear(HIDDEN, width), [agents("features")], [agents(name)])
        return TensorDictSequential(embed, core, head)

    actor = ProbabilisticActor(
        with_head(DOORS + 1, "logits"),
        in_keys={"logits": agents("logits"), "mask": agents("action_mask")},
        out_keys=[agents("action")],
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )
    return actor, with_head(1, "state_value")


def make_env(actor: nn.Module, envs: int, seed: int) -> EnvBase:
    env = Doors(envs, seed).append_transform(ReadActionMask())
    env.append_transform(InitTracker())  # Tells the LSTM where an episode starts.
    env.append_transform(StepCounter())  # Leaves no doubt about the order of steps that all look alike.
    for module in actor.modules():
        if isinstance(module, SharedLSTM):
            env.append_transform(module.make_tensordict_primer())  # Carries the state from step to step.
    return env


def train(memory: bool, batches: int, seed: int, device: torch.device) -> ProbabilisticActor:
    torch.manual_seed(seed)
    actor, critic = (network.to(device) for network in make_networks(memory))
    keys = {name: agents(name) for name in ("reward", "advantage", "value_target")}
    keys["value"] = agents("state_value")
    gae = wrap(GAE(gamma=0.99, lmbda=0.95, value_network=critic)).to(device)
    gae.set_keys(**keys)
    loss = wrap(ClipPPOLoss(actor, critic, entropy_coeff=0.01)).to(device)
    loss.set_keys(action=agents("action"), sample_log_prob=agents("action_log_prob"), **keys)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-2)

    env = make_env(actor, ENVS, seed)
    collector = Collector(
        env,
        actor,
        frames_per_batch=ENVS * STEPS,
        total_frames=batches * ENVS * STEPS,
        policy_device=device,
        storing_device=device,
    )
    bar = tqdm(collector, total=batches, desc="LSTM" if memory else "no memory", unit="batch")
    for number, batch in enumerate(bar):
        with torch.no_grad():
            sequences = to_sequences(gae(batch), LONGEST)
            # The loss reads whole sequences, and the collector went step by step. Until the weights change
            # they must agree, also where a batch starts inside an episode.
            first = loss(sequences)
        assert first["max_ratio"] < 1.001 and first["kl_approx"].abs() < 1e-4, "The first ratio is not 1."
        if number == 0:
            check(sequences, loss, env).raise_if_failed()
        for _ in range(2):
            for index in torch.randperm(len(sequences), device=device).chunk(2):
                terms = loss(sequences[index])
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
        returns = batch["next", "agents", "reward"][batch["next", "done"].squeeze(-1)]
        bar.set_postfix(mean_return=f"{returns.mean():.2f}", refresh=False)
    collector.shutdown()
    return actor


def evaluate(actor: nn.Module, seed: int, episodes: int = 2000) -> float:
    """An agent's mean return under the greedy policy."""
    evaluator = Evaluator(
        make_env(actor, episodes, seed),
        actor,
        num_trajectories=episodes,
        max_steps=LONGEST,
        reward_keys=("next", *agents("reward")),
    )
    returns = evaluator.evaluate_episodes()["episode_reward"]
    evaluator.shutdown()
    return float(returns.mean())


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=50, help=f"of {ENVS * STEPS} steps (default: 50)")
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: 0)")
    parser.add_argument("--device", type=torch.device, default="cpu", help="for the networks (default: cpu)")
    args = parser.parse_args(argv)
    if args.batches < 1:
        parser.error("--batches must be 1 or more")
    torch.set_num_threads(1)  # The networks are too small to gain from more.

    returns = {
        name: evaluate(train(memory, args.batches, args.seed, args.device), args.seed + 1)
        for name, memory in (("no memory", False), ("LSTM", True))
    }
    print(f"Return without memory: {returns['no memory']:.3f} (any such policy expects {1 / OFFERED:.3f})")
    print(f"Return with the LSTM:  {returns['LSTM']:.3f} (the best is 1)")
    return returns


if __name__ == "__main__":
    main()
