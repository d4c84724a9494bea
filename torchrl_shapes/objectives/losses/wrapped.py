"""What a wrapped loss does around its own maths: plan, align, run, write back."""

import warnings
from collections.abc import Callable
from functools import wraps
from math import nan
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from tensordict.nn import dispatch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torchrl.objectives import LossModule

from ..._compat import require, require_wrappable
from ..._tensors import dense, parts
from ...errors import ShapeError, ShapeWarning
from .. import estimators
from ..batch.aligned import align
from ..batch.call import Call, Scope, within
from ..batch.junk import Cleaning, written
from ..batch.layout import Layout, layout_of
from ..networks import recurrent
from ..networks.known import is_known
from ..networks.views import view
from ..spec import LossSpec
from ..subclass import Wrapped, builder, wrapped_class
from ..swap import Hook, around, is_torchrls, subclass
from . import validation
from .adapter import Adapter
from .adapters import adapter_of
from .own_estimator import OwnEstimator


def run(loss: Any, method: Any, caller: TensorDictBase, source: TensorDictBase) -> Any:
    """Run `method(loss, batch)` on `source` aligned, and write to `caller` what the caller is to get."""
    adapter, scope, is_stock = loss._shapes_adapter, loss._shapes_scope, is_torchrls(method)
    try:
        source = prepared(loss, source, is_stock)
        layout = layout_of(source, adapter.request(loss, source))
        batch = align(source, layout, cleaning(loss, source, layout, is_stock))
    except ShapeError as error:
        if is_stock or adapter_of(type(loss)) is None:
            raise
        return _let_subclass_prepare(loss, method, caller, error)

    if is_stock and batch.valid is not None:
        require(adapter.masks_since, f"A loss mask in {type(loss).__name__}", "pass only the rows that count")
    call = Call(batch, is_stock, adapter.finite_logits)
    data = _handed_over(loss, call)
    before = None if is_stock else data.copy()
    try:
        out = within(scope, call, adapter.run, loss, call, method, data)
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        recurrent.explain(error)
        raise

    _write_back(loss, call, data, before, caller, is_whole=method.__name__ == "forward")
    if is_tensor_collection(out) and not call.record.ran_inner_forward:
        adapter.mend(loss, call, data, out)
    return _with_doubts(call, out)


def _let_subclass_prepare(loss: Any, method: Any, batch: TensorDictBase, error: ShapeError) -> Any:
    """A subclass may mend a batch before it calls TorchRL's method. If it never does, `error` stands."""
    scope = loss._shapes_scope
    before = scope.stock_calls
    try:
        out = within(scope, None, method, loss, batch)
    except Exception:
        if scope.stock_calls == before:
            raise error from None
        raise
    if scope.stock_calls == before:
        raise error
    return out


def prepared(loss: Any, batch: TensorDictBase, is_stock: bool = True) -> TensorDictBase:
    """`batch`, or a shallow copy in which recurrent modules restart at each fragment.

    A user's method may run them one step at a time, so there each view sees to the restarts.
    """
    adapter, batch = loss._shapes_adapter, dense(batch)
    if (spec := vars(loss).get("_shapes_spec")) is not None:
        validation.check_against_batch(spec, loss, batch)
    view_networks(loss)
    if is_stock and batch.get("is_init", None) is not None:
        batch = recurrent.with_starts(adapter.modules(loss), batch)
    return adapter.prepare(loss, batch)


def cleaning(loss: Any, batch: TensorDictBase, layout: Layout, is_stock: bool) -> Cleaning:
    if not any([entry.role == "mask" for entry in layout.entries]):  # noqa: C419
        return Cleaning(False, blank=is_stock)
    adapter = loss._shapes_adapter
    known = is_stock and all([is_known(network) for network in adapter.modules(loss)])  # noqa: C419
    reads = None
    if is_stock and _is_torchrls_class(type(loss)):  # a subclass may read anything
        paths = [parts(key) for key in adapter.inputs(loss)]
        paths += [("next", *path) for path in paths] if adapter.reads_next(loss, batch) else []
        reads = frozenset(paths + [parts(entry.key) for entry in layout.entries])
    return Cleaning(known, adapter.needs_steps(loss, batch), is_stock, reads)


