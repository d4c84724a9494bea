"""`MaskedCategorical(logits, bitmask=...)`."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

from torchrl_shapes import MaskedCategorical, MaskedOneHotCategorical, ShapeError, check, wrap

from .. import oracle
from ..strategies import batches, legal_rows, restrided, seeds
from .packing import packed

widths = st.sampled_from([1, 3, 31, 32, 33, 64, 96, 100])


@pytest.mark.filterwarnings("ignore::torchrl_shapes.ShapeWarning")
@given(st.data(), batches(0, 3), widths, st.booleans(), seeds)
def test_it_matches_float64(data, batch, n, spare, seed):
    torch.manual_seed(seed)
    logits, (mask, action) = (3 * torch.randn(*batch, n)).requires_grad_(), legal_rows(batch, [n], empty=0.2)
    words = packed(mask, spare).reshape(*data.draw(restrided(batch)), -1)
    dist = MaskedCategorical(logits, bitmask=words)
    found = dist.log_prob(action.reshape(dist.batch_shape)).reshape(batch), dist.entropy().reshape(batch)
    wanted = oracle.log_prob(logits, mask, action), oracle.entropy(logits, mask)
    assert_close(found, wanted, check_dtype=False, atol=1e-5, rtol=1e-5)
    assert_close(*(torch.autograd.grad((a + 2 * b).sum(), logits) for a, b in (found, wanted)))
    assert dist.mask.reshape(mask.shape).equal(mask)
    assert (mask.gather(-1, dist.sample().reshape(*batch, 1)) | ~mask.any(-1, True)).all()


def test_llguidance_writes_this_layout():
    llguidance = pytest.importorskip("llguidance")
    from llguidance.torch import allocate_token_bitmask, fill_next_token_bitmask

    # Its tokens are the 256 bytes, and a few special ones.
    tokenizer = llguidance.LLTokenizer("byte")
    matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_regex("[0-9?_a]x"))
    words = allocate_token_bitmask(1, tokenizer.vocab_size)
    fill_next_token_bitmask(matcher, words)
    probs = MaskedCategorical(torch.zeros(1, tokenizer.vocab_size), bitmask=words).probs[0]
    assert bytes(probs.nonzero()[:, 0].tolist()) == b"0123456789?_a"  # "?" and "_" are sign bits


def example(n=40):
    mask, action = legal_rows((5,), [n])
    return torch.randn(5, n), mask, packed(mask), action[:, 0]


@pytest.mark.parametrize(
    "stored", [torch.Tensor.long, lambda x: x.view(torch.uint32), lambda x: x.T.contiguous().T]
)
def test_other_ways_to_store_it(stored):
    logits, mask, words, _ = example()
    assert MaskedCategorical(logits, bitmask=stored(words)).mask.equal(mask)


def test_the_other_arguments_and_the_one_hot_class():
    logits, mask, words, _ = example()
    expected = MaskedCategorical(logits, mask=mask).probs
    assert_close(MaskedCategorical(probs=logits.exp(), bitmask=words).probs, expected)
    assert_close(MaskedOneHotCategorical(logits, bitmask=words).probs, expected)
    with pytest.raises(ShapeError, match="allows no action"):
        MaskedCategorical(logits, bitmask=packed(mask & False), on_empty="raise")


def test_an_engine_may_reuse_its_buffer_and_copies_stay_packed():
    logits, mask, words, _ = example()
    before, dist = words.clone(), MaskedCategorical(logits, bitmask=words)
    assert words.equal(before)
    words.fill_(-1)
    torch.save(dist, file := io.BytesIO())
    for each in dist, copy.deepcopy(dist), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_close(each.entropy(), oracle.entropy(logits, mask).float())
    assert b"Bits" not in file.getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda mask, words: {"mask": words}, "goes in as bitmask"),
        (lambda mask, words: {"bitmask": mask}, "dtype torch.bool"),
        (lambda mask, words: {"bitmask": words.float()}, "dtype torch.float32"),
        (lambda mask, words: {"bitmask": words.numpy()}, "must be a tensor"),
        (lambda mask, words: {"bitmask": words[:, :1]}, "does not end in the 2 words"),
        (lambda mask, words: {"bitmask": words[:3]}, r"bitmask \[3, 2\] does not fit logits \[5, 40\]"),
        (lambda mask, words: {"bitmask": words, "mask": mask}, "not mask and bitmask"),
    ],
)
def test_errors(arguments, message):
    logits, mask, words, _ = example()
    with pytest.raises(ShapeError, match=message):
        MaskedCategorical(logits, **arguments(mask, words))


def test_the_advice_for_a_model_that_is_wider_than_its_tokenizer():
    _, mask, _, _ = example()
    names = {"torch": torch, "bitmask": packed(mask, spare=False)}
    with pytest.raises(ShapeError) as error:
        MaskedCategorical(torch.zeros(5, 100), bitmask=names["bitmask"])
    found = MaskedCategorical(torch.zeros(5, 100), bitmask=eval(error.value.fix.split("`")[1], names)).mask
    assert found[:, :40].equal(mask) and not found[:, 40:].any()


class Scores(torch.nn.Module):
    def forward(self, logits, words, action):
        dist = MaskedCategorical(logits, bitmask=words, temperature=0.5)
        return dist.log_prob(action), dist.entropy(), dist.mode


@pytest.mark.parametrize("way", ["compile", "export", "vmap"])
def test_traced(way):
    logits, _, words, action = example()
    traced = {
        "compile": lambda: torch.compile(Scores(), fullgraph=True, backend="aot_eager"),
        "export": lambda: torch.export.export(Scores(), (logits * 2, ~words, action)).module(),
        "vmap": lambda: torch.vmap(Scores()),
    }[way]()
    assert_close(traced(logits, words, action), Scores()(logits, words, action))


@pytest.mark.filterwarnings("ignore")
def test_the_legacy_onnx_exporter():
    (logits, _, words, action), file = example(), io.BytesIO()
    names = ["logits", "words", "action"]
    torch.onnx.export(Scores(), (logits * 2, ~words, action), file, input_names=names, dynamo=False)
    inputs = dict(zip(names, (logits.numpy(), words.numpy(), action.numpy()), strict=True))
    found = pytest.importorskip("onnxruntime").InferenceSession(file.getvalue()).run(None, inputs)
    assert_close([*map(torch.from_numpy, found)], [*Scores()(logits, words, action)])


def test_check_takes_a_batch_that_has_the_mask_in_both_forms():
    net, batch = collected((12,), (12,), 6)
    assert check(batch, wrap(ppo(net, "bitmask", "action_bitmask"))).findings == ()


def ppo(net, argument, key):
    module = TensorDictModule(net, ["observation"], ["logits"])
    keys = {"logits": "logits", argument: key}
    return ClipPPOLoss(
        ProbabilisticActor(module, keys, distribution_class=MaskedCategorical, return_log_prob=True), None
    )


def collected(rows, size, n):
    net, mask = torch.nn.Linear(3, n), legal_rows(rows, [n])[0]
    entries = {"observation": torch.randn(*rows, 3), "action_mask": mask, "action_bitmask": packed(mask)}
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = ppo(net, "mask", "action_mask").actor_network(TensorDict(entries, size)).exclude("logits")
    return net, batch.set("advantage", torch.randn(*size, 1))


@pytest.mark.parametrize("n", [4, 40, 128])
@pytest.mark.parametrize("size", [(4,), (4, 4)])
@pytest.mark.parametrize("is_padded", [False, True])
def test_ppo_on_tokens_with_one_advantage_for_each_sequence(n, size, is_padded):
    net, batch = collected((4, 4), size, n)
    mask, action, valid = (
        batch.pop("action_mask"),
        batch["action"],
        torch.rand(4, 4) < (0.6 if is_padded else 2),
    )
    batch["action_log_prob"] = old = batch["action_log_prob"] + 0.3 * torch.randn(4, 4)
    ratio, advantage = (
        (oracle.log_prob(net(batch["observation"]), mask, action) - old).exp(),
        batch["advantage"].reshape(4, -1),
    )
    wanted = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)[valid].mean()
    batch["action_bitmask"] = (batch["action_bitmask"] * valid[..., None]).unsqueeze(-2)
    batch.update({("collector", "mask"): valid, "action": action.where(valid, -100)})
    found = wrap(ppo(net, "bitmask", "action_bitmask"))(batch)["loss_objective"]
    assert_close(found, wanted.float())
    assert_close(*(torch.autograd.grad(x, net.weight) for x in (found, wanted)))


def test_check():
    net, batch = collected((12,), (12,), 40)
    mask, loss = batch.pop("action_mask"), wrap(ppo(net, "bitmask", "action_bitmask"))
    assert check(batch, loss).findings == check(batch).findings == ()

    spoilt = batch.clone()
    spoilt["action"][3] = (~mask[3]).nonzero()[0, 0]
    for report in check(spoilt, loss), check(spoilt):
        assert "Forbidden by its mask in 1 of 12 rows (first: [3])." in [x.found for x in report.findings]
    with pytest.raises(ShapeError, match=r"forbidden by its mask in 1 of 12 rows \(first: \[3\]\)"):
        loss(spoilt)

    module = TensorDictModule(net, ["observation"], ["logits"])
    blind = ProbabilisticActor(module, ["logits"], distribution_class=torch.distributions.Categorical)
    fixes = [x.fix for x in check(batch, wrap(ClipPPOLoss(blind, None)), on_policy=False).findings]
    assert any("\"bitmask\": 'action_bitmask'" in fix for fix in fixes)
