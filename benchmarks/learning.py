"""How well ours and sb3-contrib learn Taxi, against the time that they train for."""

import time
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers
from tensordict import TensorDictBase

from torchrl_shapes.demo import STATES, greedy_return

from .whole import SB3, Settings, WithSB3, WithTorchRL

# For each contender, `[seeds, batches + 1, 2]`: the seconds so far, and the greedy return.
Curves = dict[str, np.ndarray]


class _Taxi(gymnasium.ObservationWrapper):
    """With a one-hot state, rewards scaled by 0.1, and its mask in a method."""

    def __init__(self) -> None:
        super().__init__(wrappers.TransformReward(gymnasium.make("Taxi-v4"), lambda reward: 0.1 * reward))
        self.observation_space = gymnasium.spaces.Box(0, 1, (STATES,), np.float32)
        self.states = np.eye(STATES, dtype=np.float32)

    def observation(self, state: int) -> np.ndarray:
        return self.states[state]

    def action_masks(self) -> np.ndarray:
        taxi: Any = self.unwrapped
        return taxi.action_mask(taxi.s).astype(bool)


def _curve(run: WithTorchRL | WithSB3, batches: int) -> list[tuple[float, float]]:
    def actor(states: TensorDictBase) -> TensorDictBase:
        logits = run.logits(torch.eye(STATES)).masked_fill(~states["action_mask"], -torch.inf)
        return states.set("action", logits.argmax(-1))

    curve = [(0.0, greedy_return(actor))]
    for _ in range(batches):
        start = time.perf_counter()
        run()
        curve.append((curve[-1][0] + time.perf_counter() - start, greedy_return(actor)))
    return curve


def curves(seeds: int, batches: int) -> Curves:
    """The contenders take turns, one seed at a time. The time to evaluate is left out."""
    found: dict[str, list[Any]] = {"ours": [], SB3: []}
    for seed in range(seeds):
        settings = Settings(_Taxi, environments=16, minibatch=256, lr=3e-3, seed=seed)
        found["ours"].append(_curve(WithTorchRL(settings), batches))
        found[SB3].append(_curve(WithSB3(settings), batches))
    return {name: np.array(runs) for name, runs in found.items()}
