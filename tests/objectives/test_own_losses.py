"""A user's own loss, wrapped with a `LossSpec`."""

import copy
import pickle
from dataclasses import FrozenInstanceError, dataclass, replace
from math import nan

import pytest
import torch
import torchrl.objectives
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.objectives import LossModule

import torchrl_shapes
from torchrl_shapes import LossSpec, ShapeError, check, valid_mean, wrap

from .. import oracle
from ..strategies import restrided, seeds
from ..versions import compiles_users_code, slow_on_every_version
from .cases import Case, assert_same, results
from .test_layouts import spoil

MASK = ("collector", "mask")
SPEC = LossSpec(policy="policy", scalars=["weight"])


class Weighted(LossModule):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, batch):
        log_prob = self.policy.get_dist(batch).log_prob(batch["action"])
        return TensorDict(loss_actor=valid_mean(-log_prob * batch["weight"].squeeze(-1).exp(), batch))


class PlainMean(Weighted):
    def forward(self, batch):
        log_prob = self.policy.get_dist(batch).log_prob(batch["action"])
        return TensorDict(loss_actor=(-log_prob * batch["weight"].squeeze(-1).exp()).mean())


class Critics(nn.Module):
    """No `LossModule`, and a bare tensor for a result."""

    def __init__(self, q, v):
        super().__init__()
        self.q, self.v = q, v

    def forward(self, data):
        chosen = self.q(data)["action_value"].gather(-1, data["action"].unsqueeze(-1))
        target = data["next", "reward"] + self.v(data["next"].copy())["v"] * ~data["next", "done"]
        data["td_error"] = (chosen - target).abs().detach()
        return valid_mean((chosen - target).square() * data["weight"].log(), data)


def weighted(shape=(6,), agents=(), seed=0, cls=Weighted, layouts=None):
    case = Case("ClipPPO", shape, agents, seed=seed)
    batch = case.batch.select("observation", "action", "action_mask").set(
        "weight", torch.randn(*shape, *agents, 1)
    )
    return cls(case.actor(layouts or {})), batch


def by_definition(loss, batch, valid):
    logits = nn.Linear.forward(loss.policy[0].module, batch["observation"])
    terms = -oracle.log_prob(logits, batch["action_mask"], batch["action"]) * batch["weight"][..., 0].exp()
    value = terms[valid].mean().float()
    return value, *torch.autograd.grad(value, list(loss.parameters()))


@given(
    st.data(),
    seeds,
    st.sampled_from([(4,), (1,), (4, 4), (2, 3)]),
    st.sampled_from([(), (4,), (2,)]),
    st.booleans(),
)
def test_any_layout_and_padding_give_the_definitions_numbers(data, seed, shape, agents, padded):
    loss, clean = weighted(shape, agents, seed, layouts={"logits": data.draw(restrided((*agents, 4)))})
    valid = torch.rand(*shape, *agents) < (0.6 if padded else 1)
    valid.view(-1)[0] = True
    expected = by_definition(loss, clean, valid)
    batch = spoil(clean, valid, nan, data.draw(st.sampled_from([-1, 0, 99]))).set(MASK, valid)
    for key, rest in (("weight", agents), ("action", agents), ("action_mask", (*agents, 4))):
        batch[key] = batch[key].reshape(shape + data.draw(restrided(rest)))
    found = wrap(loss, SPEC)(batch)["loss_actor"]
    assert_close((found, *torch.autograd.grad(found, list(loss.parameters()))), expected)


