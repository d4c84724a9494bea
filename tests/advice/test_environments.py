"""Advice on environments is followed, and the environments judge each action that they get."""

import pytest
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple
from torchrl.collectors import Collector
from torchrl.envs import SerialEnv

from torchrl_shapes import ShapeError
from torchrl_shapes.demo import COLLECTOR_OPTIONS

from ..transforms.judges import Judge
from ..transforms.play import host, masked, play
from ..transforms.test_advice import run
from ..transforms.test_real_environments import actor, taxi


@pytest.mark.parametrize(
    ("words", "setup", "fix"),
    [
        (
            "or one MultiDiscrete",
            {"space": Tuple([Dict(a=Discrete(2)), Dict(a=Discrete(2))])},
            {"space": MultiDiscrete([2, 2])},
        ),
        ("DISABLED", {"space": Discrete(3), "source": "method", "kind": "same step"}, {"kind": "vector"}),
        (
            "DISABLED",
            {"space": Discrete(3), "source": "observation", "kind": "same step"},
            {"kind": "vector"},
        ),
    ],
)
def test_another_set_up(words, setup, fix):
    with pytest.raises(ShapeError, match=words):
        run(**setup)
    assert run(**setup | fix).shape[-1] == 12


def test_append_it_inside_each_environment():
    judges = [Judge(Discrete(3)) for _ in range(2)]
    with pytest.raises(ShapeError, match="inside the function"):
        masked(SerialEnv(2, [lambda x=x: x for x in host("serial", judges)])).reset()
    assert play(masked(host("serial", judges)), judges).shape == (2, 12)


@pytest.mark.parametrize("source", ["info", "observation"])
def test_pass_the_masks_name(source):
    judges = [Judge(Discrete(3), source=source, name="legal")]
    with pytest.raises(ShapeError, match=r"Pass its name: ReadActionMask\(key\)"):
        masked(host("single", judges)).reset()
    assert play(masked(host("single", judges), "legal"), judges, "legal")["legal"].shape == (12, 3)


def test_store_the_mask_of_several_heads():
    judges = [Judge(MultiDiscrete([2, 3]))]
    with pytest.raises(ShapeError, match="Leave it out, and store the mask"):
        masked(host("single", judges), max_legal=3).reset()
    assert play(masked(host("single", judges)), judges)["action_mask"].shape == (12, 5)


def test_reset_the_collector_after_a_seed():
    def is_sound(collector, seed, resets):
        collector.set_seed(seed)
        if resets:
            collector.reset()
        game = collector.env.base_env.unwrapped
        state, step = game.s, next(iter(collector))[0]
        return bool(step["observation"] == state and game.action_mask(state)[step["action"]])

    collector = Collector(env := taxi(), actor(env), frames_per_batch=1, **COLLECTOR_OPTIONS)
    assert not all(is_sound(collector, seed, False) for seed in range(20))
    assert all(is_sound(collector, seed, True) for seed in range(20))
