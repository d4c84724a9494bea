"""What a wrapped value estimator does around TorchRL's own maths."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl.objectives.value import (
    GAE,
    TD0Estimator,
    TD1Estimator,
    TDLambdaEstimator,
    ValueEstimatorBase,
    VTrace,
)

from ... import _upstream, _versions
from ...errors import ShapeError
from ...excluded import keep
from ...keys import join, label
from ...nested import dense
from ..batch.statistics import standardize_groups, widened
from ..networks.recurrent import explain
from ..subclass import Wrapped, builder
from ..swap import Hook, is_torchrls, subclass, twin
from . import critic
from .estimate import Estimate
from .vtrace import StoredActionVTrace

SUPPORTED = (GAE, _versions.MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace)
_SHIFTED_VALID = "shifted_valid"


class AlignedEstimator(Wrapped):
    """Puts the steps in time order, lets the estimator below it run, and puts the results back.

    Each call runs on a twin of the estimator that holds its state, so calls cannot disturb each other.
    """

    _running_estimate: Estimate | None = None  # set on a twin

    @dispatch
    def forward(self: Any, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Any:
        if self._running_estimate is not None:
            return self._running_estimate.estimator.forward(tensordict, *args, **kwargs)
        return _forward(self, super(AlignedEstimator, type(self)).forward, tensordict, *args, **kwargs)  # type: ignore[misc]

    def value_estimate(self: Any, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Tensor:
        if self._running_estimate is not None:
            if self._running_estimate.owns(tensordict):
                return super().value_estimate(tensordict, *args, **kwargs)  # type: ignore[misc]
            return self._running_estimate.estimator.value_estimate(tensordict, *args, **kwargs)
        is_gae, source = isinstance(self, GAE), dense(tensordict)
        names = (
            ("params", "target_params", "time_dim") if is_gae else ("target_params", "next_value", "time_dim")
        )
        kwargs |= zip(names, args, strict=False)
        estimate = Estimate(self, source, kwargs.pop("time_dim", None), is_gae and self.shifted)
        if 0 in tensordict.batch_size:
            return estimate.zeros()
        if (
            is_gae and estimate.has_no_decay
        ):  # its `value_estimate` is always vectorised, and would give zeros
            given = {name: kwargs[name] for name in names[:2] if name in kwargs}
            return self.forward(source.copy(), **given)[self.tensor_keys.value_target]
        with _running(estimate) as running:
            if is_gae:
                estimate.prepare(running)
                _evaluate_first(running, estimate.data, kwargs)
            else:
                if (after := kwargs.get("next_value")) is None:
                    after = critic.next_values(
                        self, source, estimate.timeline, estimate.valid, kwargs.get("target_params")
                    )
                key = join("next", self.tensor_keys.value)
                (kwargs["next_value"],) = estimate.align(
                    running, estimate.data, {key: estimate.steps.arrange(after)}
                )
            target = super(AlignedEstimator, running).value_estimate(estimate.data, **kwargs)  # type: ignore[misc]
        return estimate.restore(target)


def _forward(
    estimator: Any,
    method: Any,
    batch: TensorDictBase,
    /,
    *args: Any,
    time_dim: int | None = None,
    **kwargs: Any,
) -> TensorDictBase:
    keys = estimator.tensor_keys
    estimate = Estimate(estimator, dense(batch), time_dim, estimator.shifted)
    results = [keys.advantage, keys.value_target]
    results += [] if estimator.value_network is None else [keys.value, join("next", keys.value)]
    if 0 in batch.batch_size:
        return batch.update({key: estimate.zeros() for key in results})
    with _running(estimate) as running:
        estimate.prepare(running)
        if is_torchrls(estimator._plain_class.forward):
            _evaluate_first(running, estimate.data, kwargs)
        out = method(running, estimate.data, *args, **kwargs)
    out = estimate.data if out is None else out
    if estimate.averages_advantages:
        out[keys.advantage] = standardize_groups(estimate.real, out[keys.advantage], None)
    for key, entry in estimate.written(out, results).items():
        batch.set(key, estimate.restore(entry))
    # Every step has a value now, whichever steps an earlier estimate dropped.
    is_marked = (estimator.shifted and _versions.HAS_SHIFTED_BUDGET) or _SHIFTED_VALID in batch
    if estimator.value_network is not None and is_marked:
        everywhere = torch.ones(batch.batch_size, dtype=torch.bool, device=estimate.device)
        batch.set(_SHIFTED_VALID, keep(estimate.valid, everywhere))
    return batch


def _inner_forward(running: Any, method: Any, batch: TensorDictBase, /, *args: Any, **kwargs: Any) -> Any:
    """Around TorchRL's `forward` below a user's, which may call it on some of the rows."""
    estimate = running._running_estimate
    if estimate is not None and batch.batch_size == estimate.data.batch_size:
        _evaluate_first(running, batch, kwargs)
        return method(running, batch, *args, **kwargs)
    return _forward(running, method, batch, *args, **kwargs)


def _evaluate_first(running: Any, data: TensorDictBase, options: dict[str, Any]) -> None:
    """Align `data` now, for a GAE that would read the reward too early. `_values` hands the values on."""
    if not _versions.READS_REWARD_LAST and isinstance(running, GAE) and running.value_network is not None:
        critic.evaluate_into(running, data, options.get("params"), options.get("target_params"))
        running._running_estimate.is_evaluated = True


@contextmanager
def _running(estimate: Estimate) -> Iterator[Any]:
    """The twin that runs one call. What a user's subclass assigns to it reaches the estimator afterwards."""
    settings = estimate.settings() | {"_running_estimate": estimate}
    running = twin(estimate.estimator, estimate.renamed_keys(), **settings)
    before = dict(vars(running))
    try:
        yield running
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        explain(error)
        raise
    finally:
        changed = {
            name: x for name, x in vars(running).items() if name not in before or x is not before[name]
        }
        vars(estimate.estimator).update(changed)


