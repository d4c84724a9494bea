"""Inputs for the kernels, and what the oracle makes of them."""

import os
import subprocess
import sys
from math import inf, nan
from pathlib import Path
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from tests import oracle
from torchrl_shapes import kernels

from . import flat


class Case(NamedTuple):
    logits: torch.Tensor
    mask: torch.Tensor
    action: torch.Tensor
    repeat: int
    nvec: tuple[int, ...]

    def to(self, device):
        return Case(*(restride(x, x.stride(), device) for x in self[:3]), *self[3:])

    def operands(self):
        return kernels.Operands(self.logits, self.mask, self.repeat, self.nvec)

    def row_masks(self):
        return self.mask[[row // self.repeat % len(self.mask) for row in range(len(self.logits))]]


def restride(tensor, strides, device="cpu"):
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(tensor)


def simple(rows=5, nvec=(19,), device="cpu", dtype=torch.float32):
    """Random logits, about half of them legal, and a legal action in every head."""
    action = torch.stack([torch.randint(n, (rows,)) for n in nvec], -1)
    chosen = torch.cat([torch.arange(n) == action[:, head, None] for head, n in enumerate(nvec)], -1)
    mask = chosen | (torch.rand(chosen.shape) < 0.5)
    return Case(torch.randn(mask.shape, dtype=dtype).to(device), mask.to(device), action.to(device), 1, nvec)


@st.composite
def cases(draw):
    """Any strides and sharing, with empty heads, forbidden actions, legal `-inf` and junk under the mask."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    widths = st.sampled_from([1, 2, 3, 6, 15, 16, 17, 32, 49, 96, 97, 112, 130])
    nvec = tuple(draw(st.lists(widths, min_size=1, max_size=3)))
    rows, n = draw(st.sampled_from([1, 2, 3, 6, 16, 19])), sum(nvec)
    masks, repeat = draw(st.sampled_from([rows, rows, 1, 2, 3])), draw(st.sampled_from([1, 1, 2, 3]))
    logits = torch.randn(rows, n) * draw(st.sampled_from([1, 5, 50])) + draw(st.sampled_from([0, 1e4, -1e4]))
    logits[torch.rand(rows, n) < draw(st.sampled_from([0, 0.3]))] = -inf
    mask = torch.rand(masks, n) < draw(st.sampled_from([0.5, 0.05, 1]))
    legal = Case(logits, mask, None, repeat, nvec).row_masks()
    logits = torch.where(legal, logits, torch.tensor([nan, inf, -inf, 3e38])[torch.randint(4, (rows, n))])
    preference = torch.rand(rows, n) + legal * (torch.rand(rows, 1) < 0.8)
    action = torch.stack([part.argmax(-1) for part in preference.split(nvec, -1)], -1)
    logits = logits.to(draw(st.sampled_from([torch.float32, torch.float32, torch.bfloat16])))

    def lay_out(x):
        height, width = x.shape
        return restride(x, draw(st.sampled_from([(width, 1), (width + 3, 1), (1, height), (2 * width, 2)])))

    return Case(lay_out(logits), lay_out(mask), lay_out(action), repeat, nvec)


def with_gradient(function, logits, weights):
    logits = logits.detach().requires_grad_()
    results = function(logits)
    (grad,) = torch.autograd.grad(results, logits, [w.to(results[0]) for w in weights])
    return [x.detach().cpu() for x in (*results, grad)]


def expected(case, logits):
    """The oracle's log-prob and entropy, differentiable in `logits`."""
    mask, logits = case.row_masks().cpu(), logits.cpu()
    return oracle.log_prob(logits, mask, case.action.cpu(), case.nvec), oracle.entropy(
        logits, mask, case.nvec
    )


def assert_matches_oracle(case, score=flat.score, scale=1.0):
    weights = torch.randn(2, len(case.logits)) * scale
    *results, grad = with_gradient(lambda x: score(x, *case[1:]), case.logits, weights)
    *wanted, wanted_grad = with_gradient(lambda x: expected(case, x), case.logits.double(), weights)
    assert grad.dtype == case.logits.dtype
    assert {x.dtype for x in results} == {torch.promote_types(grad.dtype, torch.float32)}
    torch.testing.assert_close(results, wanted, rtol=2e-6, atol=2e-6, check_dtype=False)
    rtol = max(1e-5, torch.finfo(grad.dtype).eps)
    torch.testing.assert_close(grad.double(), wanted_grad, rtol=rtol, atol=2e-6 * scale)
    assert not grad[~case.row_masks().cpu()].any()


def run_python(*arguments, cwd=Path(__file__).parents[2], **env):
    """Run a fresh interpreter, which must succeed, and return what it printed."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | env, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
