"""GRPO, DAPO and CISPO: TorchRL's `forward`, on our distribution, with means over the scored tokens only."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf, nan
from typing import TYPE_CHECKING, Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.modules import LLMMaskedCategorical
from torchrl.objectives import LossModule
from torchrl.objectives.llm import DAPO, CISPOLoss, GRPOLoss

from .. import values
from .._tensors import keep, label
from ..distributions.categorical import MaskedCategorical
from ..errors import ShapeError
from ..kernels.bits import word_count
from ..rows import read_bitmask
from ..shapes import fit
from .batch.align import conform
from .batch.kind import loss_masks
from .processes import group_of
from .subclass import Wrapped, around, beneath, builder, is_torchrls, shallow_copy, subclass

SUPPORTED = (GRPOLoss, DAPO, CISPOLoss)
MASK, BITMASK = "action_mask", "action_bitmask"
_ALIGN = "Store in row t the tokens that were legal when token t was drawn, up to the last token."
_ADVANTAGE = "Give one number for each sequence, or one for each of its tokens, prompts included."


class TokenDistribution(LLMMaskedCategorical):
    """TorchRL's class on our kernel, which skips positions outside `mask`. `name` is the tokens' entry."""

    def __init__(self, plain: LLMMaskedCategorical, mask: Tensor, legal: Tensor, name: str) -> None:
        super().__init__(plain.logits, mask, plain.ignore_index)
        given: dict[str, Any] = {"mask" if legal.dtype == torch.bool else "bitmask": keep(mask, legal)}
        self.name, self.fused = name, MaskedCategorical(plain.logits, **given)

    def log_prob(self, value: Tensor) -> Tensor:
        """0 outside `mask`, and for `ignore_index`."""
        if value.shape[value.ndim - self.mask.ndim :] != self.mask.shape:
            found = f"{self.name} {list(value.shape)} does not fit logits {list(self.logits.shape)}."
            raise ShapeError(found, fix="Store the whole sequences, prompts included.", entry=self.name)
        is_scored = self.mask & (value != self.ignore_index)
        log_prob = self.fused.log_prob(keep(is_scored, value))
        is_bad = is_scored & ((log_prob == -inf) | self.fused._rows.empty().squeeze(-1))
        if values.may_check(is_bad):
            values.refuse(is_bad, self.name, f"{self.name} is forbidden by its mask or its logit", _ALIGN)
        return keep(is_scored, log_prob.masked_fill(is_bad, nan))

    def entropy(self) -> Tensor:
        return self.fused.entropy()

    def sample(self, sample_shape: Any = None) -> Tensor:
        return self.fused.sample(sample_shape)

    @property
    def mode(self) -> Tensor:
        return self.fused.mode


@dataclass
class _Call:
    """One call of TorchRL's `forward`, whose steps hand on too little to take a mean."""

    sequences: Tensor | None = None  # bool `[*batch]`: those that no loss mask excludes
    scored: Tensor | None = None  # bool `[*batch, T]`, once it is known
    is_obeyed: bool = False  # the batch's mask of legal tokens reached the distribution


_running = threading.local()


def _call() -> _Call:
    return getattr(_running, "call", None) or _Call()


def _padded(data: TensorDictBase, key: NestedKey, fill: float) -> Tensor | None:
    """An entry, with ragged sequences padded on the left as TorchRL pads the tokens."""
    with suppress(RuntimeError):  # padding fails on an entry with no axis of its own
        return data.get(key, None)
    return data.get(key, as_padded_tensor=True, padding_side="left", padding_value=fill)


