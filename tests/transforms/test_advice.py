"""Each error of `ReadActionMask` names its cause, and the fix that it advises gives legal play."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torchrl.envs import MarlGroupMapType, PettingZooWrapper, Transform

from torchrl_shapes import ReadActionMask, ShapeError, ShapeWarning

from ..versions import since
from .judges import Judge, Team, grid
from .play import host, masked, play
from .test_spaces import Board

PAIR, UNEQUAL = Dict(move=Discrete(3), aim=Discrete(3)), Tuple([Discrete(2), Discrete(3)])


def run(space, form="gymnasium", source="info", kind="single", indices=True, name="action_mask", cls=Judge):
    judges = [cls(space, form, source, name) for _ in range(2)]
    return play(masked(host(kind, judges, indices), name), judges, name)


def showing(change):
    """A judge that changes its mask before it shows it."""
    return type("Changed", (Judge,), {"shown": lambda self: change(Judge.shown(self))})


class Forgetful(Judge):
    """Shows its mask only at first."""

    def observe(self):
        state, info = super().observe()
        return state, {} if self.judged else info


class Flags(Judge):
    def __init__(self, *args):
        super().__init__(*args)
        self.observation_space["action_mask"] = MultiBinary(3)


# The message; a set-up that raises it; what the advice changes in that set-up.
CASES = [
    (r"start=-1.*categorical_action_encoding", {"space": Discrete(3, start=-1), "indices": False}, {}),
    (r"bare value.*Discrete\(3\)", {"space": MultiDiscrete([3])}, {"space": Discrete(3)}),
    (r"bare value.*only entry", {"space": Dict(move=Discrete(3))}, {"space": Discrete(3)}),
    (
        r"Tuple action as one array.*a Dict",
        {"space": Tuple([Dict(a=Discrete(2))] * 2)},
        {"space": Dict(first=Dict(a=Discrete(2)), second=Dict(a=Discrete(2)))},
    ),
    (r"differ in size.*side by side", {"space": UNEQUAL, "source": "observation"}, {"form": "flat"}),
    (r"differ in size.*in info", {"space": UNEQUAL, "source": "observation"}, {"source": "info"}),
    (r"Tuple action with the.*SerialEnv", {"space": UNEQUAL, "kind": "vector"}, {"kind": "serial"}),
    (
        r"Tuple observed.*SerialEnv",
        {"space": MultiDiscrete([3, 3]), "source": "observation", "kind": "vector"},
        {"kind": "serial"},
    ),
    (
        r"two readings.*side by side",
        {"space": MultiDiscrete([2, 2]), "source": "observation"},
        {"form": "flat"},
    ),
    (
        r"wrapper claims.*another name",
        {"space": MultiBinary(3), "kind": "pettingzoo", "indices": False},
        {"name": "legal", "indices": False},
    ),
    (
        r"sizes \[3, 2\].*heads \[2, 3\]",
        {"space": UNEQUAL, "cls": showing(lambda x: x[::-1])},
        {"cls": Judge},
    ),
    (
        r"is \[3, 2, 9\].*needs \[54\]",
        {"space": grid([3, 3, 3], 2, 3), "form": "grid", "cls": showing(lambda x: x.swapaxes(0, 1))},
        {"cls": Judge},
    ),
    (
        r"is \[5, 3\].*needs \[15\]",
        {"space": grid([2, 3], 3), "form": "grid", "cls": showing(np.transpose)},
        {"cls": Judge},
    ),
    (r"one flag for each binary", {"space": MultiBinary(3), "cls": showing(lambda x: x > 0)}, {"cls": Judge}),
    (
        r"one flag for each binary.*two flags",
        {"space": MultiBinary(3), "source": "observation", "cls": Flags},
        {"cls": Judge, "form": "flat"},
    ),
    (r"holds [345].*2 to leave", {"space": MultiBinary(3), "cls": showing(lambda x: x + 3)}, {"cls": Judge}),
    (r"no mask for 'aim'", {"space": PAIR, "cls": showing(lambda x: {"move": x["move"]})}, {"cls": Judge}),
    (r"cannot share.*dict of masks", {"space": PAIR, "cls": showing(lambda x: x["move"])}, {"cls": Judge}),
    (
        r"does not say which action.*dict of masks",
        {"space": PAIR, "source": "method", "cls": showing(lambda x: x["move"])},
        {"cls": Judge},
    ),
    (r"is 'text'", {"space": Discrete(3), "cls": showing(lambda x: "text")}, {"cls": Judge}),
    (r"Found no mask", {"space": Discrete(3), "kind": "pettingzoo", "source": None}, {"source": "info"}),
    (r"agent_0 must act", {"space": Discrete(3), "kind": "pettingzoo", "cls": Forgetful}, {"cls": Judge}),
    (
        r"additive mask.*== 0",
        {"space": Discrete(3), "kind": "pettingzoo", "cls": showing(lambda x: (x - 1) * 1e9)},
        {"cls": showing(lambda x: (x - 1) * 1e9 == 0)},
    ),
    (r"only a discrete.*make the action space discrete", {"space": Box(0, 1)}, {"space": Discrete(2)}),
]


@pytest.mark.parametrize(("message", "setup", "fix"), CASES, ids=[case[0][:24] for case in CASES])
def test_the_advice_works(message, setup, fix):
    with pytest.raises(ShapeError, match=f"(?s){message}"):
        run(**setup)
    run(**setup | {"indices": True} | fix)


def test_a_space_that_cannot_run_is_refused_when_the_transform_is_attached():
    env = host("single", [Judge(Dict(move=Discrete(3)))])
    with pytest.raises(ShapeError, match="bare value"):
        env.append_transform(ReadActionMask())


def test_a_joint_mask_for_independent_heads():
    with pytest.raises(ShapeError, match=r"(?s)joint mask.*Discrete\(25\).*unravel_index"):
        masked(host("single", [Board("info")])).reset()
    board = Board("info")
    flat = gym.wrappers.TransformAction(board, lambda x: np.array(np.unravel_index(x, (5, 5))), Discrete(25))
    masked(host("single", [flat])).rollout(20, break_when_any_done=False)
    assert board.judged == 20


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3),
        pytest.param(MultiDiscrete([2, 3]), marks=since(0, 12, why="one-hot heads")),
        MultiDiscrete([2, 2]),
    ],
    ids=str,
)
def test_index_actions_for_a_one_hot_environment(space):
    def policy(tensordict):
        return tensordict.set("action", torch.zeros(space.shape, dtype=torch.long))

    everything = showing(np.ones_like)
    everything.judge = lambda self, action: self.action_space.contains(action) or pytest.fail(str(action))
    with pytest.raises(ShapeError, match=r"(?s)takes one-hot.*categorical_action_encoding=True"):
        masked(host("single", [everything(space, "flat")], indices=False)).rollout(3, policy)
    assert masked(host("single", [everything(space, "flat")])).rollout(1, policy)["action"].sum() == 0


def test_a_method_that_may_serve_another_action():
    judge = showing(lambda x: x["move"])(PAIR, source="method")
    with pytest.raises(ShapeError, match="does not say which action"):
        masked(host("single", [judge]), "typo", action_key="aim").reset()
    start = masked(host("single", [judge]), action_key="move").reset()
    assert start["action_mask"].tolist() == judge.mask["move"].tolist()
    judges = [Judge(PAIR, source="method")]
    env = masked(masked(host("single", judges), "aim_mask", action_key="aim"), action_key="move")
    env.rollout(20, break_when_any_done=False)
    assert judges[0].judged == 20


def test_agents_with_different_actions():
    def judges():
        return [Judge(Discrete(n), source="observation", name="legal") for n in (2, 3)]

    with pytest.raises(ShapeError, match="group_map="):
        masked(host("pettingzoo", judges()), "legal").reset()
    masked(host("pettingzoo, a group each", team := judges()), "legal").rollout(4)
    assert [judge.judged for judge in team] == [4, 4]


def test_a_policy_that_adds_start_itself():
    env = masked(host("single", [Judge(Discrete(3, start=-1))]))
    with pytest.raises(ShapeError, match="holds -1, and is not a whole number from 0 to 2"):
        env.rollout(1, lambda tensordict: tensordict.set("action", torch.tensor(-1)))


class Shift(Transform):
    def __init__(self, by):
        super().__init__(in_keys_inv=["action"], out_keys_inv=["action"])
        self.by = by

    def _inv_apply_transform(self, action):
        return action + self.by


def test_start_is_left_to_a_transform_that_may_add_it():
    judges = [Judge(Discrete(3, start=-1))]
    with pytest.warns(ShapeWarning, match="Shift may do so.*TransformAction"):
        play(masked(host("single", judges)).append_transform(Shift(-1)), judges)
    from_0 = gym.wrappers.TransformAction(judge := Judge(Discrete(3, start=-1)), lambda x: x - 1, Discrete(3))
    masked(host("single", [from_0])).append_transform(Shift(0)).rollout(20, break_when_any_done=False)
    assert judge.judged == 20


def padded(mask):
    width = max(map(len, mask))
    return np.stack([np.pad(head, (0, width - len(head))) for head in mask])


@pytest.mark.parametrize("kind", ["single", "vector", "pettingzoo"])
@pytest.mark.parametrize("change", [padded, lambda mask: padded(mask).flatten()], ids=["rows", "flat"])
@pytest.mark.parametrize(
    ("nvec", "message"),
    [
        ([2, 4], r"two readings.*padded.*joint.*side by side.*\[6\].*Discrete\(8\)"),
        ([4, 2], r"two readings.*\[6\].*Discrete\(8\)"),
        ([3, 5, 2], r"needs \[(2, )?10\].*side by side.*no padding"),
    ],
)
def test_padded_heads_are_not_called_a_joint_mask(nvec, message, change, kind):
    name = "legal" if kind == "pettingzoo" else "action_mask"
    with pytest.raises(ShapeError, match=f"(?s){message}"):
        run(MultiDiscrete(nvec), kind=kind, name=name, cls=showing(change))
    run(MultiDiscrete(nvec), "flat", kind=kind, name=name)


def test_padded_heads_that_torchrl_takes_for_a_joint_mask():
    judge = showing(padded)(MultiDiscrete([2, 4]), source="observation")
    with pytest.warns(ShapeWarning, match=r"two readings.*TorchRL takes the second.*\[6\]"):
        masked(host("single", [judge])).reset()
    run(MultiDiscrete([2, 4]), "flat", "observation")
    joint = showing(lambda _: np.ones((2, 4), np.int8))(MultiDiscrete([2, 4]), source="observation")
    with warnings.catch_warnings():
        warnings.simplefilter("error", ShapeWarning)
        assert masked(host("single", [joint])).reset()["action_mask"].shape == (8,)


@pytest.mark.parametrize("indices", [True, False])
@pytest.mark.parametrize("source", ["info", "observation"])
def test_a_group_for_each_size_of_action(source, indices):
    judges = [Judge(Discrete(n), source=source) for n in (3, 5, 3)]
    for judge in judges:
        judge.is_ready = False
    error, message = (AttributeError, "'Stacked' object has no") if indices else (ShapeError, "group_map=")
    with pytest.raises(error, match=message):
        masked(PettingZooWrapper(Team(judges), categorical_actions=indices)).reset()
    for groups in (MarlGroupMapType.ONE_GROUP_PER_AGENT, {"a": ["agent_0", "agent_2"], "b": ["agent_1"]}):
        env = masked(PettingZooWrapper(Team(judges), categorical_actions=indices, group_map=groups))
        for judge in judges:
            judge.is_ready, judge.judged = True, 0
        env.rollout(20, break_when_any_done=False)
        assert [judge.judged for judge in judges] == [20] * 3
