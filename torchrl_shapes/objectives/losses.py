"""What a wrapped loss does around TorchRL's own maths."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import dispatch
from torch.compiler import is_compiling
from torchrl.objectives import A2CLoss, KLPENPPOLoss, LossModule

from ..rows import quiet
from . import estimators, excluded, statistics
from .call import Call, Scope
from .junk import written
from .own_estimator import OwnEstimator
from .recurrent import with_starts
from .subclass import Wrapped, around, subclass, twin
from .table import Needs
from .views import View, view


class AlignedLoss(Wrapped):
    """Aligns the batch, then lets the loss below it run on views of its networks."""

    _needs: Needs
    _scope: Scope

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A user's subclass of a wrapped class sees aligned entries in its own methods too."""
        super().__init_subclass__(**kwargs)
        for name in ("forward", *cls._needs.methods):
            if not getattr(method := getattr(cls, name), "is_hooked", False):
                setattr(cls, name, around(method, _enter_forward if name == "forward" else _enter_part))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__dict__["_scope"] = Scope()
        super().__init__(*args, **kwargs)
        self._view_networks()

    def _view_networks(self) -> None:
        if "_scope" not in self.__dict__:
            self.__dict__["_scope"] = Scope()
        for name, gives, output in self._needs.networks:
            network = getattr(self, name)
            if network is not None and not (isinstance(network, View) and network._scope is self._scope):
                # Past `nn.Module.__setattr__`: a registered network stays in `state_dict`, once.
                self.__dict__[name] = view(network, self._scope, gives, output)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_scope"}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self._view_networks()

    def _begin(self: Any, batch: TensorDictBase, is_stock: bool) -> Call:
        self._view_networks()
        call = Call.of_loss(self, self._needs, with_starts(self, batch), is_stock)
        # TorchRL writes these in place, which would reach into the caller's tensors.
        for name in self._needs.writes:
            call.data.pop(getattr(self.tensor_keys, name), None)
        for name in self._needs.hands_on:
            key = getattr(self.tensor_keys, name)
            if (tensor := call.data.get(key, None)) is not None:
                call.data.set(key, tensor.clone())
        return call

    def _within(self, call: Call | None, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = None if is_compiling() else quiet.set(True)
        outer, self._scope.call = self._scope.call, call
        try:
            return method(*args, **kwargs)
        finally:
            self._scope.call = outer
            if token is not None:
                quiet.reset(token)

    @property
    def value_estimator(self: Any) -> Any:
        estimator = super().value_estimator  # type: ignore[misc]
        if isinstance(estimator, estimators.SUPPORTED) and not isinstance(estimator, Wrapped):
            estimator.__class__ = estimators.aligned_class(estimator.__class__)
        return estimator if self._scope.call is None else OwnEstimator(self, estimator)


def _batch_first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return (
        (kwargs.pop("tensordict"),) if not args and is_tensor_collection(kwargs.get("tensordict")) else args
    )


def _enter_forward(self: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Around each `forward`. A user's may change entries or pick rows before it calls the one below it."""
    args, outer = _batch_first(args, kwargs), self._scope.call
    if not args or not is_tensor_collection(args[0]):
        return _enter_with_tensors(self, *args, hook=_enter_forward, method=method, **kwargs)
    if outer is None or outer.is_stock:
        return _run(self, method, args[0], args[0], *args[1:], **kwargs)
    outer.is_mended = True
    return _run(self, method, args[0], outer.restore(args[0], list(outer.aligned)), *args[1:], **kwargs)


def _enter_part(self: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Around the other public methods that take a batch. On the running call's batch, they are part of it."""
    args, outer = _batch_first(args, kwargs), self._scope.call
    if not args or not is_tensor_collection(args[0]):
        return _enter_with_tensors(self, *args, hook=_enter_part, method=method, **kwargs)
    if outer is None or (outer.aligned and not outer.owns(args[0])):
        return _run(self, method, args[0], args[0], *args[1:], **kwargs)
    out = method(self, *args, **kwargs)
    if isinstance(out, tuple) and isinstance(out[-1], dict) and "log_prob" in out[-1]:
        outer.seen["entropy"] = -out[-1]["log_prob"]  # SAC's `actor_loss`
    return out


def _run(
    self: Any, method: Any, batch: TensorDictBase, inputs: TensorDictBase, /, *args: Any, **kwargs: Any
) -> Any:
    """Run `method` on `inputs` aligned, and write to `batch` what the caller is to get."""
    needs, call = self._needs, self._begin(inputs, _is_torchrls(method))
    beta = self.beta.clone() if call.valid is not None and isinstance(self, KLPENPPOLoss) else None
    before = None if call.is_stock else call.data.copy()
    out = self._within(call, method, self, call.data, *args, **kwargs)
    is_whole = is_tensor_collection(out)
    if before is not None and not batch.is_locked:  # what a user's subclass wrote
        batch.update(written(before, call.data))
    for name in needs.writes if is_whole else needs.writes + needs.hands_on:
        key = getattr(call.keys, name)
        if (tensor := call.data.get(key, None)) is not None:
            batch.set(key, excluded.keep(call.valid, tensor), inplace=batch.is_locked)
    if is_whole:
        if not call.is_mended:
            statistics.mend(self, call, out, beta)
        call.poison(out)
    return out


def _is_torchrls(method: Any) -> bool:
    return method.__module__.startswith("torchrl.")


@dispatch
def _enter_with_tensors(
    self: Any, tensordict: TensorDictBase, *, hook: Any, method: Any, **kwargs: Any
) -> Any:
    return hook(self, method, tensordict, **kwargs)


def _a2c_in_keys(self: Any) -> list[Any]:
    """A2C takes a list of action keys from a composite policy, and then cannot list its inputs."""
    action = self.tensor_keys.action
    first, *others = action if isinstance(action, list) else [action]
    return A2CLoss.in_keys.fget(twin(self, {"action": first})) + others


def aligned_class(cls: Any, needs: Needs) -> type:
    extra = {"in_keys": property(_a2c_in_keys)} if cls.in_keys is A2CLoss.in_keys else {}
    hooks = statistics.HOOKS | dict.fromkeys(needs.methods, _enter_part) | {"forward": _enter_forward}
    base = cls
    if not _is_torchrls(cls.forward):
        stock = next(c for c in cls.__mro__ if issubclass(c, LossModule) and _is_torchrls(c.forward))
        base = type(cls.__name__, (cls, subclass(stock, None, {"forward": _enter_forward})), {})
    return subclass(base, AlignedLoss, hooks, _plain_class=cls, _needs=needs, **extra)
