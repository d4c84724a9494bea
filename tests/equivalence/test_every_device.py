"""Eager on the CPU, compiled, and on another device, a random program gives the same numbers.

A branch on whether values can be read may skip work or raise an error, but never changes a number.
"""

import os

import pytest
import torch
from torch.testing import assert_close

from ..devices.conftest import device  # noqa: F401
from ..versions import compiles_users_code
from .programs import build, draw, numbers

pytestmark = pytest.mark.filterwarnings("ignore")
FIRST, COUNT = map(int, os.environ.get("EQUIVALENCE_SEEDS", "1000 120").split())


def assert_agree(program, found, expected):
    slack = 1 if program.logits_dtype == torch.float32 else 100  # a gradient is rounded to 16 bits
    assert_close(found, expected, atol=1e-4 * slack, rtol=1e-3 * slack, msg=lambda text: f"{program}\n{text}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_another_device_agrees(device, seed):  # noqa: F811
    loss, batch = build(program := draw(seed))
    assert_agree(program, numbers(loss.to(device), batch.to(device)), numbers(*build(program)))


@pytest.mark.slow
@compiles_users_code
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 3))
def test_compiled_agrees(seed):
    program = draw(seed, ["ClipPPO", "ClipPPO", "MAPPO", "A2C", "own"])
    if program.estimator == "the loss's":  # the manual says to estimate before the compiled call
        program = program._replace(estimator="GAE")
    loss, batch = build(program)
    found = numbers(loss, batch, torch.compile(loss, backend="aot_eager"))
    expected = numbers(*build(program))
    if program.junk == -torch.inf and (program.loss == "own" or program.network == "own class"):
        for name, _ in loss.named_parameters():  # the manual's limit: a gradient may be NaN, but not wrong
            if name in found:
                found[name] = found[name].where(~found[name].isnan(), expected[name])
    assert_agree(program, found, expected)
