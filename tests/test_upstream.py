"""The private names of PyTorch and TorchRL still exist, and still mean what we rely on."""

import ast
import inspect
import re
from pathlib import Path

import gymnasium
import pytest
import torch
import torchrl.envs
import torchrl.modules
from pettingzoo.classic import tictactoe_v3
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode
from torchrl.objectives.llm import GRPOLoss
from torchrl.objectives.multiagent import QMixerLoss
from torchrl.objectives.value import GAE

from torchrl_shapes import ShapeError, ShapeWarning, _private, _versions, wrap
from torchrl_shapes.objectives import tokens
from torchrl_shapes.objectives.estimators.forward import SUPPORTED

from .objectives.cases import LOSSES, POLICY_LOSSES, Case
from .objectives.test_estimators import rollout
from .versions import since


def test_in_transform():
    seen = [_private.in_transform()]
    torch.vmap(lambda x: seen.append(_private.in_transform()) or x)(torch.zeros(1))
    assert seen == [False, True]


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_are_plain():
    x, seen = torch.ones(2), []

    def look(tensor):
        seen.append(_private.are_plain(tensor))
        return tensor + 1

    assert _private.are_plain(x, torch.nn.Parameter(x), None)
    torch.vmap(look)(x)
    torch.jit.trace(look, x, check_trace=False)
    make_fx(look)(x)
    make_fx(look, pre_dispatch=True)(x)
    with torch.autograd.forward_ad.dual_level():
        look(x)
    look(FakeTensorMode().from_tensor(x))
    look(torch._efficientzerotensor(2))
    look(torch.complex(x, x).conj().imag)  # its memory holds the other sign
    assert seen == [False] * 8


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_has_values():
    x, seen = torch.ones(2), []

    def look(tensor):
        seen.append(_private.has_values(tensor))
        return tensor + 1

    torch.jit.trace(look, x, check_trace=False)
    make_fx(look)(x)
    make_fx(look, pre_dispatch=True)(x)
    look(FakeTensorMode().from_tensor(x))
    with FakeTensorMode(allow_non_fake_inputs=True):
        look(x)
    with FlopCounterMode(display=False):
        look(x)
    look(x)
    assert seen == [False] * 5 + [True] * 2


def test_after_backward():
    first, second, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    for x in first, second:
        x.register_hook(lambda _: _private.after_backward(lambda: seen.append(first.grad + second.grad)))
    (first + 2 * second).backward()
    assert seen == [3, 3]


def test_hook_tables():
    module = torch.nn.Identity()
    for kind in "forward", "forward_pre", "full_backward", "full_backward_pre":
        getattr(module, f"register_{kind}_hook")(kind)
    found = [hook for table in _private.hook_tables(module) for hook in table.values()]
    assert found == ["forward", "forward_pre", "full_backward", "full_backward_pre"]


def test_version():
    tensor = torch.zeros(1)
    before = _private.version(tensor)
    assert _private.version(tensor.add_(1)) > before
    with torch.inference_mode():
        assert _private.version(torch.zeros(1)) == 0


@since(0, 14, why="these methods")
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (_private.LOG_WEIGHT, ["tensordict", "adv_shape"]),
        (_private.ENTROPY, ["dist", "adv_shape"]),
        (_private.CRITIC_INPUTS, ["target_return", "state_value", "old_state_value"]),
        (_private.STANDARDIZE, ["advantage", "tensordict"]),
        (_private.SCALE, ["advantage", "tensordict", "update"]),
    ],
)
def test_ppo_methods(name, parameters):
    assert list(inspect.signature(getattr(Case("ClipPPO").loss(), name)).parameters) == parameters


def test_attributes():
    low, high = getattr(Case("ClipPPO").loss(clip_epsilon=0.5), _private.CLIP_BOUNDS)
    assert (low.exp().item(), high.exp().item()) == pytest.approx((0.5, 1.5))
    for name, attribute in (("SAC", _private.SAC_ENSEMBLE), ("IQL", _private.IQL_ENSEMBLE)):
        case = Case(name)
        loss = case.loss()
        assert getattr(loss, attribute)(
            case.batch.select("observation"), loss.qvalue_network_params
        ).shape == (2, 6)
    assert {"data", "params", "next_params", "single_call"} <= set(
        inspect.signature(getattr(GAE, _private.VALUES)).parameters
    )


def test_has_hooks():
    module = torch.nn.Identity()
    assert not _private.has_hooks(module)
    for register in (module.register_forward_hook, module.register_forward_pre_hook):
        with register(print):
            assert _private.has_hooks(module)


def test_inner_env():
    pole, game = gymnasium.make("CartPole-v1"), tictactoe_v3.env()
    assert _private.inner_env(torchrl.envs.GymWrapper(pole)) is pole
    assert _private.inner_env(torchrl.envs.PettingZooWrapper(game, use_mask=True)) is game


def test_uncompiled():
    module = torch.nn.Identity()
    assert _private.uncompiled(torch.compile(module)) is module is _private.uncompiled(module)


