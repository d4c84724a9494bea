"""What an estimator should give for a set-up: loops over each row, with the recursion in float64."""

import torch
from tensordict import TensorDict
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, VTrace

from torchrl_shapes._versions import VERSION, MultiAgentGAE

from .setups import MASK


def _step_values(setup, step):
    """The critic's outputs for a step and for its next observation, before any mixing along time."""
    now = setup.value(step.select(*setup.value.in_keys, strict=False))
    after = now.exclude("next").update(now.get("next", {}))
    after[setup.observation] = step.get(("next", setup.observation), step[setup.observation])
    after["is_init"] = torch.zeros(1, dtype=torch.bool)
    return now[setup.key("state_value")], setup.value(after)[setup.key("state_value")]


def _row_values(setup, row, stops, terminated):
    # Each step runs alone, from its stored state. `is_init` would blank that of a slice's first step.
    steps = [step.copy().set("is_init", torch.zeros(1, dtype=torch.bool)) for step in row]
    now, after = map(torch.stack, zip(*(_step_values(setup, step) for step in steps), strict=True))
    mixes = "mixing" in setup.critic
    if not setup.options["shifted"]:
        return (now.cumsum(0), after.cumsum(0)) if mixes else (now, after)
    # One sequence, with the next observation put in wherever a return stops and bootstraps.
    sequence, places = [], []
    for t in range(len(steps)):
        places.append(len(sequence))
        sequence += [now[t]] + [after[t]] * bool(t == len(steps) - 1 or (stops[t] & ~terminated[t]).any())
    sequence, places = torch.stack(sequence), torch.tensor(places)
    sequence = sequence.cumsum(0) if mixes else sequence
    return sequence[places], sequence[places + 1]


def _standardize(x, valid, setup, floor, correction=1):
    real = x[valid]
    dims = 0 if setup.estimator is MultiAgentGAE else None
    return (x - real.mean(dims)) / real.std(dims, correction=correction).nan_to_num().clamp_min(floor)


@torch.no_grad()
def by_hand(setup, rows):
    """The advantage and value target `[rows, time, ..., 1]`, with zeros for padding."""
    options, cls = setup.options, setup.estimator
    valid = rows.get(MASK, torch.ones(rows.shape, dtype=torch.bool))
    reward = rows["next", setup.key("reward")].double()
    if options.get("average_rewards"):
        reward = _standardize(reward, valid, setup, 1e-5)
    gamma, lmbda = options["gamma"], {TD0Estimator: 0, TD1Estimator: 1}.get(cls, options.get("lmbda"))
    advantage, target = torch.zeros_like(reward), torch.zeros_like(reward)
    for r, row in enumerate(rows):
        row = row[valid[r]]
        terminated = row["next", setup.key("terminated")]
        stops = row["next", setup.key("done")] | row["next", "done"].reshape(-1, *[1] * (terminated.ndim - 1))
        stops[-1] = True
        value, after = (x.double() for x in _row_values(setup, row, stops, terminated))
        after = after * ~terminated
        rho = torch.ones_like(value)
        if cls is VTrace:
            inputs = row.copy().set("is_init", torch.zeros(len(row), 1, dtype=torch.bool))
            log_prob = setup.actor.get_dist(inputs).log_prob(row[setup.key("action")])
            rho = (log_prob - row[setup.key("action_log_prob")]).exp().clamp_max(1).unsqueeze(-1)
        gap = 0
        for t in reversed(range(len(row))):
            delta = rho[t] * (reward[r, t] + gamma * after[t] - value[t])
            later = after[t] if stops[t].all() else torch.where(stops[t], after[t], target[r, t + 1])
            if issubclass(cls, GAE | VTrace):
                gap = delta + gamma * (rho[t] if cls is VTrace else lmbda) * ~stops[t] * gap
            else:  # these never read the following step's value, which a critic that mixes makes differ
                gap = reward[r, t] + gamma * ((1 - lmbda) * after[t] + lmbda * later) - value[t]
            target[r, t] = value[t] + gap
            advantage[r, t] = rho[t] * (reward[r, t] + gamma * later - value[t]) if cls is VTrace else gap
    if options.get("average_gae") or options.get("average_adv"):
        # Either deviation is right, so it must be the one that this TorchRL takes.
        is_population = issubclass(cls, GAE) and options["shifted"] and VERSION[:2] in ((0, 13), (0, 14))
        advantage = _standardize(advantage, valid, setup, 1e-4, correction=0 if is_population else 1)
        advantage[~valid] = 0
    return TensorDict(advantage=advantage, value_target=target, batch_size=rows.shape).float()
