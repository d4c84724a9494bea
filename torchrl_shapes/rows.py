"""Logits and their mask, paired by the contract and handed to the kernels as `[rows, n]`."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from math import inf, isfinite, nan, prod
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import kernels, values
from ._private import is_parameter, version
from ._tensors import ragged
from ._versions import refuse_in_plain_loss
from .errors import ShapeError, warn
from .kernels import bits, reference
from .shapes import Shape, pair, read_action

# True while a wrapped loss runs: it aligns whatever a repaired shape would meet.
_quiet = ContextVar("quiet", default=False)
_Result = TypeVar("_Result")
_BYTES = (torch.int8, torch.uint8)


def quietly(function: Callable[..., _Result], /, *args: object, **kwargs: object) -> _Result:
    """Run `function` with no warning of repaired shapes."""
    if is_compiling():
        return function(*args, **kwargs)
    token = _quiet.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _quiet.reset(token)


class Rows:
    """A batch of masked softmaxes. Building one reads no logit, unless there is `_prepare` to do.

    Its results are float32, or float64 for float64 logits.

    Args:
        logits: `[*L, n]`.
        mask: `[*M, n]`, packed or not, or None if every action is legal.
        nvec: the widths of the heads that the last axis is cut into. One head by default.
        validate: check values even where that costs a host sync.
        temperature: divides the logits. A number, or a tensor with one number or one for each row.
    """

    def __init__(
        self,
        logits: Tensor,
        mask: Tensor | bits.Bits | None,
        nvec: Shape | None = None,
        validate: bool | None = None,
        temperature: float | Tensor = 1.0,
    ) -> None:
        if mask is None and isinstance(logits, Tensor):
            mask = logits if logits.is_nested else logits.new_ones(logits.shape[-1:], dtype=torch.bool)
        require_tensors(logits, mask.data if isinstance(mask, bits.Bits) else mask)
        assert mask is not None
        self.plan = plan = pair(logits.shape, mask.shape, "logits", "mask", True)
        self.batch = plan.batch
        self.n = logits.shape[-1]
        self.nvec = nvec or (self.n,)
        self.validate = validate
        self.warned = False
        heat = odd = backend = None
        if type(temperature) is not float or temperature != 1:
            heat = values.read_temperature(temperature, self.batch, logits, validate)
            backend = kernels.preparer(logits, mask, self.nvec, heat)
        if isinstance(mask, Tensor) and mask.dtype != torch.bool:
            is_unread = mask.dtype in _BYTES and not values.may_check(mask, validate)
            if is_unread and (backend or kernels.preparer(logits, mask, self.nvec, None)) == "triton":
                backend = "triton"  # its one launch checks the bytes too
            else:
                mask, odd = values.read_mask(mask, "mask", validate)
        if backend is not None:
            self._hold(logits, mask)
            self._prepare(heat, backend)
        else:  # Torch counts no write by a fused optimiser or NumPy, and none to an inference tensor.
            is_exposed = not is_compiling() and (is_parameter(logits) or logits.is_inference())
            self._hold(_snapshot(logits) if is_exposed else logits, bits.private_copy(mask))
        if odd is not None:
            self.poison(odd.reshape(*plan.mask, 1))
        if plan.repaired:
            self.warn(f"mask {list(mask.shape)}", f"logits {list(logits.shape)}")

    def _hold(self, logits: Tensor, mask: Tensor | bits.Bits) -> None:
        """Keep these. `plan` says how to view them."""
        self.source, self.source_mask = logits, mask
        self.version = version(logits)

    def _prepare(self, heat: float | Tensor | None, backend: str) -> None:
        if isinstance(heat, Tensor):
            heat = heat.expand(*self.batch, 1).reshape(-1, 1)
        self._hold(*kernels.prepare(self.operands(), heat, backend))
        self.plan = self.plan._replace(logits=self.batch)
        if not self.plan.repeat:  # `operands` has expanded the mask
            self.plan = self.plan._replace(mask=self.batch, repeat=1)

    def __getstate__(self) -> dict[str, Any]:
        self.require_unchanged()
        return self.__dict__ | {"source_mask": bits.as_tensor(self.source_mask)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # Copied tensors count their writes anew.
        self._hold(self.source, bits.from_tensor(state["source_mask"], self.n))

    def poison(self, bad: Tensor) -> None:
        """Make NaN of every result in the rows `bad [*batch, 1]`, which may be shared."""
        logits = torch.where(bad, nan, self.source.reshape(*self.plan.logits, self.n))
        heads = self._by_head(self._table())  # an empty one would hide the NaN
        mask = bits.from_tensor(torch.cat([x | (bad & ~x.bool().any(-1, True)) for x in heads], -1), self.n)
        self.plan = pair(logits.shape, mask.shape, "logits", "mask", True)
        self._hold(logits, mask)

    def warn(self, found: str, against: str) -> None:
        if is_compiling() or self.warned or _quiet.get():
            return
        if torch.is_grad_enabled() and self.source.requires_grad:
            self.warned = True
            what = f"{found} was matched row by row with {against}, so results have the shape "
            refuse_in_plain_loss(what := f"{what}{list(self.batch)}.")
            warn(
                f"{what} An unwrapped loss may broadcast them against other entries: use "
                "torchrl_shapes.wrap(loss)."
            )

    def require_unchanged(self) -> None:
        if not is_compiling() and self.version != version(self.source):
            raise ShapeError(
                "The logits were changed in place after this distribution was built, and it keeps no copy "
                "of them.",
                fix="Build it from `logits.clone()`, or build it again.",
            )

    @property
    def logits(self) -> Tensor:
        """`[*batch, n]`, as given."""
        self.require_unchanged()
        return self.source.reshape(*self.plan.logits, self.n).expand(*self.batch, self.n)

    @property
    def mask(self) -> Tensor:
        """Bool `[*batch, n]`."""
        return bits.unpack(self.source_mask).reshape(*self.plan.mask, self.n).expand(*self.batch, self.n)

    @property
    def legal(self) -> Tensor:
        """`mask`, or int32 `[*batch, words]` if it was given so. `bits.from_tensor` takes both."""
        return self._table().expand(*self.batch, -1)

    def _table(self) -> Tensor:
        table = bits.as_tensor(self.source_mask)
        return table.reshape(*self.plan.mask, table.shape[-1])

    def _by_head(self, legal: Tensor) -> Sequence[Tensor]:
        return legal.split(self.nvec, -1) if legal.dtype == torch.bool else [legal]

    def empty(self) -> Tensor:
        """Bool `[*batch, heads]`: no action is legal."""
        return torch.stack([~part.bool().any(-1) for part in self._by_head(self.legal)], -1)

    def forbids(self, index: Tensor) -> Tensor:
        """Bool `[*sample, *batch]` for in-range `index [..., heads]`. An empty head forbids nothing."""
        starts = index.new_tensor([sum(self.nvec[:head]) for head in range(len(self.nvec))])
        legal = self.legal.expand(*index.shape[:-1], -1)
        if legal.dtype == torch.bool:
            return (~legal.gather(-1, index + starts) & ~self.empty()).any(-1)
        return ((legal.gather(-1, index // 32) >> index % 32 & 1 == 0) & ~self.empty()).any(-1)

    def heads(self) -> list[tuple[Tensor, Tensor]]:
        """For each head, `reference.log_softmax`: log-probs that are 0 in dead slots, and the live slots."""
        parts = zip(self.logits.split(self.nvec, -1), self.mask.split(self.nvec, -1), strict=True)
        return [reference.log_softmax(logits, mask) for logits, mask in parts]

    def operands(self) -> kernels.Operands:
        self.require_unchanged()
        logits, mask, repeat = self.source, self.source_mask, self.plan.repeat
        if self.plan.logits != self.batch:
            logits = self.logits
        if logits.ndim != 2 or len(self.batch) != 1:
            logits = logits.reshape(-1, self.n)
        if not repeat:
            mask, repeat = bits.from_tensor(self.legal, self.n), 1
        table = mask if len(mask.shape) == 2 else bits.as_table(mask)
        return kernels.Operands(logits, table, repeat, self.nvec)

    def entropy(self) -> Tensor:
        """`[*batch]`."""
        entropy = kernels.score(self.operands(), None)[1]
        return entropy if len(self.batch) == 1 else entropy.reshape(self.batch)

    def softmax(self, floor: float | None = None) -> Tensor:
        """`[*batch, n]`: probabilities, or with `floor` log-probs that hold it in dead slots."""
        result = kernels.softmax(self.operands(), floor)
        return result if len(self.batch) == 1 else result.reshape(*self.batch, self.n)

    def align(self, action: Tensor, event: Shape) -> Tensor:
        """Return `action` as `[*sample, *batch, *event]`."""
        if not isinstance(action, Tensor):
            action = torch.as_tensor(action, device=self.source.device)
        shape, repaired = read_action(action.shape, self.batch, event)
        if repaired:
            self.warn(f"action {list(action.shape)}", f"a distribution of batch shape {list(self.batch)}")
            return action.reshape((*shape, *event))
        return action if action.ndim - len(event) == len(shape) else action.expand((*shape, *event))

    def score(self, index: Tensor) -> tuple[Tensor, Tensor | None]:
        """Score int64 `index [*sample, *batch, heads]`: NaN if out of range, `-inf` if forbidden.

        Returns the log-prob `[*sample, *batch]`, and the entropy `[*batch]` if it came for free.
        """
        given = self.operands()
        if index.ndim == 2 and len(self.batch) == 1:  # as the kernels take it
            return kernels.score(given, index)
        shape = index.shape[:-1]
        if (samples := prod(shape[: len(shape) - len(self.batch)])) != 1:
            index = index.reshape(samples, given.logits.shape[0], len(self.nvec))
            return kernels.score_samples(given, index).reshape(shape), None
        log_prob, entropy = kernels.score(given, index.reshape(-1, len(self.nvec)))
        return log_prob.reshape(shape), entropy.reshape(self.batch)

    def suspect(self, log_prob: Tensor) -> bool:
        """Whether the actions behind `log_prob` need a closer look. One reduction clears them all."""
        if not values.may_check(log_prob, self.validate) or not log_prob.numel():
            return False
        return not isfinite(log_prob.detach().min().item())

    def sample(self, sample_shape: Shape) -> tuple[Tensor, Tensor]:
        """Draw an index `[*sample, *batch, heads]`, with its log-prob `[*sample, *batch]`. No gradient."""
        return kernels.sample(self.operands(), prod(sample_shape), (*sample_shape, *self.batch))

    def mode(self) -> Tensor:
        """The most likely index, `[*batch, heads]`."""
        logits = self.logits.detach()
        if bits.in_words(self.source_mask):  # a kernel masks the logits, so the words stay packed
            return Rows(logits, bits.from_words(self.legal, self.n), temperature=0.0).logits.argmax(-1, True)
        ranked = torch.where(self.mask, torch.where(logits.isnan(), inf, logits), -inf)  # ONNX skips NaN
        return torch.stack([part.argmax(-1) for part in ranked.split(self.nvec, -1)], -1)


def _snapshot(logits: Tensor) -> Tensor:
    with torch.enable_grad():  # a result may be asked for later, outside `no_grad`
        return logits.clone()


def read_bitmask(bitmask: Tensor, logits: Tensor, name: str = "bitmask") -> Tensor:
    """Return `bitmask [*M, words]` as int32, if it fits `logits [*L, n]`."""
    require_tensors(logits, bitmask)
    if bitmask.dtype not in (torch.int32, torch.uint32, torch.int64):
        raise ShapeError(
            f"{name} {list(bitmask.shape)} has dtype {bitmask.dtype}, but a bitmask is int32.",
            fix="Keep it as the grammar engine wrote it. One flag for each action is a plain mask.",
            entry=name,
        )
    if logits.ndim and bitmask.shape[-1:] != (words := bits.word_count(logits.shape[-1]),):
        raise ShapeError(
            f"{name} {list(bitmask.shape)} does not end in the {words} words that {logits.shape[-1]} "
            "actions take.",
            fix="Allocate it for the width of the logits, which can exceed the tokenizer's. Or pad it with "
            f"0, as in `torch.nn.functional.pad(bitmask, (0, {words} - bitmask.shape[-1]))`.",
            entry=name,
        )
    pair(logits.shape, bitmask.shape, "logits", name, False)
    return bitmask.int()


def require_tensors(logits: Tensor, mask: Tensor | None) -> None:
    if isinstance(logits, Tensor) and isinstance(mask, Tensor):
        if logits.is_nested or mask.is_nested:
            raise ragged("logits" if logits.is_nested else "mask", "is a jagged tensor")
        if not logits.is_floating_point():
            raise ShapeError(
                f"logits have dtype {logits.dtype}.", fix="Pass floating-point logits, and the mask as mask=."
            )
        if logits.device != mask.device:
            raise ShapeError(
                f"mask is on {mask.device} and logits on {logits.device}.", fix="Move one with `.to()`."
            )
        return
    name, found = ("mask", mask) if isinstance(logits, Tensor) else ("logits", logits)
    fix = "Check that its key is in the TensorDict." if found is None else "Convert it with torch.as_tensor."
    raise ShapeError(f"{name} must be a tensor, but is {type(found).__name__}.", fix=fix)
