"""What users stored with a released version opens, and gives the numbers that it gave then."""

import copy
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from ..versions import since
from .store import numbers

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/things.pt"))
CASES = [(folder, name) for folder in RELEASES for name in torch.load(folder / "numbers.pt")["numbers"]]


@since(0, 14, why="the pickles name its modules")
@pytest.mark.parametrize(("folder", "name"), CASES, ids=lambda x: getattr(x, "name", x))
def test_it_opens_and_gives_its_numbers(folder, name):
    stored, thing = (
        torch.load(folder / "numbers.pt"),
        torch.load(folder / "things.pt", weights_only=False)[name],
    )
    for each in (copy.deepcopy(thing), thing):
        found = numbers(name, each, TensorDict(stored["batch"], [2, 5]))
        torch.testing.assert_close(found, stored["numbers"][name])


def test_the_first_release_is_here():
    assert RELEASES[0].name == "0.1.0"
