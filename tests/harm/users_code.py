"""Draws a loss from a seed, with distributions, networks and containers that a user wrote.

Each piece of a user's code is written for the layout in which its entries are stored. The reference is plain
TorchRL on the valid rows, flat and with no stray axis, with the same code written for that layout.
"""

import random
from dataclasses import dataclass, replace

import torch
import torchrl.modules
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn
from torch.distributions import Categorical, Distribution, Normal
from torch.nn.functional import pad
from torchrl import objectives
from torchrl.modules import ProbabilisticActor, QValueModule

import torchrl_shapes
from torchrl_shapes._versions import VERSION

from ..objectives.cases import LOSSES, POLICY_LOSSES
from ..strategies import legal_rows

FEATURES, FORBIDDEN = 3, -1e4
NAMES = [name for name in LOSSES if name not in ("KLPEN", "MAPPO", "IPPO")] + ["own IQL"]
DISCRETE = ["TorchRL's", "ours", "factory", "passing on", "additive", "inverted", "subclass", "by hand"]
PADDINGS = [0.0, torch.nan, -torch.inf, torch.inf, 1e30, 7.0]


class ByHand(Distribution):
    """A masked choice with a temperature, which counts only where it is used."""

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, logits, allowed, heat, used):
        self.table = torch.where(allowed, logits / heat.unsqueeze(-1), FORBIDDEN).log_softmax(-1)
        self.used = used
        super().__init__(logits.shape[:-1])

    def log_prob(self, value):
        return self.table.gather(-1, value.unsqueeze(-1)).squeeze(-1) * self.used

    def entropy(self):
        return -(self.table.exp() * self.table).sum(-1) * self.used


class Subclass(Categorical):
    def __init__(self, logits, mask, heat):
        super().__init__(logits=torch.where(mask, logits / heat.unsqueeze(-1), FORBIDDEN))


class Gaussian(Normal):
    def __init__(self, loc, heat, used):
        super().__init__(loc, heat.unsqueeze(-1))
        self.used = used

    def log_prob(self, value):
        return super().log_prob(value).sum(-1) * self.used

    def entropy(self):
        return super().entropy().sum(-1) * self.used


class Network(TensorDictModuleBase):
    """Two layers. It counts its calls in a buffer, and may scale its input by another entry."""

    def __init__(self, setup, width, out, other=None):
        super().__init__()
        self.setup, self.other, self.out = setup, other, out
        self.in_keys = [setup.key(name) for name in ("observation", other) if name]
        self.out_keys = [setup.key(out)]
        self.layers = nn.Sequential(nn.Linear(FEATURES, 5), nn.Tanh(), nn.Linear(5, width))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, data):
        setup = self.setup
        if setup.container == "unlike agents":
            seen = [part["observation"] for part in data["agents"].unbind(-1)]
            x = torch.stack([pad(x, (0, FEATURES - x.shape[-1])) for x in seen], -2)
        else:
            x = data[self.in_keys[0]]
        if setup.network == "normalises":
            x = x / x.norm(dim=-1, keepdim=True)
        if self.other is not None:
            other = setup.without_axis(self.other, data[self.in_keys[1]])
            x = x * (1 + (other.unsqueeze(-1) if setup.is_index(self.other) else other[..., :1]))
        if self.out == "state_value":  # the others may run under vmap
            self.calls += 1
        return data.set(self.out_keys[0], setup.with_axis(self.out, self.layers(x)))


