"""The masked softmax on `[rows, n]`, fused: Numba on the CPU, Triton on CUDA, and a PyTorch reference."""

from . import threads  # noqa: F401  # not lazily: it must see any later fork
from .backends import last_backend, use_backend
from .ops import sample, score, score_samples

__all__ = ["last_backend", "sample", "score", "score_samples", "use_backend"]
