"""Several transforms on one environment, and the keys under which masks are stored."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torchrl.collectors import Collector
from torchrl.envs import Compose, InitTracker, RenameTransform, SerialEnv, StepCounter, TransformedEnv

from torchrl_shapes import ReadActionMask, ShapeError, check

from ..versions import slow_on_every_version
from .judges import Judge
from .play import host, masked, play

PAIR = Dict(move=Discrete(3), aim=Discrete(3))
ORDERS = [("move", "aim"), ("aim", "move")]
COPIES = {
    "as built": lambda x: x,
    "copied": copy.deepcopy,
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
}
copies = pytest.mark.parametrize("again", COPIES.values(), ids=COPIES)


def chain(env, *transforms):
    for transform in transforms:
        env = env.append_transform(transform)
    return env


def collect(env):
    """Random actions, which the judges see."""
    env.rollout(30, break_when_any_done=False)
    frames = -(-40 // env.batch_size.numel()) * env.batch_size.numel()
    return next(iter(Collector(env, None, frames_per_batch=frames, init_random_frames=frames)))


class Named(Judge):
    """Gives each action's mask under a name of its own."""

    def observe(self):
        state, _ = super().observe()
        return state, {f"{key}_mask": mask for key, mask in self.mask.items()}


class OneForBoth(Judge):
    def shown(self):
        self.mask["aim"] = self.mask["move"]
        return self.mask["move"]


