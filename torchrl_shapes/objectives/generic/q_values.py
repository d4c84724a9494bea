"""The proxy of a Q-network, which aligns the mask where it meets the Q-values: inside the network."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import QValueModule

from ... import values
from ..._tensors import label, spread
from ...shapes import squeezed, width
from ..batch.align import Batch, action_mask, meet, run_network
from ..batch.kind import Output
from ..batch.layout import not_an_index
from ..batch.networks import memories, state_keys, steps
from ..policy.actions import check_stored
from .proxies import NetworkProxy


class QProxy(NetworkProxy):
    """Its first output holds the Q-values, and any other is a value."""

    __slots__ = ()

    def _run_network(self, batch: Batch, data: TensorDictBase, *args: object, **kwargs: object) -> Any:
        if not isinstance(self, nn.Module):
            return self._plain(data, *args, **kwargs)
        # A pass over a sequence blanks the stored next states, which double DQN goes on to read.
        states = state_keys(memories(self._plain)).values() if data.get("is_init", None) is not None else None
        stored = data.select(*states, strict=False) if states else None
        out = nn.Module.__call__(self, data, *args, **kwargs)  # its hooks, around `forward` below
        return out if stored is None else out.update(stored)

    def forward(self, data: Any, *args: object, **kwargs: object) -> Any:
        batch = self._context.current()
        if batch is None or args or kwargs or type(self._plain).forward is not TensorDictSequential.forward:
            return self._plain.forward(data, *args, **kwargs)
        for module in steps(self._plain):
            data = self._run_step(batch, module, data)
        return data

    def _run_step(self, batch: Batch, module: TensorDictModuleBase, data: TensorDictBase) -> TensorDictBase:
        if isinstance(module, QValueModule):
            return _pick(batch, module, data)
        return run_network(batch, module, data)  # on its own, since a mask would hide NaN in the Q-values

    def _align_output(self, batch: Batch, output: Output, tensor: Tensor, out: TensorDictBase) -> Tensor:
        if output != self._outputs[0]:
            return NetworkProxy._align_output(self, batch, output, tensor, out)
        aligned = _q_values(batch, output.key, tensor, out)
        check_stored(batch, batch.plan.heads[0], aligned.shape[-1])
        return aligned


def _q_values(batch: Batch, key: NestedKey, tensor: Tensor, data: TensorDictBase) -> Tensor:
    """`tensor` as `S + [n]`."""
    size, agents, head = tuple(data.batch_size), batch.plan.agents, batch.plan.heads[0]
    n = width(tensor.shape, size, agents)
    lacks_axis = len(squeezed(tensor.shape[len(size) :])) == len(squeezed(agents))
    if agents and head.kind == "index" and n > 1 and lacks_axis:
        shape = batch.plan.shape(batch.plan.action(head.key))
        raise not_an_index(head.key, shape, f"the batch of {label(key)} {list(tensor.shape)}")
    return meet(batch, key, tensor, size, agents, (n,), share=False)


def _pick(batch: Batch, module: TensorDictModuleBase, data: TensorDictBase) -> TensorDictBase:
    """Run a `QValueModule` on aligned Q-values and mask. A Q-value near `-inf` forbids its action too."""
    key, mask_key, size = module.action_value_key, module.action_mask_key, tuple(data.batch_size)
    given = {name: data.get(name) for name in module.in_keys}
    q = _q_values(batch, key, given[key], data)
    inputs, legal = {key: q}, None
    if mask_key is not None:
        legal = action_mask(batch, mask_key, given[mask_key], size, batch.plan.agents, q.shape[-1])
        inputs[mask_key] = legal
    if not _has_legal_finite_values(q, legal):
        legal = ~(q <= _lowest(q)) if legal is None else legal & ~(q <= _lowest(q))
        some = legal.any(-1, keepdim=True)
        # A state with no legal action is worth 0. The lowest float, unlike -inf, can be multiplied by 0.
        inputs[key] = torch.where(some, torch.where(legal, q, torch.finfo(q.dtype).min), 0)
        if mask_key is not None:
            inputs[mask_key] = legal | ~some
    moved = {name: tensor for name, tensor in inputs.items() if tensor is not given[name]}
    data = module(data.update(moved) if moved else data)
    if legal is not None and (valid := batch.scored_in(size)) is not None:
        # An excluded row may pick a masked slot, and the square of the lowest float has a NaN gradient.
        data.set(key, torch.where(spread(valid, legal) | legal, data[key], 0))
    if mask_key in moved:
        data.set(mask_key, given[mask_key])
    # The action's spec may have given it a size-1 axis.
    action = data.get(module.out_keys[0])
    shape = q.shape[:-1] if module.action_space == "categorical" else q.shape
    return data if action.shape == shape else data.set(module.out_keys[0], action.reshape(shape))


def _lowest(q: Tensor) -> float:
    """Networks write `finfo.min`, or half of it, for `-inf`. The sum of a few such numbers overflows."""
    return torch.finfo(q.dtype).min / 2


def _has_legal_finite_values(q: Tensor, mask: Tensor | None) -> bool:
    """Whether it is known that no Q-value forbids its action, and that each row has a legal action."""
    if not values.is_free_to_read(q) or not q.numel() or not q.detach().min().item() > _lowest(q):
        return False
    return mask is None or bool(mask.view(torch.uint8).amax(-1).min().item())
