"""Stand-ins for a loss's networks. They align outputs during a call, and leave the networks as they are."""

from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential
from torch import Tensor, nn

from ..._tensors import label
from ...errors import ShapeError
from ...shapes import squeezed
from ..batch.aligned import comes_once
from ..batch.call import Call, Scope, within
from ..batch.junk import written
from . import policy, recurrent
from .heads import is_stock


class Output(NamedTuple):
    """An entry that a network writes."""

    key: NestedKey
    per_agent: bool | None = True  # None: unless it is `[*batch]` or `[*batch, 1]`, as a central critic's is
    field: str | None = None  # of the user's `LossSpec`, which then requires it


class View:
    """A second face of a network: another class over the very same `__dict__`, so it is never out of date."""

    __slots__ = ()
    _network_class: Any
    _plain: Any
    _scope: Scope
    _outputs: tuple[Output, ...]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A network that builds another of its class, as slicing does, is to get the class and not its view.
        return cls._network_class(*args, **kwargs) if args or kwargs else object.__new__(cls._network_class)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Copies and pickles are of the network alone.
        return itemgetter(0), ((self._plain,),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._scope.call
        if call is None or not args or not is_tensor_collection(args[0]):
            return self._plain(*args, **kwargs)
        if call.is_stock:
            return self._call_aligned(call, *args, **kwargs)
        return self._for_user(call, View._call_aligned, self._plain, *args, **kwargs)

    def _for_user(
        self, call: Call, aligned: Any, plain: Any, data: TensorDictBase, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `aligned` for a user's method, or `plain` if the axes of its `data` are unknown."""

        def run(inputs: TensorDictBase) -> Any:
            if (part := call.on(inputs)) is None:
                return within(self._scope, None, plain, inputs, *args, **kwargs)
            return within(self._scope, part, aligned, self, part, inputs, *args, **kwargs)

        return recurrent.restarting(self._plain, data, run)

    def _call_aligned(self, call: Call, data: TensorDictBase, /, *args: Any, **kwargs: Any) -> Any:
        inputs = (
            call.batch.restore(data, getattr(self._plain, "in_keys", None)) if call.batch.changes else data
        )
        before = None if inputs is data else inputs.copy()
        out = call.run(lambda x: self._run_network(call, x, *args, **kwargs), inputs)
        if not is_tensor_collection(out):  # it works in place, and returns nothing
            out = inputs
        if out is not data and out.ndim < data.ndim:
            out.batch_size = data.batch_size
        if out is inputs and before is not None:
            keys = getattr(self._plain, "out_keys", None)
            out = data.update(out.select(*keys, strict=False) if keys else written(before, out))
        for output in self._outputs:
            if isinstance(tensor := out.get(output.key, None), Tensor):
                aligned = call.guarded(self._align_output(call, output, tensor, out), tuple(out.batch_size))
                if aligned is not tensor:
                    out.set(output.key, aligned)
            elif output.field:
                raise ShapeError(
                    f"A network in {output.field} wrote no {label(output.key)}.",
                    fix=f'Name its output, as in {output.field.split(".")[1]}={{"attribute": "key"}}.',
                    entry=output.field,
                )
        if not call.is_stock and not self._outputs:  # a policy that is called for its parameters
            for key in getattr(self._plain, "out_keys", ()):
                if isinstance(tensor := out.get(key, None), Tensor):
                    out.set(key, call.guarded(tensor, tuple(out.batch_size)))
        return out

    def _run_network(self, call: Call, data: TensorDictBase, *args: Any, **kwargs: Any) -> Any:
        return self._plain(data, *args, **kwargs)

    def _align_output(self, call: Call, output: Output, tensor: Tensor, out: TensorDictBase) -> Tensor:
        """Values become `S + [1]`."""
        is_central = tensor.shape[out.ndim :] in ((), (1,)) and squeezed(call.layout.agents)
        agents = (
            call.layout.agents if output.per_agent or (output.per_agent is None and not is_central) else ()
        )
        aligned = call.conform(output.key, tensor, tuple(out.batch_size), agents, (1,))
        call.record.value, call.record.value_is_team_wide = aligned.detach(), comes_once(call.layout, tensor)
        return aligned


class PolicyView(View):
    __slots__ = ()

    def get_dist(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Any:
        call = self._scope.call
        if call is None:
            return self._plain.get_dist(tensordict, *args, **kwargs)
        if call.is_stock:
            return self._aligned_dist(call, tensordict, *args, **kwargs)
        return self._for_user(
            call, PolicyView._aligned_dist, self._plain.get_dist, tensordict, *args, **kwargs
        )

    def _aligned_dist(self, call: Call, tensordict: TensorDictBase, /, *args: Any, **kwargs: Any) -> Any:
        reads = getattr(self._plain, "in_keys", None) or list(call.batch.entries)
        inputs = call.batch.restore(tensordict, reads)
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
        if call is None or (call := call.on(tensordict)) is None:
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
def _view_class(cls: type, kind: Any) -> type:
    namespace = {
        "__slots__": ("_plain", "_scope", "_outputs"),
        "__module__": cls.__module__,
        "_network_class": cls,
    }
    return type(cls.__name__, (kind, cls) if issubclass(cls, nn.Module) else (kind,), namespace)


def plain(network: Any) -> Any:
    return network._plain if isinstance(network, View) else network


def view(network: Any, scope: Scope, kind: type, outputs: tuple[Output, ...] = ()) -> Any:
    """Return a view of `network`, a module or a function of a TensorDict."""
    if network is None or (
        isinstance(network, View) and network._scope is scope and network._outputs == outputs
    ):
        return network
    network = plain(network)
    new: Any = object.__new__(_view_class(network.__class__, kind))
    if isinstance(network, nn.Module):
        object.__setattr__(new, "__dict__", network.__dict__)
    for name, value in (("_plain", network), ("_scope", scope), ("_outputs", outputs)):
        object.__setattr__(new, name, value)
    return new
