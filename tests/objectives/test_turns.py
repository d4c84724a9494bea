"""Turn-based games: `turn_key`, in the transform and in the loss, and stored lists of legal actions."""

import copy
import pickle
from math import inf, nan

import pytest
import torch
import torchrl.objectives
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo.classic import tictactoe_v3
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, OpenSpielEnv, PettingZooWrapper, SerialEnv, check_env_specs
from torchrl.modules import ProbabilisticActor
from torchrl.objectives.value import GAE, VTrace

import torchrl_shapes
from torchrl_shapes import MaskedCategorical, MaskedLinear, ReadActionMask, ShapeError, check, wrap
from torchrl_shapes._versions import VERSION
from torchrl_shapes.demo import COLLECTOR_OPTIONS

from ..strategies import seeds
from ..versions import since, slow_on_every_version
from .cases import LOSSES, POLICY_LOSSES, Case
from .test_estimators import LAYOUTS
from .test_layouts import spoil

MASK = ("collector", "mask")
CRITICS = ("loss_critic", "loss_value", "explained_variance", "value_clip_fraction")


def terms(loss, batch):
    """Each output, with the gradients of those that have any."""
    torch.manual_seed(0)
    parameters = [p for p in loss.parameters() if p.requires_grad]
    return {
        name: (x, *torch.autograd.grad(x.sum(), parameters, retain_graph=True, materialize_grads=True))
        if x.requires_grad
        else x
        for name, x in loss(batch.copy()).items()
    }


def test_players_who_take_turns_are_normalised_together_with_no_warning(recwarn):
    case = Case("ClipPPO", (6,), (2,), nested=True)
    batch = case.batch.set(case.key("on_turn"), torch.eye(2, dtype=torch.bool).repeat(3, 1))
    wrap(case.loss(normalize_advantage=True), turn_key="on_turn")(batch)
    assert not [x for x in recwarn if "across agents" in str(x.message)]
    with pytest.warns(UserWarning, match="across agents"):
        wrap(case.loss(normalize_advantage=True))(batch)


@pytest.mark.filterwarnings("ignore:Advantages are normalised across agents")  # in the losses to compare with
@given(
    seeds,
    st.sampled_from([name for name in LOSSES if name in POLICY_LOSSES]),
    st.sampled_from([(6,), (2, 2)]),
    st.sampled_from(["mean", "sum", "none"]),
    st.tuples(st.booleans(), st.booleans()),
)
def test_the_policy_counts_on_turn_and_the_critic_everywhere(seed, name, shape, reduction, flags):
    case, is_padded = Case(name, shape, (2,), nested=flags[0], seed=seed), flags[1]
    options = {"reduction": reduction} | ({"normalize_advantage": True} if "PPO" in name else {})
    valid, turn = (
        torch.rand(*shape, 1).expand(*shape, 2) < (0.7 if is_padded else 1),
        torch.rand(*shape, 2) < 0.5,
    )
    every, on_turn = (
        terms(wrap(case.loss(**options)), case.batch.set(MASK, x)) for x in (valid, valid & turn)
    )

    batch = (
        spoil(case.batch, valid, nan, -1).set(MASK, valid).set(case.key("on_turn"), turn.unsqueeze(-1).char())
    )
    batch[case.key("action")][~turn], batch[case.key("action_log_prob")][~turn] = 99, -inf
    found = terms(wrap(case.loss(**options), turn_key="on_turn"), batch)
    if VERSION < (0, 13):  # it is logged as one number for all players
        every.pop("ESS", None), found.pop("ESS", None)
    if "ESS" in found:  # a player with no row gets the others' mean, not 0
        share = on_turn["ESS"]
        on_turn["ESS"] = torch.where(share > 0, share, share.sum() / (share > 0).sum().clamp_min(1))
    assert_close(found, {key: (every if key in CRITICS else on_turn)[key] for key in every})


@slow_on_every_version
@since(0, 14, why="a PPO loss that compiles as one graph")
def test_it_pickles_compiles_and_serves_subclasses():
    class Passing(torchrl_shapes.ClipPPOLoss):
        def forward(self, tensordict):
            return super().forward(tensordict)

    class Own(torchrl.objectives.ClipPPOLoss):
        def forward(self, tensordict):
            return tensordict["advantage"].mean()

    case = Case("ClipPPO", (4,), (2,))
    batch, loss = case.batch.set("turn", torch.eye(2).repeat(2, 1).bool()), wrap(case.loss(), turn_key="turn")
    expected = loss(batch).to_dict()
    torch.manual_seed(1)
    networks = case.actor({}), case.net(1, "state_value", {})
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for other in pickle.loads(pickle.dumps(loss)), compiled, wrap(Passing(*networks), turn_key="turn"):
        assert_close(other(batch).to_dict(), expected)
    with pytest.raises(ShapeError, match="never calls"):
        wrap(Own(*networks), turn_key="turn")(batch)


