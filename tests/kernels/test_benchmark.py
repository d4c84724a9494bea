import re
import shutil
from pathlib import Path

import pytest

from benchmarks import contenders, report
from benchmarks.measure import Timing
from benchmarks.suite import Suite, Target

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