@slow_on_every_version
@copies
@pytest.mark.parametrize("between", [list, lambda: [StepCounter(), InitTracker()]], ids=["next", "apart"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("source", "aims"), [("info", 3), ("info", 4), ("method", 3)])
def test_two_masks_cannot_have_one_key(source, aims, order, between, again):
    def build(*transforms):
        judge = Judge(Dict(move=Discrete(3), aim=Discrete(aims)), source=source)
        return again(chain(host("single", [judge]), *transforms))

    first, second = (ReadActionMask(action_key=key) for key in order)
    with pytest.raises(ShapeError, match=rf"(?s)for {order[1]} would overwrite action_mask.*no action_key"):
        build(first, *between(), second).reset()
    assert set(collect(build(ReadActionMask("action_mask")))["action_mask"].keys()) == {"move", "aim"}


@pytest.mark.parametrize(
    "options",
    [
        [{"action_key": "move"}, {}],
        [{"action_key": "move"}, {"action_key": "aim", "max_legal": 3}],
        [{"action_key": "move", "max_legal": 3}, {"action_key": "aim", "max_legal": 3}],
    ],
    ids=str,
)
def test_other_ways_to_overwrite_a_mask(options):
    with pytest.raises(ShapeError, match="would overwrite"):
        chain(host("single", [Judge(PAIR)]), *(ReadActionMask(**x) for x in options)).reset()


def test_a_clash_across_nested_environments():
    inner = masked(host("single", [Judge(PAIR)]), action_key="move")
    with pytest.raises(ShapeError, match="would overwrite"):
        TransformedEnv(inner, ReadActionMask(action_key="aim"), auto_unwrap=False).reset()


def test_two_lists_of_legal_actions():
    def build(name):
        lists = [
            ReadActionMask(f"{key}_mask", action_key=key, max_legal=3, indices_key=name(key)) for key in PAIR
        ]
        return chain(host("single", [Named(PAIR)]), *lists)

    with pytest.raises(ShapeError, match=r"(?s)overwrite legal_actions.*indices_key="):
        build(lambda key: "legal_actions").reset()
    batch = collect(build(lambda key: f"legal_{key}"))
    assert not torch.equal(batch["legal_move"], batch["legal_aim"])


@slow_on_every_version
@copies
@pytest.mark.parametrize("indices", [True, False])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("layout", ["named", "observed", "one for both", "one observed", "renamed"])
def test_one_transform_for_each_action_plays_legal_moves(layout, order, indices, again):
    judge = {
        "named": lambda: Named(PAIR),
        "observed": lambda: Judge(PAIR, source="observation"),
        "one for both": lambda: OneForBoth(PAIR),
        "one observed": lambda: OneForBoth(PAIR, source="observation"),
        "renamed": lambda: Judge(PAIR),
    }[layout]()
    names = [f"{key}_mask" if layout == "named" else "action_mask" for key in order]
    first, second = (ReadActionMask(name, action_key=key) for name, key in zip(names, order, strict=True))
    between = RenameTransform(["action_mask"], ["first_mask"]) if layout == "renamed" else StepCounter()
    env = again(TransformedEnv(host("single", [judge], indices), Compose(first, between, second)))
    batch = collect(env)
    assert env.base_env.unwrapped.judged >= 70
    assert all("no legal" in x.found.lower() for x in check(batch, env=env).findings)


def test_each_group_of_agents_has_its_own_transform():
    judges = [Judge(Discrete(3)) for _ in range(2)]
    env = host("pettingzoo, a group each", judges)
    play(chain(env, *(ReadActionMask(action_key=key) for key in env.action_keys)), judges)


@pytest.mark.parametrize("names", [("legal", "safe"), ("safe", "legal")])
def test_random_actions_obey_both_masks_of_one_action(names):
    class Two(Judge):
        def observe(self):
            legal, safe = self.rng.random((2, 6)) < 0.5
            at = self.rng.integers(6)
            legal[at] = safe[at] = True
            self.mask = legal & safe
            return np.zeros(1, np.float32), {"legal": legal, "safe": safe}

    batch = collect(chain(host("single", [judge := Two(Discrete(6))]), *map(ReadActionMask, names)))
    assert judge.judged >= 70 and not torch.equal(batch["legal"], batch["safe"])


@pytest.mark.filterwarnings("ignore:The mask forbids")  # the first mask does
def test_where_two_masks_have_nothing_in_common_the_last_decides():
    class Opposed(Judge):
        def observe(self):
            self.mask = self.rng.permutation(6) < 3
            return np.zeros(1, np.float32), {"opponent": ~self.mask, "own": self.mask}

    collect(chain(host("single", [judge := Opposed(Discrete(6))]), *map(ReadActionMask, ["opponent", "own"])))
    assert judge.judged >= 70


def test_random_actions_in_nested_environments():
    inner = host("single", judges := [Judge(Discrete(5))]).append_transform(StepCounter())
    play(TransformedEnv(inner, ReadActionMask(), auto_unwrap=False), judges)


def test_check_does_not_judge_an_action_by_the_mask_of_another():
    class FreeAim(Judge):
        def shown(self):
            self.mask["aim"][:] = self.mask["move"][0] = 1
            return self.mask

    env = masked(host("single", [FreeAim(PAIR)]), action_key="move")
    assert check(collect(env), env=env).ok


HOP = Dict(hop=Discrete(3), slide=Box(0, 1))
ARM = Dict(arm=Dict(grip=Discrete(3), reach=Box(0, 1)), slide=Box(0, 1))
BOTH = Dict(arm=Dict(grip=Discrete(3), reach=Box(0, 1)), hop=Discrete(3))


@pytest.mark.parametrize("max_legal", [None, 3])
@pytest.mark.parametrize("kind", ["single", "serial"])
@pytest.mark.parametrize(
    ("space", "source", "keys"),
    [
        (HOP, "info", ["*"]),
        (HOP, "method", ["*"]),
        (HOP, "observation", ["* hop"]),
        (ARM, "info", ["arm *"]),
        (ARM, "observation", ["* arm grip"]),
        (BOTH, "info", ["* arm grip", "* hop"]),
    ],
)
def test_the_key_of_a_mask_in_a_dict_space(space, source, keys, kind, max_legal):
    env = masked(host(kind, [Judge(space, source=source) for _ in range(2)]), max_legal=max_legal)
    name = "legal_actions" if max_legal else "action_mask"
    stored = collect(env).exclude("next").flatten_keys(" ").keys()
    assert sorted(key.replace(name, "*") for key in stored if name in key) == keys


@pytest.mark.parametrize("inner", [None, 4])
@pytest.mark.parametrize("outer", [None, 4])
def test_a_partial_step_keeps_the_masks_of_the_others(inner, outer):
    judges = [Judge(Discrete(4)) for _ in range(3)]
    env = SerialEnv(3, [lambda x=x: masked(x, max_legal=inner) for x in host("serial", judges)])
    data = (env := masked(env, max_legal=outer)).reset()
    for at in range(12):
        data = env.step_mdp(env.step(env.rand_action(data).set("_step", torch.arange(3) != at % 3)))
    assert [judge.judged for judge in judges] == [8, 8, 8]
