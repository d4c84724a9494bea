"""Stand-ins for a loss's networks. They align outputs during a call, and leave the networks as they are."""

from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
)
from torch import Tensor, nn
from torchrl.modules import QValueModule

from .. import values
from ..shapes import solid, width
from . import policy
from .agents import not_an_index
from .call import Call, Scope
from .excluded import spread
from .heads import is_stock, label, run_step, steps
from .junk import written
from .networks import memories, state_keys


class View:
    """A second face of a network: another class over the very same `__dict__`, so it is never out of date."""

    __slots__ = ()
    _network_class: Any
    _plain: Any
    _scope: Scope
    _gives: str
    _output: str

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A network that builds another of its class, as slicing does, is to get the class and not its view.
        return cls._network_class(*args, **kwargs) if args or kwargs else object.__new__(cls._network_class)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Copies and pickles are of the network alone.
        return itemgetter(0), ((self._plain,),)

    def _run(self, call: Call, data: TensorDictBase, *args: Any, **kwargs: Any) -> TensorDictBase:
        return self._plain(data, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._scope.call
        if call is None or not args or not is_tensor_collection(args[0]):
            return self._plain(*args, **kwargs)
        data = args[0]
        inputs = call.restore(data, _in_keys(self._plain, call))
        before = None if inputs is data else inputs.copy()
        out = call.run(lambda x: self._run(call, x, *args[1:], **kwargs), inputs)
        if not is_tensor_collection(out):  # it works in place, and returns nothing
            out = inputs
        if out.ndim < data.ndim:
            out.batch_size = data.batch_size
        if out is inputs and before is not None:
            keys = getattr(self._plain, "out_keys", None)
            out = data.update(out.select(*keys, strict=False) if keys else written(before, out))
        if self._gives != "policy":
            self._align_output(call, out)
        return out

    def _align_output(self, call: Call, out: TensorDictBase) -> None:
        key = getattr(call.keys, self._output)
        tensor = out.get(key, None)
        if not isinstance(tensor, Tensor):
            return
        if self._gives == "q":
            aligned = _q_values(call, key, tensor, out)
            call.check_stored(call.layout.heads[0], aligned.shape[-1])
        else:
            call.note_sharing("critic", tensor)
            aligned = call.conform(key, tensor, tuple(out.batch_size), call.layout.agents, (1,))
            target = call.aligned.get(getattr(call.keys, "value_target", None))
            if call.valid is not None and target is not None:
                call.seen["critic"] = target, aligned.detach(), call.aligned.get(key)
        if aligned is not tensor:
            out.set(key, aligned)


def _in_keys(network: Any, call: Call) -> list[Any]:
    """The entries that `network` may read: any of them, unless it says which."""
    return getattr(network, "in_keys", None) or list(call.aligned)


def _q_values(call: Call, key: Any, tensor: Tensor, data: TensorDictBase) -> Tensor:
    batch, agents, head = tuple(data.batch_size), call.layout.agents, call.layout.heads[0]
    n = width(tensor.shape, batch, agents)
    if (
        agents
        and head.kind == "index"
        and n > 1
        and len(solid(tensor.shape[len(batch) :])) == len(solid(agents))
    ):
        shape = call.layout.actions[head.key].tensor.shape
        raise not_an_index(head.key, shape, f"the batch of {label(key)} {list(tensor.shape)}")
    return call.conform(key, tensor, batch, agents, (n,), share=False)


class _QView(View):
    __slots__ = ()

    def _run(self, call: Call, data: TensorDictBase, *args: Any, **kwargs: Any) -> TensorDictBase:
        """Align the mask where it meets the Q-values, which is inside the network."""
        # A pass over a sequence blanks the stored next states, which double DQN goes on to read.
        states = state_keys(memories(self._plain)).values() if data.get("is_init", None) is not None else None
        stored = data.select(*states, strict=False) if states else None
        out = nn.Module.__call__(self, data, *args, **kwargs)  # its hooks, around `forward` below
        return out if stored is None else out.update(stored)

    def forward(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        call = self._scope.call
        if call is None or args or kwargs or type(self._plain).forward is not TensorDictSequential.forward:
            return self._plain.forward(data, *args, **kwargs)
        for module in steps(self._plain):
            data = _pick(call, module, data) if isinstance(module, QValueModule) else run_step(module, data)
        return data


def _pick(call: Call, module: Any, data: TensorDictBase) -> TensorDictBase:
    """Run a `QValueModule` on aligned Q-values and mask."""
    key, mask_key = module.action_value_key, module.action_mask_key
    given = {name: data[name] for name in module.in_keys}
    q = _q_values(call, key, given[key], data)
    inputs = {key: q}
    if mask_key is not None:
        mask = call.action_mask(
            mask_key, given[mask_key], tuple(data.batch_size), call.layout.agents, q.shape[-1]
        )
        inputs[mask_key], some = mask, mask.any(-1, keepdim=True)
        if not (values.is_free_to_read(some) and some.all()):
            # A state with no legal action is worth 0, not the lowest float.
            inputs = {key: torch.where(some, q, 0), mask_key: mask | ~some}
    moved = {name: tensor for name, tensor in inputs.items() if tensor is not given[name]}
    data = module(data.update(moved) if moved else data)
    if mask_key is not None and (valid := call.valid_in(tuple(data.batch_size))) is not None:
        # An excluded row may pick a masked slot, and the square of the lowest float has a NaN gradient.
        data.set(key, torch.where(spread(valid, mask) | mask, data[key], 0))
    if mask_key in moved:
        data.set(mask_key, given[mask_key])
    # The action's spec may have given it a size-1 axis.
    action, shape = (
        data.get(module.out_keys[0]),
        q.shape[:-1] if module.action_space == "categorical" else q.shape,
    )
    return data if action.shape == shape else data.set(module.out_keys[0], action.reshape(shape))


class _PolicyView(View):
    __slots__ = ()

    def get_dist(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Any:
        call = self._scope.call
        if call is None:
            return self._plain.get_dist(tensordict, *args, **kwargs)
        reads = _in_keys(self._plain, call)
        inputs = call.restore(tensordict, reads)
        own = getattr(type(self._plain), "get_dist", None)
        if is_stock(self._plain) and not args and not kwargs:
            dist = policy.get_dist(call, self._plain, inputs)
        else:
            # Through the view, so that an override which calls `super()` reaches the method below.
            build = self._plain.get_dist if own is None else partial(own, self)
            dist = call.run(lambda x: build(x, *args, **kwargs), inputs)
            dist = policy.adapt(call, dist, tuple(inputs.batch_size))
        if inputs is not tensordict:
            # A critic may read what the actor's trunk wrote.
            tensordict.update(inputs.exclude(*reads))
        return dist

    def build_dist_from_params(self, tensordict: TensorDictBase) -> Any:
        call = self._scope.call
        if call is None:
            return self._plain.build_dist_from_params(tensordict)
        if getattr(type(self._plain), "build_dist_from_params", None) in _STOCK_BUILD:
            return policy.get_dist(call, self._plain, tensordict, run=False)
        return policy.adapt(
            call, self._plain.build_dist_from_params(tensordict), tuple(tensordict.batch_size)
        )


_STOCK_BUILD = (
    ProbabilisticTensorDictSequential.build_dist_from_params,
    ProbabilisticTensorDictModule.build_dist_from_params,
)


@cache
def _view_class(cls: type, gives: str) -> type:
    slots: dict[str, Any] = {
        "__slots__": ("_plain", "_scope", "_gives", "_output"),
        "__module__": cls.__module__,
    }
    slots["_network_class"] = cls
    if not issubclass(cls, nn.Module):
        return type("View", (View,), slots)
    mixin = {"policy": _PolicyView, "q": _QView, "v": View}[gives]
    return type(cls.__name__, (mixin, cls), slots)


def plain(network: Any) -> Any:
    return network._plain if isinstance(network, View) else network


def view(network: Any, scope: Scope, gives: str, output: str = "") -> Any:
    """Return a view of `network`, a module or a function of a TensorDict. See `table.Needs.networks`."""
    if network is None or (isinstance(network, View) and network._scope is scope):
        return network
    network = plain(network)
    new: Any = object.__new__(_view_class(network.__class__, gives))
    if isinstance(network, nn.Module):
        object.__setattr__(new, "__dict__", network.__dict__)
    for name, value in (("_plain", network), ("_scope", scope), ("_gives", gives), ("_output", output)):
        object.__setattr__(new, name, value)
    return new
