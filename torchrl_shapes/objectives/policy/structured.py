"""Builds a policy's `MaskedComposite` with the batch shape `S`."""

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor

from ..._tensors import join, parts, stacked
from ...distributions.composite import MaskedComposite
from ...errors import ShapeError
from ...shapes import Shape
from ..batch.align import Batch
from ..batch.padding import with_valid_row
from .parameters import guarded, without_stray_axes


def build(batch: Batch, module: ProbabilisticTensorDictModule, data: TensorDictBase) -> MaskedComposite:
    """From the parameters in `data`, with a valid row's in each excluded one."""
    size, agents, at = tuple(data.batch_size), batch.plan.agents, module.in_keys[0]
    params, valid = data.get(at, None), batch.scored_in(size)
    if isinstance(params, TensorDictBase) and (
        params.shape != size + agents or batch.policy_rows is not None
    ):
        found = dict(stacked(params))
        if params.shape != size + agents:
            found = without_stray_axes(found, size, agents)
            found = {key: _for_each_agent(key, x, size, agents) for key, x in found.items()}
        found = {
            key: guarded(batch, x if valid is None else with_valid_row(x, valid), size)
            for key, x in found.items()
        }
        data = TensorDict({join(at): TensorDict(found, size + agents)}, size)
    return adopt(batch, module.get_dist(data), size)


def _for_each_agent(key: NestedKey, x: Tensor, size: Shape, agents: Shape) -> Tensor:
    rest = tuple(x.shape[len(size) :])
    is_own = rest[: len(agents)] == agents and (
        rest != agents or parts(key)[-1] not in ("mask", "logits", "probs")
    )
    return x if is_own else x.reshape(size + (1,) * len(agents) + rest).expand(size + agents + rest)


def adopt(batch: Batch, dist: MaskedComposite, size: Shape) -> MaskedComposite:
    if dist.batch_shape != (rows := size + batch.plan.agents):
        raise ShapeError(
            f"The policy's MaskedComposite has batch shape {list(dist.batch_shape)}, but the rows are "
            f"{list(rows)}.",
            fix="Keep its params in a nested TensorDict whose batch size includes the agents.",
        )
    dist._valid, dist._refuses_forbidden = (
        batch.scored_in(size),
        batch.checks_actions and not batch.for_user,
    )
    return dist
