"""Made-up rollouts whose true order is known, for the tests of time layouts."""

import torch
from hypothesis import strategies as st
from tensordict import TensorDict

IDS = ("collector", "traj_ids")
MASK = ("collector", "mask")
EVIDENCE = {"ids": IDS, "counts": "step_count", "is_init": "is_init", "observation": "observation"}
LAYOUTS = {
    "env-major": lambda b: b,
    "flat": lambda b: b.reshape(-1),
    "time-major": lambda b: b.transpose(0, 1),
    "interleaved": lambda b: b.transpose(0, 1).reshape(-1),
    "column": lambda b: b.reshape(-1, 1),
    "interleaved column": lambda b: b.transpose(0, 1).reshape(-1, 1),
    "size-1 axes": lambda b: b.transpose(0, 1).unsqueeze(1).unsqueeze(-1),
}


def make_rollout(done, first_counts=None, keep=tuple(EVIDENCE)):
    """An unnamed ``[envs, time]`` batch. "serial" numbers its steps; ``keep`` picks the evidence."""
    done = torch.as_tensor(done, dtype=torch.bool)
    envs, time = done.shape
    ids, counts = torch.zeros(2, envs, time, dtype=torch.int64)
    new_id = 0
    for env in range(envs):
        count = first_counts[env] if first_counts else 0
        for t in range(time):
            ids[env, t], counts[env, t] = new_id, count
            new_id, count = (new_id + 1, 0) if done[env, t] else (new_id, count + 1)
        new_id += 1
    batch = TensorDict(
        {
            "serial": torch.arange(envs * time).reshape(envs, time),
            IDS: ids,
            "step_count": counts[..., None],
            "is_init": counts[..., None] == 0,
            "observation": torch.stack([ids, counts], -1).float(),
            ("next", "observation"): torch.stack([ids, counts + 1], -1).float(),
            ("next", "done"): done[..., None],
        },
        [envs, time],
    )
    return batch.exclude(*(key for name, key in EVIDENCE.items() if name not in keep))


def four_fragments(keep=tuple(EVIDENCE)):
    """``[4, 22]``, with episodes that end inside three of the rows."""
    done = torch.zeros(4, 22, dtype=torch.bool)
    done[0, 7] = done[1, 3] = done[1, 15] = done[3, 10] = True
    return make_rollout(done, [0, 40, 5, 0], keep)


def true_fragments(rollout):
    """The serial numbers of each fragment of an ``[envs, time]`` rollout."""
    fragments = []
    for serials, dones in zip(rollout["serial"].tolist(), rollout["next", "done"].tolist(), strict=True):
        fragments.append([])
        for serial, (done,) in zip(serials, dones, strict=True):
            fragments[-1].append(serial)
            if done:
                fragments.append([])
    return [fragment for fragment in fragments if fragment]


@st.composite
def rollouts(draw, keep=tuple(EVIDENCE), min_time=1):
    envs = draw(st.integers(1, 4))
    time = draw(st.sampled_from([max(envs, min_time), *range(min_time, 10)]))
    flag = draw(st.sampled_from([st.booleans(), st.sampled_from([False] * 5 + [True])]))
    done = [[draw(flag) for _ in range(time)] for _ in range(envs)]
    return make_rollout(done, [draw(st.integers(0, 10)) for _ in range(envs)], keep)
