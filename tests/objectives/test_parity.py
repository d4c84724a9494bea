"""Our actor-critic `forward` against TorchRL's, on batches where TorchRL is right, with every option."""

import inspect
import warnings

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    InteractionType,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
)
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close
from torchrl.modules import IndependentNormal, MaskedCategorical, ProbabilisticActor, TanhNormal
from torchrl.objectives import LossModule, PPOLoss

from torchrl_shapes import wrap
from torchrl_shapes._versions import VERSION, PercentileValueNorm, PopArtValueNorm, RunningValueNorm

from ..strategies import legal_rows, seeds
from ..versions import slow_on_every_version
from .cases import LOSSES, POLICY_LOSSES

NAMES = [name for name in LOSSES if name in POLICY_LOSSES]
NORMS = [None, PopArtValueNorm] + [RunningValueNorm, PercentileValueNorm] * (VERSION >= (0, 14))
BOTH = [False, True]
# The first value of each is the plainest, which Hypothesis shrinks to.
OPTIONS = {
    "advantage_norm": NORMS,
    "beta": [1.0, 0.3],
    "clip_epsilon": [0.2, 0.05] + [(0.1, 0.3)] * (VERSION >= (0, 14)),
    "clip_value": [None, 0.2],
    "critic_coeff": [1.0, 0.5, 0.0],
    "decrement": [0.5, 0.9],
    "delay_actor": BOTH,
    "delay_value": BOTH,
    "device": [None, "cpu"],
    "dtarg": [0.01, 0.1, 9.0],
    "entropy_bonus": [True, False],
    "entropy_coeff": [0.01, 0.3, 0.0, "for each head"],
    "functional": [True, False],
    "increment": [2, 1.5],
    "log_explained_variance": [True, False],
    "loss_critic_type": ["smooth_l1", "l1", "l2"],
    "max_importance_ratio": [None, 1.1],
    "normalize_advantage": BOTH,
    "normalize_advantage_exclude_dims": [(), (-2,), (0,)],
    "reduction": ["mean", "sum", "none"],
    "samples_mc_entropy": [1, 3],
    "samples_mc_kl": [1, 3],
    "separate_losses": BOTH,
    "value_norm": NORMS,
}
NETWORKS = {"actor_network", "critic_network", "actor", "critic"}
REFUSED_BY_TORCHRL = {"gamma", "advantage_key", "value_target_key", "value_key"}


def arguments(cls):
    """The names that the constructor of `cls` takes, itself or through `**kwargs`."""
    found = set()
    for base in cls.__mro__[: cls.__mro__.index(LossModule)]:
        parameters = list(inspect.signature(base.__init__).parameters.values())[1:]
        found |= {x.name for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)}
    return found


@pytest.mark.parametrize("name", NAMES)
def test_every_constructor_argument_is_drawn(name):
    assert arguments(POLICY_LOSSES[name]) - NETWORKS - REFUSED_BY_TORCHRL <= set(OPTIONS)


class Noisy(nn.Linear):
    """It draws random numbers and keeps statistics, so each further run of it shows."""

    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.detach().mean()
        return super().forward(x) * (1 + 0.1 * torch.randn(x.shape))


def layer(net, out, source="hidden"):
    return TensorDictModule(net, [source], out if isinstance(out, list) else [out])


def gaussian():
    return layer(nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["loc", "scale"])


# The last layers, the distribution's inputs, its class, and its other arguments.
POLICIES = {
    "masked": lambda: (
        [layer(nn.Linear(3, 3), "logits")],
        {"logits": "logits", "mask": "mask"},
        MaskedCategorical,
        {"neg_inf": -60.0},  # TorchRL's gradient of the KL needs a finite one
    ),
    "categorical": lambda: ([layer(nn.Linear(3, 3), "logits")], ["logits"], Categorical, {}),
    "normal": lambda: ([gaussian()], ["loc", "scale"], IndependentNormal, {}),
    "squashed": lambda: ([gaussian()], ["loc", "scale"], TanhNormal, {}),
    "composite": lambda: (
        [layer(nn.Linear(3, 3), ("params", head, "logits")) for head in "ab"],
        ["params"],
        CompositeDistribution,
        {"distribution_map": dict.fromkeys("ab", Categorical)},
    ),
}


def make_networks(policy, trunk):
    heads, keys, cls, kwargs = POLICIES[policy]()
    first = layer(Noisy() if trunk == "noisy" else nn.Linear(3, 3), "hidden", "observation")
    actor = ProbabilisticActor(
        TensorDictSequential(first, *heads),
        keys,
        distribution_class=cls,
        distribution_kwargs=kwargs,
        return_log_prob=True,
    )
    value = layer(nn.Linear(3, 1), "state_value", "observation" if trunk in ("own", "noisy") else "hidden")
    return actor, TensorDictSequential(first, value) if trunk == "shared" else value