def test_value_and_q_networks_and_entries_written_back():
    case = Case("DQN")
    valid, weight = torch.arange(6) < 4, torch.rand(6, 1) + 1
    networks = case.net(4, "action_value", {}), case.net(1, "v", {})
    plain, real = Critics(*networks), case.batch.copy().set("weight", weight)[:4]
    expected = plain(real)
    gradients = torch.autograd.grad(expected, list(plain.parameters()))

    networks[0].module.layouts, networks[1].module.layouts = {"action_value": (1, 4)}, {"v": ()}
    scalars = ["weight", ("next", "reward"), ("next", "done")]
    spec = LossSpec(q_networks="q", value_networks={"v": "v"}, scalars=scalars, writes=["td_error"])
    batch = spoil(case.batch.set("weight", weight[:, 0]), valid, nan, -1).set(MASK, valid)
    batch["next", "reward"] = batch["next", "reward"][:, 0]
    loss = wrap(Critics(*networks), spec)
    found = loss(data=batch)  # The logarithm makes NaN of the gradient in excluded rows.
    assert_close((found, *torch.autograd.grad(found, list(loss.parameters()))), (expected, *gradients))
    assert_close(batch["td_error"], torch.cat([real["td_error"], torch.zeros(2, 1)]))


def test_keys_follow_set_keys():
    class Keyed(Weighted):
        @dataclass
        class _AcceptedKeys:
            weight: str = "weight"

        def _forward_value_estimator_keys(self, **_):
            pass

        def forward(self, batch):
            return batch[self.tensor_keys.weight]

    loss, batch = weighted(cls=Keyed)
    wrap(loss, SPEC).set_keys(weight="w")
    assert loss(batch.exclude("weight").set("w", torch.ones(6))).shape == (6, 1)


def test_a_spec_adds_to_a_subclass_of_a_known_loss():
    class Scaled(torchrl.objectives.ClipPPOLoss):
        def forward(self, tensordict):
            return super().forward(
                tensordict.set("advantage", tensordict["advantage"] * tensordict["weight"])
            )

    case, weight = Case("ClipPPO"), torch.rand(6, 1)
    loss = Scaled(case.actor({}), case.net(1, "state_value", {}))
    expected = results(loss, case.batch.copy().set("weight", weight))
    wrap(loss, LossSpec(scalars=["weight"]))
    assert_same(results(loss, case.batch.copy().set("weight", weight[:, 0])), expected)


@slow_on_every_version
@compiles_users_code
def test_it_pickles_copies_and_compiles():
    loss, batch = weighted()
    batch.update({"weight": batch["weight"][:, 0], MASK: torch.arange(6) < 4})
    expected = results(wrap(loss, SPEC), batch)
    assert wrap(loss) is loss
    assert list(loss.state_dict()) == list(weighted()[0].state_dict())
    for clone in (pickle.loads(pickle.dumps(loss)), copy.deepcopy(loss)):
        assert not set(clone.parameters()) & set(loss.parameters())
        assert_same(results(clone, batch), expected)
    found = results(torch.compile(loss, fullgraph=True, backend="aot_eager"), batch)
    assert_same({key.removeprefix("_orig_mod."): value for key, value in found.items()}, expected)


