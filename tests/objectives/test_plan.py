"""A batch like the last one reuses its plan, and whatever could change the plan makes a new one."""

import copy

import pytest
import torch
from tensordict import TensorDictBase
from torch import nn

from torchrl_shapes import LossSpec, ShapeError, wrap
from torchrl_shapes.objectives.batch import planning as adapter

from ..versions import since
from .cases import Case, assert_same, results


@pytest.mark.parametrize("name", ["ClipPPO", "DQN"])
def test_a_batch_like_the_last_one_is_not_planned_again(name, monkeypatch):
    loss, planned, make_plan = wrap(Case(name).loss()), [], adapter.make_plan
    monkeypatch.setattr(
        adapter, "make_plan", lambda data, *rest: planned.append(len(data)) or make_plan(data, *rest)
    )
    for seed, size in enumerate([97, 97, 89, 97]):
        loss(Case(name, (size,), seed=seed).batch)
    assert planned == [97, 89]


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
