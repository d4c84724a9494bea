"""What a wrapped loss does around TorchRL's own maths."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import dispatch
from torch import Tensor
from torch.compiler import is_compiling
from torchrl.objectives import A2CLoss
from torchrl.objectives.value import TD0Estimator

from ..rows import quiet
from . import estimators, excluded, statistics
from .call import Call, Scope
from .layout import conform
from .subclass import Wrapped, overriding, subclass
from .table import Needs
from .views import View, view


class AlignedLoss(Wrapped):
    """Aligns the batch, then lets the loss below it run on views of its networks."""

    _needs: Needs
    _scope: Scope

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

    def _begin(self: Any, batch: TensorDictBase) -> Call:
        self._view_networks()
        call = Call.of_loss(self, self._needs, batch)
        # TorchRL writes these in place, which would reach into the caller's tensors.
        for name in self._needs.writes:
            call.data.pop(getattr(self.tensor_keys, name), None)
        for name in self._needs.hands_on:
            key = getattr(self.tensor_keys, name)
            if (tensor := call.data.get(key, None)) is not None:
                call.data.set(key, tensor.clone())
        return call

    def _within(self, call: Call, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = None if is_compiling() else quiet.set(True)
        self._scope.call = call
        try:
            return method(*args, **kwargs)
        finally:
            self._scope.call = None
            if token is not None:
                quiet.reset(token)

    @property
    def value_estimator(self: Any) -> Any:
        estimator = super().value_estimator  # type: ignore[misc]
        if isinstance(estimator, estimators.SUPPORTED) and not isinstance(estimator, Wrapped):
            estimator.__class__ = estimators.aligned_class(estimator.__class__)
        return estimator if self._scope.call is None else _OwnEstimator(self, estimator)


class _OwnEstimator:
    """A loss's value estimator during a call: what it gives is aligned like any other entry."""

    def __init__(self, loss: Any, estimator: Any) -> None:
        self._loss, self._estimator = loss, estimator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._estimator, name)

    def __call__(self, data: TensorDictBase, *args: Any, **kwargs: Any) -> TensorDictBase:
        call = self._loss._scope.call
        inputs = call.restore(data, list(call.aligned)).copy()
        with overriding(self._loss._scope, call=None):
            out = self._estimator(inputs, *args, **kwargs)
        data.update(out.exclude(*call.aligned))
        for name in self._loss._needs.columns:
            key = getattr(call.keys, name)
            if key in out:
                call.note_sharing(key, out[key])
                aligned = conform(key, out[key], tuple(data.batch_size), call.layout.agents, (1,))
                call.aligned[key] = excluded.keep(call.valid_in(tuple(data.batch_size)), aligned)
                data.set(key, call.aligned[key])
        return data

    def value_estimate(self, data: TensorDictBase, *args: Any, **kwargs: Any) -> Tensor:
        scope, estimator = self._loss._scope, self._estimator
        call, (_, gives, output) = scope.call, self._loss._needs.networks[-1]
        network = estimator.value_network
        if network is not None and not (isinstance(network, View) and network._scope is scope):
            estimator.__dict__["value_network"] = view(network, scope, gives, output)
        method = estimator.value_estimate
        if not isinstance(estimator, TD0Estimator):
            if data.batch_size == call.layout.batch:
                # The loss may have left out the entries that show the order of the steps.
                data = call.data.copy().update(data)
        elif (
            not estimator.average_rewards and data.get(estimator.tensor_keys.steps_to_next_obs, None) is None
        ):
            # Rows are independent and already aligned, so there is nothing left to arrange.
            method = super(estimators.AlignedEstimator, estimator).value_estimate  # type: ignore[misc]
        target = method(data, *args, **kwargs)
        target = conform("value_target", target, tuple(data.batch_size), call.layout.agents, (1,))
        call.seen["target_value"] = target.detach()
        return target


def _enter(self: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `forward`, and each other public method that takes a batch."""
    if not args and is_tensor_collection(kwargs.get("tensordict")):
        args = (kwargs.pop("tensordict"),)
    if not args or not is_tensor_collection(args[0]):
        return _enter_with_tensors(self, *args, method=method, **kwargs)
    if self._scope.call is not None:
        out = method(self, *args, **kwargs)
        if isinstance(out, tuple) and isinstance(out[-1], dict) and "log_prob" in out[-1]:
            self._scope.call.seen["entropy"] = -out[-1]["log_prob"]  # SAC's `actor_loss`
        return out

    batch, needs, call = args[0], self._needs, self._begin(args[0])
    beta = self.beta.clone() if call.valid is not None and hasattr(self, "dtarg") else None
    out = self._within(call, method, self, call.data, *args[1:], **kwargs)
    is_whole = is_tensor_collection(out)
    for name in needs.writes if is_whole else needs.writes + needs.hands_on:
        key = getattr(call.keys, name)
        if (tensor := call.data.get(key, None)) is not None:
            batch.set(key, excluded.keep(call.valid, tensor), inplace=batch.is_locked)
    if is_whole:
        statistics.mend(self, call, out, beta)
        call.poison(out)
    return out


@dispatch
def _enter_with_tensors(self: Any, tensordict: TensorDictBase, *, method: Any, **kwargs: Any) -> Any:
    return _enter(self, method, tensordict, **kwargs)


def _a2c_in_keys(self: Any) -> list[Any]:
    """A2C takes a list of action keys from a composite policy, and then cannot list its inputs."""
    action = self.tensor_keys.action
    first, *others = action if isinstance(action, list) else [action]
    with overriding(self.tensor_keys, action=first):
        return A2CLoss.in_keys.fget(self) + others


def aligned_class(cls: Any, needs: Needs) -> type:
    extra = {"in_keys": property(_a2c_in_keys)} if cls.in_keys is A2CLoss.in_keys else {}
    hooks = statistics.HOOKS | dict.fromkeys(("forward", *needs.methods), _enter)
    return subclass(cls, AlignedLoss, hooks, _needs=needs, **extra)
