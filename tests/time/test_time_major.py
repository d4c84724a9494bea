import numpy as np
import pytest
import torch
from hypothesis import given
from tensordict import TensorDict

from torchrl_shapes import ShapeError
from torchrl_shapes.time.time_major import from_time_major, to_time_major

from ..episodes import LAYOUTS, MASK, four_fragments, rollouts


@given(rollouts())
def test_round_trip(rollout):
    flat, (_, length) = rollout.reshape(-1), rollout.batch_size
    time_major = to_time_major(flat, length)
    assert time_major.names == ["time", None]
    torch.testing.assert_close(time_major.to_dict(), rollout.transpose(0, 1).to_dict())
    torch.testing.assert_close(from_time_major(time_major).to_dict(), flat.to_dict())
    torch.testing.assert_close(to_time_major(flat.to_dict(), length), time_major.to_dict())
    torch.testing.assert_close(to_time_major(flat["observation"], length), time_major["observation"])


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: x.numpy(), torch.from_numpy),
        (lambda x: {"a": {"b": x}}, lambda x: x["a"]["b"]),
        (lambda x: TensorDict(a=x, batch_size=x.shape[:2]), lambda x: x["a"]),
    ],
)
def test_21_by_4_maps_back_onto_88_rows(pack, unpack):
    values = torch.arange(1.0, 89)[:, None]
    result = pack(to_time_major(values, 22)[:-1])
    rows, has_value = from_time_major(result, length=22)
    assert isinstance(has_value, np.ndarray) == isinstance(result, np.ndarray)
    assert has_value.tolist() == [row % 22 != 21 for row in range(88)]
    assert torch.equal(unpack(rows), values * torch.as_tensor(has_value)[:, None])


def test_gradients_reach_the_rows_that_have_a_value():
    values = torch.ones(88, requires_grad=True)
    rows, has_value = from_time_major(to_time_major(values, 22)[:-1], length=22)
    rows.sum().backward()
    assert torch.equal(values.grad, has_value.float())


def test_padded_fragments_and_shorter_lengths_are_accepted():
    batch = four_fragments().set(MASK, torch.arange(22) < torch.tensor([[22], [5], [20], [1]])).reshape(-1)
    assert to_time_major(batch, 22)[MASK].sum(0).tolist() == [22, 5, 20, 1]
    assert to_time_major(batch, 11).batch_size == (11, 8)


def test_consecutive_batches_of_a_collector():
    halves = four_fragments().split(11, 1)
    flat = torch.cat([half.reshape(-1) for half in halves])
    assert torch.equal(to_time_major(flat, 11)["serial"], torch.cat(halves)["serial"].T)
    with pytest.raises(ShapeError, match="another trajectory starts at row 11"):
        to_time_major(flat, 22)


def test_errors_name_the_entries_and_sizes():
    rollout = four_fragments()
    for call, message in [
        (lambda: to_time_major(torch.zeros(88), 21), "length=21 does not divide the 88 rows"),
        (lambda: to_time_major(torch.zeros(88), 0), "length=0"),
        (
            lambda: to_time_major({"a": np.zeros(88), "b": np.zeros((84, 2))}, 22),
            r"(?s)'a' \[88\].*'b' \[84, 2\]",
        ),
        (lambda: to_time_major(rollout, 22), r"batch size is \[4, 22\]"),
        (lambda: to_time_major(rollout.reshape(-1), 44), "another trajectory starts at row 22"),
        (lambda: to_time_major(rollout.reshape(-1), 4), "another trajectory starts at row 22"),
        (lambda: to_time_major(LAYOUTS["interleaved"](rollout), 22), r"interleave.*reshape\(22, -1\)"),
        (lambda: from_time_major(torch.zeros(88)), r"the input \[88\]"),
        (lambda: from_time_major(torch.zeros(4, 21), 22), r"\[4, 21\] is not \[22, fragments\]"),
        (lambda: from_time_major(rollout.refine_names(None, "time")), "time first"),
    ]:
        with pytest.raises(ShapeError, match=message):
            call()
