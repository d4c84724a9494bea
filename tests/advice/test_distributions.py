"""Advice from the distributions and functions is followed, and compared with a softmax over legal actions."""

import re

import pytest
import torch
from tensordict import TensorDict
from torch.nn.functional import one_hot
from torch.testing import assert_close

from torchrl_shapes import (
    MaskedCategorical,
    MaskedComposite,
    MaskedLinear,
    MaskedMultiCategorical,
    MaskedOneHotCategorical,
    ShapeError,
    masked_cross_entropy,
    masked_log_prob,
    valid_mean,
)

from ..strategies import legal_rows


def defined(logits, mask):
    return logits.masked_fill(~mask, -torch.inf).log_softmax(-1)


def picked(logits, mask, action):
    return defined(logits, mask).gather(-1, action.unsqueeze(-1)).squeeze(-1)


def drawn(*rows, n=4):
    mask, action = legal_rows(rows, [n])
    return torch.randn(*rows, n), mask, action[..., 0]


def advice(words, function, *args, **kwargs):
    with pytest.raises(ShapeError, match=f"(?s){words}") as caught:
        function(*args, **kwargs)
    return caught.value.fix


@pytest.mark.parametrize("small", ["mask", "logits"])
@pytest.mark.parametrize(("rows", "shared"), [((5, 5), (5,)), ((3, 3, 3), (3, 3)), ((3, 2, 3), (3,))])
def test_each_reading_of_an_ambiguous_pair(small, rows, shared):
    logits, mask, _ = drawn(*rows)
    given = {"logits": logits, "mask": mask} | {small: drawn(*shared)[small == "mask"]}
    lines = advice("two ways", MaskedCategorical, **given).splitlines()
    assert len(lines) == 2
    for line in lines:
        words, call = line.split(": ")
        axes = [int(x) for x in re.findall(r"\d", words)]
        meant = given[small].reshape(*[size if at in axes else 1 for at, size in enumerate(rows)], 4)
        expected = defined(**{name: x.expand(*rows, 4) for name, x in (given | {small: meant}).items()})
        assert_close(MaskedCategorical(**given | {small: eval(call, dict(given))}).probs, expected.exp())


@pytest.mark.parametrize("board", ["mask", "logits"])
@pytest.mark.parametrize("shape", [(6, 3, 4), (6, 2, 2, 3), (6, 12, 1)])
def test_flatten_a_board(board, shape):
    logits, mask, _ = drawn(6, n=12)
    given = {"logits": logits, "mask": mask}
    given[board] = given[board].reshape(shape)
    given[board] = eval(advice("flatten", MaskedCategorical, **given).split("`")[1], dict(given))
    assert_close(MaskedCategorical(**given).probs, defined(logits, mask).exp())


@pytest.mark.parametrize(
    ("call", "encode"),
    [
        ("mask == 0", lambda mask: torch.where(mask, 0, -torch.inf)),
        ("mask == 0", lambda mask: torch.where(mask, 0, -1e9)),
        ("mask > 0", lambda mask: 3 * mask),
        ("mask > 0", lambda mask: 0.5 * mask),
    ],
)
def test_convert_a_mask(call, encode):
    logits, mask, _ = drawn(6)
    advice(call, MaskedCategorical, logits, mask=encode(mask))
    found = MaskedCategorical(logits, mask=eval(call, {"mask": encode(mask)}))
    assert_close(found.probs, defined(logits, mask).exp())


def test_convert_counts():
    counts, mask = torch.randint(1, 9, (6, 4)), drawn(6)[1]
    advice(r"\.float\(\)", MaskedCategorical, probs=counts, mask=mask)
    expected = counts * mask / (counts * mask).sum(-1, keepdim=True)
    assert_close(MaskedCategorical(probs=counts.float(), mask=mask).probs, expected)


def test_pass_a_mask_as_mask():
    logits, mask, _ = drawn(6)
    advice("as mask=", MaskedCategorical, logits, indices=mask)
    advice("as mask=", MaskedCategorical, mask, mask=logits)
    assert_close(MaskedCategorical(logits, mask=mask).probs, defined(logits, mask).exp())


def test_the_other_encoding_of_an_action():
    logits, mask, action = drawn(6)
    indices, flags = (cls(logits, mask=mask) for cls in (MaskedCategorical, MaskedOneHotCategorical))
    advice(
        r"MaskedOneHotCategorical, or pass action\.argmax\(-1\)", indices.log_prob, hot := one_hot(action, 4)
    )
    advice("use MaskedCategorical", flags.log_prob, action)
    for found in flags.log_prob(hot), indices.log_prob(hot.argmax(-1)), indices.log_prob(action):
        assert_close(found, picked(logits, mask, action))


def test_heads_side_by_side():
    logits, mask, action = drawn(6, 2)
    advice("side by side", MaskedMultiCategorical, logits, mask=mask, nvec=[4, 4])
    found = MaskedMultiCategorical(logits.flatten(-2), mask=mask.flatten(-2), nvec=[4, 4])
    assert_close(found.log_prob(action), picked(logits, mask, action).sum(-1))


