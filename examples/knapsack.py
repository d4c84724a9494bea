"""Learn to pack a knapsack, and compare the policy with the exact optimum and with the greedy rule.

    python examples/knapsack.py [--method reinforce] [--updates N] [--seed S] [--device cuda]

An instance has 20 items, whose weights and values are uniform in [0, 1), and a capacity of 5. Each step packs
one item. The mask allows those that are still outside and still fit, and the episode ends when none does.

The environment is a batch of instances in pure PyTorch. Each plays one episode for each update. Episodes
differ in length, so a batch is padded, and the wrapped loss leaves the padding out. ``--method ppo`` learns a
critic. ``--method reinforce`` plays each instance several times, and compares each try with the others.

A run ends with the mean gap to the optimum on 1,000 instances that it did not train on. It needs TorchRL
0.15 and tqdm.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss, ReinforceLoss
from torchrl.objectives.value import GAE
from tqdm import trange

from torchrl_shapes import MaskedCategorical, wrap

OBSERVATION = ["weight", "value", "room", "action_mask"]
EPISODES = 128  # in each batch
TRIES = 8  # of each instance, for REINFORCE
WIDTH = 32
TEST_SEED = 0

Policy = Callable[[TensorDictBase], TensorDictBase]


class Knapsack(EnvBase):
    """``count`` knapsacks. A reset draws new items, and gives the same ones to ``tries`` neighbours."""

    def __init__(
        self, count: int, items: int, capacity: float, tries: int = 1, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__(batch_size=[count], device=device)
        self.items, self.capacity, self.tries = items, capacity, tries
        self.generator = torch.Generator()  # On the CPU, so that a seed means the same items on any device.
        self.observation_spec = Composite(
            weight=Unbounded((count, items)),
            value=Unbounded((count, items)),
            room=Unbounded((count, 1)),
            action_mask=Binary(items, (count, items), dtype=torch.bool),
            shape=[count],
        )
        self.state_spec = self.observation_spec.clone()  # A step reads all of its state from the data.
        self.action_spec = Categorical(items, (count,))
        self.reward_spec = Unbounded((count, 1))

    def _set_seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        draws = torch.rand(2, self.batch_size[0] // self.tries, self.items, generator=self.generator)
        weight, value = draws.to(self.device).repeat_interleave(self.tries, 1)
        room = torch.full_like(weight[:, :1], self.capacity)
        return TensorDict(
            weight=weight, value=value, room=room, action_mask=weight <= room, batch_size=self.batch_size
        )

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        weight, value, room, mask = (tensordict[key] for key in OBSERVATION)
        item = tensordict["action"].unsqueeze(-1)
        room = room - weight.gather(-1, item)
        mask = mask.scatter(-1, item, False) & (weight <= room)
        return TensorDict(
            weight=weight,
            value=value,
            room=room,
            action_mask=mask,
            reward=value.gather(-1, item),
            done=~mask.any(-1, keepdim=True),
            batch_size=tensordict.batch_size,
        )


class Encoder(nn.Module):
    """Describes each item, and sums up the legal ones. The order and number of items do not matter."""

    def __init__(self) -> None:
        super().__init__()
        self.item = nn.Sequential(nn.Linear(4, WIDTH), nn.ReLU())
        self.summary = nn.Sequential(nn.Linear(WIDTH + 1, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, weight: Tensor, value: Tensor, room: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        # Each feature is in [0, 1]. The third grows with value for weight, and the last is the room left.
        features = [weight, value, value / (weight + value + 1e-6), (room - weight).clamp(0, 1)]
        items = self.item(4 * torch.stack(features, -1) - 2)  # [*batch, items, WIDTH]
        pooled = (items * mask.unsqueeze(-1)).sum(-2) / 10  # A mean would hide how many are left.
        return items, self.summary(torch.cat([pooled, room], -1))


class Scorer(nn.Module):
    """One logit for each item, from the item and from the summary of what is left."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.mix, self.score = Encoder(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, weight: Tensor, value: Tensor, room: Tensor, mask: Tensor) -> Tensor:
        items, summary = self.encoder(weight, value, room, mask)
        return self.score((self.mix(items) + summary.unsqueeze(-2)).relu()).squeeze(-1)