def _is_torchrls_class(cls: Any) -> bool:
    """Whether `cls` is TorchRL's own loss, but for the wrapping."""
    return is_torchrls(cls._plain_class) and cls.__module__.startswith("torchrl_shapes")


def _handed_over(loss: Any, call: Call) -> TensorDictBase:
    adapter, data = loss._shapes_adapter, call.batch.tensordict()
    # A loss may write these in place, which would reach into the caller's tensors.
    for key in adapter.keys(loss, "writes") + [getattr(loss.tensor_keys, name) for name in adapter.handed_on]:
        if (tensor := data.get(key, None)) is not None:
            if call.is_stock and key in adapter.keys(loss, "writes"):
                del data[key]
            else:
                data.set(key, tensor.clone())
    return data


def _write_back(
    loss: Any,
    call: Call,
    data: TensorDictBase,
    before: TensorDictBase | None,
    caller: TensorDictBase,
    is_whole: bool,
) -> None:
    adapter = loss._shapes_adapter
    if before is not None and not caller.is_locked:  # what a user's method wrote
        caller.update(written(before, data))
    keys = adapter.keys(loss, "writes")
    for key in keys if is_whole else keys + [getattr(loss.tensor_keys, name) for name in adapter.handed_on]:
        if (tensor := data.get(key, None)) is not None:
            caller.set(key, call.batch.blanked(tensor), inplace=caller.is_locked)


def _with_doubts(call: Call, out: Any) -> Any:
    """Let a bad value that could not be checked surface as NaN in the losses."""
    doubts = [*call.batch.doubts, *call.record.doubts]
    if not doubts:
        return out
    factor = torch.where(torch.stack([doubt.any() for doubt in doubts]).any(), nan, 1.0)
    if isinstance(out, Tensor):
        return out * factor
    if is_tensor_collection(out) or isinstance(out, dict):
        out.update({name: x * factor for name, x in out.items() if str(name).startswith("loss")})
    return out


