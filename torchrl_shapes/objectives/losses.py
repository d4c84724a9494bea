"""What a wrapped loss does around TorchRL's own maths."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import CompositeDistribution, dispatch
from torch import Tensor
from torch.compiler import is_compiling
from torchrl.objectives import A2CLoss
from torchrl.objectives.value import TD0Estimator

from .. import _upstream
from ..rows import quiet
from . import estimators, excluded
from .call import Call, Scope
from .layout import conform
from .subclass import Hook, Wrapped, overriding, subclass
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

    @dispatch
    def forward(self: Any, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Any:
        if self._scope.call is not None:
            return super().forward(tensordict, *args, **kwargs)  # type: ignore[misc]
        call = self._begin(tensordict)
        beta = self.beta.clone() if call.valid is not None and hasattr(self, "dtarg") else None
        out = self._within(call, super().forward, args, kwargs)  # type: ignore[misc]
        self._write_back(call, tensordict, self._needs.writes)
        if is_tensor_collection(out):
            _finish(self, call, out, beta)
        return out

    def _begin(self: Any, batch: TensorDictBase) -> Call:
        self._view_networks()
        call = Call.of_loss(self, self._needs, batch)
        # TorchRL writes these in place, which would reach into the caller's tensors.
        for name in self._needs.writes:
            call.data.pop(getattr(self.tensor_keys, name), None)
        for name in self._needs.hands_on:
            if (key := getattr(self.tensor_keys, name)) in call.data:
                call.data.set(key, call.data.get(key).clone())
        return call

    def _within(self, call: Call, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        token = None if is_compiling() else quiet.set(True)
        self._scope.call = call
        try:
            return method(call.data, *args, **kwargs)
        finally:
            self._scope.call = None
            if token is not None:
                quiet.reset(token)

    def _write_back(self: Any, call: Call, batch: TensorDictBase, names: tuple[str, ...]) -> None:
        for name in names:
            key = getattr(self.tensor_keys, name)
            tensor = call.data.get(key, None)
            if tensor is not None:
                batch.set(key, excluded.keep(call.valid, tensor), inplace=batch.is_locked)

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
        if not isinstance(estimator, TD0Estimator) and data.batch_size == call.layout.batch:
            data = call.data.copy().update(
                data
            )  # the loss may have left out what shows the order of the steps
        target = estimator.value_estimate(data, *args, **kwargs)
        target = conform("value_target", target, tuple(data.batch_size), call.layout.agents, (1,))
        call.seen["target_value"] = target.detach()
        return target


def _finish(loss: Any, call: Call, out: TensorDictBase, beta: Tensor | None) -> None:
    """Mend the outputs that TorchRL took over rows which should not count, or over copies of one row."""
    valid, batch = call.valid, call.layout.batch
    if valid is not None:
        for metric, name, sign in loss._needs.per_row:
            tensor = call.data.get(getattr(call.keys, name), None)
            if tensor is not None:
                call.seen[metric] = sign * tensor
        with torch.no_grad():
            for name, value in excluded.metrics(loss, valid, call.seen).items():
                if name in out.keys():  # noqa: SIM118
                    found = out.get(name)
                    is_data = isinstance(found, Tensor) or name == "composite_entropy"
                    out.set(name, value) if is_data else out.set_non_tensor(name, value)
            if beta is not None:
                kl = excluded.mean(valid, out["kl"])
                factor = torch.where(kl < loss.dtarg / 1.5, loss.decrement, 1.0)
                factor = torch.where(kl > loss.dtarg * 1.5, loss.increment, factor)
                loss.beta.data.copy_(torch.where(valid.any(), beta * factor, beta))
    if "critic" in call.shared and call.is_team_wide(getattr(call.keys, "value_target", None)):
        agents = len(call.layout.agents)
        for name in ("loss_critic", "loss_value"):
            if name in out and loss.reduction == "sum":
                out[name] = out[name] / torch.Size(call.layout.agents).numel()
            elif name in out and loss.reduction == "none":
                out[name] = out[name][(..., *[0] * agents)]
        if batch and "explained_variance" in out:
            out["explained_variance"] = out["explained_variance"][(..., *[0] * agents, slice(None))]
    if "odd" in call.seen:
        out.update({name: call.poison(value) for name, value in out.items() if name.startswith("loss")})


def _entry_point(self: Any, method: Any, tensordict: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Around a public method that takes a batch, for users who call the parts of a loss themselves."""
    if not is_tensor_collection(tensordict):  # a keyword call, which comes back through `dispatch`
        return _dispatched(self, method, tensordict, args, kwargs)
    if self._scope.call is not None:
        out = method(self, tensordict, *args, **kwargs)
        if isinstance(out, tuple) and isinstance(out[-1], dict) and "log_prob" in out[-1]:
            self._scope.call.seen["entropy"] = -out[-1]["log_prob"]
        return out
    call = self._begin(tensordict)
    out = self._within(call, lambda *a, **k: method(self, *a, **k), args, kwargs)
    self._write_back(call, tensordict, self._needs.writes + self._needs.hands_on)
    return out


