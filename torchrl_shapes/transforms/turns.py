"""Whose turn it is, in OpenSpiel and PettingZoo."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, OpenSpielWrapper, PettingZooWrapper

from .._tensors import join, label
from ..errors import ShapeError


def read_turn(base: EnvBase, data: TensorDictBase, key: tuple[str, ...]) -> Tensor:
    """Bool, in the batch shape of the group of `key`: True for the players who decide next."""
    group = key[0]
    if isinstance(base, OpenSpielWrapper):
        players = [base.agent_names_to_indices_map[name] for name in base.group_map[group]]
        return data["current_player"] == torch.tensor(players, device=data["current_player"].device)
    if isinstance(base, PettingZooWrapper) and base.use_mask:
        return data[group, "mask"].clone()
    if (given := data.get(key, None)) is not None:  # from the environments inside a batched one
        return given
    raise ShapeError(
        f"{type(base).__name__} does not say whose turn it is, and its data has no {label(join(key))}.",
        fix="turn_key is for OpenSpiel, and PettingZoo with use_mask=True. In a SerialEnv or ParallelEnv, "
        "pass it inside each environment too. Otherwise write the entry yourself, and give its key to wrap.",
        entry="turn_key",
    )
