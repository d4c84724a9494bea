"""Gaussian, multi-discrete, composite and autoregressive policies in a wrapped loss."""

import pytest
import torch
import torchrl.modules
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    InteractionType,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    set_composite_lp_aggregate,
    set_interaction_type,
)
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close
from torchrl.modules import IndependentNormal, ProbabilisticActor, TanhNormal
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss, ReinforceLoss

from torchrl_shapes import (
    MaskedCategorical,
    MaskedMultiCategorical,
    MaskedOneHotCategorical,
    ShapeError,
    wrap,
)

from .. import oracle
from ..strategies import legal_rows
from .cases import assert_same, results


def layer(width, out, source="observation"):
    return TensorDictModule(nn.Linear(3, width), [source], [out])


def collect(actor, rows=(32,), **entries):
    entries |= {key: torch.randn(*rows, 1) for key in ("advantage", "value_target")}
    with torch.no_grad(), set_interaction_type(InteractionType.RANDOM):
        return actor(TensorDict({"observation": torch.randn(*rows, 3), **entries}, rows[:1]))


def gaussian(cls, width):
    torch.manual_seed(1)
    net = TensorDictModule(
        nn.Sequential(nn.Linear(3, 2 * width), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    return ProbabilisticActor(net, ["loc", "scale"], distribution_class=cls, return_log_prob=True), layer(
        1, "state_value"
    )


@pytest.mark.parametrize("cls", [ClipPPOLoss, KLPENPPOLoss, A2CLoss, ReinforceLoss])
@pytest.mark.parametrize(("rows", "width"), [((32,), 2), ((32,), 1), ((3,), 3), ((3, 3), 3), ((3, 3), 1)])
@pytest.mark.parametrize("policy", [Normal, IndependentNormal])
@pytest.mark.parametrize(
    "change", [lambda x: x, lambda x: x.unsqueeze(1), lambda x: x.unsqueeze(-1), torch.squeeze]
)
def test_a_normal_gets_one_joint_log_prob(cls, rows, width, policy, change):
    batch = collect(gaussian(Normal, width)[0], rows)
    batch["action_log_prob"] = batch["action_log_prob"] + 0.2 * torch.randn(*rows, width)
    clean = batch.copy().set("action_log_prob", batch["action_log_prob"].sum(-1))
    batch = (batch if policy is Normal else clean).copy().set("action", change(batch["action"]))
    assert_same(
        results(wrap(cls(*gaussian(policy, width))), batch),
        results(cls(*gaussian(IndependentNormal, width)), clean),
    )


@pytest.mark.parametrize("policy", [Normal, IndependentNormal, TanhNormal])
@pytest.mark.parametrize(("head", "action"), [(32, 2), (1, 2), (32, 1), (2, 32)])
def test_a_head_of_the_wrong_width_is_named(policy, head, action):
    batch = collect(gaussian(policy, action)[0])
    with pytest.raises(ShapeError, match=rf"head is {head} wide.*action \[32, {action}\] is {action} wide"):
        wrap(ClipPPOLoss(*gaussian(policy, head)))(batch)


@pytest.mark.parametrize("policy", [IndependentNormal, TanhNormal])
def test_padding_in_a_gaussian_batch(policy):
    batch, valid = collect(gaussian(policy, 2)[0]), torch.arange(32) < 20
    padded = batch.clone().masked_fill_(~valid, torch.nan).set(("collector", "mask"), valid)
    found, expected = (ClipPPOLoss(*gaussian(policy, 2), entropy_bonus=False) for _ in range(2))
    assert_same(results(wrap(found), padded), results(expected, batch[:20]))


def test_multi_discrete():
    nvec, net = [3, 5], layer(8, "logits")
    keys = {"logits": "logits", "mask": "mask"}
    actor = ProbabilisticActor(
        net,
        keys,
        distribution_class=MaskedMultiCategorical,
        distribution_kwargs={"nvec": nvec},
        return_log_prob=True,
    )
    batch = collect(actor, (2,), mask=legal_rows((2, 1), nvec)[0])
    assert batch["action"].shape == (2, 1, 2)
    found = wrap(A2CLoss(actor, layer(1, "state_value")))(batch)
    log_prob = oracle.log_prob(batch["logits"], batch["mask"], batch["action"], nvec)
    assert_close(found["loss_objective"], -(log_prob * batch["advantage"][:, 0]).mean().float())


def composite(rows):
    heads = {
        "index": (torchrl.modules.MaskedCategorical, [4], {}),
        "hot": (MaskedOneHotCategorical, [3], {}),
        "multi": (MaskedMultiCategorical, [2, 3], {"nvec": [2, 3]}),
    }
    torch.manual_seed(1)
    layers = [layer(sum(nvec), ("params", name, "logits")) for name, (_, nvec, _) in heads.items()]
    layers += [TensorDictModule(lambda x: x, [name + "_mask"], [("params", name, "mask")]) for name in heads]
    kwargs = {
        "distribution_map": {name: head[0] for name, head in heads.items()},
        "name_map": {name: ("action", name) for name in heads},
        "extra_kwargs": {name: head[2] for name, head in heads.items()},
    }
    actor = ProbabilisticActor(
        TensorDictSequential(*layers),
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs=kwargs,
        return_log_prob=True,
    )
    masks = {name + "_mask": legal_rows(rows, nvec)[0] for name, (_, nvec, _) in heads.items()}
    return actor, collect(actor, rows, **masks), {name: nvec for name, (_, nvec, _) in heads.items()}


@pytest.mark.filterwarnings("ignore:You are using a composite")
@pytest.mark.parametrize("rows", [(3,), (3, 3)])
@pytest.mark.parametrize(
    ("cls", "aggregate"),
    [(ClipPPOLoss, False), (ClipPPOLoss, True), (A2CLoss, False), (ReinforceLoss, False)],
)
def test_every_distribution_is_a_head_of_a_composite(rows, cls, aggregate):
    with set_composite_lp_aggregate(aggregate):
        actor, batch, heads = composite(rows)
        log_prob = entropy = 0
        for name, nvec in heads.items():
            logits, mask = batch["params", name, "logits"], batch[name + "_mask"]
            action = batch["action", name]
            log_prob += oracle.log_prob(logits, mask, action.argmax(-1) if name == "hot" else action, nvec)
            entropy += oracle.entropy(logits, mask, nvec)
        if aggregate:
            batch["sample_log_prob"] = log_prob.float()
        loss = wrap(cls(actor, layer(1, "state_value")))
        advantage = batch["advantage"][..., 0]
        for key in [
            "advantage",
            *(name + "_mask" for name in heads),
            *(("action", x) for x in [*heads, "index_log_prob"]),
        ]:
            batch[key] = batch[key].unsqueeze(1)
        found = loss(batch.exclude("params"))
    objective = -(advantage if cls is ClipPPOLoss else advantage * log_prob).mean().float()
    assert_close(found["loss_actor" if cls is ReinforceLoss else "loss_objective"], objective)
    if cls is not ReinforceLoss:
        assert_close(found["entropy"], entropy.mean().float())


def test_padding_in_a_composite_batch():
    actor, batch, _ = composite((6,))
    loss, valid = wrap(ClipPPOLoss(actor, layer(1, "state_value"))), torch.arange(6) < 4
    found = results(loss, batch.clone().masked_fill_(~valid, -1).set(("collector", "mask"), valid))
    assert_same(
        {key: x[:4] if "composite" in key else x for key, x in found.items()}, results(loss, batch[:4])
    )


def autoregressive():
    def head(name):
        keys = {"logits": name + "_logits", "mask": name + "_mask"}
        return ProbabilisticTensorDictModule(
            keys, [("action", name)], distribution_class=MaskedCategorical, return_log_prob=True
        )

    return ProbabilisticTensorDictSequential(
        layer(3, "first_logits"),
        head("first"),
        TensorDictModule(
            lambda first: torch.arange(3) != first.unsqueeze(-1), [("action", "first")], ["second_mask"]
        ),
        layer(3, "second_logits"),
        head("second"),
        return_composite=True,
    )


@pytest.mark.parametrize("cls", [ClipPPOLoss, A2CLoss])
def test_a_later_head_is_scored_under_the_stored_action(cls):
    actor = autoregressive()
    batch = collect(actor, first_mask=torch.ones(32, 3, dtype=torch.bool))
    loss = wrap(cls(actor, layer(1, "state_value")))
    found = loss(batch)["loss_objective"]

    logits = [actor[at](batch.copy())[key] for at, key in ((0, "first_logits"), (3, "second_logits"))]
    log_prob = sum(
        oracle.log_prob(x, batch[name + "_mask"], batch["action", name])
        for x, name in zip(logits, ("first", "second"), strict=True)
    )
    weight = (log_prob - log_prob.detach()).exp() if cls is ClipPPOLoss else log_prob
    expected = -(weight * batch["advantage"][:, 0]).mean().float()
    assert_close(*((x, *torch.autograd.grad(x, list(actor.parameters()))) for x in (found, expected)))


def test_sparse_indices_in_a_loss():
    net, critic = layer(4, "logits"), layer(1, "state_value")
    mask = legal_rows((32,), [4])[0]
    indices = torch.where(mask, torch.arange(4), -1).flip(-1).unsqueeze(1)
    dense = ProbabilisticActor(
        net, {"logits": "logits", "mask": "mask"}, distribution_class=MaskedCategorical, return_log_prob=True
    )
    sparse = ProbabilisticActor(
        net,
        {"logits": "logits", "indices": "indices"},
        distribution_class=torchrl.modules.MaskedCategorical,
        distribution_kwargs={"padding_value": -1},
    )
    batch = collect(dense, mask=mask, indices=indices)
    batch["logits"] = torch.randn(32, 4)
    assert_same(*(results(wrap(KLPENPPOLoss(actor, critic)), batch) for actor in (sparse, dense)))