def _dispatched(self: Any, method: Any, first: Any, args: Any, kwargs: Any) -> Any:
    @dispatch
    def call(self: Any, tensordict: TensorDictBase, **kwargs: Any) -> Any:
        return _entry_point(self, method, tensordict, **kwargs)

    return call(self, *(() if first is None else (first, *args)), **kwargs)


def _with_exclusions(self: Any) -> Any:
    call = self._scope.call
    return call if call is not None and call.valid is not None else None


def _see_log_weight(self: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    out = method(self, *args, **kwargs)
    if call := _with_exclusions(self):
        call.seen["log_weight"], _, call.seen["kl_approx"], call.seen["log_is_weight"] = out
        call.seen["clip_bounds"] = getattr(self, _upstream.CLIP_BOUNDS, None)
    return out


def _see_entropy(self: Any, method: Any, dist: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        entropy = method(self, dist, *args, **kwargs)
    except NotImplementedError:
        if not isinstance(dist, CompositeDistribution):
            raise
        # A2C estimates a composite's entropy with `rsample`, which discrete heads lack.
        parts = [part.entropy().reshape(*dist.batch_shape, -1) for part in dist.dists.values()]
        entropy = torch.cat(parts, -1).sum(-1, keepdim=True)
    if call := _with_exclusions(self):
        call.seen["entropy"] = entropy.detach()
    return entropy


def _critic_inputs(self: Any, method: Any, *inputs: Any) -> Any:
    call = _with_exclusions(self)
    if call is None:
        return method(self, *inputs)
    if getattr(self, "value_norm", None) is None:
        inputs = method(self, *inputs)
    elif call.valid.any():
        # Its running statistics must see the valid rows alone.
        team = all(key in call.shared for key in call.masks)
        rows = excluded.any_agent(call.valid, call.layout.batch) if team else call.valid
        kept = method(self, *(None if x is None else x[rows] for x in inputs))
        inputs = tuple(
            None if x is None else x.index_put((rows,), y) for x, y in zip(inputs, kept, strict=True)
        )
    call.seen["critic"] = inputs
    return inputs


def _standardize(self: Any, method: Any, advantage: Tensor, data: TensorDictBase) -> Tensor:
    call, exclude = self._scope.call, self.normalize_advantage_exclude_dims
    if call is None or (list(call.masks) == ["shifted_valid"] and not call.shared):
        return method(self, advantage, data)
    valid = call.valid
    if not exclude and call.is_team_wide(self.tensor_keys.advantage):
        # The agents' copies of one number count once.
        first = (*[slice(None)] * len(call.layout.batch), *[slice(1)] * len(call.layout.agents))
        team = advantage[first]
        team = (
            method(self, team, data.empty())
            if valid is None
            else excluded.standardize(valid[first], team, ())
        )
        return team.expand(advantage.shape)
    return method(self, advantage, data) if valid is None else excluded.standardize(valid, advantage, exclude)


def _scale(self: Any, method: Any, advantage: Tensor, data: TensorDictBase, *, update: bool) -> Tensor:
    call = _with_exclusions(self)
    return method(self, advantage, data, update=update and (call is None or bool(call.valid.any())))


_HOOKS: dict[str, Hook] = {
    _upstream.LOG_WEIGHT: _see_log_weight,
    _upstream.ENTROPY: _see_entropy,
    "get_entropy_bonus": _see_entropy,
    _upstream.CRITIC_INPUTS: _critic_inputs,
    _upstream.STANDARDIZE: _standardize,
    _upstream.SCALE: _scale,
}


def _a2c_in_keys(self: Any) -> list[Any]:
    """A2C takes a list of action keys from a composite policy, and then cannot list its inputs."""
    action = self.tensor_keys.action
    first, *others = action if isinstance(action, list) else [action]
    with overriding(self.tensor_keys, action=first):
        return A2CLoss.in_keys.fget(self) + others


def aligned_class(cls: Any, needs: Needs) -> type:
    extra = {"in_keys": property(_a2c_in_keys)} if cls.in_keys is A2CLoss.in_keys else {}
    hooks = _HOOKS | dict.fromkeys(needs.methods, _entry_point)
    return subclass(cls, AlignedLoss, hooks, _needs=needs, **extra)
