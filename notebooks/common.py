"""What the notebooks share. Their training loop is the demo's, ``torchrl_shapes.demo.train``."""

import logging
import os

import matplotlib.pyplot as plt
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import GymWrapper
from torchrl.modules import ProbabilisticActor

from torchrl_shapes import MaskedCategorical

IS_SHORT = "SHORT_NOTEBOOKS" in os.environ  # The tests set it, to run less of a long notebook.

torch.set_num_threads(1)  # Networks this small only lose time to more.
logging.getLogger("torchrl").setLevel(logging.WARNING)
plt.rcParams.update({"figure.figsize": (6.5, 3.4), "figure.constrained_layout.use": True})


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)


def vector_env(make, count, seed):
    """``count`` copies of a Gymnasium environment as one TorchRL environment, with index actions."""
    copies = SyncVectorEnv([make] * count, autoreset_mode=AutoresetMode.DISABLED)
    for offset, copy in enumerate(copies.envs):
        copy.action_space.seed(seed * count + offset)
    env = GymWrapper(copies, categorical_action_encoding=True)
    env.set_seed(seed * count)
    return env


def mlp(inputs, outputs, width=64):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


def masked_actor(module, distribution_class=MaskedCategorical, **distribution_kwargs):
    """An actor over "logits" and "action_mask". A plain network is given "observation"."""
    if not hasattr(module, "in_keys"):
        module = TensorDictModule(module, ["observation"], ["logits"])
    return ProbabilisticActor(
        module,
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=distribution_class,
        distribution_kwargs=distribution_kwargs,
        return_log_prob=True,
    )


def plot_curves(curves, step, levels, first=1, **labels):
    """Draw ``{name: values}``, one value every ``step``, and a dotted line for each ``{name: level}``."""
    _, axes = plt.subplots()
    for name, values in curves.items():
        axes.plot(step * np.arange(first, len(values) + first), values, label=name)
    for name, level in levels.items():
        axes.axhline(level, color="gray", linestyle=":", label=name)
    axes.set(**{"xlabel": "frames"} | labels)
    axes.legend()
    plt.show()
