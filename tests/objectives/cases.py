"""Every supported loss on a small clean batch, with networks whose outputs can be given any layout."""

import pytest
import torch
import torchrl.modules
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.functional import one_hot
from torch.testing import assert_close
from torchrl import objectives
from torchrl.modules import ProbabilisticActor, QValueModule

from torchrl_shapes._versions import IPPOLoss, MAPPOLoss, can_wrap, exists

from ..strategies import legal_rows

POLICY_LOSSES = {
    "PPO": objectives.PPOLoss,
    "ClipPPO": objectives.ClipPPOLoss,
    "KLPEN": objectives.KLPENPPOLoss,
    "MAPPO": MAPPOLoss,
    "IPPO": IPPOLoss,
    "A2C": objectives.A2CLoss,
    "Reinforce": objectives.ReinforceLoss,
}
VALUE_LOSSES = ["SAC", "IQL", "CQL", "DQN"]
LOSSES = [name for name, cls in POLICY_LOSSES.items() if exists(cls) and can_wrap(cls)] + VALUE_LOSSES
FEATURES = 3
# Random observations look shuffled to a module that reads along time.
unrelated_steps = pytest.mark.filterwarnings("ignore:No flag parts.*no next observation is the following")


class Net(nn.Linear):
    """A linear layer that writes its output with the trailing shape `layouts[name]`, if there is one."""

    def __init__(self, width, name, batch_ndim, layouts):
        super().__init__(FEATURES, width)
        self.name, self.batch_ndim, self.layouts = name, batch_ndim, layouts

    def forward(self, observation):
        out = super().forward(observation)
        return out.reshape(
            out.shape[: self.batch_ndim] + self.layouts.get(self.name, out.shape[self.batch_ndim :])
        )


class Case:
    """`agents` are flat axes of each entry, or with `nested` also batch dims of an "agents" TensorDict."""

    def __init__(self, name, batch=(6,), agents=(), n=4, nested=False, is_one_hot=False, seed=0):
        torch.manual_seed(seed)
        self.name, self.shape, self.agents, self.n = name, batch, agents, n
        self.is_one_hot, self.group = is_one_hot, ("agents",) * nested
        rows = (*batch, *agents)
        mask, index = legal_rows(rows, [n])
        done = torch.rand(*rows, 1) < 0.3
        root = {"observation": torch.randn(*rows, FEATURES), "action_mask": mask}
        root["action"] = one_hot(index[..., 0], n) if is_one_hot else index[..., 0]
        after = {"observation": torch.randn(*rows, FEATURES), "action_mask": legal_rows(rows, [n])[0]}
        after |= {
            "reward": torch.randn(*rows, 1),
            "done": done,
            "terminated": done & (torch.rand(done.shape) < 0.5),
        }
        if name in POLICY_LOSSES:
            root |= {key: torch.randn(*rows, 1) for key in ("advantage", "value_target", "state_value")}
            root |= {"action_log_prob": -torch.rand(rows), "logits": torch.randn(*rows, n)}
        if nested:
            root, after = ({"agents": TensorDict(entries, rows)} for entries in (root, after))
        self.batch = TensorDict(root | {"next": after}, batch)

    def key(self, name):
        return (*self.group, name) if self.group else name

    def net(self, width, out, layouts):
        return TensorDictModule(
            Net(width, out, len(self.shape), layouts), [self.key("observation")], [self.key(out)]
        )

    def actor(self, layouts, distributions=torchrl.modules, **kwargs):
        return ProbabilisticActor(
            self.net(self.n, "logits", layouts),
            in_keys={"logits": self.key("logits"), "mask": self.key("action_mask")},
            out_keys=[self.key("action")],
            distribution_class=getattr(
                distributions, "MaskedOneHotCategorical" if self.is_one_hot else "MaskedCategorical"
            ),
            distribution_kwargs=kwargs,
            return_log_prob=True,
        )

    def loss(self, layouts=None, distributions=torchrl.modules, neg_inf=-torch.inf, **kwargs):
        """Losses built by one case have equal parameters."""
        torch.manual_seed(1)
        layouts, space = layouts or {}, "one-hot" if self.is_one_hot else "categorical"
        actor, critic = (
            self.actor(layouts, distributions, neg_inf=neg_inf),
            self.net(1, "state_value", layouts),
        )
        if self.name in POLICY_LOSSES:
            loss = POLICY_LOSSES[self.name](actor, critic, **kwargs)
        elif self.name == "SAC":
            q = self.net(self.n, "action_value", layouts)
            loss = objectives.DiscreteSACLoss(actor, q, action_space=space, num_actions=self.n, **kwargs)
        elif self.name == "IQL":
            q = self.net(self.n, "state_action_value", layouts)
            loss = objectives.DiscreteIQLLoss(actor, q, critic, action_space=space, **kwargs)
        else:
            outputs = [self.key(name) for name in ("action", "action_value", "chosen_action_value")]
            pick = QValueModule(space, outputs[1], self.key("action_mask"), outputs)
            cls = objectives.DQNLoss if self.name == "DQN" else objectives.DiscreteCQLLoss
            loss = cls(
                TensorDictSequential(self.net(self.n, "action_value", layouts), pick),
                action_space=space,
                **kwargs,
            )
        if self.group:
            defaults = vars(loss.default_keys())
            moved = [
                "action",
                "advantage",
                "value_target",
                "value",
                "sample_log_prob",
                "reward",
                "done",
                "terminated",
            ]
            moved += ["action_value", "state_action_value"]
            loss.set_keys(**{name: self.key(defaults[name]) for name in moved if name in defaults})
        if self.name in VALUE_LOSSES:
            objectives.SoftUpdate(loss, eps=0.9)
        return loss

    def reference(self, **kwargs):
        """Plain TorchRL, with the finite `neg_inf` that its SAC and its KL gradient need."""
        return self.loss(
            neg_inf=-1e9 if self.name == "SAC" else -60.0 if self.name == "KLPEN" else -torch.inf, **kwargs
        )


def results(loss, batch):
    """Outputs, gradients, buffers and priorities of one step, by name."""
    batch = batch.copy()
    out = loss(batch)
    total = sum(value.sum() for key, value in out.items() if key.startswith("loss"))
    named = {name: p for name, p in loss.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(total, list(named.values()), materialize_grads=True)
    found = {
        **out.detach().flatten_keys(),
        **dict(zip(named, gradients, strict=True)),
        **dict(loss.named_buffers()),
    }
    found = {name: value for name, value in found.items() if not name.startswith("_value_estimator")}
    return found | ({"priority": batch["td_error"].detach()} if "td_error" in batch else {})


def assert_same(found, expected, squeeze=False):
    if squeeze:
        found, expected = ({name: x.squeeze() for name, x in side.items()} for side in (found, expected))
    assert_close(found, expected, atol=2e-5, rtol=2e-4)
