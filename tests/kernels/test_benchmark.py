import re
import shutil
from pathlib import Path

import pytest

from benchmarks import contenders, counts, gpu, report
from benchmarks.measure import Timing
from benchmarks.suite import UPDATE, Suite, Target

from ..devices.simulated import HAS_TRITON
from .cases import run_python


@pytest.mark.slow
def test_a_quick_run_rewrites_only_its_part_of_the_page(tmp_path):
    (tmp_path / "benchmarks" / "results").mkdir(parents=True)
    (docs := tmp_path / "docs").mkdir()
    page = Path(shutil.copy(Path(__file__).parents[2] / "docs" / "performance.md", docs))
    head, old, tail = re.split("<!-- cpu:.* -->", page.read_text())
    printed = run_python("-m", "benchmarks", "--quick", "--root", str(tmp_path))
    assert (tmp_path / "benchmarks" / "results" / "cpu.md").read_text() == printed[printed.index("# Full") :]
    new = re.split("<!-- cpu:.* -->", page.read_text())
    assert new[::2] == [head, tail] and new[1] != old and "### How fast is a whole training?" in new[1]
    assert all((docs / name).stat().st_size > 10_000 for name in ("performance-cpu.png", "learning.png"))
    assert all(words in new[1] for words in ("a copy's bandwidth", "a graphed update"))
    assert "our Python calls" in printed[printed.index("# Full") :]


def test_a_run_that_is_out_of_time_writes_what_it_has(tmp_path, monkeypatch, capsys):
    (tmp_path / "benchmarks" / "results").mkdir(parents=True)
    (page := tmp_path / "docs" / "performance.md").parent.mkdir()
    page.write_text("<!-- cpu:start -->\n<!-- cpu:end -->")
    suite, kernels = Suite("cpu", True), gpu.kernels
    monkeypatch.setattr(gpu, "kernels", lambda batch: setattr(suite, "deadline", 0) or kernels(batch))
    suite.run()
    assert "a graphed update, over TorchRL's eager one, [256, 6]: " in capsys.readouterr().out
    assert list(suite.times) == [UPDATE]
    report.write(suite, tmp_path)
    for text in page.read_text(), (tmp_path / "benchmarks" / "results" / "cpu.md").read_text():
        assert "stopped before it finished these: bandwidth, ppo, " in text
        assert "PPO by hand" in text and "sampling" not in text


def test_an_update_in_a_graph_is_the_eager_one():
    eager, graphed = gpu.updates(contenders.make_batch(8, (6,), 0.5, "cpu"))
    contenders.require_agreement(eager | {f"{name}, graphed": call for name, call in graphed.items()})
    assert graphed["ours"]()[0] > graphed["ours"]()[0]


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_the_counts_hold_our_work_and_not_the_networks():
    launches, calls = counts.launches(True), counts.python_calls(True)
    assert launches["triton forward"] == launches["triton backward"] == 1
    assert not {"addmm", "mm", "tanh", "tanh_backward"} & set(launches)
    assert calls == counts.python_calls(True) and calls.total() > counts.python_calls(False).total() > 0


def test_a_contender_that_disagrees_stops_the_run():
    calls = contenders.training(contenders.make_batch(8, (6,), 0.5, "cpu"))
    log_prob, entropy, grad = calls["ours"]()
    with pytest.raises(AssertionError, match="sloppy"):
        contenders.require_agreement(calls | {"sloppy": lambda: (log_prob, entropy, grad * 1.01)})


def test_misses_and_losses_are_reported():
    targets = [
        Target("speed", "a", 2, 3, True),
        Target("speed", "b", 4, 3, True),
        Target("size", "c", 4, 3, False),
    ]
    times = {"ours": Timing(2, 2, 2), "quick": Timing(1, 1, 1), "slow": Timing(3, 3, 3)}
    suite = Suite("cpu", True, targets, {"work": {("[1]", ""): times}}, {"[1]": {"ours": 1}})
    text = report.full(suite)
    assert "| size | c | 4.00x |" in text and "missed" not in text
    assert [line.split()[-2] for line in report.targets(suite).splitlines() if "| at " in line] == [
        "**missed**",
        "met",
        "**missed**",
    ]
    lost = report.losses(suite)
    assert "| work | quick | 1 of 1 | [1],  | 2.00x as fast |" in lost and "slow" not in lost
