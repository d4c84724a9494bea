"""A wrapped loss on any layout equals TorchRL on the clean one."""

from math import inf, nan

import pytest
import torch
import torchrl.modules
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchrl_shapes
from torchrl_shapes import ShapeError, ShapeWarning, wrap
from torchrl_shapes._versions import VERSION, PopArtValueNorm

from ..strategies import batches, restrided, seeds
from ..versions import since, slow_on_every_version
from .cases import LOSSES, POLICY_LOSSES, VALUE_LOSSES, Case, assert_same, results

pytestmark = pytest.mark.filterwarnings(
    "ignore:You requested advantage normalization", "ignore:Advantages are normalised across agents"
)
every_loss = pytest.mark.parametrize("name", LOSSES)
quick = settings(max_examples=settings().max_examples // 3)


@st.composite
def cases(draw, name):
    agents = draw(st.sampled_from([(3,), (1,), (2,)] + [(), ()] * (name not in ("MAPPO", "IPPO"))))
    batch = draw(batches(1, 2).filter(lambda shape: max(shape) > 1))
    nested = agents == (1,) or (bool(agents) and draw(st.booleans()))
    return Case(
        name, batch, agents, draw(st.sampled_from([3, 2, 4])), nested, draw(st.booleans()), draw(seeds)
    )


def options(name, data):
    kwargs = {"reduction": data.draw(st.sampled_from(["mean", "sum", "none"]))}
    if name in POLICY_LOSSES and data.draw(st.booleans()):
        kwargs |= {"clip_value": 0.3, "functional": False}
    if name in ("PPO", "ClipPPO", "KLPEN"):
        kwargs["normalize_advantage"] = data.draw(st.booleans())
    if name == "DQN":
        kwargs["double_dqn"] = data.draw(st.booleans())
    if name in ("SAC", "IQL"):
        kwargs["scalar_output_mode"] = "exclude"
    return kwargs


def torchrls(case, **kwargs):
    found = results(case.reference(**kwargs), case.batch)
    if "ESS" in found and VERSION < (0, 13) and case.shape[0] == 1:
        # It squeezes the first axis away, and reports a share above 1. One sample is all of its row.
        share = torch.ones(case.shape[1:] + case.agents).squeeze()
        found["ESS"] = {"mean": share.mean(), "sum": share.sum(), "none": share}[kwargs["reduction"]]
    return found


@slow_on_every_version
@every_loss
@quick
@given(st.data())
def test_every_output_on_a_clean_batch_is_torchrls(name, data):
    case, kwargs = data.draw(cases(name)), options(name, data)
    assert_same(results(wrap(case.loss(**kwargs)), case.batch), torchrls(case, **kwargs))


@slow_on_every_version
@every_loss
@quick
@given(st.data())
def test_size_one_axes_change_nothing(name, data):
    case, kwargs = data.draw(cases(name)), options(name, data)
    fixed = case.agents if case.group else ()  # a nested TensorDict keeps its own batch dims

    def layout(rest):
        return fixed + data.draw(restrided(rest[len(fixed) :]))

    batch = case.batch.copy()
    for key, tensor in case.batch.items(True, True):
        if "observation" not in key:
            batch[key] = tensor.reshape(case.shape + layout(tensor.shape[len(case.shape) :]))
    widths = {"logits": case.n, "action_value": case.n, "state_action_value": case.n, "state_value": 1}
    layouts = {key: layout((*case.agents, width)) for key, width in widths.items()}
    distributions = data.draw(st.sampled_from([torchrl.modules, torchrl_shapes]))
    before = batch.clone()
    found = results(wrap(case.loss(layouts, distributions, **kwargs)), batch)
    assert_same(found, torchrls(case, **kwargs), squeeze=not case.group)
    assert_close(batch.to_dict(), before.to_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", [name for name in LOSSES if name not in ("MAPPO", "IPPO")])
@pytest.mark.parametrize(("size", "n"), [(1, 1), (1, 3), (3, 1), (3, 3)])
def test_equal_sizes_on_every_axis(name, size, n):
    """The reference has the same rows, flat and repeated, so that none of its sizes can pass for another."""
    case = Case(name, (size, size), (size,), n)
    rows = case.batch.copy()
    rows.batch_size = (size,) * 3
    found = results(wrap(case.loss()), case.batch)
    expected = results(case.reference(), torch.cat([rows.reshape(-1)] * 7))
    keys = [key for key in expected if key.startswith("loss") or key.endswith("weight")]
    assert_same(*({key: side[key] for key in keys} for side in (found, expected)))


def contract_case():
    case = Case("ClipPPO", (12,))
    batch = case.batch.copy()
    for key in ("action", "action_log_prob", "action_mask"):
        batch[key] = batch[key].unsqueeze(1)
    return case, batch


@pytest.mark.parametrize("distributions", [torchrl.modules, torchrl_shapes])
def test_the_contracts_batch_wrapped(distributions):
    case, batch = contract_case()
    assert_same(results(wrap(case.loss(None, distributions)), batch), results(case.loss(), case.batch))


@since(0, 14, why="before, it is an error")
def test_the_contracts_batch_with_only_our_distribution():
    case, batch = contract_case()
    with pytest.warns(ShapeWarning):
        found = results(case.loss(None, torchrl_shapes), batch)
    assert_same(found, results(case.loss(), case.batch), squeeze=True)


@every_loss
@pytest.mark.parametrize("nested", [False, True])
def test_team_wide_entries_are_shared_over_agents(name, nested):
    case = Case(name, (3,), (3,), n=3, nested=nested)
    team, expanded, loss = case.batch.copy(), case.batch.copy(), wrap(case.loss())
    shared = (
        {"advantage": (), "value_target": ()}
        if name in POLICY_LOSSES
        else dict.fromkeys(["reward", "done", "terminated"], ("next",))
    )
    for key, prefix in shared.items():
        tensor = team.pop((*prefix, case.key(key)))
        team[(*prefix, key)], expanded[(*prefix, case.key(key))] = (
            tensor[:, 0],
            tensor[:, :1].expand_as(tensor),
        )
        loss.set_keys(**{key: key})
    assert_same(results(loss, team), results(case.reference(), expanded))


@since(0, 14, why="plain TorchRL is the reference here")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_team_wide_critic_gives_torchrls_numbers(reduction):
    case = Case("ClipPPO", (5,), (3,))
    batch = case.batch.update({key: case.batch[key][:, 0] for key in ("advantage", "value_target")})
    losses = [case.loss(reduction=reduction, normalize_advantage=True, functional=False) for _ in range(2)]
    for loss in losses:
        loss.critic_network.module.register_forward_hook(lambda module, args, value: value.mean(1))
    assert_same(results(wrap(losses[0]), batch), results(losses[1], batch))


def spoil(batch, valid, junk, integers):
    def fill(tensor):
        rows = valid.reshape(valid.shape + (1,) * (tensor.ndim - valid.ndim))
        if tensor.dtype == torch.bool:
            return tensor & rows
        return torch.where(rows, tensor, junk if tensor.is_floating_point() else integers)

    return batch.apply(fill)


@slow_on_every_version
@every_loss
@quick
@given(
    st.data(), st.sampled_from([nan, inf, -inf, 1e30, 7.0]), st.sampled_from([("collector", "mask"), "alive"])
)
def test_excluded_rows_change_nothing(name, data, junk, key):
    agents = (2,) * (name in ("MAPPO", "IPPO") or data.draw(st.booleans()))
    case = Case(name, (8,), agents, is_one_hot=data.draw(st.booleans()), seed=data.draw(seeds))
    kwargs = options(name, data) | {"reduction": data.draw(st.sampled_from(["mean", "sum"]))}
    valid = torch.randperm(8) < data.draw(st.integers(2, 7))
    batch = spoil(case.batch, valid, junk, -100).set(key, valid.reshape(8, *data.draw(restrided(()))))
    losses = wrap(case.loss(**kwargs)), case.reference(**kwargs)
    if name == "MAPPO":
        losses[0].value_norm, losses[1].value_norm = PopArtValueNorm(), PopArtValueNorm()
    if key == "alive":
        losses[0].loss_mask_key = key
    found, expected = results(losses[0], batch), results(losses[1], case.batch[valid])
    for per_row in {"priority", "kl"} & found.keys():
        assert not found[per_row][~valid].any()
        found[per_row] = found[per_row][valid]
    if (
        name == "CQL"
    ):  # TorchRL's mean over masked Q-values overflows, at a point that depends on the row count
        del found["pred_value"], expected["pred_value"]
    assert_same(found, expected)


@pytest.mark.parametrize("junk", [nan, inf, -inf, 1e30, 1e300])
@pytest.mark.parametrize("name", ["ClipPPO", "DQN"])
def test_excluded_rows_change_nothing_in_float64(name, junk):
    case, valid = Case(name, (8,)), torch.arange(8) < 5
    batch = case.batch.apply(lambda x: x.double() if x.is_floating_point() else x)
    batch["observation"][0, 0] = 2e6
    found = results(
        wrap(case.loss().double()), spoil(batch, valid, junk, -100).set(("collector", "mask"), valid)
    )
    expected = results(case.reference().double(), batch[valid])
    found.pop("priority", None), expected.pop("priority", None)
    assert_same(found, expected)


@pytest.mark.parametrize("name", [name for name in LOSSES if name not in ("MAPPO", "IPPO")])
def test_dead_agents_change_nothing(name):
    case, flat = Case(name, (4,), (3,)), Case(name, (7,))
    alive = (torch.randperm(12) < 7).reshape(4, 3)
    loss = wrap(case.loss())
    loss.loss_mask_key = "alive"
    found = results(loss, spoil(case.batch, alive, nan, -1).set("alive", alive))
    expected = results(flat.reference(), case.batch.apply(lambda x: x[alive], batch_size=[7]))
    per_agent = {"priority", "kl", "ESS", "explained_variance", "td_error", "pred_value"}
    assert_same(*({key: side[key] for key in side.keys() - per_agent} for side in (found, expected)))


@every_loss
def test_no_valid_row_gives_zero(name):
    case, valid = Case(name, (4,), (2,)), torch.zeros(4, dtype=torch.bool)
    loss = wrap(case.loss())
    buffers = {key: value.clone() for key, value in loss.named_buffers()}
    found = results(loss, spoil(case.batch, valid, nan, -1).set(("collector", "mask"), valid))
    assert_close({key: found.pop(key) for key in buffers}, buffers)
    assert not [key for key, value in found.items() if value.any() and key != "alpha"]


@every_loss
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_a_forbidden_stored_action_is_an_error(name, is_one_hot):
    case = Case(name, agents=(2,), is_one_hot=is_one_hot)
    action = case.batch["action"][4, 1]
    case.batch["action_mask"][4, 1] = torch.arange(4) != (action.argmax() if is_one_hot else action)
    with pytest.raises(
        ShapeError, match=r"action is forbidden by its mask in 1 of 12 rows \(first: \[\(4, 1\)\]\)"
    ):
        wrap(case.loss())(case.batch)


@every_loss
@pytest.mark.parametrize("rows", [4, 6])
def test_the_wrong_action_encoding_is_an_error(name, rows):
    cases = Case(name, (rows,)), Case(name, (rows,), is_one_hot=True)
    for case, other, message in (
        (*cases, "MaskedOneHotCategorical"),
        (*cases[::-1], "use MaskedCategorical"),
    ):
        with pytest.raises(ShapeError, match=message):
            wrap(case.loss())(other.batch)


@every_loss
def test_an_action_out_of_range_is_an_error(name):
    case = Case(name, agents=(2,))
    case.batch["action"][2, 1] = -1
    with pytest.raises(ShapeError, match=r"holds -1.*from 0 to 3.*\(2, 1\)"):
        wrap(case.loss())(case.batch)


@pytest.mark.parametrize("key", ["advantage", "value_target", "action_log_prob", "action_mask"])
def test_an_outer_product_in_the_batch_is_an_error(key):
    case = Case("ClipPPO")
    case.batch[key] = case.batch[key].unsqueeze(1).repeat_interleave(6, 1)
    with pytest.raises(ShapeError, match=rf"{key} \[6, 6.* does not fit \[6"):
        wrap(case.loss())(case.batch)


@pytest.mark.parametrize("name", [name for name in LOSSES if name in POLICY_LOSSES])
def test_an_action_under_another_key_is_blamed_and_not_its_log_prob(name):
    case = Case(name, agents=(2,))
    loss, expected = wrap(case.loss()), results(wrap(case.loss()), case.batch)
    batch = case.batch.rename_key_("action", "played")
    with pytest.raises(ShapeError, match=r"has no tensor action\..*set_keys\(action="):
        loss(batch)
    loss.set_keys(action="played")
    assert_same(results(loss, batch), expected)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_huge_clip_epsilon_clips_nothing(backend):
    case = Case("ClipPPO", (16,))
    with torchrl_shapes.use_backend(backend):
        found = results(wrap(case.loss(clip_epsilon=1e3)), case.batch)
    expected = results(Case("PPO", (16,)).reference(), case.batch)
    assert found["clip_fraction"] == 0
    assert_same({key: found[key] for key in expected}, expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("exclude", [(), (-2,)])
@pytest.mark.parametrize("setting", ["loss_mask_key", "turn_key"])
@pytest.mark.parametrize("share", [1, 0.5])
def test_a_teams_number_counts_once_for_each_step_with_a_valid_agent(reduction, exclude, setting, share):
    case, alive = Case("ClipPPO", (9,), (3,)), torch.rand(9, 3) < share
    alive[0] = share == 1
    team = {key: torch.randn(9, 1) for key in ("advantage", "value_target")} | {"state": torch.randn(9, 3)}
    batch = case.batch.exclude("state_value").update(team).set("alive", alive)
    critic = torchrl.modules.ValueOperator(torch.nn.Linear(3, 1), in_keys=["state"])
    options = {"normalize_advantage_exclude_dims": exclude, "reduction": reduction, "clip_epsilon": 1e3}
    loss = torchrl_shapes.ClipPPOLoss(case.actor({}), critic, normalize_advantage=True, **options)
    if setting == "turn_key":
        wrap(loss, turn_key="alive")
    else:
        loss.loss_mask_key = "alive"
    out, steps, reduce = loss(batch), alive.any(1), getattr(torch, reduction)
    advantage = (team["advantage"] - team["advantage"][steps].mean()) / team["advantage"][steps].std()
    ratio = (
        loss.actor_network.get_dist(batch.copy()).log_prob(batch["action"]) - batch["action_log_prob"]
    ).exp()
    assert_close(out["loss_objective"], -reduce((ratio * advantage)[alive]))
    errors = torch.nn.functional.smooth_l1_loss(
        critic.module(team["state"]), team["value_target"], reduction="none"
    )
    assert_close(out["loss_critic"], reduce(errors if setting == "turn_key" else errors[steps]))


@pytest.mark.parametrize("name", ["PPO", "ClipPPO", "KLPEN"])
def test_an_empty_batch_has_a_loss_of_zero(name):
    case = Case(name)
    loss = wrap(case.loss())
    out = loss(case.batch.set(("collector", "mask"), torch.ones(6, dtype=torch.bool))[:0])
    assert name != "KLPEN" or loss.beta == case.loss().beta
    assert [out[key].item() for key in ("loss_objective", "loss_entropy", "loss_critic")] == [0, 0, 0]


def test_batch_dims_settle_a_mask_that_is_ambiguous_alone():
    case = Case("ClipPPO", (5,), (5,))
    mask = torch.ones(5, 4, dtype=torch.bool).index_put(
        (torch.arange(5), torch.arange(5) % 3 + 1), torch.tensor(False)
    )
    case.batch["action"].zero_()
    expected = results(case.loss(), case.batch.copy().set("action_mask", mask.unsqueeze(1).expand(5, 5, 4)))
    assert_same(results(wrap(case.loss()), case.batch.set("action_mask", mask)), expected)


@pytest.mark.parametrize("name", VALUE_LOSSES)
def test_priority_weights_and_int8_masks(name):
    case = Case(name)
    case.batch["priority_weight"] = torch.rand(6)
    batch = case.batch.apply(lambda x: x.char() if x.dtype == torch.bool else x)
    batch["priority_weight"] = batch["priority_weight"].reshape(6, 1, 1)
    assert_same(results(wrap(case.loss()), batch), results(case.reference(), case.batch))


@pytest.mark.parametrize("name", ["DQN", "CQL", "SAC"])
def test_a_next_state_with_no_legal_action_is_worth_zero(name):
    case = Case(name)
    batch = case.batch.clone()
    batch["next", "action_mask"].fill_(False)
    case.batch["next", "terminated"].fill_(True)
    assert_same(results(wrap(case.loss()), batch), results(case.reference(), case.batch))


def test_linear_memory_on_200_000_rows():
    case = Case("ClipPPO", (200_000,))
    batch = case.batch.copy().update(
        {key: case.batch[key].unsqueeze(1) for key in ("action_mask", "action_log_prob")}
    )
    assert_same(results(wrap(case.loss()), batch), results(case.loss(), case.batch))