def test_check_takes_it():
    loss, batch = weighted()
    report = check(batch.set("weight", batch["weight"][:, 0]), wrap(loss, SPEC))
    assert report.ok
    assert ("weight", (6,), (6, 1)) in report.shapes
    batch["action_mask"][2] = torch.arange(4) != batch["action"][2]
    assert [finding.kind for finding in check(batch, loss).findings if finding.failure] == ["action"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_check_reports_a_plain_mean_and_its_fix_works(wrapped):
    for cls, places in ((PlainMean, 1), (Weighted, 0)):
        loss, batch = weighted(cls=cls)
        loss = wrap(loss, SPEC) if wrapped else loss
        assert check(batch, loss).ok
        found = [x for x in check(batch.set(MASK, torch.arange(6) < 3), loss).findings if x.failure]
        assert len(found) == places
        assert all(
            x.entry.startswith(__file__) and ".mean()" in x.found and "valid_mean" in x.fix for x in found
        )


def test_check_reports_a_plain_mean_in_a_subclass():
    class Extra(torchrl_shapes.ClipPPOLoss):
        def forward(self, tensordict):
            entropy = self.actor_network.get_dist(tensordict).entropy()
            return super().forward(tensordict).set("loss_extra", entropy.mean())

    case = Case("ClipPPO")
    loss = Extra(case.actor({}), case.net(1, "state_value", {}))
    report = check(case.batch.set(MASK, torch.arange(6) < 3), loss, on_policy=False)
    assert ["entropy.mean()" in x.found for x in report.findings if x.failure] == [True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy": "actor"}, "LossSpec.policy names 'actor'.*Name one of: policy"),
        ({"policy": nn.Identity()}, "LossSpec.policy holds Identity"),
        ({"value_networks": ["critic"]}, "LossSpec.value_networks names 'critic'"),
        ({"q_networks": "policy"}, "LossSpec.q_networks.*another field"),
        ({"q_networks": [3]}, "LossSpec.q_networks holds"),
        ({"policy": "head"}, "LossSpec.policy.*no get_dist"),
        ({"value_networks": "head"}, "LossSpec.value_networks.*no out_keys"),
        ({"scalars": ["wieght"]}, "LossSpec.scalars names 'wieght'.*Nearest names: weight"),
        ({"scalars": [1]}, "LossSpec.scalars holds"),
        ({"log_probs": "old"}, "LossSpec.log_probs names 'old'"),
        ({"action": "move"}, "LossSpec.action names 'move'"),
        ({"writes": 1}, "LossSpec.writes holds"),
    ],
)
def test_a_wrong_spec_names_the_field(changes, message):
    loss, batch = weighted()
    loss.head = nn.Linear(1, 1)
    with pytest.raises(ShapeError, match=message) as caught:
        wrap(loss, replace(SPEC, **changes))(batch)
    assert caught.value.entry == f"LossSpec.{next(iter(changes))}"
    assert str(pickle.loads(pickle.dumps(caught.value))) == f"{caught.value.found} {caught.value.fix}"


def test_a_network_that_writes_another_entry():
    case = Case("DQN")
    loss = wrap(
        Critics(case.net(4, "action_value", {}), case.net(1, "v", {})),
        LossSpec(q_networks="q", value_networks="v"),
    )
    with pytest.raises(ShapeError, match=r"LossSpec.value_networks wrote no state_value"):
        loss(case.batch)


def test_a_spec_is_frozen_and_a_loss_needs_one():
    with pytest.raises(FrozenInstanceError):
        SPEC.policy = "other"
    assert hash(SPEC) == hash(LossSpec(policy="policy", scalars="weight"))
    with pytest.raises(TypeError, match=r"wrap\(loss, LossSpec\(policy="):
        wrap(weighted()[0])
    loss, batch = weighted()
    with pytest.raises(TypeError, match="must get a TensorDict"):
        wrap(loss, SPEC)(batch.to_dict())


def test_valid_mean_outside_a_wrapped_loss():
    terms = torch.tensor([[1.0, 2], [3, nan], [nan, nan]], requires_grad=True)
    batch = TensorDict({MASK: ~terms.isnan()}, [3])
    found = valid_mean(terms, batch)
    assert_close((found, *torch.autograd.grad(found, terms)), (torch.tensor(2.0), batch[MASK] / 3))
    assert valid_mean(terms[:, :1], batch) == 2  # one number for the team
    assert valid_mean(terms, batch.set(MASK, torch.zeros(3, 2, dtype=torch.bool))) == 0
    assert valid_mean(torch.full((4096, 1), 100.0).half(), TensorDict({}, [4096])) == 100


@pytest.mark.parametrize("shape", [(6, 6), (6, 1, 6), (5,), (), (6, 2)])
def test_valid_mean_refuses_other_rows(shape):
    with pytest.raises(ShapeError, match=r"do not have the batch's rows \[6\].*outer product"):
        valid_mean(torch.zeros(shape), TensorDict({}, [6]))


def test_an_outer_product_shows_in_a_wrapped_loss():
    class Careless(Weighted):
        def forward(self, batch):
            return valid_mean(self.policy.get_dist(batch).log_prob(batch["action"]) * batch["weight"], batch)

    for shape, agents in (((6,), ()), ((3,), (3,)), ((3, 3), ())):
        loss, batch = weighted(shape, agents, cls=Careless)
        with pytest.raises(ShapeError, match="outer product"):
            wrap(loss, SPEC)(batch)