class AlignedLoss(Wrapped):
    """The mixin of every wrapped loss. Its names have a prefix, since they share the user's namespace."""

    _shapes_adapter: Adapter
    _shapes_scope: Scope

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A user's subclass of a wrapped class sees aligned entries in its own methods too."""
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "_shapes_adapter"):
            for name, hook in _entry_points(cls._shapes_adapter).items():
                if not getattr(method := getattr(cls, name), "is_hooked", False):
                    setattr(cls, name, around(method, hook))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__dict__["_shapes_scope"] = Scope()
        super().__init__(*args, **kwargs)
        view_networks(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_shapes_scope"}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        view_networks(self)


class _WithEstimator(AlignedLoss):
    @property
    def value_estimator(self: Any) -> Any:
        estimator = super().value_estimator  # type: ignore[misc]
        if isinstance(estimator, estimators.SUPPORTED) and not isinstance(estimator, Wrapped):
            estimator.__class__ = wrapped_class(estimator.__class__)
        return estimator if self._shapes_scope.call is None else OwnEstimator(self, estimator)


def attach(loss: Any, spec: LossSpec | None, turn_key: NestedKey | None = None) -> None:
    """Wrap `loss` in place. A new `spec` or `turn_key` replaces an earlier one."""
    require_wrappable(type(loss))  # before anything is changed
    if turn_key is not None:
        validation.check_turn_key(turn_key, loss)
    if spec is not None:
        validation.check_against_loss(spec, loss)
        loss.__dict__["_shapes_spec"] = spec
    if turn_key is not None:
        loss.__dict__["_shapes_turn_key"] = turn_key
    if not isinstance(loss, Wrapped):
        if "forward" in vars(loss):
            message = f"This {type(loss).__name__} has a `forward` of its own, which hides the wrapped one."
            warnings.warn(
                f"{message} Call wrap first, and replace `forward` afterwards.", ShapeWarning, stacklevel=3
            )
        loss.__class__ = wrapped_class(loss.__class__)
    view_networks(loss)


def view_networks(loss: Any) -> None:
    """Put a view in front of each network that has none, since the user may have replaced it."""
    if "_shapes_scope" not in loss.__dict__:
        loss.__dict__["_shapes_scope"] = Scope()
    for name, kind, outputs in loss._shapes_adapter.networks(loss):
        network = getattr(loss, name)
        if (viewed := view(network, loss._shapes_scope, kind, outputs)) is not network:
            # Past `nn.Module.__setattr__`: a registered network stays in `state_dict`, once.
            loss.__dict__[name] = viewed


def _enter_forward(loss: Any, method: Any, batch: TensorDictBase) -> Any:
    """Around each `forward`. A user's may change entries or pick rows before it calls the one below it."""
    scope = loss._shapes_scope
    if not is_compiling():
        scope.stock_calls += is_torchrls(method)
    if scope.call is None or scope.call.is_stock:
        return run(loss, method, batch, batch)
    scope.call.record.ran_inner_forward = True
    return run(loss, method, batch, scope.call.batch.restore(batch))


def _enter_part(loss: Any, method: Any, batch: TensorDictBase) -> Any:
    """Around the other public methods that take a batch. On TorchRL's running call, they are part of it."""
    outer = loss._shapes_scope.call
    if outer is None or (outer.batch.entries and not outer.batch.owns(batch)):
        return run(loss, method, batch, batch)
    if outer.batch.intact is not None and not outer.batch.cleaning.blank:  # a user's `forward` calls it
        return run(loss, method, batch, outer.batch.restore(batch))
    return loss._shapes_adapter.run(loss, outer, method, batch)


def _taking_a_batch(enter: Callable[..., Any]) -> Hook:
    """`enter`, for a method that gets its batch by position, by name, or as tensors."""

    def hook(loss: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not args and "tensordict" in kwargs and is_torchrls(method):  # TensorDict 0.14 refuses the name
            args = (kwargs.pop("tensordict"),)
        if len(args) == 1 and not kwargs and is_tensor_collection(args[0]):
            return enter(loss, method, args[0])
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        for place, batch in given.items():
            if is_tensor_collection(batch):
                return enter(loss, _with_others(method, given, place), batch)
        is_known_loss = adapter_of(type(loss)) is not None
        if is_torchrls(method) or (
            hasattr(loss, "in_keys") and all(isinstance(x, Tensor) for x in given.values())
        ):
            return _from_tensors(loss, *args, hook=hook, method=method, **kwargs)
        if is_known_loss:  # it builds the batch that it gives to TorchRL's method
            return method(loss, *args, **kwargs)
        raise TypeError(f"A wrapped {type(loss).__name__} must get a TensorDict, with its batch size set.")

    return hook


def _with_others(method: Any, given: dict[Any, Any], place: int | str) -> Any:
    """`method` as a function of the loss and the batch, which goes at `place` among the arguments `given`."""

    @wraps(method)
    def bound(loss: Any, batch: TensorDictBase) -> Any:
        values = given | {place: batch}
        args = [value for key, value in values.items() if isinstance(key, int)]
        return method(loss, *args, **{key: value for key, value in values.items() if isinstance(key, str)})

    return bound


@dispatch
def _from_tensors(self: Any, tensordict: TensorDictBase, *, hook: Any, method: Any, **kwargs: Any) -> Any:
    return hook(self, method, tensordict, **kwargs)


_FORWARD, _PART = _taking_a_batch(_enter_forward), _taking_a_batch(_enter_part)


def _entry_points(adapter: Adapter) -> dict[str, Hook]:
    return dict.fromkeys(adapter.methods, _PART) | {"forward": _FORWARD}


@builder.register(nn.Module)
def _wrapped_loss(cls: Any) -> type:
    known = adapter_of(cls)
    adapter, base = known or Adapter(), cls
    if known and not is_torchrls(cls.forward):  # its `super().forward` is a call of its own
        stock = next(c for c in cls.__mro__ if issubclass(c, LossModule) and is_torchrls(c.forward))
        base = type(cls.__name__, (cls, subclass(stock, (), {"forward": _FORWARD})), {})
    mixin = _WithEstimator if issubclass(cls, LossModule) else AlignedLoss
    attributes = {"_plain_class": cls, "_shapes_adapter": adapter, **adapter.attributes(cls)}
    return subclass(base, (mixin,), {**adapter.hooks, **_entry_points(adapter)}, **attributes)