def test_a_soft_target():
    logits, mask, _ = drawn(6)
    target = defined(torch.randn(6, 4), mask).exp()
    advice("masked_cross_entropy", MaskedCategorical(logits, mask=mask).log_prob, target)
    expected = -(target * defined(logits, mask).masked_fill(~mask, 0)).sum(-1)
    assert_close(masked_cross_entropy(logits, mask, target), expected)


def test_a_list_of_legal_actions_with_a_target_in_its_order():
    logits, legal = torch.randn(3, 6), torch.tensor([[4, 0, -1], [5, 2, 1], [3, -1, -1]], dtype=torch.int16)
    target = torch.tensor([[0.3, 0.7, 0], [0.2, 0.3, 0.5], [1, 0, 0]])
    _, scores, _, mask, _ = advice("gather", masked_cross_entropy, logits, legal, target).split("`")
    names = {"logits": logits, "legal": legal}
    rows = zip(logits, legal.long(), target, strict=True)
    expected = [-(x[at[at >= 0]].log_softmax(-1) * weight[at >= 0]).sum() for x, at, weight in rows]
    assert_close(masked_cross_entropy(eval(scores, names), eval(mask, names), target), torch.stack(expected))


def test_a_target_for_a_short_list_or_one_chosen_action():
    logits, mask = torch.randn(6, 4), torch.ones(6, 4, dtype=torch.bool)
    listed, target = torch.rand(6, 4).argsort(-1)[:, :2], torch.rand(6, 2).softmax(-1)
    advice("pass indices=", masked_cross_entropy, logits, mask, target)
    expected = -(target * logits.log_softmax(-1).gather(-1, listed)).sum(-1)
    assert_close(masked_cross_entropy(logits, mask, target, indices=listed), expected)
    advice("use masked_log_prob", masked_cross_entropy, logits, mask, listed[:, 0].float())
    assert_close(masked_log_prob(logits, mask, listed[:, 0]), picked(logits, mask, listed[:, 0]))


def test_share_a_target():
    logits, mask, target = torch.randn(4, 4), torch.ones(4, 4, dtype=torch.bool), torch.rand(4).softmax(0)
    call = advice("To share it", masked_cross_entropy, logits, mask, target).split("`")[1]
    found = masked_cross_entropy(logits, mask, eval(call, {"target": target}))
    assert_close(found, -logits.log_softmax(-1) @ target)


def test_build_it_from_a_clone():
    logits, mask, action = drawn(6)
    expected, dist, safe = (
        picked(logits, mask, action),
        *(MaskedCategorical(x, mask=mask) for x in (logits, logits.clone())),
    )
    logits.mul_(2)
    advice(r"logits\.clone\(\)`, or build it again", dist.log_prob, action)
    assert_close(safe.log_prob(action), expected)
    assert_close(MaskedCategorical(logits, mask=mask).log_prob(action), picked(logits, mask, action))


def test_give_a_layer_its_list_as_indices():
    layer, hidden, legal = MaskedLinear(3, 6), torch.randn(2, 3), torch.tensor([[4, 0], [5, 2]])
    advice("as indices=", layer, hidden, legal)
    expected = (hidden @ layer.weight.T + layer.bias).gather(-1, legal)
    assert_close(layer(hidden, indices=legal).gather(-1, legal), expected)


@pytest.mark.parametrize("way", ["given", "expand"])
def test_a_mask_with_an_axis_that_the_logits_lack(way):
    (first, kinds, kind), (_, table, targets), logits = drawn(6, n=3), drawn(6, 3), torch.randn(6, 4)

    def build(scores, **options):
        params = {"kind": {"logits": first, "mask": kinds}, "target": {"logits": scores, "mask": table}}
        return MaskedComposite(TensorDict(params, [6]), dict.fromkeys(params, MaskedCategorical), **options)

    advice("name that head in given. Otherwise expand the logits", build, logits)
    expanded = logits.unsqueeze(1).expand(6, 3, 4)
    each, row = picked(expanded, table, targets), (torch.arange(6), kind)
    if way == "given":
        dist, target, expected = build(logits, given={"target": "kind"}), targets[row], each[row]
    else:
        dist, target, expected = build(expanded), targets, each.sum(-1)
    found = dist.log_prob(TensorDict(kind=kind, target=target, batch_size=[6]))
    found = (
        found if isinstance(found, torch.Tensor) else sum(x.reshape(6, -1).sum(-1) for x in found.values())
    )
    assert_close(found, picked(first, kinds, kind) + expected)


def test_terms_with_an_extra_axis():
    scalar, log_prob, parts, real = torch.randn(6, 1), torch.randn(6), torch.randn(6, 3), torch.arange(6) < 4
    batch = TensorDict({("collector", "mask"): real}, [6])
    advice(r"squeeze\(-1\)", valid_mean, scalar * log_prob, batch)
    assert_close(valid_mean(scalar.squeeze(-1) * log_prob, batch), scalar[:4, 0] @ log_prob[:4] / 4)
    advice("Sum over", valid_mean, parts, batch)
    assert_close(valid_mean(parts.sum(-1), batch), parts[:4].sum() / 4)
