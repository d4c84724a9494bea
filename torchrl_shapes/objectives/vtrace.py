"""V-trace (Espeholt et al., 2018) with the importance ratio of the stored action."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import set_skip_existing, skip_existing
from torch import Tensor
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import hold_out_net
from torchrl.objectives.value import VTrace
from torchrl.objectives.value.functional import vtrace_advantage_estimate

from .. import _upstream
from . import excluded
from .call import Call
from .heads import join, policy_heads
from .layout import Layout, summed_log_prob
from .recurrent import reset_keys
from .replay import replay
from .steps import Steps
from .views import plain


class StoredActionVTrace(VTrace):
    """TorchRL's module scores a fresh action. This runs below `AlignedEstimator`, on ordered steps."""

    @property
    def in_keys(self) -> list[Any]:
        actor = self.actor_network
        return list(
            dict.fromkeys([*super().in_keys, *actor.in_keys, *getattr(actor, "dist_sample_keys", ["action"])])
        )

    def forward(
        self, tensordict: TensorDictBase, *, params: Any = None, target_params: Any = None, **_: Any
    ) -> Any:
        skip = skip_existing() if self.skip_existing is None else self.skip_existing
        with torch.set_grad_enabled(self.differentiable), set_skip_existing(skip):
            if self.value_network is not None:
                params = None if params is None else params.detach()
                with hold_out_net(self.value_network):
                    getattr(self, _upstream.VALUES)(
                        data=tensordict,
                        params=params,
                        next_params=params if target_params is None else target_params,
                        single_call=self.shifted,
                        value_key=self.tensor_keys.value,
                        detach_next=True,
                        vmap_randomness=self.vmap_randomness,
                    )
            advantage, target = self._estimate(self._steps, tensordict)
            if self.average_adv:
                groups = None if self.group_key is None else tensordict[self.group_key]
                advantage = _standardize(advantage, groups)
        return tensordict.update(
            {self.tensor_keys.advantage: advantage, self.tensor_keys.value_target: target}
        )

    @torch.no_grad()
    def _log_ratio(self, steps: Steps, data: TensorDictBase) -> Tensor:
        """`[*S]`, in the order of `data`."""
        keys, actor = self.tensor_keys, plain(self.actor_network)
        resets = reset_keys(actor)
        if resets:
            inputs = data.reshape(-1).copy().update(dict.fromkeys(resets, steps.first().unsqueeze(-1)))
        else:
            inputs = steps.restore(data)
        actions = list(getattr(actor, "dist_sample_keys", ["action"]))
        stored = keys.sample_log_prob
        if (
            not isinstance(stored, list)
            and stored not in inputs
            and len(getattr(actor, "log_prob_keys", ())) == 1
        ):
            stored = actor.log_prob_keys[0]
        heads, composite = policy_heads(actor, actions, stored)
        others = [(excluded.PADDING, "mask", ()), *summed_log_prob(heads, stored)]
        with set_recurrent_mode(True):
            now, then = replay(Call(inputs, Layout(inputs, heads, composite, others)), actor)
        return (now - then).reshape(*data.batch_size, *now.shape[1:]) if resets else steps.arrange(now - then)

    def _estimate(self, steps: Steps, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        keys = self.tensor_keys
        values = {key: data[key] for key in (keys.value, join("next", keys.value))}
        log_ratio = self._log_ratio(steps, data).unsqueeze(-1)
        *inputs, log_ratio = self._align(steps, data, values | {"the stored log-prob": log_ratio})
        inputs = [log_ratio, torch.zeros_like(log_ratio), *inputs]
        inputs += [data["next", key] for key in (keys.reward, keys.done, keys.terminated)]
        gamma = self.gamma.to(log_ratio.device)
        # One row for each fragment, since the recursion takes a turn for each place in a row.
        grid = steps.grid() if data.ndim == 1 and keys.steps_to_next_obs not in data else None
        if grid is not None:
            shape = (int(grid[0][-1]) + 1, int(grid[1].max()) + 1, *log_ratio.shape[1:])
            inputs = [x.new_zeros(shape).index_put(grid, x) for x in inputs]
        elif keys.steps_to_next_obs in data:
            gamma = gamma ** data[keys.steps_to_next_obs]
        advantage, target = vtrace_advantage_estimate(
            gamma,
            *inputs,
            rho_thresh=self.rho_thresh,
            c_thresh=self.c_thresh,
            time_dim=data.ndim - 1 if grid is None else 1,
        )
        return (advantage, target) if grid is None else (advantage[grid], target[grid])


def _standardize(advantage: Tensor, groups: Tensor | None) -> Tensor:
    if groups is None:
        return (advantage - advantage.mean()) / advantage.std().clamp_min(1e-5)
    _, group, count = excluded.spread(groups, advantage).expand(advantage.shape).unique(False, True, True)

    def total(values: Tensor) -> Tensor:
        return values.new_zeros(len(count)).index_add(0, group.flatten(), values.flatten())

    centred = advantage - (total(advantage) / count)[group]
    return centred / (total(centred.square()) / (count - 1).clamp_min(1)).sqrt().clamp_min(1e-5)[group]