def test_an_actor_that_builds_its_own_distribution():
    class Own(ProbabilisticActor):
        def get_dist(self, data):
            return MaskedCategorical(self[0](data)["logits"], mask=data["action_mask"])

    case = Case("ClipPPO", (8,), (2,))
    batch, loss = case.batch.set("turn", torch.eye(2).repeat(4, 1).bool()), case.loss()
    batch["action_mask"][~batch["turn"]] = torch.tensor([False, True, True, True])
    expected = terms(wrap(case.loss(), turn_key="turn"), batch)
    loss.actor_network.__class__ = Own
    assert_close(terms(wrap(loss, turn_key="turn"), batch), expected)


def test_a_wrong_turn_key():
    case = Case("ClipPPO")
    with pytest.raises(ShapeError, match=r"turn_key names 'trun'.*Nearest names: turn"):
        wrap(case.loss(), turn_key="trun")(case.batch.set("turn", torch.ones(6)))
    with pytest.raises(ShapeError, match="holds 2"):
        wrap(case.loss(), turn_key="turn")(case.batch.set("turn", torch.full((6,), 2)))
    with pytest.raises(ShapeError, match="loss_mask_key = 'turn'"):
        wrap(Case("DQN").loss(), turn_key="turn")
    players = Case("ClipPPO", (4,), (2,))
    with pytest.raises(ShapeError, match="no flag for each player"):
        wrap(players.loss(), turn_key="player")(players.batch.set("player", torch.arange(4) % 2))
    with pytest.raises(TypeError, match="Give them to the loss"):
        wrap(GAE(gamma=1, lmbda=1, value_network=None), turn_key="turn")


def game_in_turns(nested):
    """A batch whose waiting players hold nonsense, and the same with a ratio of 1 for them."""
    case = Case("A2C", (3, 7), (2,), nested=nested)
    loss, turn = case.loss(), torch.rand(3, 7, 2) < 0.5
    action, log_prob = case.key("action"), case.key("action_log_prob")
    batch = case.batch.exclude(case.key("advantage"), case.key("value_target"))
    batch.update(
        {case.key("on_turn"): turn, ("collector", "traj_ids"): torch.arange(3)[:, None].expand(3, 7)}
    )
    seen = torch.randn(3, 8, 2, 3)
    batch[case.key("observation")], batch["next"][case.key("observation")] = seen[:, :-1], seen[:, 1:]
    for flag in "done", "terminated":
        batch["next"][case.key(flag)] = torch.zeros(3, 7, 2, 1, dtype=torch.bool)
    on_policy, spoiled = batch.clone(), batch.clone()
    with torch.no_grad():
        own = loss.actor_network.get_dist(batch.copy()).log_prob(batch[action])
    on_policy[log_prob] = torch.where(turn, batch[log_prob], own)
    spoiled[action][~turn], spoiled[log_prob][~turn] = -1, nan
    return case, spoiled, on_policy


def v_trace_of(case):
    loss = case.loss()
    estimator = VTrace(gamma=0.9, actor_network=loss.actor_network, value_network=loss.critic_network)
    names = {name: name for name in ("advantage", "value_target", "reward", "done", "terminated")}
    names |= {"value": "state_value", "sample_log_prob": "action_log_prob"}
    estimator.set_keys(**{name: case.key(key) for name, key in names.items()})
    return estimator


@since(0, 14, why="V-trace")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("nested", [False, True])
def test_v_trace_gives_a_waiting_player_a_weight_of_one(nested, layout):
    case, spoiled, on_policy = game_in_turns(nested)
    estimator, arrange = wrap(v_trace_of(case), turn_key="on_turn"), LAYOUTS[layout]
    expected = arrange(wrap(v_trace_of(case))(on_policy))
    assert case.key("on_turn") in estimator.in_keys
    for each in estimator, pickle.loads(pickle.dumps(estimator)):
        found = each(arrange(spoiled.clone()))
        for name in "advantage", "value_target":
            assert_close(found[case.key(name)], expected[case.key(name)])