def _legal_tokens(data: TensorDictBase, logits: Tensor, scored: Tensor) -> Tensor:
    """The stored mask or bitmask, `[*batch, T, width]`. A shorter one is for the last positions."""
    (*batch, length, n), mask, bitmask = logits.shape, _padded(data, MASK, 1), _padded(data, BITMASK, -1)
    if mask is not None and bitmask is not None:
        raise ShapeError(f"The batch has both {MASK} and {BITMASK}.", fix="Keep one.", entry=MASK)
    name, legal = (BITMASK, bitmask) if mask is None else (MASK, mask)
    if legal is None:
        return scored.new_full((), -1, dtype=torch.int32).expand(*scored.shape, word_count(n))
    stored, width = list(legal.shape), n if name == MASK else legal.shape[-1]
    count = legal.shape[len(batch) : -1].numel()
    if count > length or legal.shape[-1] != width or (count == 1 < length and scored[..., :-1].any()):
        raise ShapeError(
            f"{name} {stored} does not fit logits {list(logits.shape)}.",
            fix=f"{_ALIGN} Expand a mask that all positions share. A packed one belongs in {BITMASK}. "
            "Rename an entry that is no mask of the vocabulary.",
            entry=name,
        )
    legal = conform(name, legal, tuple(batch), (count,), (width,), share=False).to(logits.device)
    if name == BITMASK:
        legal = read_bitmask(legal, logits[..., length - count :, :], name)
    elif legal.dtype != torch.bool:
        legal = values.read_mask(keep(scored[..., length - count :], legal), name, True)[0]
    return legal if count == length else torch.nn.functional.pad(legal, (0, 0, length - count, 0), value=-1)


class _Actor:
    """Stands in for the actor, and swaps the distribution that any of its methods returns."""

    def __init__(self, loss: GRPOLoss, data: TensorDictBase) -> None:
        self._loss, self._data = loss, data

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._loss.actor_network, name)
        return lambda *args, **kwargs: self._swapped(method(*args, **kwargs))

    def _swapped(self, dist: Any) -> Any:
        if type(dist) is not LLMMaskedCategorical or not dist.position_level_masking:
            return dist
        keys, scored = self._loss.tensor_keys, dist.mask.bool()
        stored = _padded(self._data, keys.sample_log_prob, 0)
        if stored is not None and stored.shape == scored.shape:
            scored = scored & stored.isfinite()  # TorchRL leaves those out as well
        _call().is_obeyed = True
        legal = _legal_tokens(self._data, dist.logits, scored)
        return TokenDistribution(dist, scored, legal, label(keys.action))


def _forward(loss: GRPOLoss, method: Callable[..., Any], tensordict: TensorDictBase) -> Any:
    data, sequences = aligned(loss, tensordict)
    _running.call = call = _Call(sequences)
    try:
        out = method(loss, data)
        out.kl_approx, out.entropy = _over_scored(out.kl_approx), _over_scored(out.entropy)
    finally:
        _running.call = None
    if not call.is_obeyed and (names := [name for name in (MASK, BITMASK) if name in data]):
        raise ShapeError(
            f"{names[0]} cannot be applied: the loss does not use an LLMMaskedCategorical from its actor.",
            fix="Return one from the actor. If your own code applies the mask, store it under another name.",
            entry=names[0],
        )
    key = loss.tensor_keys.advantage
    if call.scored is not None and values.may_check(call.scored):
        is_missing = call.scored & data[key][..., 0].isnan()
        if (own := _padded(tensordict, key, 0)) is not None and not own.isnan().any():  # only padding is NaN
            values.refuse(is_missing, label(key), f"{label(key)} is missing for a scored token", _ADVANTAGE)
    return out


