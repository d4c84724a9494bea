"""GRPO, DAPO and CISPO: TorchRL's `forward`, on our distribution, with means over the scored tokens only."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.modules import LLMMaskedCategorical
from torchrl.objectives import LossModule
from torchrl.objectives.llm import DAPO, CISPOLoss, GRPOLoss

from .. import values
from .._private import AGGREGATE, CURRENT_LOG_PROB, ENTROPY, KL_PENALTY, LOG_WEIGHT, POLICY_OBJECTIVE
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


class TokenDistribution(LLMMaskedCategorical):
    """TorchRL's class on our kernel, which skips every position outside `mask [*batch, T]`.

    Args:
        legal: a bool mask or an int32 bitmask for each position, or None to allow every token.
        name: the entry that holds the tokens.
    """

    def __init__(
        self, logits: Tensor, mask: Tensor, legal: Tensor | None, ignore_index: int, name: str
    ) -> None:
        super().__init__(logits, mask, ignore_index)
        if legal is None:
            legal = logits.new_full((word_count(logits.shape[-1]),), -1, dtype=torch.int32).expand(
                *mask.shape, -1
            )
        given: dict[str, Any] = {"mask" if legal.dtype == torch.bool else "bitmask": keep(mask, legal)}
        self.name, self.fused = name, MaskedCategorical(logits, **given)

    def log_prob(self, value: Tensor) -> Tensor:
        """0 outside `mask`, and for `ignore_index`."""
        if value.shape[value.ndim - self.mask.ndim :] != self.mask.shape:
            found = f"{self.name} {list(value.shape)} does not fit logits {list(self.logits.shape)}."
            raise ShapeError(found, fix="Store the whole sequences, prompts included.", entry=self.name)
        is_scored = self.mask & (value != self.ignore_index)
        index = keep(is_scored, values.read_index(value))
        if values.may_check(index):
            values.refuse_out_of_range(index.unsqueeze(-1), value, self.logits.shape[-1:], self.name)
        log_prob = self.fused.log_prob(index)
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

    sequences: Tensor | None  # bool `[*batch]`: those that no loss mask excludes
    scored: Tensor | None = None  # bool `[*batch, T]`, once it is known
    is_obeyed: bool = False  # the batch's mask of legal tokens reached the distribution


class _Running(threading.local):
    call: _Call | None = None


_running = _Running()


def _padded(data: TensorDictBase, key: NestedKey, fill: float) -> Tensor | None:
    """An entry, with ragged sequences padded on the left as TorchRL pads the tokens."""
    return data.get(key, None, as_padded_tensor=True, padding_side="left", padding_value=fill)


def _legal_tokens(data: TensorDictBase, logits: Tensor, scored: Tensor) -> Tensor | None:
    """The stored mask or bitmask, `[*batch, T, width]`. A shorter one is for the last positions."""
    (*batch, length, n), mask, bitmask = logits.shape, _padded(data, MASK, 1), _padded(data, BITMASK, -1)
    if mask is not None and bitmask is not None:
        raise ShapeError(f"The batch has both {MASK} and {BITMASK}.", fix="Keep one.", entry=MASK)
    name, legal = (BITMASK, bitmask) if mask is None else (MASK, mask)
    if legal is None:
        return None
    stored, width = list(legal.shape), n if name == MASK else legal.shape[-1]
    count = legal.shape[len(batch) : -1].numel()
    if count > length or legal.shape[-1] != width or (count == 1 < length and scored[..., :-1].any()):
        raise ShapeError(
            f"{name} {stored} does not fit logits {list(logits.shape)}.",
            fix=f"{_ALIGN} Expand a mask that all positions share. A packed one belongs in {BITMASK}.",
            entry=name,
        )
    legal = conform(name, legal, tuple(batch), (count,), (width,), share=False).to(logits.device)
    if name == BITMASK:
        legal = read_bitmask(legal, logits[..., length - count :, :], name)
    elif legal.dtype != torch.bool:
        legal, odd = values.read_mask(keep(scored[..., length - count :], legal), name)
        legal = legal if odd is None else keep(~odd, legal)  # a position with no legal token gives NaN
    if count == length:
        return legal
    return torch.cat([legal.new_full((*batch, length - count, width), -1), legal], -2)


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
        keys, scored = self._loss.tensor_keys, values.read_mask(dist.mask, "The mask of positions")[0]
        if (
            stored := _padded(self._data, keys.sample_log_prob, 0)
        ) is not None and stored.shape == scored.shape:
            scored = scored & stored.isfinite()  # TorchRL leaves those out as well
        legal = _legal_tokens(self._data, dist.logits, scored)
        if _running.call is not None:
            _running.call.is_obeyed = True
        return TokenDistribution(dist.logits, scored, legal, dist.ignore_index, label(keys.action))


def _forward(loss: GRPOLoss, method: Callable[..., Any], tensordict: TensorDictBase) -> Any:
    data, sequences = aligned(loss, tensordict)
    before, _running.call = _running.call, (call := _Call(sequences))
    try:
        out = method(loss, data)
    finally:
        _running.call = before
    if not call.is_obeyed and (names := [name for name in (MASK, BITMASK) if name in data]):
        raise ShapeError(
            f"{names[0]} cannot be applied, since the log-probs do not come from an LLMMaskedCategorical.",
            fix="Return one from the actor. If your own code applies the mask, store it under another name.",
            entry=names[0],
        )
    out.kl_approx = _over_scored(out.kl_approx, call)
    if out.entropy is not None:
        out.entropy = _over_scored(out.entropy, call)
    return out


def aligned(loss: GRPOLoss, data: TensorDictBase) -> tuple[TensorDictBase, Tensor | None]:
    """A shallow copy in the shapes that TorchRL reads right, and the sequences that count."""
    keys, data, sequences = loss.tensor_keys, data.copy(), None
    tokens, stored = _padded(data, keys.action, -100), _padded(data, keys.sample_log_prob, 0)
    if tokens is None or stored is None or (advantage := _padded(data, keys.advantage, 0)) is None:
        return data, None  # TorchRL names what is missing
    if stored.ndim != tokens.ndim:
        stored = conform(keys.sample_log_prob, stored, tokens.shape[:-1], tokens.shape[-1:], (), share=False)
    batch, length = tuple(stored.shape[:-1]), stored.shape[-1]
    shares = [size in (1, own) for size, own in zip(advantage.shape, (*batch, length, 1), strict=False)]
    if advantage.ndim != stored.ndim + 1 or not all(shares):
        advantage = advantage.reshape(
            fit(label(keys.advantage), advantage.shape, batch, (length,), (1,), True)
        )
    for key in loss_masks(loss, data):
        if (mask := _padded(data, key, 0)) is not None:
            valid = conform(key, mask != 0, batch, (length,), ())
            stored, sequences = keep(valid, stored, nan), keep(sequences, valid.any(-1))  # NaN is not scored
            del data[key]
    return data.set(keys.advantage, advantage).set(keys.sample_log_prob, stored), sequences


def _over_scored(mean: Tensor, call: _Call | None) -> Tensor:
    """From a mean over all positions, of terms that are 0 in prompts and padding, to one over the rest."""
    if call is None or call.scored is None:
        return mean
    return mean * call.scored.numel() / call.scored.sum().clamp_min(1)


def _current_log_prob(loss: GRPOLoss, method: Callable[..., Any], tensordict: TensorDictBase) -> Any:
    return method(shallow_copy(loss, actor_network=_Actor(loss, tensordict)), tensordict)


def _log_weight(loss: GRPOLoss, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    out = method(loss, *args, **kwargs)
    if _running.call is not None:
        _running.call.scored = out[-1]
    return out


def _entropy(loss: GRPOLoss, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    return keep(None if _running.call is None else _running.call.scored, method(loss, *args, **kwargs))


def _policy_objective(loss: GRPOLoss, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    terms, clip_fraction = method(loss, *args, **kwargs)
    return terms, _over_scored(clip_fraction, _running.call)


def _kl_penalty(loss: GRPOLoss, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = _running.call
    weighted, penalty = (_over_scored(x, call) for x in method(loss, *args, **kwargs))
    if call is not None and call.scored is not None and (group := group_of(loss)) is not None:
        weighted = group.weighted(weighted, call.scored.sum())
    return weighted, penalty


def _aggregate(
    loss: GRPOLoss, method: Callable[..., Any], value: Tensor, mask: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    out, call = method(loss, keep(mask, value), mask, *args, **kwargs), _running.call
    if call is None or "none" in (loss.aggregation, loss.reduction):
        return out
    count = mask.sum()
    if loss.aggregation == "prompt_mean":  # over the first axis alone
        sequences = mask.new_ones(mask.shape[:-1]) if call.sequences is None else call.sequences
        count = sequences.sum(0).unsqueeze(-1)
        out = out if call.sequences is None else out * len(sequences) / count.clamp_min(1)
    return out if (group := group_of(loss)) is None else group.weighted(out, count)


_HOOKS: dict[str, Callable[..., Any]] = {
    CURRENT_LOG_PROB: _current_log_prob,
    LOG_WEIGHT: _log_weight,
    ENTROPY: _entropy,
    POLICY_OBJECTIVE: _policy_objective,
    KL_PENALTY: _kl_penalty,
    AGGREGATE: _aggregate,
}


@builder.register(GRPOLoss)
def _wrapped_loss(cls: type[LossModule]) -> type:
    """The hooks lie below a user's subclass, whose own steps stay as they were written."""
    bases: list[LossModule] = [base for base in cls.__mro__ if issubclass(base, GRPOLoss)]
    # TorchRL copies `forward` into each subclass, so that hook goes above the last copy.
    copy, theirs = next(x for x in bases if is_torchrls(x.forward)), next(filter(is_torchrls, bases))
    steps = {name: around(getattr(theirs, name), hook) for name, hook in _HOOKS.items()}
    hooked = beneath(beneath(cls, copy, forward=around(copy.forward, _forward)), theirs, **steps)
    return subclass(hooked, (Wrapped,), {}, _plain_class=cls)
