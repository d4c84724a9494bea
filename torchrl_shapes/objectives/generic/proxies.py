"""Proxies for a loss's networks. They align outputs during a call, and leave the networks as they are."""

from functools import partial
from operator import itemgetter
from typing import Any

from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor

from ..._tensors import label, written
from ...errors import ShapeError
from ...shapes import squeezed
from ..batch import recurrent
from ..batch.align import Batch, meet, restored, run_network
from ..batch.kind import Output
from ..batch.networks import Proxy, run_step
from ..policy import run as policy
from ..policy.parameters import guarded
from .context import LossContext, rows_in, with_batch_size, within


class NetworkProxy(Proxy):
    """A second face of a network: another class over the very same `__dict__`, so it is never out of date."""

    __slots__ = ()
    _network_class: Any
    _context: LossContext
    _outputs: tuple[Output, ...]

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        # A network that builds another of its class, as slicing does, is to get the class and not its proxy.
        return cls._network_class(*args, **kwargs) if args or kwargs else object.__new__(cls._network_class)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Copies and pickles are of the network alone.
        return itemgetter(0), ((self._plain,),)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        batch = self._context.current()
        if batch is None or not args or not is_tensor_collection(args[0]):
            return self._plain(*args, **kwargs)
        if not batch.for_user:
            return self._call_aligned(batch, *args, **kwargs)
        return self._for_user(batch, NetworkProxy._call_aligned, self._plain, *args, **kwargs)

    def _for_user(
        self, batch: Batch, aligned: Any, plain: Any, data: TensorDictBase, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `aligned` for a user's method, or `plain` if the axes of its `data` are unknown."""

        def run(inputs: TensorDictBase) -> Any:
            if (part := rows_in(batch, inputs)) is None:
                return within(self._context, None, plain, inputs, *args, **kwargs)
            return within(self._context, part, aligned, self, part, inputs, *args, **kwargs)

        inputs = with_batch_size(batch, data)
        if batch.plan.finds_order:
            inputs = recurrent.for_network(self._plain, inputs, batch.flags)
        if inputs is data:
            return run(data)
        before, out = inputs.copy(), run(inputs)
        data.update(written(before, inputs))
        return data if out is inputs else out

    def _call_aligned(self, batch: Batch, data: TensorDictBase, /, *args: object, **kwargs: object) -> Any:
        inputs = restored(batch, data, getattr(self._plain, "in_keys", None)) if batch.changes else data
        before = None if inputs is data else inputs.copy()
        network = partial(self._run_network, batch)
        out = run_network(batch, self._plain, inputs, lambda x: run_step(network, x, *args, **kwargs))
        if out is inputs and before is not None:
            keys = getattr(self._plain, "out_keys", None)
            out = data.update(out.select(*keys, strict=False) if keys else written(before, out))
        for output in self._outputs:
            if isinstance(tensor := out.get(output.key, None), Tensor):
                aligned = self._align_output(batch, output, tensor, out)
                if (aligned := guarded(batch, aligned, tuple(out.batch_size))) is not tensor:
                    out.set(output.key, aligned)
            elif output.field:
                raise ShapeError(
                    f"A network in {output.field} wrote no {label(output.key)}.",
                    fix=f'Name its output, as in {output.field.split(".")[1]}={{"attribute": "key"}}.',
                    entry=output.field,
                )
        if batch.for_user and not self._outputs:  # a policy that is called for its parameters
            for key in getattr(self._plain, "out_keys", ()):
                if isinstance(tensor := out.get(key, None), Tensor):
                    out.set(key, guarded(batch, tensor, tuple(out.batch_size)))
        return out

    def _run_network(self, batch: Batch, data: TensorDictBase, *args: object, **kwargs: object) -> Any:
        return self._plain(data, *args, **kwargs)

    def _align_output(self, batch: Batch, output: Output, tensor: Tensor, out: TensorDictBase) -> Tensor:
        """Values become `S + [1]`."""
        is_central = tensor.shape[out.ndim :] in ((), (1,)) and squeezed(batch.plan.agents)
        per_agent = not is_central if output.per_agent is None else output.per_agent
        agents = batch.plan.agents if per_agent else ()
        return meet(batch, output.key, tensor, tuple(out.batch_size), agents, (1,))


class PolicyProxy(NetworkProxy):
    __slots__ = ()

    def get_dist(self, tensordict: TensorDictBase, *args: object, **kwargs: object) -> Any:
        batch = self._context.current()
        if batch is None:
            return self._plain.get_dist(tensordict, *args, **kwargs)
        if not batch.for_user:
            return self._aligned_dist(batch, tensordict, *args, **kwargs)
        methods = PolicyProxy._aligned_dist, self._plain.get_dist
        return self._for_user(batch, *methods, tensordict, *args, **kwargs)

    def _aligned_dist(self, batch: Batch, tensordict: TensorDictBase, /, *args: Any, **kwargs: Any) -> Any:
        reads = getattr(self._plain, "in_keys", None) or list(batch.entries)
        inputs = restored(batch, tensordict, reads)
        dist = policy.distribution(batch, self._plain, inputs, *args, **kwargs)
        if inputs is not tensordict:
            # A critic may read what the actor's trunk wrote.
            tensordict.update(inputs.exclude(*reads))
        return dist

    def build_dist_from_params(self, tensordict: TensorDictBase) -> Any:
        batch = self._context.current()
        if batch is None or (batch := rows_in(batch, tensordict)) is None:
            return self._plain.build_dist_from_params(tensordict)
        return policy.stored_distribution(batch, self._plain, tensordict)