@since(0, 14, why="V-trace")
def test_the_v_trace_of_a_loss_gets_its_turn_key():
    case, spoiled, on_policy = game_in_turns(nested=True)
    loss = wrap(case.loss(), turn_key="on_turn")
    loss.make_value_estimator(torchrl.objectives.ValueEstimators.VTrace, gamma=0.9)
    assert_close(terms(loss, spoiled), terms(loss, wrap(v_trace_of(case))(on_policy)))


def test_a_temperature_from_the_batch():
    case, valid = Case("ClipPPO", (3,), (3,)), torch.arange(3) < 2
    heat = torch.rand(3, 1) + 0.5
    keys = {"logits": "logits", "mask": "action_mask"}
    net, critic = case.net(4, "logits", {}), case.net(1, "state_value", {})
    divide = TensorDictModule(lambda x, heat: x / heat.unsqueeze(-1), ["logits", "heat"], ["logits"])
    actors = [
        ProbabilisticActor(module, in_keys, distribution_class=MaskedCategorical, return_log_prob=True)
        for module, in_keys in (
            (net, keys | {"temperature": "heat"}),
            (TensorDictSequential(net, divide), keys),
        )
    ]
    found, expected = (
        terms(torchrl_shapes.ClipPPOLoss(actor, critic), batch)["loss_objective"]
        for actor, batch in zip(
            actors,
            (
                spoil(case.batch.copy().set("heat", heat), valid, nan, -1).set(MASK, valid),
                case.batch.set("heat", heat)[:2],
            ),
            strict=True,
        )
    )
    assert_close(found, expected)


def test_greedy_rows_are_refused_until_they_are_left_out():
    case, heat = Case("A2C", (2,), (2,)), torch.tensor([1.0, 0])
    keys = {"logits": "logits", "mask": "action_mask", "temperature": "heat"}
    actor = ProbabilisticActor(case.net(4, "logits", {}), keys, distribution_class=MaskedCategorical)
    loss = wrap(torchrl.objectives.A2CLoss(actor, case.net(1, "state_value", {})), turn_key="turn")
    batch = case.batch.update({"heat": heat, "turn": torch.eye(2).bool()})
    with pytest.raises(ShapeError, match=r"temperature is 0.*turn_key"):
        loss(batch)
    batch["turn"] &= heat.unsqueeze(-1) > 0
    assert_close(loss(batch)["loss_objective"], loss(batch[:1])["loss_objective"])


def open_spiel(game="tic_tac_toe", **options):
    return OpenSpielEnv(game, categorical_actions=True).append_transform(ReadActionMask(**options))


def petting_zoo(**options):
    groups = {"agents": ["player_1", "player_2"]}
    env = PettingZooWrapper(tictactoe_v3.env(), group_map=groups, use_mask=True, categorical_actions=True)
    return env.append_transform(ReadActionMask(**options))


@pytest.mark.parametrize("max_legal", [None, 9])
@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("make", [open_spiel, petting_zoo])
def test_the_transform_writes_turns_and_lists(make, is_batched, max_legal):
    options = {"turn_key": ("agents", "on_turn"), "max_legal": max_legal}
    env = make(**options)
    if is_batched:
        env = SerialEnv(2, lambda: make(**options)).append_transform(ReadActionMask(**options))
    check_env_specs(env)
    steps = env.rollout(25, break_when_any_done=False)
    agents, first = steps["agents"], steps[..., :5]["agents"]
    assert first["on_turn"].eq(torch.eye(2).repeat(3, 1)[:5]).all() and agents["on_turn"].sum(-1).eq(1).all()
    assert ("action_mask" in agents, "legal_actions" in agents) == (not max_legal, bool(max_legal))
    legal = (
        {"indices": agents["legal_actions"], "padding_value": -1}
        if max_legal
        else {"mask": agents["action_mask"]}
    )
    dist = MaskedCategorical(torch.zeros(*agents.shape, 9), **legal)
    assert dist.log_prob(agents["action"])[agents["on_turn"]].isfinite().all()
    choices = dist.entropy().exp()[..., :5, :][first["on_turn"]].reshape(-1, 5)
    assert_close(choices, torch.arange(9.0, 4, -1).expand_as(choices))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: open_spiel(max_legal=8), "9 legal actions, but max_legal is 8"),
        (lambda: open_spiel(max_legal=0), "from 1 up"),
        (lambda: open_spiel(turn_key=("players", "turn")), "Pass only its name"),
        (lambda: GymEnv("Taxi-v4").append_transform(ReadActionMask(turn_key="turn")), "whose turn"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ShapeError, match=message):
        make().reset()


def key(name):
    return ("agents", name)