def _values(self: Any, method: Any, *, data: TensorDictBase, **options: Any) -> Any:
    """Around TorchRL's evaluation of the critic, which is when the agent axes become known."""
    estimate = self._running_estimate
    if estimate is None:
        return method(self, data=data, **options)
    names = self.tensor_keys.value, join("next", self.tensor_keys.value)
    if estimate.is_evaluated:
        estimate.is_evaluated = False
        return _versions.value_results(data[names[0]], data[names[1]])
    inputs = estimate.in_callers_layout(data.select(*critic.input_keys(self, data), strict=False))
    found = critic.values(self, inputs, estimate.timeline, estimate.valid, **options)
    if found[0] is None:
        raise ShapeError(
            f"The critic wrote no {label(self.tensor_keys.value)}.",
            fix="Name its output with set_keys(value=...).",
        )
    arranged = estimate.steps.arrange(found[0]), estimate.steps.arrange(found[1].detach())
    aligned = estimate.align(self, data, dict(zip(names, arranged, strict=True)))
    data.update(dict(zip(names, aligned, strict=True)))
    return _versions.value_results(*aligned)


def _normalize(
    self: Any, method: Any, advantage: Tensor, valid: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Around GAE's normalisation, which is not to count padding."""
    real = None if self._running_estimate is None else self._running_estimate.real
    if real is None:
        return method(self, advantage, valid, *args, **kwargs)
    valid = real if valid is None else keep(real, valid)
    has_groups = any(x is not None for x in (*args, *kwargs.values()))
    if not _versions.HAS_MASKED_BESSEL and is_torchrls(method) and not has_groups:
        args, kwargs = (torch.zeros_like(advantage, dtype=torch.int64),), {}
    return method(self, widened(advantage), valid, *args, **kwargs).to(advantage.dtype)


@builder.register(ValueEstimatorBase)
def _wrapped_estimator(cls: Any) -> type:
    stock = next(c for c in cls.__mro__ if issubclass(c, SUPPORTED) and is_torchrls(c.forward))
    below = StoredActionVTrace if stock is VTrace else stock
    if not is_torchrls(cls.forward):
        below = subclass(below, (), {"forward": _inner_forward})
    # Below a user's subclass, so that its `super().forward` is the right one.
    base = below if cls is stock else cls if below is stock else type(cls.__name__, (cls, below), {})
    hooks: dict[str, Hook] = {_upstream.VALUES: _values} | (
        {_upstream.NORMALIZE: _normalize} if issubclass(cls, GAE) else {}
    )
    return subclass(base, (AlignedEstimator,), hooks, _plain_class=cls)
