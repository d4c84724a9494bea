"""Draws a real set-up from a seed: an environment, transforms, a collector, a layout and an estimator."""

import random
from dataclasses import dataclass

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.modules import GRUModule, LSTMModule, ProbabilisticActor
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

from torchrl_shapes import MaskedCategorical, to_sequences
from torchrl_shapes._versions import VERSION, MultiAgentGAE, exists

from .environments import KINDS, features

IDS, MASK = ("collector", "traj_ids"), ("collector", "mask")
TRANSFORMS = {
    "count": envs.StepCounter,
    "count to 4": lambda: envs.StepCounter(4),
    "count to 4, never done": lambda: envs.StepCounter(4, update_done=False),
    "is_init": envs.InitTracker,
    "frame skip": lambda: envs.FrameSkipTransform(2),
    "stacked frames": lambda: envs.CatFrames(2, dim=-1, in_keys=["observation"]),
    "scaled": lambda: envs.ObservationNorm(0.5, 2.0, in_keys=["observation"]),
    "reward sum": envs.RewardSum,
}
# From `[rows, time]`.
LAYOUTS = {
    "rows": lambda x: x,
    "flat": lambda x: x.reshape(-1),
    "time-major": lambda x: x.transpose(0, 1),
    "interleaved": lambda x: x.transpose(0, 1).reshape(-1),
}


class Head(nn.Linear):
    """A linear layer that TorchRL and we know nothing of. With `time` set, it sums over that axis."""

    time = None

    def forward(self, x):
        out = super().forward(x)
        return out if self.time is None else out.cumsum(self.time)


class Features(nn.Module):
    def __init__(self, ndim):
        super().__init__()
        self.ndim = ndim

    def forward(self, observation):
        return features(observation, observation.ndim - self.ndim)


def _now_and_then(seed):
    """A condition for `ConditionalSkip`. It holds for all environments at once, so that the count stands."""
    rng = random.Random(f"skips {seed}")
    return lambda step: torch.full(step.shape, rng.random() < 0.25)


@dataclass
class SetUp:
    """What was drawn. `collect` adds the networks and the data."""

    seed: int
    kind: str
    transforms: list
    collector: list
    source: str
    layout: str
    edits: list
    critic: str
    estimator: type
    options: dict
    skips: bool = False

    def __post_init__(self):
        self.group = KINDS[self.kind][1]

    def key(self, name):
        return (*self.group, name) if self.group else name

    def collect(self):
        """Returns `[rows, time]`, in which each row is in time order."""
        rng = random.Random(self.seed)
        torch.manual_seed(self.seed)
        env = KINDS[self.kind][0](rng.randint(1, 3), rng.choice([2, 5, 9, 50]))
        for name in self.transforms:
            env = env.append_transform(TRANSFORMS[name]())
        if self.skips:
            env = env.append_transform(envs.ConditionalSkip(_now_and_then(self.seed)))
        env.set_seed(self.seed)
        self._make_networks(env)
        time = rng.choice([2, 3, 3, 6, 12])
        options = dict.fromkeys(self.collector, True)
        collector = Collector(env, self.actor, frames_per_batch=time * env.batch_size.numel(), **options)
        batches = iter(collector)
        for _ in range(rng.randint(1, 3)):  # the later ones start inside episodes
            batch = next(batches).clone()
        collector.shutdown()
        rows = batch if batch.ndim == 2 else batch.unsqueeze(0)
        if self.source == "sequences":
            # Flattened, the pieces of an episode could meet again, and rightly be joined.
            rows = to_sequences(rows, rng.randint(time if self.layout == "flat" else 2, time + 2))
            rows = rows[torch.randperm(len(rows))]
        elif self.source == "slices":
            sampler = SliceSampler(slice_len=2, traj_key="fragment", strict_length=False, pad_output=True)
            buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(36), sampler=sampler, batch_size=12)
            done = rows["next", "done"][..., 0].clone()
            done[:, -1] = True
            buffer.extend(rows.reshape(-1).set("fragment", done.flatten().roll(1).cumsum(0)))
            rows = buffer.sample().reshape(6, 2)
        elif self.source == "minibatch":  # as from a large buffer, it holds no step's successor
            rows = rows[:, ::2].reshape(-1, 1)
            rows = rows[torch.randperm(len(rows))]
        return self._edit(rows, rng)

    def _make_networks(self, env):
        self.observation = (
            self.key("observation") if self.kind != "turns" else (*self.key("observation"), "observation")
        )
        spec = env.observation_spec[self.observation]
        reader = Features(spec.ndim - env.ndim - len(self.group))
        trunk = [TensorDictModule(reader, [self.observation], [self.key("features")])]
        if "recurrent" in self.critic:
            cls = GRUModule if self.seed % 2 else LSTMModule
            if self.critic == "recurrent" and spec.ndim > env.ndim:  # nothing but modules that we know
                trunk = [TensorDictModule(nn.Linear(spec.shape[-1], 3), [self.observation], ["features"])]
            trunk.append(cls(input_size=3, hidden_size=3, in_key="features", out_key="memory"))
            env.append_transform(trunk[-1].make_tensordict_primer())
        source = "memory" if "recurrent" in self.critic else self.key("features")
        self.head = nn.Linear(3, 1) if self.critic == "recurrent" else Head(3, 1)
        self.value = TensorDictSequential(
            *trunk, TensorDictModule(self.head, [source], [self.key("state_value")])
        )

        actions = env.full_action_spec[self.key("action")].space.n
        policy = TensorDictSequential(
            *trunk, TensorDictModule(nn.Linear(3, actions), [source], [self.key("logits")])
        )
        keys, cls = {"logits": self.key("logits")}, torch.distributions.Categorical
        if self.kind == "turns":
            keys, cls = keys | {"mask": self.key("action_mask")}, MaskedCategorical
        self.actor = ProbabilisticActor(
            policy, keys, [self.key("action")], distribution_class=cls, return_log_prob=True
        )

    def _edit(self, rows, rng):
        if "no ids" in self.edits:
            rows = rows.exclude(IDS)
        if "no names" in self.edits:
            rows.names = None
        if "count of zeros" in self.edits:
            rows = rows.exclude(("next", "step_count")).set("step_count", torch.zeros(*rows.shape, 1).long())
        if "one observation" in self.edits:
            rows[self.observation][rng.randrange(rows.shape[0]), rng.randrange(rows.shape[1])] += 1
        if "noise" in self.edits:
            rows[self.observation] = rows[self.observation] + 0.01 * torch.randn(rows[self.observation].shape)
        return rows

    def make_estimator(self):
        extra = {"actor_network": self.actor} if self.estimator is VTrace else {}
        estimator = self.estimator(value_network=self.value, **self.options, **extra)
        names = {"value": "state_value", "sample_log_prob": "action_log_prob"}
        names |= {name: name for name in ("reward", "done", "terminated")}
        estimator.set_keys(**{name: self.key(key) for name, key in names.items()})
        return estimator