def test_every_private_upstream_name_that_we_use_is_listed():
    masked = torchrl.modules.MaskedCategorical(torch.zeros(2), mask=torch.ones(2, dtype=torch.bool))
    things = [torch, torch.zeros(1), masked, Case("DQN").batch, GAE(gamma=1, lmbda=1, value_network=None)]
    things.append(GRPOLoss())
    theirs = {name for thing in (*things, *(Case(name).loss() for name in LOSSES)) for name in dir(thing)}
    source = Path(_private.__file__)
    nodes = [node for path in source.parent.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    members = [member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body]
    names = [getattr(node, field, None) for node in nodes for field in ("attr", "value")]
    names += [getattr(member, "name", None) for member in members]
    used = {name for name in names if isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name)}
    # The names of our type variables, and members of our own classes, which upstream has on unrelated ones.
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    used -= {call.args[0].value for call in calls if getattr(call.func, "id", None) == "TypeVar"}
    used -= {"_data", "_indices", "_log_probs", "_permute", "_repr_html_", "_tensor"}
    assert "_log_weight" in used & theirs
    assert [name for name in used & theirs if not re.search(rf"\b{name}\b", source.read_text())] == []
    assert set(_private.CATEGORICAL_STATE) <= set(dir(masked))


@since(0, 15, why="a loss mask in QMIX")
def test_a_hook_whose_method_has_gone_is_an_error():
    later = type("LaterQMix", (QMixerLoss,), {_private.REDUCE: None})
    with pytest.raises(RuntimeError, match=f"has no {_private.REDUCE}"):
        wrap(object.__new__(later))


def methods_called(cls, *roots):
    """The methods of `cls` that those named call on `self`, directly or not."""
    found, left = set(), [name for name in roots if hasattr(cls, name)]
    while left:
        source = inspect.getsource(inspect.unwrap(getattr(cls, left.pop())))
        new = {
            name for name in re.findall(r"self\.(\w+)\(", source) if inspect.isroutine(getattr(cls, name, 0))
        }
        left += new - found
        found |= new
    return found


@pytest.mark.parametrize("name", [name for name in LOSSES if name in POLICY_LOSSES])
def test_we_know_each_step_of_torchrls_forward_that_a_subclass_may_override(name):
    called = methods_called(POLICY_LOSSES[name], "forward")
    assert "loss_critic" in called
    assert called - {"_clear_weakrefs", "_expand_loss_mask", "_loss_mask_keys"} <= set(
        _private.ACTOR_CRITIC_STEPS
    )


@since(0, 14, 1, why="GRPO")
def test_we_know_each_step_of_grpo():
    assert methods_called(GRPOLoss, "forward") - {
        "_expand_loss_mask",
        "_loss_mask_keys",
        _private.REDUCE,
    } == {name for name in vars(tokens._Steps) if not name.startswith("__")}


@pytest.mark.parametrize(
    "cls", [cls for cls in SUPPORTED if _versions.exists(cls) and _versions.can_wrap(cls)]
)
def test_we_know_each_helper_of_torchrls_estimators(cls):
    called = methods_called(cls, "forward", "value_estimate")
    steps = {_private.VALUES, _private.NORMALIZE, _private.SIGNALS, _private.NEXT_VALUE, "value_estimate"}
    assert _private.VALUES in called
    assert called - {_private.VALIDATE_RECURRENT} <= steps | set(_private.ESTIMATOR_HELPERS)


@pytest.mark.parametrize("cls", [*POLICY_LOSSES.values(), *SUPPORTED])
def test_we_know_every_constructor_argument(cls):
    assert _versions.unknown_arguments(cls) == ()


@pytest.mark.parametrize("base", [torchrl.objectives.ClipPPOLoss, GAE])
def test_an_argument_of_a_later_torchrl_is_never_ignored(base):
    class Later(base):
        __module__ = base.__module__

        def __init__(self, *args, dual_clip=None, **kwargs):
            super().__init__(*args, **kwargs)
            self.dual_clip = dual_clip

    case = Case("ClipPPO")
    critic = case.net(1, "state_value", {})
    options = {"gamma": 0.9, "lmbda": 0.9, "value_network": critic}
    module = wrap(Later(**options) if base is GAE else Later(case.actor({}), critic))
    batch = rollout() if base is GAE else case.batch
    module(batch)
    module.dual_clip = 3.0
    with pytest.raises(ShapeError, match="the argument dual_clip, which wrap ignores"):
        module(batch)
    del module.dual_clip
    with pytest.warns(ShapeWarning, match="the argument dual_clip"):
        module(batch)


@since(0, 13, why="these methods")
def test_the_estimators_private_names():
    gae = GAE(gamma=1, lmbda=1, value_network=None)
    assert gae.tensor_keys is getattr(gae, _private.TENSOR_KEYS)
    assert list(inspect.signature(getattr(gae, _private.NORMALIZE)).parameters)[:2] == ["adv", "valid"]
    assert {"tensordict", "mask"} <= set(
        inspect.signature(getattr(Case("DQN").loss(), _private.REDUCE)).parameters
    )


def test_facts_about_tensors_and_distributions():
    parameter, probs = torch.nn.Parameter(torch.ones(2)), torch.tensor([1.0, 0.0])
    assert [_private.is_parameter(x) for x in (parameter, parameter[:1], parameter * 1)] == [
        True,
        True,
        False,
    ]
    assert _private.given_probs(torch.distributions.Categorical(probs=probs)).equal(probs)
    assert _private.given_probs(torch.distributions.Categorical(logits=probs)) is None
    with torch.autograd.forward_ad.dual_level():
        assert _private.in_forward_mode()
    assert not _private.in_forward_mode()


def test_the_hooks_of_environments():
    masks = inspect.signature(getattr(torchrl.envs.PettingZooWrapper, _private.PETTINGZOO_MASKS))
    assert list(masks.parameters) == ["self", "td", "observation_dict", "info_dict"]
    assert all(callable(getattr(torchrl.envs.Transform, name)) for name in _private.TRANSFORM_HOOKS)
