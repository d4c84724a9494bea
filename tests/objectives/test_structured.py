"""A policy with a `MaskedComposite`, in losses, estimators and `check`."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    composite_lp_aggregate,
    set_composite_lp_aggregate,
    set_interaction_type,
)
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close
from torchrl.modules import IndependentNormal, ProbabilisticActor
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss, PPOLoss, ReinforceLoss
from torchrl.objectives.value import TD1Estimator, VTrace

from torchrl_shapes import LossSpec, MaskedCategorical, MaskedComposite, ShapeError, check, valid_mean, wrap

from ..strategies import legal_rows
from ..versions import since, slow_on_every_version
from .cases import assert_same, results
from .test_estimators import rollout
from .test_own_forward import Own, with_gradients

MASK, HEADS = ("collector", "mask"), ["kind", "target", "power"]
OPTIONS = {
    "distribution_map": {"kind": MaskedCategorical, "target": MaskedCategorical, "power": IndependentNormal},
    "when": {"target": {"kind": [1, 2]}, "power": {"kind": [2]}},
    "given": {"target": "kind"},
}


class Heads(nn.Linear):
    def __init__(self):
        super().__init__(3, 8)

    def forward(self, observation, kinds, targets):
        kind, target, loc, scale = super().forward(observation).split([3, 3, 1, 1], -1)
        return kind, kinds, target, targets, loc, scale.exp()


class Game:
    """As many kinds as targets. With `group`, the agents' entries are nested."""

    def __init__(self, shape=(6,), agents=(), group=()):
        self.key = lambda *name: (*group, *name) if group or name[1:] else name[0]
        torch.manual_seed(0)
        rows = shape + agents
        entries = {"observation": torch.randn(*rows, 3), "kinds": legal_rows(rows, [3])[0]}
        entries |= {"targets": legal_rows((*rows, 3), [3])[0]}
        entries |= {name: torch.randn(*rows, 1) for name in ("advantage", "value_target")}
        batch = TensorDict({group[0]: TensorDict(entries, rows)} if group else entries, shape)
        with torch.no_grad(), set_interaction_type(InteractionType.RANDOM):
            self.batch = self.actor(seed=2)(batch)

    def actor(self, seed=1, cls=MaskedComposite):
        torch.manual_seed(seed)
        written = [(head, name) for head in HEADS[:2] for name in ("logits", "mask")]
        written = [self.key("params", *x) for x in (*written, ("power", "loc"), ("power", "scale"))]
        net = TensorDictModule(Heads(), [self.key(x) for x in ("observation", "kinds", "targets")], written)
        return ProbabilisticActor(
            net,
            [self.key("params")],
            [self.key(head) for head in HEADS],
            distribution_class=cls,
            distribution_kwargs=OPTIONS | {"name_map": {head: self.key(head) for head in HEADS}},
            return_log_prob=True,
        )

    def loss(self, cls=ClipPPOLoss, distribution=MaskedComposite, **options):
        actor = self.actor(cls=distribution)
        loss = cls(
            actor,
            TensorDictModule(nn.Linear(3, 1), [self.key("observation")], [self.key("value")]),
            **options,
        )
        loss.set_keys(**{name: self.key(name) for name in ("advantage", "value_target", "value")})
        if composite_lp_aggregate():
            loss.set_keys(action=actor.dist_sample_keys)
        return loss


def without_heads(found):
    """Plain TorchRL logs no entropy for each head of this class."""
    return {key: x for key, x in found.items() if not key.startswith("composite_entropy")}


def losses(found):
    """The terms and gradients, which do not depend on the layout as some metrics do."""
    return {key: x for key, x in found.items() if key.startswith(("loss", "entropy")) or "params" in key}


@pytest.mark.parametrize("cls", [PPOLoss, ClipPPOLoss, KLPENPPOLoss])
@pytest.mark.parametrize(("agents", "group"), [((), ()), ((3,), ("agents",))])
def test_plain_ppo_is_right_and_wrap_changes_nothing(cls, agents, group):
    game = Game((3,), agents, group)
    found = results(wrap(game.loss(cls)), game.batch)
    assert_same(without_heads(found), results(game.loss(cls), game.batch))
    dist = game.actor().get_dist(game.batch.copy())
    ratio = sum((x - game.batch[key]) for key, x in dist.log_prob(game.batch).items(True, True)).exp()
    assert_close(found["entropy"], dist.entropy().mean())
    heads = {name: found[".".join(["composite_entropy", *group, f"{name}_entropy"])] for name in HEADS}
    assert_close(sum(heads.values()), dist.entropy().unsqueeze(-1))
    assert_close(heads["kind"][..., 0], dist._fixed["kind"].entropy())
    if cls is PPOLoss:
        assert_close(found["loss_objective"], -(ratio * game.batch[game.key("advantage")][..., 0]).mean())
    if cls is KLPENPPOLoss:
        assert_close(found["kl"][..., 0], kl_divergence(game.actor(seed=2).get_dist(game.batch.copy()), dist))


