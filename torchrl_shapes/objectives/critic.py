"""Evaluates the critic for a wrapped value estimator."""

from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import step_mdp
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import hold_out_net

from .heads import join
from .recurrent import reset_keys
from .steps import Steps
from .subclass import overriding


def _with(params: Any, network: Any) -> Any:
    return nullcontext() if params is None else params.to_module(network, preserve_module_state=False)


def next_value_of(estimator: Any, steps: Steps, data: TensorDictBase, params: Any) -> Tensor:
    """The value of each next observation of `data`, in time order."""
    network, key = estimator.value_network, estimator.tensor_keys.value
    if reset_keys(network):
        with hold_out_net(network) if params is None else nullcontext():
            return _recurrent_values(network, steps, steps.arrange(data), key, params)[1]
    after = step_mdp(data, keep_other=False)
    if network is not None:
        with hold_out_net(network) if params is None else _with(params, network):
            network(after)
    return steps.arrange(after[key])


def values(self: Any, method: Any, *, data: TensorDictBase, **kwargs: Any) -> Any:
    """Around TorchRL's evaluation of the critic, which is when the agent axes become known."""
    steps, keys, network = self._steps, self.tensor_keys, self.value_network
    if steps is None:
        return method(self, data=data, **kwargs)
    valid = None
    if reset_keys(network):
        value, next_value = _recurrent_values(network, steps, data, keys.value, kwargs["params"])
        if kwargs["next_params"] is not None and kwargs["next_params"] is not kwargs["params"]:
            next_value = _recurrent_values(network, steps, data, keys.value, kwargs["next_params"])[1]
    elif self.shifted:
        # One more slot for each fragment, so that no step is dropped for want of a next value.
        ends = steps.last.unsqueeze(-1)
        inputs = data.select(*network.in_keys, *(join("next", key) for key in network.in_keys), strict=False)
        inputs["next", "done"], inputs["next", "terminated"] = ends, torch.zeros_like(ends)
        settings = {"shifted_budget": int(steps.last.sum(-1).max())}
        settings |= {} if steps.order is None else {"value_chunk_dim": 0}
        with overriding(self, **settings), overriding(keys, done="done", terminated="terminated"):
            value, next_value, valid = method(self, data=inputs, **kwargs)
    else:
        # The critic sees the caller's layout, as it does in the loss.
        wanted = [*network.in_keys] + [keys.value] * (join("next", keys.value) in data and keys.value in data)
        wanted += [join("next", key) for key in wanted]
        inputs = steps.restore(data.select(*wanted, strict=False)).copy()
        inputs.names = None
        value, next_value = (steps.arrange(x) for x in method(self, data=inputs, **kwargs)[:2])
    names = keys.value, join("next", keys.value)
    value, next_value = self._align(steps, data, dict(zip(names, (value, next_value.detach()), strict=True)))
    data.update(dict(zip(names, (value, next_value), strict=True)))
    return value, next_value, valid


def _recurrent_values(
    network: Any, steps: Steps, data: TensorDictBase, key: Any, params: Any
) -> tuple[Tensor, Tensor]:
    """Run a recurrent critic once over each fragment, followed by that fragment's last next observation."""
    assert steps.last is not None
    flat, last = data.reshape(-1), steps.last.flatten()
    root = flat.select(*network.in_keys, strict=False)
    ends = root[last]
    after = ends.copy().update(flat["next"].select(*root.keys(True, True), strict=False)[last])
    after = after.apply(lambda new, old: torch.where(new != new, old, new), ends)  # NaN marks a missing one
    place = torch.arange(len(last), device=last.device) + last.cumsum(0) - last.long()
    inputs: Any = torch.cat([root, after])[torch.cat([place, place[last] + 1]).argsort()]
    starts = last.new_zeros(len(inputs), 1).index_put((place,), steps.first().unsqueeze(-1))
    inputs.update(dict.fromkeys(reset_keys(network), starts))
    with set_recurrent_mode(True), _with(params, network):
        values = network(inputs)[key]
    shape = (*data.batch_size, *values.shape[1:])
    return values[place].reshape(shape), values[place + 1].reshape(shape)