@dataclass
class SetUp:
    """`strays` are the entries that have a size-1 axis after their rows."""

    seed: int
    name: str
    shape: tuple
    agents: tuple
    n: int
    container: str
    policy: str
    network: str
    strays: list
    padding: float | None
    excludes_agents: bool

    def reference(self):
        return replace(self, shape=(-1,), agents=(), container="flat", strays=[], padding=None)

    def key(self, name):
        return name if self.container in ("flat", "lazy steps") else ("agents", name)

    def is_index(self, name):
        return name == "action" and self.policy != "gaussian"

    def with_axis(self, name, tensor):
        return tensor.unsqueeze(len(self.shape + self.agents)) if name in self.strays else tensor

    def without_axis(self, name, tensor):
        axis = len(self.shape + self.agents)
        return tensor[(*[slice(None)] * axis, 0)] if name in self.strays else tensor

    def _rows(self):
        """The entries of each row, as `[*shape, *agents]`, and which rows are valid."""
        torch.manual_seed(self.seed)
        rows = self.shape + self.agents

        def state():
            seen = torch.randn(*rows, FEATURES)
            if self.container == "unlike agents":
                seen = seen * (torch.arange(FEATURES) <= torch.arange(self.agents[0]).unsqueeze(-1))
            mask, action = legal_rows(rows, [self.n])
            entries = {"observation": seen, "mask": mask, "heat": 0.5 + torch.rand(rows)}
            entries |= {"bias": torch.where(mask, 0, FORBIDDEN), "forbidden": ~mask}
            return entries | {"used": torch.rand(rows) < 0.7}, action[..., 0]

        (now, action), done = state(), torch.rand(*rows, 1) < 0.3
        now["action"] = torch.randn(*rows, self.n) if self.policy == "gaussian" else action
        now |= {"action_log_prob": -torch.rand(rows)}
        now |= {name: torch.randn(*rows, 1) for name in ("advantage", "value_target")}
        after = state()[0] | {"reward": torch.randn(*rows, 1), "done": done, "terminated": done.clone()}
        valid = torch.rand(rows if self.excludes_agents else self.shape) < 0.7
        valid.view(-1)[-1] = True
        return TensorDict(now | {"next": after}, rows), valid | (self.padding is None)

    def valid_rows(self):
        data, valid = self._rows()
        return data[valid].reshape(-1)

    def batch(self):
        data, valid = self._rows()
        for tensor in data.values(True, True) if self.padding is not None else ():
            tensor[~valid] = self.padding if tensor.is_floating_point() else 0
        groups = [data.exclude("next"), data["next"]]
        groups = [x.named_apply(self.with_axis) for x in groups]
        if self.container in ("lazy agents", "unlike agents"):
            groups = [lazy_stack(self._each_agent(x), len(self.shape)) for x in groups]
        groups = [x.to_dict() if isinstance(self.key("x"), str) else {"agents": x} for x in groups]
        batch = TensorDict(groups[0] | {"next": groups[1]}, self.shape)
        if self.padding is not None:
            batch["counts"] = valid
        return lazy_stack(batch.unbind(0)) if self.container == "lazy steps" else batch

    def _each_agent(self, group):
        parts = [part.clone() for part in group.unbind(-1)]
        for at, part in enumerate(parts if self.container == "unlike agents" else ()):
            part["observation"] = part["observation"][..., : at + 1]
        return parts

    def _actor(self):
        def taking_the_axes(cls, **entries):
            def factory(**given):
                return cls(**{name: self.without_axis(entries[name], x) for name, x in given.items()})

            return factory, entries

        def theirs(logits, mask):
            return torchrl.modules.MaskedCategorical(logits, mask=mask, neg_inf=FORBIDDEN)

        masked = {"logits": "logits", "mask": "mask"}
        cls, entries = {
            "TorchRL's": (torchrl.modules.MaskedCategorical, masked),
            "ours": (torchrl_shapes.MaskedCategorical, masked),
            "factory": taking_the_axes(theirs, **masked),
            "passing on": (theirs, masked),
            "additive": taking_the_axes(
                lambda logits, mask: Categorical(logits=logits + mask), logits="logits", mask="bias"
            ),
            "inverted": taking_the_axes(
                lambda logits, mask: Categorical(logits=logits.masked_fill(mask, FORBIDDEN)),
                logits="logits",
                mask="forbidden",
            ),
            "subclass": (Subclass, masked | {"heat": "heat"}),
            "by hand": taking_the_axes(ByHand, logits="logits", allowed="mask", heat="heat", used="used"),
            "gaussian": (Gaussian, {"loc": "logits", "heat": "heat", "used": "used"}),
        }[self.policy]
        return ProbabilisticActor(
            Network(self, self.n, "logits"),
            {name: self.key(entry) for name, entry in entries.items()},
            [self.key("action")],
            distribution_class=cls,
            distribution_kwargs={"neg_inf": FORBIDDEN} if self.policy in DISCRETE[:2] else {},
            return_log_prob=True,
        )

    def loss(self):
        torch.manual_seed(1)
        reads = self.network == "reads another entry"
        critic = Network(self, 1, "state_value", "action" if reads and self.name in POLICY_LOSSES else None)
        q_key = "state_action_value" if "IQL" in self.name else "action_value"
        q, space = Network(self, self.n, q_key, "mask" if reads else None), {"action_space": "categorical"}
        if self.name in POLICY_LOSSES:
            loss = POLICY_LOSSES[self.name](self._actor(), critic)
        elif self.name == "own IQL":
            loss = objectives.IQLLoss(self._actor(), Network(self, 1, q_key, "action"), critic)
        elif self.name == "SAC":
            loss = objectives.DiscreteSACLoss(self._actor(), q, num_actions=self.n, **space)
        elif self.name == "IQL":
            loss = objectives.DiscreteIQLLoss(self._actor(), q, critic, **space)
        else:
            outputs = [self.key(name) for name in ("action", "action_value", "chosen_action_value")]
            pick = QValueModule("categorical", outputs[1], self.key("mask"), outputs)
            cls = objectives.DQNLoss if self.name == "DQN" else objectives.DiscreteCQLLoss
            loss = cls(TensorDictSequential(q, pick), **space)
        defaults = vars(loss.default_keys())
        names = [
            "action",
            "advantage",
            "value_target",
            "value",
            "sample_log_prob",
            "reward",
            "done",
            "terminated",
        ]
        names = [name for name in (*names, "action_value", "state_action_value") if name in defaults]
        loss.set_keys(**{name: self.key(defaults[name]) for name in names})
        if self.name not in POLICY_LOSSES:
            objectives.SoftUpdate(loss, eps=0.9)
        if self.padding is not None:
            loss.loss_mask_key = "counts"
        return loss

    def spec(self):
        scalars = [("next", name) for name in ("reward", "done", "terminated")]
        return (
            torchrl_shapes.LossSpec(policy="actor_network", scalars=scalars)
            if self.name == "own IQL"
            else None
        )


