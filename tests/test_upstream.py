"""The private names of PyTorch and TorchRL still exist, and still mean what we rely on."""

import inspect

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torchrl.objectives.value import GAE

from torchrl_shapes import _upstream

from .objectives.cases import Case


def test_in_transform():
    seen = [_upstream.in_transform()]
    torch.vmap(lambda x: seen.append(_upstream.in_transform()) or x)(torch.zeros(1))
    assert seen == [False, True]


def test_are_plain():
    x, seen = torch.ones(2), []

    def look(tensor):
        seen.append(_upstream.are_plain(tensor))
        return tensor + 1

    assert _upstream.are_plain(x, torch.nn.Parameter(x), None)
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


def test_version():
    tensor = torch.zeros(1)
    before = _upstream.version(tensor)
    assert _upstream.version(tensor.add_(1)) > before
    with torch.inference_mode():
        assert _upstream.version(torch.zeros(1)) == 0


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (_upstream.LOG_WEIGHT, ["tensordict", "adv_shape"]),
        (_upstream.ENTROPY, ["dist", "adv_shape"]),
        (_upstream.CRITIC_INPUTS, ["target_return", "state_value", "old_state_value"]),
        (_upstream.STANDARDIZE, ["advantage", "tensordict"]),
        (_upstream.SCALE, ["advantage", "tensordict", "update"]),
    ],
)
def test_ppo_methods(name, parameters):
    assert list(inspect.signature(getattr(Case("ClipPPO").loss(), name)).parameters) == parameters


def test_attributes():
    low, high = getattr(Case("ClipPPO").loss(clip_epsilon=0.5), _upstream.CLIP_BOUNDS)
    assert (low.exp().item(), high.exp().item()) == pytest.approx((0.5, 1.5))
    for name, attribute in (("SAC", _upstream.SAC_ENSEMBLE), ("IQL", _upstream.IQL_ENSEMBLE)):
        case = Case(name)
        loss = case.loss()
        assert getattr(loss, attribute)(
            case.batch.select("observation"), loss.qvalue_network_params
        ).shape == (2, 6)
    assert {"data", "params", "next_params", "single_call"} <= set(
        inspect.signature(getattr(GAE, _upstream.VALUES)).parameters
    )


def test_has_hooks():
    module = torch.nn.Identity()
    assert not _upstream.has_hooks(module)
    for register in (module.register_forward_hook, module.register_forward_pre_hook):
        with register(print):
            assert _upstream.has_hooks(module)


def test_uncompiled():
    module = torch.nn.Identity()
    assert _upstream.uncompiled(torch.compile(module)) is module is _upstream.uncompiled(module)
