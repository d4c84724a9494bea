"""An ordered choice of `k` legal items, without replacement."""

from collections.abc import Sequence
from math import inf, nan
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import pad

from .. import values
from ..ranking import in_order, read_count, sort_keys
from ..rows import Rows, require_tensors
from . import draws
from .base import MaskedDistribution, OnEmpty


class Fault(NamedTuple):
    """Something that is wrong with the slates in `rows`."""

    rows: Tensor
    found: str
    fix: str


class MaskedPlackettLuce(MaskedDistribution):
    """Draws `k` legal items in turn, each from the softmax of those left. Actions are *slates* `[*batch, k]`.

    A slate ends in -1 where fewer than `k` items are legal. `logits` and `probs` are those of the first draw.

    Args:
        logits: `[*L, n]`.
        mask: `[*M, n]`, True or 1 where legal.
        k: the length of a slate.
        neg_inf: the log-prob reported for a slate that has a forbidden item or ends too early.
        on_empty: a row with no legal item plays -1 and adds nothing (`"zero"`), or is an error (`"raise"`).
        validate_args: True checks values on a GPU and under `torch.compile` too, at the cost of a sync.

    Example:
        >>> import torch
        >>> from torchrl_shapes import MaskedPlackettLuce
        >>> mask = torch.tensor([[True, True, True], [False, True, False]])
        >>> dist = MaskedPlackettLuce(torch.tensor([2.0, 1.0, 0.0]), mask=mask, k=2)
        >>> dist.mode.tolist()
        [[0, 1], [1, -1]]
        >>> dist.log_prob(dist.mode)
        tensor([-0.7209,  0.0000])
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {"logits": constraints.real_vector}

    def __init__(
        self,
        logits: Tensor,
        *,
        mask: Tensor,
        k: int,
        neg_inf: float = -inf,
        on_empty: OnEmpty = "zero",
        validate_args: bool | None = None,
    ) -> None:
        require_tensors(logits, mask)
        self.k = read_count(k)
        self._setup(Rows(logits, mask, None, validate_args), (self.k,), neg_inf, on_empty)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(-1, self._rows.n - 1), 1)

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Slates `[*sample_shape, *batch, k]`: the largest logits after Gumbel noise is added."""
        keys = sort_keys(self._rows)
        # float64, since 24 random bits cannot reach the tail of a large catalogue
        keys = keys if keys.device.type == "mps" else keys.double()
        noise = torch.rand_like(keys.expand((*(sample_shape or ()), *keys.shape)))
        gumbel = -(-noise.clamp_min(torch.finfo(torch.float32).tiny).log()).log()
        # Equal logits near `finfo.min` would swallow plain noise, and always come in one order.
        noisy = keys + gumbel * (1e-12 * keys.abs()).clamp(1, 1e30)
        best, slots = noisy.topk(min(self.k, self._rows.n))
        return self._encode(torch.where(best == -inf, -1, slots))

    @property
    def mode(self) -> Tensor:
        """The most likely slate: the best legal items, best first, and in their own order on a tie."""
        return self._encode(in_order(sort_keys(self._rows), min(self.k, self._rows.n)))

    def entropy(self) -> Tensor:
        """`[*batch]`: a random estimate, whose value and derivatives are all unbiased. Exact for `k = 1`."""
        drawn = draws.score(self._rows, self.sample((2,)))
        each = drawn.entropies()
        # Earlier items decide what a draw chooses among (DiCE, Foerster et al., 2018). The other slate is the
        # baseline for that.
        earlier = torch.nn.functional.pad(drawn.log_probs[..., :-1].cumsum(-1), (1, 0))
        return (each + (earlier - earlier.detach()).expm1() * (each - each.detach().flip(0))).sum(-1).mean(0)

    def _encode(self, index: Tensor) -> Tensor:
        return index if self.k <= self._rows.n else pad(index, (0, self.k - self._rows.n), value=-1)

    def _decode(self, action: Tensor) -> Tensor:
        if self.k == 1 and isinstance(action, Tensor) and action.shape == self.batch_shape:
            action = action.unsqueeze(-1)
        action = self._rows.align(action, (self.k,))
        index = values.read_index(action)
        return torch.where(index == action, index, -2) if action.is_floating_point() else index

    def _score(self, index: Tensor) -> tuple[Tensor, None]:
        drawn = draws.score(self._rows, index)
        is_outside, is_no_slate = draws.malformed(index, self._rows.n)
        log_prob = drawn.log_probs.sum(-1)
        is_bad = is_outside | (is_no_slate & ~drawn.is_empty)
        is_impossible = drawn.is_impossible & ~drawn.is_empty & ~log_prob.isnan()
        log_prob = torch.where(is_bad, nan, torch.where(is_impossible, -inf, log_prob))
        if self._excluded is not None:
            log_prob = torch.where(self._excluded & (is_bad | is_impossible), 0, log_prob)
        return log_prob, None

    def _refuse(self, index: Tensor, action: Tensor) -> None:
        name = self._stored_as or "action"
        for rows, found, fix in self._faults(index, with_impossible=self._stored_as is not None):
            values.refuse(rows, name, f"{name} {list(action.shape)} {found}", fix)

    def _faults(self, index: Tensor, with_impossible: bool = True) -> list[Fault]:
        """What is wrong with the slates `index`. No row has more than one fault."""
        n, drawn = self._rows.n, draws.score(self._rows, index)
        is_outside, is_no_slate = draws.malformed(index, n)
        is_judged = ~is_outside & ~drawn.is_empty
        store = "Store the slate that the policy chose, and exclude padding with a loss mask."
        faults = [
            Fault(is_outside, f"has an item that is not a whole number from -1 to {n - 1}", store),
            Fault(is_judged & is_no_slate, "repeats an item, or has one after -1", store),
        ]
        if with_impossible:
            is_impossible = is_judged & ~is_no_slate & drawn.is_impossible
            is_forbidden = ((index >= 0) & ~drawn.is_drawn).any(-1)
            fix = f"Store the mask that the policy saw when it acted. {store}"
            faults += [
                Fault(is_impossible & is_forbidden, "has an item that is forbidden by its mask", fix),
                Fault(is_impossible & ~is_forbidden, "ends in -1 while a legal item is left", fix),
            ]
        if self._excluded is None:
            return faults
        return [fault._replace(rows=fault.rows & ~self._excluded) for fault in faults]