def collect(actor, batch, agents, dtype):
    rows = (*batch, *agents)
    data = TensorDict(observation=torch.randn(*rows, 3), mask=legal_rows(rows, [3])[0], batch_size=batch)
    data.update({key: torch.randn(*rows, 1) for key in ("advantage", "value_target", "state_value")})
    done = torch.rand(*rows, 1) < 0.3
    data["next"] = {"reward": torch.randn(*rows, 1), "done": done, "terminated": done}
    data["next"].update({"observation": torch.randn(*rows, 3), "state_value": torch.randn(*rows, 1)})
    data = data.apply(lambda x: x.to(dtype) if x.is_floating_point() else x)
    with torch.no_grad(), set_interaction_type(InteractionType.RANDOM):
        actor(data)
        for parameter in actor.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return data


def everything(loss, batch):
    """The outputs of two calls, the gradient of each term alone, and all that the calls leave behind."""
    torch.manual_seed(0)
    found, named = {}, {name: p for name, p in loss.named_parameters() if p.requires_grad}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in "first", "second":
            out = loss(batch.clone())
            assert out.batch_size == ()
            for key, x in out.flatten_keys().items():
                found[call, key], found[call, key, "needs a gradient"] = x.detach(), x.requires_grad
                if x.requires_grad:
                    gradients = torch.autograd.grad(x.sum(), [*named.values()], None, True, allow_unused=True)
                    found[call, key, "gradient"] = dict(zip(named, gradients, strict=True))
    found["warns of agents"] = any("normalize_advantage_exclude_dims" in str(x.message) for x in caught)
    return found | {"state": dict(loss.named_buffers()), "generator": torch.get_rng_state()}


@st.composite
def set_ups(draw, name):
    cls = POLICY_LOSSES[name]
    # Most options stay at their defaults in most draws, as they do in use.
    chosen = draw(st.sets(st.sampled_from(sorted(arguments(cls) & set(OPTIONS))), max_size=8))
    options = {key: draw(st.sampled_from(OPTIONS[key])) for key in sorted(chosen)}
    agents = draw(st.sampled_from([(3,), (2,)] + [(), (), ()] * (name not in ("MAPPO", "IPPO"))))
    # TorchRL gives a composite one ratio for a whole team, and in A2C has no entropy for it.
    has_composite = not agents and name != "A2C"
    policy = draw(st.sampled_from([key for key in POLICIES if has_composite or key != "composite"]))
    trunk = draw(st.sampled_from(["own", "shared", "read by the critic", "noisy"]))
    batch = draw(st.sampled_from([(3,), (7,), (3, 3), (2, 4)]))
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.float64]))
    estimates = draw(st.booleans()) and trunk != "read by the critic"

    if options.get("entropy_coeff") == "for each head":
        is_taken = policy == "composite" and issubclass(cls, PPOLoss)
        options["entropy_coeff"] = {"a_entropy": 0.1, "b_entropy": 0.4} if is_taken else 0.2
    if options.get("delay_actor") or options.get("delay_value"):
        options["functional"] = True
    if options.get("advantage_norm") and issubclass(cls, PPOLoss):
        options["normalize_advantage"] = False
    if len(batch + agents) == 1:  # TorchRL would divide by the deviation of one number
        options.pop("normalize_advantage_exclude_dims", None)
    seed, is_training = draw(seeds), draw(st.sampled_from([True, True, False]))
    note(f"{options}, {policy} policy, {trunk} trunk, {batch} + {agents}, {dtype}, estimates: {estimates}")

    def build():
        """A deep copy would not do: it unties the parameters that the two networks share."""
        torch.manual_seed(seed)
        actor, critic = (network.to(dtype) for network in make_networks(policy, trunk))
        data = collect(actor, batch, agents, dtype)
        if estimates:  # each observation leads on to the next, so the order is not in doubt
            data = data.exclude("advantage", "value_target")
            data["next", "observation"] = data["observation"].roll(-1, len(batch) - 1)
        norms = {key: options[key]() for key in ("advantage_norm", "value_norm") if options.get(key)}
        loss = cls(actor, critic, **options | norms).to(dtype)
        with torch.no_grad():  # away from any target parameters
            for parameter in loss.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        return loss.train(is_training), data

    return build


@slow_on_every_version
@pytest.mark.parametrize("name", NAMES)
@given(data=st.data())
def test_every_output_gradient_and_side_effect_is_torchrls(name, data):
    build = data.draw(set_ups(name))
    loss, batch = build()
    assert_close(everything(wrap(loss), batch), everything(*build()), atol=1e-4, rtol=1e-3)
