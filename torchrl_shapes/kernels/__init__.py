"""The fused ops, on `[rows, n]`: Numba on the CPU, Triton on CUDA, and a PyTorch reference."""

from . import threads  # not lazily: it must see any later fork
from .backends import last_backend, use_backend
from .dense_ops import cross_entropy, kl_divergence, softmax
from .linear_ops import linear
from .loss_ops import clipped_objective, normalized_advantage, value_loss
from .operands import Operands
from .prepare_ops import prepare, preparer
from .scan import generalized_advantage, reverse_scan
from .score_ops import backward_passes, sample, score, score_samples