def aligned(loss: GRPOLoss, data: TensorDictBase) -> tuple[TensorDictBase, Tensor | None]:
    """A shallow copy in the shapes that TorchRL reads right, and the sequences that count."""
    keys, data, sequences = loss.tensor_keys, data.copy(), None
    tokens, stored = _padded(data, keys.action, -100), _padded(data, keys.sample_log_prob, 0)
    if tokens is None or stored is None or (advantage := _padded(data, keys.advantage, nan)) is None:
        return data, None  # TorchRL names what is missing
    if stored.ndim != tokens.ndim:
        stored = conform(keys.sample_log_prob, stored, tokens.shape[:-1], tokens.shape[-1:], (), share=False)
    batch, length = tuple(stored.shape[:-1]), stored.shape[-1]
    shares = [size in (1, own) for size, own in zip(advantage.shape, (*batch, length, 1), strict=False)]
    if advantage.ndim != stored.ndim + 1 or not all(shares):
        try:
            advantage = advantage.reshape(fit("advantage", advantage.shape, batch, (length,), (1,), True))
        except ShapeError:  # whose message speaks of agents
            found = f"{label(keys.advantage)} {list(advantage.shape)} does not fit {[*batch, length, 1]}."
            raise ShapeError(found, fix=_ADVANTAGE, entry=label(keys.advantage)) from None
    for key in loss_masks(loss, data):
        if (mask := _padded(data, key, 0)) is not None:
            valid = conform(key, values.read_mask(mask, label(key), True)[0], batch, (length,), ())
            stored, sequences = keep(valid, stored, nan), keep(sequences, valid.any(-1))  # NaN is not scored
    return data.set(keys.advantage, advantage).set(keys.sample_log_prob, stored), sequences


def _over_scored(mean: Tensor | None) -> Any:
    """From a mean over all positions, of terms that are 0 in prompts and padding, to one over the rest."""
    scored = _call().scored
    return mean if mean is None or scored is None else mean * scored.numel() / scored.sum().clamp_min(1)


def _shared(loss: GRPOLoss, mean: Tensor, count: Tensor) -> Tensor:
    return mean if (group := group_of(loss)) is None else group.weighted(mean, count)


class _Steps(GRPOLoss if TYPE_CHECKING else object):  # type: ignore[misc]
    """Goes just above TorchRL's class, so a user's own steps stay as they were written."""

    def _get_cur_log_prob(self, tensordict: TensorDictBase) -> Any:
        other = shallow_copy(self, actor_network=_Actor(self, tensordict))
        return super(_Steps, other)._get_cur_log_prob(tensordict)

    def _log_weight(self, *args: Any, **kwargs: Any) -> Any:
        _, dist, _, _call().scored = out = super()._log_weight(*args, **kwargs)
        _call().is_obeyed &= isinstance(dist, TokenDistribution)
        return out

    def _get_entropy(self, *args: Any, **kwargs: Any) -> Tensor:
        return keep(_call().scored, super()._get_entropy(*args, **kwargs))

    def _compute_policy_objective(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        terms, clip_fraction = super()._compute_policy_objective(*args, **kwargs)
        return terms, _over_scored(clip_fraction)

    def _kl_to_ref(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        penalty, kl = map(_over_scored, super()._kl_to_ref(*args, **kwargs))
        return penalty if (scored := _call().scored) is None else _shared(self, penalty, scored.sum()), kl

    def _aggregate_loss_value(self, value: Tensor, mask: Tensor, tensordict: Any = None) -> Tensor:
        unread = tensordict if _call().sequences is None else None  # or `mask` has its loss masks already
        out = super()._aggregate_loss_value(keep(mask, value), mask, unread)
        if "none" in (self.aggregation, self.reduction):
            return out
        if self.aggregation != "prompt_mean":
            return _shared(self, out, mask.sum())
        count = keep(_call().sequences, mask.new_ones(mask.shape[:-1])).sum(0)[..., None]  # as in TorchRL
        return _shared(self, out * (len(mask) / count.clamp_min(1)), count)


@builder.register(GRPOLoss)
def _wrapped_loss(cls: type[LossModule]) -> type:
    bases: list[LossModule] = [base for base in cls.__mro__ if issubclass(base, GRPOLoss)]
    # TorchRL copies `forward` into each subclass, so that hook goes above the last copy.
    copy, theirs = next(x for x in bases if is_torchrls(x.forward)), next(filter(is_torchrls, bases))
    hooked = beneath(beneath(cls, copy, forward=around(copy.forward, _forward)), theirs, _Steps)
    return subclass(hooked, (Wrapped,), {}, _plain_class=cls)
