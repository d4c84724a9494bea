"""What a wrapped loss does around a method that is not ours: plan, align, run, write back."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from tensordict.nn import dispatch
from torch import Tensor
from torch.compiler import is_compiling
from torchrl.objectives import LossModule

from ..._private import ESTIMATOR
from ..._tensors import aligned_rows, dense, keep, written
from ..._versions import require
from ...errors import ShapeError
from .. import failures
from ..batch import padding
from ..batch.align import Batch, align, blank, flagged, restored, with_entries
from ..batch.kind import LossKind, spec_keys
from ..batch.planning import plan_for
from ..estimators.forward import SUPPORTED
from ..processes import group_of
from ..subclass import Hook, Wrapped, around, has_users_code, is_torchrls, wrapped_class
from .context import LossContext, replay_in_backward, within
from .install import EstimatorProxy, install_proxies
from .stored_inputs import stored_inputs


def run(loss: LossModule, method: Callable[..., Any], caller: TensorDictBase, source: TensorDictBase) -> Any:
    """Run `method(loss, batch)` on `source` aligned, and write to `caller` what the caller is to get."""
    kind, for_user = loss._shapes_kind, not is_torchrls(method)
    install_proxies(loss)
    try:  # a user's method may run a recurrent module step by step, so there each proxy sees to the restarts
        source = kind.prepare(loss, dense(source))
        batch = blank(align(plan_for(kind, loss, source), source, for_user, restarts=not for_user))
    except ShapeError as error:
        if not for_user or type(kind) is LossKind:
            raise
        return _let_subclass_prepare(loss, method, caller, error)

    if not for_user and batch.critic_rows is not None:
        require(kind.masks_since, f"A loss mask in {type(loss).__name__}", "pass only the rows that count")
    batch.group, writes = group_of(loss), spec_keys(kind, loss, "writes")
    data = batch.data = _handed_over(loss, batch, writes)
    before = data.copy() if for_user else None
    try:
        out = _run_method(loss, batch, kind.run, loss, batch, method, data)
    except failures.EXPLAINABLE as error:
        failures.explain(error)
        raise

    is_forward = method.__name__ == "forward"
    if is_forward and batch.plan.turn is not None and not batch.ran_inner_forward:
        raise ShapeError(
            f"turn_key acts in super().forward, which the forward of {type(loss).__name__} never calls.",
            fix="Call super().forward, or wrap the loss without turn_key and mask the policy's terms.",
            entry="turn_key",
        )
    if before is not None and not caller.is_locked:  # what a user's method wrote
        caller.update(written(before, data))
    for key in writes + ([] if is_forward else _handed_on(loss)):
        if (tensor := data.get(key, None)) is not None:
            rows = batch.critic_rows
            rows = None if rows is None else aligned_rows(rows, tensor, batch.plan.batch)
            caller.set(key, keep(rows, tensor), inplace=caller.is_locked)
    if is_tensor_collection(out) and not batch.ran_inner_forward:
        kind.mask_metrics(loss, batch, data, out)
    return flagged(batch.flags, out)


def _run_method(loss: LossModule, batch: Batch, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The one way into code that is not ours. A user's may run any network on the excluded rows."""
    run = partial(within, loss._shapes_context, batch, method, *args, **kwargs)
    with stored_inputs(loss, batch):
        rows = batch.critic_rows if batch.for_user else None
        out = run() if rows is None else padding.guarded(loss, run, batch.inputs, rows, batch.flags)
    if batch.is_checkpointed:
        replay_in_backward(loss._shapes_context, batch, out)
    return out


def _let_subclass_prepare(
    loss: LossModule, method: Callable[..., Any], data: TensorDictBase, error: ShapeError
) -> Any:
    """A subclass may fix a batch before it calls `super().forward`. If it never does, `error` stands."""
    context = loss._shapes_context
    before = context.inner_calls
    try:
        out = within(context, None, method, loss, data)
    except Exception:
        if context.inner_calls == before:
            raise error from None
        raise
    if context.inner_calls == before:
        raise error
    return out


def _handed_on(loss: LossModule) -> list[NestedKey]:
    return [getattr(loss.tensor_keys, name) for name in loss._shapes_kind.handed_on]


def _handed_over(loss: LossModule, batch: Batch, writes: list[NestedKey]) -> TensorDictBase:
    data = with_entries(batch)
    # A loss may write these in place, which would reach into the caller's tensors.
    for key in writes + _handed_on(loss):
        if (tensor := data.get(key, None)) is not None:
            if not batch.for_user and key in writes:
                del data[key]
            else:
                data.set(key, tensor.clone())
    return data