def ppo(actor, critic, lmbda=0.8, **options):
    names = {name: key(name) for name in ("reward", "advantage", "value_target")} | {
        "value": key("state_value")
    }
    gae = wrap(GAE(gamma=1, lmbda=lmbda, value_network=critic))
    gae.set_keys(**names)
    loss = torchrl.objectives.ClipPPOLoss(actor, critic, loss_critic_type="l2", reduction="sum")
    loss.set_keys(action=key("action"), sample_log_prob=key("action_log_prob"), **names)
    return wrap(loss, **options), gae


def actor_of(module, legal="mask", name="action_mask", **kwargs):
    return ProbabilisticActor(
        module,
        {"logits": key("logits"), legal: key(name)},
        [key("action")],
        distribution_class=MaskedCategorical,
        distribution_kwargs=kwargs,
        return_log_prob=True,
    )


def test_values_reach_the_monte_carlo_return_and_check_reports_a_loss_mask():
    """Random play, with a table of values by player and move number. Each step is an exact fit."""
    torch.manual_seed(0)
    uniform = TensorDictModule(lambda mask: mask.float(), [key("action_mask")], [key("logits")])
    env, actor = open_spiel(turn_key="on_turn"), actor_of(uniform)
    batch = next(iter(Collector(env, actor, frames_per_batch=1500, **COLLECTOR_OPTIONS)))
    batch = batch[: batch["next", "done"][:, 0].nonzero().max() + 1]
    for part in batch, batch["next"]:
        part[key("cell")] = 2 * part[key("observation")][..., 1:, :, :].sum(
            (-1, -2, -3)
        ).long() + torch.arange(2)
    outcome = batch["next", "agents", "reward"][:, 0].sum() / batch["next", "done"].sum()

    def start_value(**options):
        table = nn.Embedding.from_pretrained(torch.zeros(20, 1), freeze=False)
        loss, gae = ppo(
            copy.deepcopy(actor), TensorDictModule(table, [key("cell")], [key("state_value")]), **options
        )
        loss.loss_mask_key = "auto" if options else key("on_turn")
        visits = batch[key("cell")].flatten().bincount(minlength=20).clamp_min(1).unsqueeze(-1)
        for _ in range(12):
            (grad,) = torch.autograd.grad(loss(gae(batch))["loss_critic"], table.weight)
            table.weight.data -= grad / (2 * visits)
        reports = [check(x, loss, env) for x in (batch, batch.exclude(("next", *key("on_turn"))))]
        return table.weight[0], [[x.fix for x in report.findings if x.failure] for report in reports]

    value, fixes = start_value(turn_key="on_turn")
    assert_close(value, outcome.reshape(1), atol=1e-3, rtol=0)
    assert fixes == [[], []]
    value, fixes = start_value()
    assert value < 0.8 * outcome
    assert [["turn_key=('agents', 'on_turn')" in fix for fix in each] for each in fixes] == [[True], [True]]


def test_a_chess_step_fits_in_25_kilobytes_and_trains():
    env = open_spiel("chess", turn_key="on_turn", max_legal=218)
    layer = MaskedLinear(8, env.full_action_spec[key("action")].n)
    trunk = nn.Sequential(nn.Flatten(-3), nn.Linear(1280, 8))
    net = TensorDictSequential(
        TensorDictModule(trunk, [key("observation")], [key("hidden")]),
        TensorDictModule(
            layer,
            {key("hidden"): "hidden", key("legal_actions"): "indices"},
            [key("logits")],
            out_to_in_map=False,
        ),
    )
    actor = actor_of(net, "indices", "legal_actions", padding_value=-1)
    acting = TensorDictSequential(actor, selected_out_keys=[key("action"), key("action_log_prob")])
    batch = next(iter(Collector(env, acting, frames_per_batch=16, **COLLECTOR_OPTIONS)))
    assert sum(x.nbytes for x in batch.values(True, True)) / 16 < 25_000
    critic = nn.Sequential(nn.Flatten(-3), nn.Linear(1280, 1))
    loss, gae = ppo(
        actor, TensorDictModule(critic, [key("observation")], [key("state_value")]), turn_key="on_turn"
    )
    assert check(gae(batch), loss, env).ok
    out = loss(batch)
    assert_close(out.get("max_ratio", out["kl_approx"].exp()), torch.tensor(1.0))
    assert out["entropy"] > 2.5  # about twenty moves, which the player off turn would halve
    assert torch.autograd.grad(out["loss_objective"], layer.weight)[0].any()
