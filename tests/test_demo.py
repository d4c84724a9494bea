import re
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import check_env_specs

from torchrl_shapes import MaskedCategorical, demo, wrap

from .devices.simulated import other_device


@pytest.mark.slow
def test_the_demo_learns_taxi(tmp_path):
    plot = tmp_path / "curve.png"
    command = [sys.executable, "-m", "torchrl_shapes.demo", "--plot", str(plot)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"action_mask +\[12, 1, 6\]", result.stdout)
    assert "Plain TorchRL" in result.stdout
    assert "Warning" not in result.stderr
    best = re.fullmatch(r"best greedy return: (\S+)", result.stdout.splitlines()[-1])
    assert 6 <= float(best[1]) <= demo.OPTIMUM
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("taxis", "batch"), [(1, ()), (3, (3,))])
def test_the_layout_is_the_awkward_one(taxis, batch):
    env = demo.make_env(0, taxis)
    check_env_specs(env)
    step = env.rand_step(env.reset())
    assert step["action"].shape == (*batch, 1)
    assert step["action_mask"].shape == (*batch, 1, 6)
    assert step["action_mask"].gather(-1, step["action"][..., None]).all()


def test_the_best_policy_scores_the_optimum():
    table = gymnasium.make("Taxi-v4").unwrapped.P
    _, successor, reward, ends = np.array([[table[s][a][0] for a in range(6)] for s in range(500)]).T
    q = np.zeros((6, 500))
    for _ in range(50):
        q = reward + (1 - ends) * q.max(0)[successor.astype(int)]
    actor = demo.make_actor(MaskedCategorical)
    actor.module[0].module = torch.nn.Embedding.from_pretrained(torch.tensor(q.T).float())
    assert demo.greedy_return(actor) == pytest.approx(demo.OPTIMUM, abs=1e-3)
    assert demo.greedy_return(demo.make_actor(MaskedCategorical)) < -150


@pytest.mark.parametrize("name", ["simulated", "cuda"] if torch.cuda.is_available() else ["simulated"])
def test_the_networks_the_loss_and_the_batch_are_on_the_device(name, monkeypatch, capsys):
    seen = set()

    def watch(module, inputs):
        tensors = *module.parameters(), *module.buffers(), *inputs[0].values(True, True)
        seen.update((type(module).__name__, x.device.type) for x in tensors)

    def watched(module):
        (module := wrap(module)).register_forward_pre_hook(watch)
        return module

    monkeypatch.setattr(demo, "wrap", watched)
    monkeypatch.setattr(demo, "train", partial(demo.train, frames_per_batch=64))
    monkeypatch.setattr(demo, "FRAMES_PER_BATCH", 64)
    with other_device(name) as device:
        demo.main(["--frames", "128", "--device", str(device)])
    assert len(seen) == 2 and {place for _, place in seen} == {device.type}
    assert "best greedy return" in capsys.readouterr().out


@pytest.mark.parametrize(
    "argv",
    [["--frames", "0"], ["--plot", "no/such/folder/curve.png"]]
    + [["--device", name] for name in ("cuda:99", "gpu", "meta", "hpu:99")],
)
def test_bad_arguments_stop_it_before_training(argv, capsys):
    with pytest.raises(SystemExit):
        demo.main(argv)
    assert f"error: {argv[0]}" in capsys.readouterr().err