class AlignedLoss(Wrapped):
    """The mixin of every wrapped loss. Its names have a prefix, since they share the user's namespace."""

    _shapes_kind: LossKind
    _shapes_context: LossContext

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Each method that takes a batch, unless it is ours, gets that batch aligned."""
        super().__init_subclass__(**kwargs)
        if not hasattr(cls, "_shapes_kind"):
            return
        for name, hook in (dict.fromkeys(cls._shapes_kind.methods, _PART) | {"forward": FORWARD}).items():
            if not getattr(method := getattr(cls, name), "is_hooked", False):
                setattr(cls, name, around(method, hook))
        if has_users_code(cls):
            cls._shapes_enter = _enter_ours  # type: ignore[attr-defined]

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.__dict__["_shapes_context"] = LossContext()
        super().__init__(*args, **kwargs)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in self.__dict__.items() if name != "_shapes_context"}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self.__dict__["_shapes_context"] = LossContext()

    def _shapes_run_step(self: LossModule, batch: Batch, step: str, *args: object, **kwargs: object) -> Any:
        """Run a method that a user wrote, as a step of our `forward`."""
        install_proxies(self)
        return _run_method(self, batch, getattr(self, step), *args, **kwargs)


class AlignedLossModule(AlignedLoss):
    @property
    def value_estimator(self) -> object:
        estimator = getattr(self, ESTIMATOR) if is_compiling() else None  # it cannot trace this `super()`
        if estimator is None:
            estimator = super().value_estimator  # type: ignore[misc]
        if isinstance(estimator, SUPPORTED) and not isinstance(estimator, Wrapped):
            estimator.__class__ = wrapped_class(estimator.__class__)
        for name in "_shapes_group", "_shapes_turn_key", "_shapes_find_order":
            if name in vars(self) and vars(estimator).get(name) is not vars(self)[name]:
                vars(estimator)[name] = vars(self)[name]
        return estimator if self._shapes_context.batch is None else EstimatorProxy(self, estimator)


def _enter_ours(loss: LossModule, method: Callable[..., Any], data: TensorDictBase) -> Any:
    """Where a user's method calls one of ours, which aligns the entries as they were stored."""
    context = loss._shapes_context
    outer = context.batch
    if method.__name__ == "forward":
        _note_inner_forward(context)
    return within(context, None, method, loss, data if outer is None else restored(outer, data), outer)


def _note_inner_forward(context: LossContext) -> None:
    if not is_compiling():
        context.inner_calls += 1
    if context.batch is not None:
        context.batch.ran_inner_forward = True


def _enter_forward(loss: LossModule, method: Callable[..., Any], data: TensorDictBase) -> Any:
    """Around each `forward`. A user's may change entries or pick rows before it calls the one below it."""
    context = loss._shapes_context
    outer = context.batch
    if outer is not None and not outer.for_user:
        return run(loss, method, data, data)
    if outer is not None or is_torchrls(method):
        _note_inner_forward(context)
    return run(loss, method, data, data if outer is None else restored(outer, data))


def _enter_part(loss: LossModule, method: Callable[..., Any], data: TensorDictBase) -> Any:
    """Around the other public methods that take a batch. On the running call's batch, they are part of it."""
    outer = loss._shapes_context.batch
    if outer is None or (outer.entries and not _is_from(outer, data)):
        return run(loss, method, data, data)
    if outer.critic_rows is not None and outer.for_user:
        return run(loss, method, data, restored(outer, data))
    return loss._shapes_kind.run(loss, outer, method, data)


def _is_from(batch: Batch, data: TensorDictBase) -> bool:
    """Whether `data` is what `batch` handed over, or a shallow copy. A lazy stack's entries are ever new."""
    return data is batch.data or any(data.get(key, None) is tensor for key, tensor in batch.entries.items())


def _taking_a_batch(enter: Callable[..., Any]) -> Hook:
    """`enter`, for a method that gets its batch by position, by name, or as tensors."""

    def hook(loss: LossModule, method: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        if not args and "tensordict" in kwargs and is_torchrls(method):  # TensorDict 0.14 refuses the name
            args = (kwargs.pop("tensordict"),)
        if len(args) == 1 and not kwargs and is_tensor_collection(args[0]):
            return enter(loss, method, args[0])
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        for place, batch in given.items():
            if is_tensor_collection(batch):
                return enter(loss, _with_others(method, given, place), batch)
        if is_torchrls(method) or (
            hasattr(loss, "in_keys") and all(isinstance(x, Tensor) for x in given.values())
        ):
            return _from_tensors(loss, *args, hook=hook, method=method, **kwargs)
        if type(loss._shapes_kind) is not LossKind:  # it builds the batch that it gives to TorchRL's method
            return method(loss, *args, **kwargs)
        raise TypeError(f"A wrapped {type(loss).__name__} must get a TensorDict, with its batch size set.")

    return hook


def _with_others(method: Callable[..., Any], given: dict[Any, Any], place: int | str) -> Any:
    """`method` as a function of the loss and the batch, which goes at `place` among the arguments `given`."""

    @wraps(method)
    def bound(loss: LossModule, batch: TensorDictBase) -> Any:
        values = given | {place: batch}
        args = [value for key, value in values.items() if isinstance(key, int)]
        return method(loss, *args, **{key: value for key, value in values.items() if isinstance(key, str)})

    return bound


@dispatch
def _from_tensors(
    self: Any, tensordict: TensorDictBase, *, hook: Any, method: Callable[..., Any], **kwargs: object
) -> Any:
    return hook(self, method, tensordict, **kwargs)


FORWARD, _PART = _taking_a_batch(_enter_forward), _taking_a_batch(_enter_part)
