"""The fused ClipPPO objective and value loss, against the pure functions that define them."""

from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import torchrl_shapes
from torchrl_shapes import ShapeError, use_backend, wrap

from ..strategies import seeds
from .cases import Case, assert_same, results
from .test_layouts import spoil

MASK = ("collector", "mask")
OPTIONS = {
    "clip_epsilon": st.sampled_from([0.05, 0.6]),
    "clip_value": st.just(0.5),
    "critic_coeff": st.just(0.3),
    "entropy_bonus": st.just(False),
    "entropy_coeff": st.just(0.4),
    "loss_critic_type": st.sampled_from(["l1", "l2"]),
    "normalize_advantage": st.just(True),
    "reduction": st.just("sum"),
}


def second_derivatives(loss, batch):
    out, parameters = loss(batch), list(loss.parameters())
    total = 2 * out["loss_objective"] + 3 * out.get("loss_entropy", 0) + 5 * out["loss_critic"]
    first = torch.autograd.grad(total, parameters, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), parameters)


@pytest.mark.filterwarnings("ignore:Advantages are normalised across agents")
@given(
    options=st.fixed_dictionaries({}, optional=OPTIONS),
    size=st.sampled_from([(1,), (4,), (4, 4), (3, 1), (40,)]),
    agents=st.sampled_from([(), (4,)]),
    excluded=st.sampled_from([None, "padding", "agents", "turns", "all"]),
    is_one_hot=st.booleans(),
    seed=seeds,
)
def test_they_give_the_results_and_two_derivatives_of_the_reference(
    options, size, agents, excluded, is_one_hot, seed
):
    case = Case("ClipPPO", size, agents, nested=bool(agents), is_one_hot=is_one_hot, seed=seed)
    batch, valid = case.batch, torch.rand(size + agents * (excluded != "padding")) < 0.7
    if excluded == "turns":
        batch["on_turn"] = valid
    elif excluded == "padding":
        batch = spoil(batch, valid, nan, -1).set(MASK, valid)
    elif excluded:
        batch[MASK] = valid & (excluded != "all")
    loss = wrap(case.loss(**options), turn_key="on_turn" if excluded == "turns" else None)
    found = results(loss, batch), second_derivatives(loss, batch)
    with use_backend("reference"):
        expected = results(loss, batch), second_derivatives(loss, batch)
    assert_close(found, expected, atol=2e-4, rtol=2e-3)


def test_the_actor_and_the_critic_are_backpropagated_apart():
    case = Case("ClipPPO")
    found, expected = wrap(case.loss()), case.loss()
    for loss in found, expected:
        out = loss(case.batch)
        out["loss_critic"].backward()
        assert all(x.grad is None for x in loss.actor_network.parameters())
        out["loss_objective"] += out["loss_entropy"]
        out["loss_objective"].backward()
    assert_close(*([x.grad for x in loss.parameters()] for loss in (found, expected)))


def test_the_caller_may_reuse_its_batch_before_the_backward_pass():
    case = Case("ClipPPO")
    loss, batch = wrap(case.loss()), case.batch.clone()
    expected = torch.autograd.grad(loss(batch)["loss_objective"], [*loss.actor_network.parameters()])
    objective = loss(batch)["loss_objective"]
    for key in "action_mask", "advantage", "action_log_prob":
        batch[key].zero_()
    assert_close(torch.autograd.grad(objective, [*loss.actor_network.parameters()]), expected)


@pytest.mark.parametrize("key", ["advantage", "action_log_prob", "value_target", "state_value"])
@pytest.mark.parametrize("number", [nan, inf, -inf, 500.0, -500.0])
def test_an_extreme_number_in_a_valid_row_gives_what_the_reference_gives(key, number):
    case = Case("ClipPPO")
    case.batch[key][0] = number
    loss = wrap(case.loss(clip_value=0.5))
    found = loss(case.batch).detach().to_dict()
    with use_backend("reference"):
        assert_close(found, loss(case.batch).detach().to_dict(), equal_nan=True, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("action", "message"), [(1, "forbidden by its mask"), (4, "from 0 to 3")])
def test_a_bad_action_is_refused(action, message):
    case = Case("ClipPPO")
    case.batch["action_mask"][0], case.batch["action"][0] = torch.tensor([True, False, True, True]), action
    with pytest.raises(ShapeError, match=message):
        wrap(case.loss(None, torchrl_shapes))(case.batch)


@pytest.mark.parametrize("key", ["advantage", "value_target"])
def test_a_gradient_reaches_a_differentiable_estimate(key):
    case = Case("ClipPPO")
    entry = case.batch[key].requires_grad_()
    totals = [
        sum(loss(case.batch).select("loss_objective", "loss_critic").values())
        for loss in (wrap(case.loss()), case.loss())
    ]
    assert_close(*(torch.autograd.grad(total, entry) for total in totals))


def test_a_scheduled_setting_is_read_at_each_call():
    case = Case("ClipPPO")
    found, expected = wrap(case.loss()), case.loss()
    found(case.batch)
    for loss in found, expected:
        loss.clip_epsilon.fill_(0.5), loss.entropy_coeff.fill_(0.2), loss.critic_coeff.fill_(3)
    assert_same(results(found, case.batch), results(expected, case.batch))


def test_logits_that_view_a_parameter_survive_a_fused_optimiser_step():
    """Such a step does not count as a write, so autograd would not notice it."""

    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.logits = torch.nn.Parameter(torch.randn(4))

        def forward(self, observation):
            return self.logits.expand(len(observation), 4)

    case, found = Case("ClipPPO"), []
    for wrapper in wrap, lambda loss: loss:
        loss = case.loss(functional=False, entropy_coeff=1.0)
        loss.actor_network[0].module = table = Table()
        out = wrapper(loss)(case.batch)
        out["loss_objective"].backward(retain_graph=True)
        torch.optim.Adam(table.parameters(), lr=1, fused=True).step()
        found += torch.autograd.grad(out["loss_entropy"], table.logits)
    assert_close(*found)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("size", [(1000,), (250, 4)])
def test_equal_advantages_normalise_to_zero_beside_padding(backend, size):
    case = Case("ClipPPO", size)
    batch = case.batch.update(
        {MASK: torch.arange(1000).view(size) < 997, "advantage": torch.full((*size, 1), 99.9)}
    )
    with use_backend(backend):
        assert wrap(case.loss(normalize_advantage=True))(batch)["loss_objective"].abs() < 1e-6


def test_an_action_that_its_logit_forbids_is_refused():
    case = Case("ClipPPO")
    loss = wrap(case.loss())
    loss.actor_network[0].module.register_forward_hook(
        lambda module, args, logits: logits.index_put(
            (torch.tensor(2), case.batch["action"][2]), torch.tensor(-inf)
        )
    )
    case.batch["action_mask"].fill_(True)
    with pytest.raises(ShapeError, match=r"forbidden by a logit of -inf in 1 of 6 rows \(first: \[2\]"):
        loss(case.batch)