@pytest.mark.parametrize("cls", [ClipPPOLoss, KLPENPPOLoss, A2CLoss, ReinforceLoss])
@pytest.mark.parametrize(
    ("agents", "group"), [((), ()), ((3,), ()), ((3,), ("agents",)), ((1,), ("agents",))]
)
@pytest.mark.parametrize("change", ["none", "stray axes", "zeros", "nan", "turns", "unused"])
def test_agents_padding_and_stray_axes(cls, agents, group, change):
    game, flat = Game((3, 3), agents, group), Game()
    rows = (game.batch[group] if group else game.batch).to_dict()
    rows, batch = TensorDict(rows, (3, 3, *agents)), game.batch.clone()
    valid, loss = torch.ones(rows.shape, dtype=torch.bool), wrap(game.loss(cls))
    if change == "stray axes":
        for name in "kinds", "targets", *HEADS, "kind_log_prob":
            batch[game.key(name)] = batch[game.key(name)].unsqueeze(rows.ndim)
    elif change == "unused":
        batch[game.key("target")][rows["kind"] == 0], batch[game.key("power")][rows["kind"] < 2] = (
            -1,
            torch.nan,
        )
    elif change != "none":
        valid = torch.rand(rows.shape) < 0.6
        for x in batch.values(True, True) if change != "turns" else [batch[game.key(name)] for name in HEADS]:
            x[~valid] = torch.nan if change != "zeros" and x.is_floating_point() else 0
        batch[MASK if change != "turns" else "on_turn"] = valid
        wrap(loss, turn_key="on_turn" if change == "turns" else None)
    found, expected = losses(results(loss, batch)), losses(results(wrap(flat.loss(cls)), rows[valid]))
    if change == "turns":  # the critic learns from every row
        found, expected = (
            {key: x for key, x in side.items() if "critic" not in key and key != "loss_value"}
            for side in (found, expected)
        )
    assert_same(found, expected)


def test_a_factory_and_a_partial():
    game = Game()
    batch, expected = (
        game.batch.set(MASK, torch.arange(6) < 4),
        results(game.loss(), game.batch.exclude(MASK)[:4]),
    )
    batch["kind"][4:] = -1
    for cls in partial(MaskedComposite), lambda params, **options: MaskedComposite(params, **options):
        assert_same(without_heads(results(wrap(game.loss(distribution=cls)), batch)), expected)


@pytest.mark.filterwarnings("ignore:You are using a composite")
def test_summed_log_probs():
    expected = results(Game().loss(), Game().batch)
    with set_composite_lp_aggregate(True):
        game = Game()
        assert_same(results(wrap(game.loss()), game.batch), expected)
        assert_same(results(game.loss(), game.batch), expected)


def test_a_coefficient_for_each_heads_entropy():
    game = Game()
    loss = wrap(game.loss(entropy_coeff={"kind_entropy": 0.5, "target_entropy": 0.0, "power_entropy": 0.0}))
    params = game.actor()[0](game.batch.copy())["params", "kind"]
    assert_close(loss(game.batch)["loss_entropy"], -0.5 * MaskedCategorical(**params).entropy().mean())


def test_a_forbidden_action_is_an_error_only_where_it_is_used():
    game = Game()
    game.batch["kinds"].fill_(True), game.batch["targets"].copy_(torch.eye(3) == 0)
    game.batch.update({"kind": torch.tensor([0, 0, 0, 1, 2, 2]), "target": torch.zeros(6).long()})
    loss = wrap(game.loss())
    assert loss(game.batch)["loss_objective"].isfinite()
    assert check(game.batch, loss, on_policy=False).findings == ()
    game.batch["target"][3] = 1
    with pytest.raises(ShapeError, match=r"target is forbidden by its mask in 1 of 6 rows \(first: \[3\]\)"):
        loss(game.batch)
    (finding,) = check(game.batch, loss, on_policy=False).findings
    assert (finding.entry, finding.found) == ("target", "Forbidden by its mask in 1 of 6 rows (first: [3]).")


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(("agents", "group"), [((), ()), ((3,), ("agents",))])
def test_check_minds_nothing_in_unused_heads(is_wrapped, agents, group):
    game = Game((12,), agents, group)
    game.batch[game.key("targets")][..., 0, :] = False
    loss, kind = game.loss(), game.batch[game.key("kind")]
    loss.actor_network.load_state_dict(game.actor(seed=2).state_dict())
    game.batch[game.key("target")][kind == 0], game.batch[game.key("power")][kind < 2] = -1, torch.nan
    assert check(game.batch, wrap(loss) if is_wrapped else loss).findings == ()
    game.batch[game.key("power_log_prob")] -= 1
    assert [x.kind for x in check(game.batch, loss).findings] == ["log-prob"]


