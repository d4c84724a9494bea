"""V-trace (Espeholt et al., 2018) with the importance ratio of the stored action."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import set_skip_existing, skip_existing
from torch import Tensor
from torchrl.modules import set_recurrent_mode
from torchrl.objectives.value import VTrace
from torchrl.objectives.value.functional import vtrace_advantage_estimate

from ..._versions import group_ids
from ...keys import PADDING, join
from ..batch.aligned import align
from ..batch.call import Call
from ..batch.junk import Cleaning
from ..batch.layout import layout_of, summed_log_probs
from ..batch.plan import Request, Wanted
from ..batch.statistics import standardize_groups
from ..networks import known
from ..networks.heads import policy_heads
from ..networks.replay import replay
from ..networks.views import plain
from . import critic
from .estimate import Estimate
from .steps import Steps


class StoredActionVTrace(VTrace):
    """TorchRL's module scores a fresh action. This runs below `AlignedEstimator`, on ordered steps."""

    @property
    def in_keys(self) -> list[Any]:
        actor = self.actor_network
        given = [*super().in_keys, *actor.in_keys, *getattr(actor, "dist_sample_keys", ["action"])]
        return list(
            dict.fromkeys(key for some in given for key in (some if isinstance(some, list) else [some]))
        )

    def forward(
        self, tensordict: TensorDictBase, *, params: Any = None, target_params: Any = None, **_: Any
    ) -> Any:
        skip = skip_existing() if self.skip_existing is None else self.skip_existing
        with torch.set_grad_enabled(self.differentiable), set_skip_existing(skip):
            if self.value_network is not None:
                critic.evaluate_into(self, tensordict, params, target_params)
            advantage, target = self._trace(self._running_estimate, tensordict)
            if self.average_adv:
                groups = group_ids(self, tensordict)
                advantage = standardize_groups(self._running_estimate.real, advantage, groups)
        return tensordict.update(
            {self.tensor_keys.advantage: advantage, self.tensor_keys.value_target: target}
        )

    @torch.no_grad()
    def _log_ratio(self, estimate: Estimate, data: TensorDictBase) -> Tensor:
        """`[*S]`, in the layout of `data`."""
        actor, inputs, rows = plain(self.actor_network), estimate.in_callers_layout(data), None
        if known.memories(actor):
            assert estimate.timeline is not None
            rows, inputs, starts = critic.in_rows(actor, inputs, estimate.timeline)
            inputs = critic.with_is_init(inputs, starts)
        actions = list(getattr(actor, "dist_sample_keys", ["action"]))
        stored, own = self.tensor_keys.sample_log_prob, getattr(actor, "log_prob_keys", [])
        if not isinstance(stored, list) and stored not in inputs and len(own) == 1:
            stored = own[0]
        heads, composite = policy_heads(actor, actions, stored)
        request = Request(heads, composite, (Wanted(PADDING, "mask"), *summed_log_probs(heads, [stored])))
        call = Call(align(inputs, layout_of(inputs, request), Cleaning(known.is_known(actor))))
        with set_recurrent_mode(True):
            now, then = replay(call, actor)
        return estimate.steps.arrange(now - then if rows is None else rows.restore(now - then))

    def _trace(self, estimate: Estimate, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        keys, timeline = self.tensor_keys, estimate.timeline
        values = {key: data[key] for key in (keys.value, join("next", keys.value))}
        log_ratio = self._log_ratio(estimate, data).unsqueeze(-1)
        *inputs, log_ratio = estimate.align(self, data, values | {"the stored log-prob": log_ratio})
        inputs = [log_ratio, torch.zeros_like(log_ratio), *inputs]
        inputs += [data["next", key] for key in (keys.reward, keys.done, keys.terminated)]
        gamma, steps = self.gamma.to(log_ratio.device), Steps(tuple(data.batch_size), data.ndim - 1)
        assert timeline is not None and estimate.host_cuts is not None
        if keys.steps_to_next_obs in data:
            gamma = gamma ** data[keys.steps_to_next_obs]
        elif data.ndim == 1 and len(timeline.order) and estimate.host_cuts.equal(timeline.ends):
            steps = Steps.packed(steps.batch, timeline)
        advantage, target = vtrace_advantage_estimate(
            gamma,
            *map(steps.arrange, inputs),
            rho_thresh=self.rho_thresh,
            c_thresh=self.c_thresh,
            time_dim=data.ndim - 1 if steps.index is None else 1,
        )
        return steps.restore(advantage), steps.restore(target)
