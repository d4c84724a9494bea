"""Random actions under masks that an action spec cannot hold.

An environment that is not batch-locked steps whatever states it is given, in a batch of any size, so the
masks are taken from the states themselves. An action whose mask is a table is drawn after its parent.
"""

from collections.abc import Callable
from graphlib import TopologicalSorter

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, TransformedEnv

from .._tensors import join, label
from ..errors import ShapeError
from ..shapes import Shape
from ..values import mask_of_indices
from .environments import base_env, drawing_envs, draws_its_own_actions
from .parents import any_row, chosen_row, refuse_cycle
from .spaces import SpecMasker, expanded
from .targets import Stored


class RandomActions:
    """Stands in for `rand_action` of one environment. `stored` lists the masks that its transforms write."""

    has_tables = False
    _known: tuple[Composite, list[Stored]] | None = None

    def __init__(self, env: TransformedEnv, stored: Callable[[EnvBase], list[Stored]]) -> None:
        self.env, self.stored = env, stored

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_known": None}

    def __call__(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        env, stored = self.env, self._stored()
        if env.batch_locked or tensordict is None or tensordict.is_empty():
            actions = TransformedEnv.rand_action(env, tensordict)
            return _draw_from_tables(env, stored, actions, None) if self.has_tables else actions
        actions = self._for_states(stored, tensordict)
        return _draw_from_tables(env, stored, actions, tensordict) if self.has_tables else actions

    def _stored(self) -> list[Stored]:
        """Kept until the transforms change, which makes TorchRL build new specs."""
        specs = self.env.input_spec
        if self._known is None or self._known[0] is not specs:
            self._known = specs, _parents_first(self.stored(self.env))
            self.has_tables = any(x.parent is not None for x in self._known[1])
        return self._known[1]

    def _for_states(self, stored: list[Stored], tensordict: TensorDictBase) -> TensorDictBase:
        env, masks = self.env, _masks(stored, tensordict)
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
        actions = env.full_action_spec.zero(batch := tuple(tensordict.batch_size))
        for key, spec in env.full_action_spec.items(True, True):
            actions.set(key, _draw_one(spec, masks.get(key), batch))
        return tensordict.update(actions)


def _parents_first(stored: list[Stored]) -> list[Stored]:
    parents = {x.action: [y.parent for y in stored if y.action == x.action and y.parent] for x in stored}
    refuse_cycle(parents)
    order = list(TopologicalSorter(parents).static_order())
    return sorted(stored, key=lambda x: order.index(x.action))


def _draw_one(spec: TensorSpec, mask: Tensor | None, batch: Shape) -> Tensor:
    spec = expanded(spec, batch)
    if mask is not None:
        SpecMasker(spec)(mask)
    return spec.rand()


def _draw_from_tables(
    env: EnvBase, stored: list[Stored], actions: TensorDictBase, states: TensorDictBase | None
) -> TensorDictBase:
    """Draw again each action that has a table, now that its parent is known."""
    specs, batch = env.full_action_spec, tuple(actions.batch_size[: actions.ndim - len(env.batch_size)])
    allowed = {} if states is None else _masks(stored, states)
    for entry in stored:
        if entry.parent is None:
            continue
        key, space, spec = entry.action, entry.target.space, specs[entry.action]
        table = None if states is None else _read(entry, states)
        if table is None and (table := entry.latest.get(space.key)) is None:  # before the first reset
            continue
        space = space.repeated(batch)
        row = chosen_row(table.expand(space.mask_shape), actions.get(entry.parent), space)
        other = allowed.get(key, getattr(spec, "mask", None))  # the action may have further masks
        if other is not None and other.numel() == row.numel():
            row = row & other.reshape(row.shape).to(row.device)
        allowed[key] = row
        actions.set(key, _draw_one(spec, row, batch))
    return actions


def _read(entry: Stored, data: TensorDictBase) -> Tensor | None:
    if (mask := data.get(entry.key, None)) is None:
        return None
    return mask_of_indices(mask, entry.target.space.mask_shape[-1])[0] if entry.is_list else mask.bool()


def _masks(stored: list[Stored], data: TensorDictBase) -> dict[NestedKey, Tensor]:
    """For each action, what all its masks in `data` allow, for some value of its parent."""
    masks: dict[NestedKey, Tensor] = {}
    for entry in stored:
        if (mask := _read(entry, data)) is not None:
            mask = mask if entry.parent is None else any_row(mask, entry.target.space)
            masks[entry.action] = masks[entry.action] & mask if entry.action in masks else mask
    return masks


def draw_from_the_states(
    env: EnvBase, stored: Callable[[EnvBase], list[Stored]], has_tables: bool | None
) -> None:
    """Give `env` a `RandomActions` while it may need one, unless its class draws in a way of its own.

    `has_tables` is about one of its transforms, and is None until that knows.
    """
    if type(env).rand_action is not TransformedEnv.rand_action:
        return
    may_have_tables = has_tables is None and len(base_env(env).action_keys) > 1
    if has_tables or may_have_tables or not env.batch_locked:
        draw = vars(env).setdefault("rand_action", RandomActions(env, stored))
        if has_tables and isinstance(draw, RandomActions):
            draw.has_tables = True
    elif isinstance(draw := vars(env).get("rand_action"), RandomActions) and not draw.has_tables:
        del vars(env)["rand_action"]