@since(0, 14, why="V-trace")
def test_vtrace_on_policy_is_td1():
    game, steps = Game((4, 22)), rollout()
    batch = game.batch.update(steps.select("next", "collector", "step_count", strict=False))
    batch["next", "observation"] = batch["observation"].roll(-1, 1)
    options = {
        "gamma": 0.9,
        "value_network": TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"]),
    }
    estimator = wrap(VTrace(actor_network=game.actor(seed=2), **options))
    assert_close(
        estimator(batch.clone())["value_target"], wrap(TD1Estimator(**options))(batch)["value_target"]
    )


def test_a_users_loss():
    def function(loss, batch):
        dist = loss.policy.get_dist(batch)
        return valid_mean(sum(dist.log_prob(batch).values()) + dist.entropy(), batch)

    game = Game()
    loss = Own(function, policy=game.actor())
    expected = with_gradients(loss, game.batch[:4])
    for x in game.batch.values(True, True):
        x[4:] = torch.nan if x.is_floating_point() else 0
    wrap(loss, LossSpec(policy="policy", action=HEADS))
    assert_close(with_gradients(loss, game.batch.set(MASK, torch.arange(6) < 4)), expected)


def test_it_cannot_be_one_head_among_others():
    game = Game()
    more = TensorDictSequential(TensorDictModule(nn.Linear(3, 2), ["observation"], ["logits"]))
    last = ProbabilisticTensorDictModule(
        ["logits"], ["other"], distribution_class=Categorical, return_log_prob=True
    )
    actor = ProbabilisticTensorDictSequential(*game.actor(), more, last, return_composite=True)
    with torch.no_grad():
        batch = actor(game.batch)
    with pytest.raises(ShapeError, match="Make them all heads"):
        wrap(ClipPPOLoss(actor))(batch)


@slow_on_every_version
@pytest.mark.parametrize("padded", [False, True])
def test_the_step_compiles_as_one_graph(padded):
    game = Game()
    loss, batch = wrap(game.loss()), game.batch.update({MASK: torch.arange(6) < 4} if padded else {})
    assert_close(torch.compile(loss, fullgraph=True, backend="eager")(batch).to_dict(), loss(batch).to_dict())


@since(0, 15, why="log-probs that are stored only under log_prob_keys")
def test_heads_inside_a_groups_action_with_log_probs_beside_it():
    game = Game((5,), (2,), ("agents",))
    on_turn = torch.rand(5, 2) < 0.6
    expected = results(wrap(game.loss(), turn_key="on"), game.batch.set(("agents", "on"), on_turn))
    usual = game.loss()
    actions = {head: ("agents", "action", head) for head in HEADS}
    actor = ProbabilisticActor(
        usual.actor_network[0],
        [("agents", "params")],
        list(actions.values()),
        distribution_class=MaskedComposite,
        distribution_kwargs=OPTIONS | {"name_map": actions},
        return_log_prob=True,
        log_prob_keys=[("agents", f"{head}_log_prob") for head in HEADS],
    )
    loss = wrap(ClipPPOLoss(actor, usual.critic_network), turn_key="on")
    loss.set_keys(**{name: game.key(name) for name in ("advantage", "value_target", "value")})
    for head, key in actions.items():
        game.batch[key] = game.batch.pop(("agents", head))
    assert_same({key.replace(".action.", "."): x for key, x in results(loss, game.batch).items()}, expected)
    assert ("agents", "on") in loss.in_keys
    assert set(actor(game.batch.copy())["agents", "action"].keys()) == set(HEADS)


@pytest.mark.parametrize(
    ("absent", "error", "message"),
    [
        ("power", ShapeError, "has no tensor power"),
        ("power_log_prob", KeyError, r"has no 'power_log_prob'\. Collect"),
        ("targets", ShapeError, "mask of the head target is None"),
    ],
)
def test_a_missing_entry_is_blamed_and_no_other(absent, error, message):
    game = Game()
    with pytest.raises(error, match=message):
        wrap(game.loss())(game.batch.exclude(absent))