def draw(seed):
    rng = random.Random(seed)
    name, n = rng.choice(NAMES), rng.choice([2, 3, 3, 6])
    shape = tuple(rng.choice([1, 2, n, n, 7]) for _ in range(rng.choice([1, 1, 2])))
    agents = rng.choice([(), (), (2,), (3,)])
    groups = ["flat", "nested", "lazy agents", "unlike agents"]
    container = rng.choice(groups if agents else ["flat", "flat", "lazy steps"])
    policies = DISCRETE[:-1] if name == "SAC" else DISCRETE  # SAC reads `logits` and `probs`
    policy = rng.choice(policies + ["gaussian"] * 2 * (name in POLICY_LOSSES or name == "own IQL"))
    entries = ["action", "action_log_prob", "advantage", "mask", "bias", "forbidden", "reward", "logits"]
    entries += ["state_value", "action_value"] * (name != "own IQL")  # its spec names no critic
    chance = rng.choice([0, 0.3, 0.6])
    strays = [entry for entry in entries if rng.random() < chance]
    can_exclude = name in POLICY_LOSSES or ((0, 15) if name == "own IQL" else (0, 14)) <= VERSION
    padding = rng.choice(PADDINGS) if can_exclude and rng.random() < 0.5 else None
    network = rng.choice(["plain", "reads another entry", "reads another entry", "normalises"])
    excludes_agents = bool(agents) and rng.random() < 0.5
    return SetUp(seed, name, shape, agents, n, container, policy, network, strays, padding, excludes_agents)
