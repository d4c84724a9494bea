"""Wrapped GRPO, DAPO and CISPO."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrl.modules import LLMMaskedCategorical
from torchrl.objectives.llm import DAPO, CISPOLoss, GRPOLoss

from torchrl_shapes import LossSpec, ShapeError, check, wrap

from ..strategies import seeds
from ..versions import since, slow_on_every_version
from .models import OLD, N, Sequences, make_actor
from .packing import packed

pytestmark = [since(0, 14, 1, why="GRPO"), pytest.mark.filterwarnings("ignore:size_average")]
classes, strategies = (
    st.sampled_from([GRPOLoss, DAPO, CISPOLoss]),
    st.sampled_from(["sft", "rlhf", "generic"]),
)
aggregations = st.sampled_from(["token_mean", "prompt_mean", "none"])
lengths = st.sampled_from([(6, 4, 5), (4, 4, 4, 4), (4,), (4, 5, 5, 4, 5)])
PENALTIES = {"kl_to_ref_coeff": 0.5, "kl_to_inference_coeff": 0.25}


def results(out, actor, names=None):
    out = out if isinstance(out, dict) else out.to_tensordict(retain_none=False).to_dict()
    out = {name: x.float().squeeze() for name, x in out.items() if name in (names or out) and name != "ESS"}
    total = sum(x.sum() for name, x in out.items() if name.startswith("loss"))
    return out | {"gradients": torch.autograd.grad(total, [*actor.model.parameters()])}


def assert_same(found, wanted):
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def by_definition(cls, data, scored, aggregation="token_mean"):
    (log_prob, entropy), advantage = data.scores(), data.advantage[..., 0]
    ratio = (log_prob - data.old).exp()
    gain = ratio.clamp(0.8, 1.2) * advantage
    terms = {"loss_objective": -(gain if cls is CISPOLoss else gain.minimum(ratio * advantage))}
    terms["loss_entropy"] = -0.01 * entropy
    reduce = {
        "token_mean": lambda x: x[scored].mean(),
        "prompt_mean": lambda x: torch.stack(
            [row[m].mean() for row, m in zip(x, scored, strict=True) if m.any()]
        ).mean(),
        "none": lambda x: x * scored,
    }[aggregation]
    means = {
        "entropy": entropy,
        "kl_approx": data.old - log_prob,
        "clip_fraction": 1.0 * ((ratio - 1).abs() > 0.2),
    }
    for name, other in ("ref", data.reference), ("inference", data.old):
        means[f"kl_to_{name}"] = kl = (other - log_prob).exp() - (other - log_prob) - 1
        means[f"loss_kl_to_{name}"] = PENALTIES[f"kl_to_{name}_coeff"] * kl
    return {name: reduce(x) for name, x in terms.items()} | {
        name: x[scored].mean() for name, x in means.items()
    }


@given(
    classes,
    strategies,
    aggregations,
    lengths,
    st.booleans(),
    st.sampled_from([None, "mask", "bitmask"]),
    seeds,
)
def test_it_matches_float64(cls, strategy, aggregation, lengths, is_padded, legal, seed):
    torch.manual_seed(seed)
    data = Sequences(actor := make_actor(is_padded), lengths, is_masked=bool(legal))
    stored = {
        "mask": {"action_mask": data.legal},
        "bitmask": {"action_bitmask": packed(data.legal)},
        None: {},
    }[legal]
    loss = wrap(cls(actor, masking_strategy=strategy, aggregation=aggregation, **PENALTIES))
    before = (batch := data.batch(**stored)).clone()
    wanted = by_definition(cls, data, data.scored(strategy), aggregation)
    assert_same(results(loss(batch), actor), results(wanted, actor))
    assert (batch == before).all()


@given(classes, strategies, aggregations, lengths, st.booleans(), st.sampled_from([None, 0.02]), seeds)
def test_the_objective_and_the_entropy_bonus_are_torchrls(
    cls, strategy, aggregation, lengths, is_padded, threshold, seed
):
    torch.manual_seed(seed)
    data = Sequences(actor := make_actor(is_padded), lengths)
    data.advantage, data.old[0, -1] = data.advantage[:, :1], torch.nan
    options = {"masking_strategy": strategy, "aggregation": aggregation, "kl_mask_threshold": threshold}
    plain = cls(actor, clip_epsilon=(0.1, 0.3), **options)
    theirs, ours = plain(data.batch()), wrap(plain)(data.batch())
    assert type(ours) is type(theirs) and ours.loss_objective.shape == theirs.loss_objective.shape
    assert_close(ours.ESS, theirs.ESS, equal_nan=True)
    assert_same(*(results(out, actor, ["loss_objective", "loss_entropy"]) for out in (ours, theirs)))


def test_with_no_prompt_and_no_padding_every_result_is_torchrls():
    data = Sequences(actor := make_actor(), (4, 4))
    loss = GRPOLoss(actor, masking_strategy="generic", kl_mask_threshold=0.02, **PENALTIES)
    assert_same(results(loss(data.batch()), actor), results(wrap(loss)(data.batch()), actor))


def test_torchrl_pads_a_ragged_advantage_on_the_other_side():
    data = Sequences(actor := make_actor(is_padded=False))
    wanted = by_definition(GRPOLoss, data, data.is_response)["loss_objective"]
    assert abs(GRPOLoss(actor)(data.batch()).loss_objective - wanted) > 0.01


@pytest.fixture
def data():
    return Sequences(make_actor(), (4, 4, 3, 4), responses=2, is_masked=True)


def assert_right(data, batch, scored=None, aggregation="token_mean", cls=GRPOLoss):
    found = wrap(cls(data.actor, aggregation=aggregation, **PENALTIES))(batch)
    wanted = by_definition(cls, data, data.is_response if scored is None else scored, aggregation)
    assert_same(results(found, data.actor), results(wanted, data.actor))


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 1, 1), (4, 1, 1, 1), (4, 4), (4, 1, 4)])
def test_the_shapes_of_an_advantage(data, shape):
    data.advantage = torch.randn(shape).reshape(4, -1, 1)
    batch = data.batch(action_mask=data.legal[:, None].float(), advantage=data.advantage.reshape(shape))
    assert_right(data, batch.set(OLD, data.old[..., None]))


def test_a_mask_of_the_responses_alone(data):
    assert_right(data, data.batch(action_bitmask=packed(data.legal[:, -2:])))
    assert_right(data, data.batch(action_mask=data.legal[:, -2:]))


@pytest.mark.parametrize("aggregation", ["token_mean", "prompt_mean", "none"])
def test_prompts_and_excluded_sequences_may_hold_anything(data, aggregation):
    valid = torch.tensor([True, False, True, True])
    scored = data.is_response & valid[:, None]
    batch = data.batch(action_bitmask=packed(data.legal) * scored[..., None]).set(
        ("collector", "mask"), valid
    )
    batch["advantage"][~scored] = batch[OLD][~scored] = torch.nan
    assert_right(data, batch, scored, aggregation)


def test_a_lazy_stack_with_one_number_for_each_sequence():
    data, valid = Sequences(make_actor(is_padded=False)), torch.tensor([True, False, True])
    data.advantage = data.advantage[:, :1]
    batch = (
        data.batch()
        .exclude("advantage")
        .update({"advantage": data.advantage.flatten(), ("collector", "mask"): valid})
    )
    assert_right(data, batch, data.is_response & valid[:, None])


def test_a_ragged_advantage_that_is_too_short_is_not_filled_in():
    data = Sequences(actor := make_actor(is_padded=False))
    batch = data.batch()
    batch[1]["advantage"] = torch.ones(1, 1)
    with pytest.raises(ShapeError, match=r"(?s)advantage is missing.*prompts included"):
        wrap(GRPOLoss(actor))(batch)
    batch[1]["advantage"] = data.advantage[1, -data.lengths[1] :]
    assert_right(data, batch)


def test_a_subclass_that_rebuilds_the_distribution_cannot_lose_the_mask(data):
    class Tempered(GRPOLoss):
        def _get_cur_log_prob(self, tensordict):
            dist = super()._get_cur_log_prob(tensordict)[1]
            dist = LLMMaskedCategorical(dist.logits / 2, dist.mask)
            return dist.log_prob(tensordict["tokens", "full"]), dist, False

    with pytest.raises(ShapeError, match="cannot be applied"):
        wrap(Tempered(data.actor))(data.batch(action_mask=data.legal))


def test_check_on_forced_tokens_first_tokens_and_no_tokens():
    data = Sequences(actor := make_actor())

    def found(old, **options):
        return [x.kind for x in check(data.batch().set(OLD, old), wrap(GRPOLoss(actor, **options))).findings]

    is_first = data.is_real.cumsum(-1) == 1
    assert found(torch.zeros_like(data.old)) == ["log-prob"]
    assert found(data.fresh.masked_fill(is_first, 0), masking_strategy="generic") == ["log-prob"]
    assert found(data.fresh.masked_fill(is_first, torch.nan), masking_strategy="generic") == []
    assert found(data.old * torch.nan) == ["mask"]


def test_the_actor_still_gets_an_entry_that_is_the_loss_mask():
    data = Sequences(actor := make_actor())
    data.tokens = data.tokens.where(data.is_real, 7)  # so only the attention mask shows the padding
    loss = wrap(GRPOLoss(actor, **PENALTIES))
    loss.loss_mask_key = ("masks", "all_attention_mask")
    wanted = by_definition(GRPOLoss, data, data.is_response)
    assert_same(results(loss(data.batch()), actor), results(wanted, actor))


def test_a_label_of_minus_100_has_a_log_prob_of_0():
    data = Sequences(actor := make_actor())
    batch, loss = data.batch(labels=data.tokens.index_fill(1, torch.tensor(5), -100)), GRPOLoss(actor)
    loss.set_keys(action="labels")
    names = ["loss_objective", "loss_entropy"]
    assert_same(results(loss(batch), actor, names), results(wrap(loss)(batch), actor, names))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (
            lambda x: {"action_mask": x.legal & (torch.arange(N) != x.tokens[..., None])},
            "forbidden by its mask.* 8 of 16 rows",
        ),
        (lambda x: {"action_bitmask": 0 * packed(x.legal)}, "forbidden by its mask"),
        (lambda x: {"action_mask": packed(x.legal)}, "A packed one belongs in action_bitmask"),
        (lambda x: {"action_mask": x.legal[:, -1]}, "Expand a mask that all positions share"),
        (lambda x: {"action_mask": x.legal.repeat(1, 2, 1)}, r"action_mask \[4, 8, 40\] does not fit"),
        (lambda x: {"action_mask": x.legal.float().log()}, "additive mask"),
        (lambda x: {"shifted_valid": torch.full((4,), 0.5)}, "shifted_valid .* holds 0.5"),
        (lambda x: {"action_mask": x.is_response}, "Rename an entry"),
        (lambda x: {"action_bitmask": x.legal}, "dtype torch.bool"),
        (lambda x: {"action_bitmask": packed(x.legal)[..., :1]}, "does not end in the 2 words"),
        (lambda x: {"action_bitmask": packed(x.legal), "action_mask": x.legal}, "both"),
        (lambda x: {"advantage": x.advantage[:, :2]}, r"(?s)\[4, 2, 1\] does not fit \[4, 4, 1\].*tokens"),
        (lambda x: {"advantage": x.advantage.expand(4, 4, 4)}, r"advantage \[4, 4, 4\] does not fit"),
    ],
)
def test_errors(data, entries, message):
    with pytest.raises(ShapeError, match=message):
        wrap(GRPOLoss(data.actor))(data.batch(**entries(data)))


def test_it_takes_no_spec(data):
    with pytest.raises(TypeError, match="takes no LossSpec"):
        wrap(GRPOLoss(data.actor), LossSpec(policy="actor_network"))


class Renamed(CISPOLoss):
    pass


class Counting(Renamed):
    calls = 0

    def forward(self, tensordict):
        self.calls, self.seen = self.calls + 1, tensordict["advantage"].shape
        return super().forward(tensordict)


def test_a_subclass_gets_its_batch_as_stored_and_copies_stay_wrapped(data):
    data.advantage = data.advantage[:, :1]
    batch = data.batch(action_mask=data.legal, advantage=data.advantage.flatten())
    loss = Counting(data.actor, **PENALTIES)
    keys = list(loss.state_dict())
    assert wrap(wrap(loss)) is loss and list(loss.state_dict()) == keys
    torch.save(loss, file := io.BytesIO())
    for each in loss, copy.deepcopy(loss), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        wanted = results(by_definition(CISPOLoss, data, data.is_response), data.actor)
        assert_same(results(each(batch), each.actor_network), wanted)
        assert (each.calls, each.seen) == (1, (4,))


def test_a_mask_that_cannot_be_applied_is_an_error(data):
    class Own(GRPOLoss):
        def _get_cur_log_prob(self, tensordict):
            dist = self.actor_network._get_sft_dist(tensordict)
            return dist.log_prob(tensordict["tokens", "full"]), dist, False

    loss, batch = wrap(Own(data.actor)), data.batch(action_mask=data.legal)
    with pytest.raises(ShapeError, match="store it under another name"):
        loss(batch)
    data.legal[:] = True
    assert_close(
        loss(batch.rename_key_("action_mask", "own")).entropy,
        data.scores()[1][data.is_response].mean().float(),
    )


@slow_on_every_version
def test_under_compile(data):
    loss, batch = wrap(GRPOLoss(data.actor, **PENALTIES)), data.batch(action_bitmask=packed(data.legal))
    assert_same(
        results(torch.compile(loss, backend="eager")(batch), data.actor), results(loss(batch), data.actor)
    )


@pytest.mark.parametrize("is_padded", [True, False])
def test_check(is_padded):
    data = Sequences(actor := make_actor(is_padded), is_masked=True)
    data.old = data.fresh.where(data.is_response, torch.nan)
    batch, loss = data.batch(action_bitmask=packed(data.legal)), wrap(GRPOLoss(actor))

    def kinds(batch, loss):
        return [(x.kind, x.entry) for x in check(batch, loss).findings]

    assert kinds(batch, loss) == []
    assert kinds(batch, GRPOLoss(actor)) == [("mask", "action_bitmask")]
    assert kinds(batch.exclude("action_bitmask"), loss) == [("log-prob", repr(OLD))]
    assert kinds(data.batch(action_bitmask=~packed(data.legal)), loss) == [("shape", "('tokens', 'full')")]
    data.advantage[0, -1] = torch.nan
    assert kinds(data.batch(action_bitmask=packed(data.legal)), loss) == [("non-finite", "loss")]
