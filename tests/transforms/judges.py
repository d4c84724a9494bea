"""Environments that draw a new mask at each step, and judge every action by their own space and that mask."""

import gymnasium as gym
import numpy as np
import pettingzoo
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

STATE = Box(0, 1, (1,))


def draw_mask(space, rng):
    """As `space.sample(mask=...)` takes it. A head may have no legal value, which leaves only its first."""

    def heads(nvec):
        return tuple(map(heads, nvec)) if np.ndim(nvec) else (rng.random(nvec) < 0.45).astype(np.int8)

    if isinstance(space, Dict):
        return {key: draw_mask(part, rng) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(draw_mask(part, rng) for part in space)
    if isinstance(space, MultiBinary):
        return rng.integers(0, 3, space.shape).astype(np.int8)
    return None if isinstance(space, Box) else heads(space.n if isinstance(space, Discrete) else space.nvec)


def flags(space, mask):
    """One array of flags for each head."""
    if isinstance(space, Tuple):
        return [head for part, x in zip(space, mask, strict=True) for head in flags(part, x)]
    if isinstance(space, MultiBinary):
        return [np.int8([x != 1, x != 0]) for x in mask.flat]
    return [head for x in mask for head in flags(None, x)] if isinstance(mask, tuple) else [mask]


def is_legal(space, mask, action):
    if isinstance(space, Dict | Tuple):
        keys = space.keys() if isinstance(space, Dict) else range(len(space))
        return all(is_legal(space[key], mask[key], action[key]) for key in keys)
    if isinstance(space, Box):
        return True
    chosen = np.ravel(action - getattr(space, "start", 0))
    return all(head[x] if head.any() else x == 0 for head, x in zip(flags(space, mask), chosen, strict=True))


def in_form(space, mask, form):
    if isinstance(space, Dict):
        return {key: in_form(part, mask[key], form) for key, part in space.items()}
    if form == "gymnasium" or mask is None:
        return mask
    flat = np.concatenate(flags(space, mask))
    if form == "grid":
        if isinstance(space, Discrete):
            return flat.reshape(2, -1) if space.n % 2 == 0 else flat[None]
        cells = (len(space),) if isinstance(space, Tuple) else space.shape[:-1] or space.shape
        if len(flat) % np.prod(cells) == 0:
            return flat.reshape(*cells, -1)
    return {"bool": flat.astype(bool), "list": flat.tolist()}.get(form, flat)


def space_of(mask):
    if isinstance(mask, dict):
        return Dict({key: space_of(x) for key, x in mask.items() if x is not None})
    return Tuple(map(space_of, mask)) if isinstance(mask, tuple) else Box(0, 2, np.shape(mask), np.int8)


def observable(mask):
    if isinstance(mask, dict):
        return {key: observable(x) for key, x in mask.items() if x is not None}
    return mask if isinstance(mask, tuple) else np.asarray(mask, np.int8)


class Judge(gym.Env):
    def __init__(self, space, form="gymnasium", source="info", name="action_mask"):
        self.action_space, self.form, self.source, self.name = space, form, source, name
        self.observation_space, self.judged, self.rng = STATE, 0, np.random.default_rng(0)
        self.mask = draw_mask(space, self.rng)
        self.is_ready = True  # TorchRL steps some environments while it builds its wrapper
        if source == "observation":
            self.observation_space = Dict({"seen": STATE, name: space_of(self.shown())})
        if source == "method":
            self.action_masks = self.shown

    def shown(self):
        return in_form(self.action_space, self.mask, self.form)

    def observe(self):
        self.mask, state = draw_mask(self.action_space, self.rng), np.zeros(1, np.float32)
        if self.source == "observation":
            return {"seen": state, self.name: observable(self.shown())}, {}
        return state, {self.name: self.shown()} if self.source == "info" else {}

    def judge(self, action):
        if self.is_ready:
            assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
            assert is_legal(self.action_space, self.mask, action), f"{action!r} breaks {self.mask}"
            self.judged += 1

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        return self.observe()

    def step(self, action):
        self.judge(action)
        observation, info = self.observe()
        return observation, 0.0, self.rng.random() < 0.2, False, info


class Team(pettingzoo.ParallelEnv):
    """Each agent plays one judge."""

    def __init__(self, judges):
        self.metadata, self.render_mode = {}, None
        self.judges = {f"agent_{at}": judge for at, judge in enumerate(judges)}
        self.possible_agents = list(self.judges)

    def action_space(self, agent):
        return self.judges[agent].action_space

    def observation_space(self, agent):
        return self.judges[agent].observation_space

    def observe(self):
        seen = {agent: judge.observe() for agent, judge in self.judges.items()}
        return {agent: x[0] for agent, x in seen.items()}, {agent: x[1] for agent, x in seen.items()}

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.judges), 0
        return self.observe()

    def step(self, actions):
        for agent, action in actions.items():
            self.judges[agent].judge(action)
        self.steps += 1
        observations, infos = self.observe()
        rewards, ended, cut = (dict.fromkeys(self.judges, x) for x in (0.0, self.steps == 4, False))
        return observations, rewards, ended, cut, infos


def grid(nvec, *cells):
    return MultiDiscrete(np.broadcast_to(nvec, (*cells, len(nvec))))
