"""A test that asks for `device` runs once on each back end that this process has.

Triton is one of them with a GPU, or with `TRITON_INTERPRET=1`, which `test_triton.py` sets in a subprocess.
"""

import os

import pytest
import torch

from torchrl_shapes import kernels

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
FUSED = [("numba", "cpu")]
if INTERPRETED or torch.cuda.is_available():
    FUSED.append(("triton", "cpu" if INTERPRETED else "cuda"))


@pytest.fixture(params=[("reference", "cpu"), *FUSED], ids="-".join)
def device(request):
    """Force a back end for the test, and give its device."""
    with kernels.use_backend(request.param[0]):
        yield request.param[1]


@pytest.fixture(params=FUSED, ids="-".join)
def fused(request):
    """A fused back end's name and device. It is not forced."""
    return request.param
