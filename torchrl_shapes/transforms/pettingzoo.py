"""Reads PettingZoo's masks before TorchRL's wrapper does.

The wrapper casts a mask to bool, which inverts an additive one. It allows everything where a mask is missing,
or where an agent has left the game, and takes a mask in only one shape.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensordict import NestedKey, TensorDictBase
from torchrl.envs import PettingZooWrapper

from .._private import PETTINGZOO_MASKS, inner_env
from .._tensors import parts
from ..errors import ShapeError
from .forms import to_mask
from .spaces import Space, find_space

KEY = "action_mask"


class MaskReader:
    """Stands in for one method of one wrapper, and hands that method checked masks in the shape it needs."""

    def __init__(self, base: PettingZooWrapper) -> None:
        self.base = base
        self.spaces: dict[str, Space] = {}

    def __call__(self, data: TensorDictBase, observations: dict[str, Any], infos: dict[str, Any]) -> Any:
        base, game, holders = self.base, inner_env(self.base), (dict(observations), dict(infos))
        acting = game.agents if base.parallel else [game.agent_selection]
        last = []
        for group, space in self.spaces.items():
            for at, agent in enumerate(base.group_map[group]):
                if agent not in observations or not (agent in acting or base.parallel):
                    continue
                holder = next((x for x in holders if isinstance(x[agent], Mapping) and KEY in x[agent]), None)
                if agent not in acting:
                    with suppress(ShapeError):  # no one acts on it, so it may be anything
                        if holder is not None and (mask := to_mask(holder[agent][KEY], space, KEY)).any():
                            last.append((group, at, mask))
                elif holder is not None:
                    mask = to_mask(holder[agent][KEY], space, f"{KEY} of {agent}")
                    holder[agent] = {**holder[agent], KEY: mask.cpu().numpy()}
                elif base.parallel or not (game.terminations[agent] or game.truncations[agent]):
                    raise ShapeError(
                        f"{agent} must act, but neither its observation nor its info has {KEY!r}.",
                        fix="Return it from reset() and from every step(), for each agent that acts.",
                        entry=KEY,
                    )
        out = getattr(type(base), PETTINGZOO_MASKS)(base, data, *holders)
        for group, at, mask in last:  # after a truncation, Q-learning bootstraps from it
            data[group, KEY][at] = mask
        return out


def read_masks_first(base: PettingZooWrapper, action_key: NestedKey | None) -> None:
    """For the group of `action_key`, or for all groups."""
    for group in base.group_map if action_key is None else parts(action_key)[:1]:
        if not base.has_action_mask.get(group):
            continue
        space = find_space(base, (group, "action"))
        if space is None or base.observation_spec[group, KEY].shape != space.mask_shape:
            raise ShapeError(
                f"TorchRL's wrapper claims {KEY!r}, and cannot fit it to the action of {group!r}.",
                fix="Give the mask another name, and pass that to ReadActionMask.",
                entry=KEY,
            )
        vars(base).setdefault(PETTINGZOO_MASKS, MaskReader(base)).spaces[group] = space.within(1)