def draw(seed):
    setup, rng = draw_base(seed), random.Random(f"variant {seed}")
    # A skipped step keeps the stored recurrent state, which no pass over a sequence reproduces.
    if setup.kind in ("single", "serial", "serial, few states") and "recurrent" not in setup.critic:
        setup.skips = rng.random() < 0.4
    is_plain = setup.critic == "row-wise" and setup.source == "collector" and not setup.collector
    if is_plain and not setup.skips and rng.random() < 0.4:
        setup.source, setup.layout = "minibatch", "flat"
    return setup


def draw_base(seed):
    """Tests name set-ups by these seeds, so a new feature is drawn in `draw`, and not here."""
    rng = random.Random(seed)

    def some(names, chance):
        return [name for name in names if rng.random() < chance]

    kind = rng.choice(list(KINDS))
    has_agents, is_box = bool(KINDS[kind][1]), kind in ("single", "serial", "vector")
    critic = rng.choice(
        ["row-wise", "mixing"] + ["recurrent", "recurrent, own head", "recurrent, mixing"] * (not has_agents)
    )
    counters = ["count", "count to 4"] + ["count to 4, never done"] * (kind != "vector")
    transforms = some([rng.choice(counters)], 0.5)
    transforms += ["is_init"] * ("recurrent" in critic or (not has_agents and rng.random() < 0.3))
    transforms += some(["stacked frames", "scaled", "reward sum"], 0.2 * is_box)
    transforms = some(["frame skip"], 0.2 * (kind in ("single",))) + transforms

    collector = some(["set_truncated", "reset_at_each_iter", "split_trajs", "compact_obs"], 0.2)
    estimator = rng.choice(
        [GAE, GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace]
        + [MultiAgentGAE] * (has_agents and exists(MultiAgentGAE))
    )
    options = {"gamma": rng.choice([0.9, 1.0]), "shifted": "compact_obs" in collector or rng.random() < 0.4}
    if issubclass(estimator, GAE | TDLambdaEstimator):
        options |= {"lmbda": rng.choice([0.0, 0.8, 1.0]), "vectorized": rng.random() < 0.5}
    if rng.random() < 0.3:
        average = {GAE: "average_gae", MultiAgentGAE: "average_gae", VTrace: "average_adv"}
        options[average.get(estimator, "average_rewards")] = True
    options |= rng.choice([{}, {}, {"num_chunks": 2}, {"shifted_budget": 3}, {"differentiable": True}])

    source = (
        "collector" if "split_trajs" in collector else rng.choice(["collector"] * 3 + ["sequences", "slices"])
    )
    layout = rng.choice(["rows", "time-major"] if "mixing" in critic else ["rows", *LAYOUTS])
    if critic == "recurrent, mixing" or source == "slices":
        layout = "rows" if "mixing" in critic else rng.choice(["rows", "flat"])
    renews_ids = has_agents or "count to 4, never done" in transforms
    if (source == "sequences" or "split_trajs" in collector) and (layout == "interleaved" or renews_ids):
        layout = rng.choice(["rows"] + ["time-major"] * (critic != "recurrent, mixing"))
    if "mixing" in critic:
        options.pop("num_chunks", None)
    edits = some(["no ids", "no names", "count of zeros"], 0.15)
    edits += some(
        [rng.choice(["one observation"] + ["noise"] * is_box)],
        0.2 * ("recurrent" not in critic and kind != "turns"),
    )
    if VERSION < (0, 14):  # leave out what it cannot do
        collector = [name for name in collector if name != "compact_obs"]
        options = {name: x for name, x in options.items() if name not in ("num_chunks", "shifted_budget")}
        transforms = [name for name in transforms if not (has_agents and name.startswith("count"))]
        kind = "serial" if kind == "vector" else kind  # its wrapper fails on a vector of one
        source = "collector" if source == "slices" else source
        options["shifted"] &= "mixing" not in critic
        if estimator is VTrace:
            estimator, options = GAE, {"gamma": 0.9, "lmbda": 0.8, "shifted": options["shifted"]}
    return SetUp(seed, kind, transforms, collector, source, layout, edits, critic, estimator, options)
