"""A subclass's own code gives, when wrapped, what it gives in plain TorchRL."""

import copy
from functools import partial

import pytest
import torch
import torchrl.objectives
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.objectives.value import GAE, TDLambdaEstimator, VTrace

import torchrl_shapes
from torchrl_shapes import ShapeError, ShapeWarning, wrap

from ..objectives.cases import Case
from ..objectives.test_estimators import by_definition, make, rollout
from ..versions import since

MASK = ("collector", "mask")


def edits_in_place(self, base, batch):
    batch["advantage"] *= 10
    return base(batch)


def reads_excluded_rows(self, base, batch):
    error = self.critic_network(batch.copy())["state_value"] - batch["value_target"]
    return base(batch).set("loss_all", error.square().mean() + batch["action"].float().mean())


def drops_the_mask(self, base, batch):
    return base(batch.clone().exclude(MASK))


def reduces_objectives(self, base, batch):
    return base(batch.copy().set("advantage", batch["advantage"].sum(-1, keepdim=True)))


def builds_the_batch(self, base, entries):
    return base(TensorDict(entries, [6]))


def takes_it_second(self, base, step, batch):
    return base(batch) * step


CALLS = {
    edits_in_place: lambda loss, batch: loss(batch=batch),
    reads_excluded_rows: lambda loss, batch: loss(batch),
    drops_the_mask: lambda loss, batch: loss(batch),
    reduces_objectives: lambda loss, batch: loss(batch.set("advantage", batch["advantage"].repeat(1, 2))),
    builds_the_batch: lambda loss, batch: loss(batch.to_dict()),
    takes_it_second: lambda loss, batch: loss(2, batch),
}


def subclass_of(base, forward):
    class Own(base):
        def forward(self, *args, **kwargs):
            return forward(self, super().forward, *args, **kwargs)

    return Own


@since(0, 14, why="plain TorchRL is the reference here")
@pytest.mark.parametrize("base", [torchrl.objectives.ClipPPOLoss, torchrl_shapes.ClipPPOLoss])
@pytest.mark.parametrize("forward", CALLS)
def test_a_losss_forward_on_a_padded_batch(forward, base):
    case = Case("ClipPPO")
    networks, batch = (
        (case.actor({}), case.net(1, "state_value", {})),
        case.batch.set(MASK, torch.arange(6) % 3 > 0),
    )
    losses = (
        wrap(subclass_of(base, forward)(*networks)),
        subclass_of(torchrl.objectives.ClipPPOLoss, forward)(*networks),
    )
    found, expected = (CALLS[forward](loss, batch.clone()) for loss in losses)
    assert_close(*({key: x for key, x in out.items() if key.startswith("loss")} for out in (found, expected)))


def test_a_fault_that_the_subclass_does_not_mend_stands():
    case = Case("ClipPPO")
    own = subclass_of(torchrl_shapes.ClipPPOLoss, lambda self, base, batch: batch["advantage"].mean())
    with pytest.raises(ShapeError, match=r"advantage \[6, 2\]"):
        own(case.actor({}), case.net(1, "state_value", {}))(case.batch.set("advantage", torch.zeros(6, 2)))


def test_a_forward_on_the_instance_would_hide_the_wrapped_one():
    loss = Case("ClipPPO").loss()
    loss.forward = partial(loss.forward)
    with pytest.warns(ShapeWarning, match="Call wrap first"):
        wrap(loss)


def rewrites(self, base, batch):
    batch["next", "reward"] = 2 * batch["next", "reward"]
    return base(batch).set("weight", batch["advantage"].exp())


def goes_row_by_row(self, base, batch):
    return torch.stack([base(row) for row in batch.unbind(0)])


def returns_nothing(self, base, batch):
    base(batch)


@pytest.mark.parametrize("cls", [GAE, TDLambdaEstimator])
@pytest.mark.parametrize("forward", [rewrites, goes_row_by_row, returns_nothing])
def test_an_estimators_forward(forward, cls):
    estimator, batch = make(subclass_of(cls, forward)), rollout().set("weight", torch.zeros(4, 22, 1))
    found, expected = batch.clone(), batch.clone()
    wrap(copy.deepcopy(estimator))(found)
    expected = expected if (out := estimator(expected)) is None else out
    assert_close(found.to_dict(), expected.to_dict())


def test_vtrace_row_by_row():
    batch = rollout()
    found = wrap(make(subclass_of(VTrace, goes_row_by_row)))(batch)
    assert_close(found["advantage"], by_definition(VTrace, batch)["advantage"])
