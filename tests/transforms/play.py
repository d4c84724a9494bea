"""Puts judges behind TorchRL's wrappers, and plays them at random and with a policy."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torchrl.data import OneHot
from torchrl.envs import GymWrapper, PettingZooWrapper, SerialEnv, check_env_specs

from torchrl_shapes import MaskedMultiCategorical, ReadActionMask

from .judges import Team, draw_mask, flags

HOSTS = ("single", "vector", "same step", "serial", "pettingzoo", "pettingzoo, a group each")


def host(kind, judges, indices=True):
    """TorchRL's environment, not yet transformed. For "serial", one for each judge."""
    for at, judge in enumerate(judges):
        judge.is_ready, judge.rng = False, np.random.default_rng(at)
    if kind.startswith("pettingzoo"):
        groups = {name: [name] for name in Team(judges).possible_agents} if "each" in kind else None
        env = PettingZooWrapper(Team(judges), categorical_actions=indices, group_map=groups)
    elif kind in ("single", "serial"):
        env = [GymWrapper(judge, categorical_action_encoding=indices) for judge in judges]
        env = env if kind == "serial" else env[0]
    else:
        mode = AutoresetMode.DISABLED if kind == "vector" else AutoresetMode.SAME_STEP
        vector = SyncVectorEnv([lambda judge=judge: judge for judge in judges], autoreset_mode=mode)
        env = GymWrapper(vector, categorical_action_encoding=indices)
    for judge in judges:
        judge.is_ready = True
    return env


def masked(env, *args, **options):
    if isinstance(env, list):
        env = SerialEnv(len(env), [lambda x=x: masked(x, *args, **options) for x in env])
    return env.append_transform(ReadActionMask(*args, **options))


def leaves(space, path=()):
    if isinstance(space, Dict):
        return [leaf for key, part in space.items() for leaf in leaves(part, (*path, key))]
    return [] if isinstance(space, Box) else [(path, space)]


def policy_for(env, space, name="action_mask"):
    """Random logits under the stored masks. The heads are taken from Gymnasium's space."""
    parts, groups = leaves(space), [(x,) for x in getattr(env, "group_map", ())] or [()]

    def act(tensordict):
        data = tensordict.update(env.full_action_spec.zero())
        for group in groups:
            for path, part in parts:
                key = (*group, "action", *path) if group or not path else path
                nvec = [len(head) for head in flags(part, draw_mask(part, np.random.default_rng()))]
                stored = data[(*group, name)]
                mask = (stored if isinstance(stored, torch.Tensor) else stored[path]).reshape(-1, sum(nvec))
                chosen = MaskedMultiCategorical(torch.randn(mask.shape), mask=mask, nvec=nvec).sample()
                spec = env.full_action_spec[key]
                if isinstance(spec, OneHot):
                    chosen = torch.cat([torch.eye(n)[chosen[:, at]] for at, n in enumerate(nvec)], -1)
                data[key] = chosen.reshape(spec.shape).to(spec.dtype)
        return data

    return act


def play(env, judges, name="action_mask", steps=12):
    """Every action is judged. Returns the policy's batch."""
    space, judge = judges[0].action_space, judges[0]
    check_env_specs(env, seed=0)
    before = judge.judged
    env.rollout(steps, break_when_any_done=False)
    batch = env.rollout(steps, policy_for(env, space, name), break_when_any_done=False)
    assert judge.judged == before + 2 * steps
    return batch


def has_tuple(space):
    return any(isinstance(part, Tuple) for _, part in leaves(space))