class Critic(nn.Module):
    """The value that the policy will still pack."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.head = Encoder(), nn.Linear(WIDTH, 1)

    def forward(self, weight: Tensor, value: Tensor, room: Tensor, mask: Tensor) -> Tensor:
        _, summary = self.encoder(weight, value, room, mask)
        return self.head(summary.relu())


def make_actor() -> ProbabilisticActor:
    return ProbabilisticActor(
        TensorDictModule(Scorer(), OBSERVATION, ["logits"]),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )


def greedy(tensordict: TensorDictBase) -> TensorDictBase:
    """The rule to beat: of the items that fit, pack the one with the most value for its weight."""
    density = tensordict["value"] / tensordict["weight"]
    return tensordict.set("action", density.masked_fill(~tensordict["action_mask"], -1).argmax(-1))


def optimum(weight: Tensor, value: Tensor, capacity: float) -> float:
    """The exact answer for one instance. It adds item after item, and drops each packing that is beaten."""
    loads = worths = torch.zeros(1, dtype=torch.float64)
    for item_weight, item_value in zip(weight.tolist(), value.tolist(), strict=True):
        loads, order = torch.cat([loads, loads + item_weight]).sort()
        worths = torch.cat([worths, worths + item_value])[order]
        keep = (loads <= capacity) & (worths == worths.cummax(0).values)  # No lighter packing is worth more.
        loads, worths = loads[keep], worths[keep]
    return worths.max().item()


@torch.no_grad()
def play(
    env: Knapsack, policy: Policy, exploration: ExplorationType = ExplorationType.RANDOM
) -> TensorDictBase:
    """One episode in each environment, as a batch ``[count, time]`` with a loss mask for its padding."""
    with set_exploration_type(exploration):
        batch = env.rollout(env.items, policy, break_when_all_done=True)
    # The rollout pads a finished episode with copies of its last step, reward and done flag included.
    # A wrapped GAE would mark those itself, but REINFORCE and the test have no estimator.
    batch["collector", "mask"] = batch["next", "done"].squeeze(-1).cumsum(-1) <= 1
    return batch


def packed_value(batch: TensorDictBase) -> Tensor:
    return (batch["next", "reward"].squeeze(-1) * batch["collector", "mask"]).sum(-1)


def add_shared_baseline(batch: TensorDictBase) -> TensorDictBase:
    """Judge each try against the mean of its instance's other tries. Counting its own would add a bias."""
    returns = packed_value(batch).reshape(-1, TRIES)
    others = (returns.sum(-1, keepdim=True) - returns) / (TRIES - 1)
    entries = {"value_target": returns, "baseline": others, "advantage": returns - others}
    for key, per_episode in entries.items():
        batch[key] = per_episode.reshape(-1, 1, 1).expand(*batch.shape, 1)
    return batch


def train(
    method: str, updates: int, items: int, capacity: float, seed: int, device: torch.device
) -> nn.Module:
    torch.manual_seed(seed)
    actor = make_actor().to(device)
    if method == "ppo":
        critic = ValueOperator(Critic(), in_keys=OBSERVATION).to(device)
        loss = wrap(ClipPPOLoss(actor, critic, entropy_coeff=0.01, normalize_advantage=True))
        add_advantage = wrap(GAE(gamma=1.0, lmbda=0.9, value_network=critic)).to(device)
        tries, epochs, minibatches = 1, 2, 2
    else:
        # ReinforceLoss insists on a critic. This one has no weights, and only passes the baseline on.
        loss = wrap(ReinforceLoss(actor, TensorDictModule(nn.Identity(), ["baseline"], ["state_value"])))
        add_advantage = add_shared_baseline
        tries, epochs, minibatches = TRIES, 1, 1
    optimizer = torch.optim.Adam(loss.to(device).parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, updates)
    env = Knapsack(EPISODES, items, capacity, tries, device)
    env.set_seed(TEST_SEED + 1 + seed)

    for _ in (bar := trange(updates, unit="update")):
        with torch.no_grad():
            batch = add_advantage(play(env, actor))
        for _ in range(epochs):
            for index in torch.randperm(EPISODES).chunk(minibatches):
                terms = loss(batch[index])
                optimizer.zero_grad()
                sum(term for name, term in terms.items() if name.startswith("loss_")).backward()
                nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
                optimizer.step()
        schedule.step()
        bar.set_postfix_str(f"value {packed_value(batch).mean().item():.3f}", refresh=False)
    return actor


def gaps(
    policies: dict[str, Policy], instances: int, items: int, capacity: float, device: torch.device
) -> dict[str, Tensor]:
    """By how many percent each policy falls short of the optimum, on each of the test instances."""
    env = Knapsack(instances, items, capacity, device=device)
    env.set_seed(TEST_SEED)
    best = torch.tensor([optimum(x["weight"], x["value"], capacity) for x in env.reset().cpu().unbind(0)])
    result = {}
    for name, policy in policies.items():
        env.set_seed(TEST_SEED)
        result[name] = 100 * (1 - packed_value(play(env, policy, ExplorationType.DETERMINISTIC)).cpu() / best)
    return result


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Learn to pack a knapsack.")
    parser.add_argument(
        "--method", choices=["ppo", "reinforce"], default="ppo", help="(default: %(default)s)"
    )
    parser.add_argument("--updates", type=int, default=300, help="batches to train on (default: %(default)s)")
    parser.add_argument("--items", type=int, default=20, help="in an instance (default: %(default)s)")
    parser.add_argument("--capacity", type=float, default=5.0, help="of the knapsack (default: %(default)s)")
    parser.add_argument("--instances", type=int, default=1000, help="to test on (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="for environment and networks (default: %(default)s)")
    args = parser.parse_args(argv)
    if not all(x >= 1 for x in (args.updates, args.items, args.capacity, args.instances)) or args.seed < 0:
        parser.error("--updates, --items, --capacity and --instances must be 1 or more, and --seed 0 or more")
    device = torch.device(args.device)
    torch.set_num_threads(1)  # The networks are too small to gain much from more.

    actor = train(args.method, args.updates, args.items, args.capacity, args.seed, device)

    print(f"mean gap to the exact optimum on {args.instances} unseen instances:")
    policies = {"greedy": greedy, args.method: actor}
    for name, gap in gaps(policies, args.instances, args.items, args.capacity, device).items():
        print(f"  {name:10}{gap.mean():.3f}%, optimal on {(gap < 1e-4).sum()}")


if __name__ == "__main__":
    main()
