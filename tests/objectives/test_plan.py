"""A batch like the last one reuses its plan, and whatever could change the plan makes a new one."""

import copy
import gc
import weakref

import pytest
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import ClipPPOLoss

import torchrl_shapes
from torchrl_shapes import LossSpec, ShapeError, wrap

from ..versions import since
from .cases import Case, assert_same, results

MASK = ("collector", "mask")


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_batch_of_another_size_is_not_planned_again(is_padded):
    """Planning calls the method that names the loss masks several times, and the guard calls it once."""
    calls, case = [], Case("ClipPPO")

    class Asked(ClipPPOLoss):
        def _loss_mask_keys(self):
            calls.append(1)
            return (MASK,)

    loss, counts = wrap(Asked(case.actor({}), case.net(1, "state_value", {}))), []
    for size in 97, 97, 89, 97:
        batch = Case("ClipPPO", (size,)).batch.update({MASK: torch.arange(size) < 80} if is_padded else {})
        loss.steps = len(counts)
        loss(batch)
        counts.append(len(calls))
        calls.clear()
    assert counts[0] > 1 and counts[1:] == [1, 1, 1]


def test_a_plan_keeps_no_loss_alive():
    case = Case("ClipPPO")
    (loss := wrap(case.loss()))(case.batch)
    gc.disable()
    try:
        held = weakref.ref(loss), weakref.ref(loss.critic_network.module)
        del loss
        assert [x() for x in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("change", ["hook", "forward", "layer"])
def test_a_network_that_starts_to_mix_rows_gets_the_padding_as_stored(change):
    case, net = Case("ClipPPO"), nn.Sequential(nn.Linear(3, 1), nn.Identity())
    loss = ClipPPOLoss(
        case.actor({}), TensorDictModule(net, ["observation"], ["state_value"]), functional=False
    )
    loss.actor_network[0].module = nn.Linear(3, 4)
    batch = case.batch.set(MASK, torch.arange(6) < 4)
    wrap(loss)(batch)
    if change == "hook":
        net[0].register_forward_hook(lambda module, args, x: x + x.mean())
    elif change == "forward":
        net[1].forward = lambda x: x + x.mean()
    else:
        net[1] = nn.Softmax(0)
    value = net(batch["observation"])[:4]
    assert_same(loss(batch)["loss_critic"], nn.functional.smooth_l1_loss(value, batch["value_target"][:4]))


def new_key(loss, batch):
    loss.set_keys(advantage="other")


def new_mask_key(loss, batch):
    loss.loss_mask_key = "counts"


def new_actor(loss, batch):
    torch.manual_seed(0)
    loss.actor_network = Case("ClipPPO").actor({})
    loss.actor_network[-1].distribution_kwargs = {"neg_inf": -9.0}


def new_mask_entry(loss, batch):
    loss.actor_network[-1].in_keys = ["logits", "wider_mask"]


def new_distribution(loss, batch):
    last = loss.actor_network[-1]
    last.distribution_kwargs = {}
    last.distribution_class, last.in_keys, last.dist_keys = (
        torch.distributions.Categorical,
        ["logits"],
        ["logits"],
    )


def edited_keys(loss, batch):
    loss.actor_network[-1].in_keys[1] = "wider_mask"


def edited_options(loss, batch):
    loss.actor_network[-1].distribution_class = torchrl_shapes.MaskedCategorical
    loss(batch)
    loss.actor_network[-1].distribution_kwargs["temperature"] = 3.0


def new_method(loss, batch):
    loss._weighted_loss_entropy = lambda entropy: -entropy


def new_layer(loss, batch):
    torch.manual_seed(0)
    loss.critic_network.module = nn.Linear(3, 1)


@pytest.mark.parametrize(
    "change",
    [
        new_key,
        pytest.param(new_mask_key, marks=since(0, 14, why="loss_mask_key")),
        new_actor,
        new_mask_entry,
        new_distribution,
        edited_keys,
        edited_options,
        new_method,
        new_layer,
    ],
)
@pytest.mark.parametrize("functional", [False, True])
def test_a_change_after_a_call_takes_effect_as_in_torchrl(change, functional):
    case = Case("ClipPPO")
    batch = case.batch.update({"other": torch.randn(6, 1), "counts": torch.arange(6) < 4})
    batch["wider_mask"] = torch.ones(6, 4, dtype=torch.bool)
    found, expected = wrap(case.loss(functional=functional)), case.loss(functional=functional)
    found(batch)
    for loss in found, expected:
        change(loss, batch)
    found, expected = (results(loss, batch) for loss in (found, expected))
    assert_same(
        *(
            {key: x for key, x in side.items() if "loss" in key or "network" in key}
            for side in (found, expected)
        )
    )


def test_wrapping_again_takes_effect():
    case = Case("ClipPPO")
    loss, batch = (
        wrap(case.loss()),
        case.batch.update({"on_turn": torch.arange(6) < 4, "pair": torch.ones(6, 2)}),
    )
    loss(batch)
    assert_same(
        wrap(loss, turn_key="on_turn")(batch)["loss_objective"], case.loss()(batch[:4])["loss_objective"]
    )
    with pytest.raises(ShapeError, match="pair"):
        wrap(loss, LossSpec(scalars=["pair"]))(batch)


def test_parameters_are_swapped_only_if_the_network_does_not_hold_them(monkeypatch):
    case, swaps, to_module = Case("ClipPPO"), [], TensorDictBase.to_module
    found, expected = wrap(case.loss()), case.loss()
    with monkeypatch.context() as patch:
        patch.setattr(TensorDictBase, "to_module", lambda *a, **k: swaps.append(1) or to_module(*a, **k))
        found(case.batch)
        assert not swaps
        for loss in found, expected:
            loss.critic_network_params = copy.deepcopy(loss.critic_network_params)
            loss.critic_network_params.data.zero_()
        found(case.batch)
        assert swaps
    assert_same(results(found, case.batch), results(expected, case.batch))
