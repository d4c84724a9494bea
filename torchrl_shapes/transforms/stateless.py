"""Random actions in an environment that is not batch-locked.

Such an environment steps whatever states it is given, in a batch of any size. Its action spec holds the mask
of one state at most, so the masks are taken from the states themselves.
"""

from collections.abc import Callable

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase, TransformedEnv

from .._tensors import join, label
from ..errors import ShapeError
from ..shapes import Shape
from ..values import mask_of_indices
from .environments import base_env, drawing_envs, draws_its_own_actions
from .sharing import Stored
from .spaces import SpecMasker, expanded


class RandomActions:
    """Stands in for `rand_action` of one environment. `stored` lists the masks that its transforms write."""

    def __init__(self, env: TransformedEnv, stored: Callable[[EnvBase], list[Stored]]) -> None:
        self.env, self.stored = env, stored

    def __call__(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        env = self.env
        if tensordict is None or tensordict.is_empty():
            return TransformedEnv.rand_action(env, tensordict)
        stored = self.stored(env)
        masks = _masks(stored, tensordict)
        if tensordict.batch_size == env.batch_size:
            for inner in drawing_envs(env):
                for key, mask in masks.items():
                    SpecMasker(inner.full_action_spec.get(key, None))(mask)
        if tensordict.batch_size == env.batch_size or draws_its_own_actions(base_env(env)):
            return TransformedEnv.rand_action(env, tensordict)
        if lost := [x for x in stored if x.action not in masks]:
            name = label(join(lost[0].key))
            raise ShapeError(
                f"The states {list(tensordict.batch_size)} have no {name}, so no legal action can be drawn.",
                fix="Keep it in the data: do not exclude it.",
                entry=name,
            )
        return tensordict.update(_draw(env.full_action_spec, masks, tuple(tensordict.batch_size)))


def _draw(specs: Composite, masks: dict[NestedKey, Tensor], batch: Shape) -> TensorDictBase:
    actions = specs.zero(batch)
    for key, spec in specs.items(True, True):
        spec = expanded(spec, batch)
        if key in masks:
            SpecMasker(spec)(masks[key])
        actions.set(key, spec.rand())
    return actions


def _masks(stored: list[Stored], data: TensorDictBase) -> dict[NestedKey, Tensor]:
    """For each action, what all its masks in `data` allow."""
    masks: dict[NestedKey, Tensor] = {}
    for key, action, target, is_list in stored:
        if (mask := data.get(key, None)) is not None:
            mask = mask_of_indices(mask, target.space.mask_shape[-1])[0] if is_list else mask.bool()
            masks[action] = masks[action] & mask if action in masks else mask
    return masks


def draw_from_the_states(env: EnvBase, stored: Callable[[EnvBase], list[Stored]]) -> None:
    """Give `env` a `RandomActions`, unless it is batch-locked or its class draws in a way of its own."""
    if not env.batch_locked and type(env).rand_action is TransformedEnv.rand_action:
        vars(env).setdefault("rand_action", RandomActions(env, stored))
