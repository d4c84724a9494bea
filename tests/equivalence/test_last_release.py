"""Random programs give the values and gradients that the last release gave, but for the changes listed.

`EQUIVALENCE_SEEDS="FIRST COUNT"` draws other programs.
"""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from .programs import draw, outcome

RELEASE = "4811181"  # 0.3.0
ROOT = Path(__file__).parents[2]
FIRST, COUNT = map(int, os.environ.get("EQUIVALENCE_SEEDS", "0 400").split())

# For each change in the changelog, whether it reaches this number of this program.
INTENDED = {
    "a team's number counts once for each step": lambda program, _: (
        program.is_team
        and ("agent" in program.excluded or program.has_turns or program.loss == "own reduction")
    ),
    '"shifted_valid" alone decides how advantages are normalised': lambda program, name: (
        program.estimator == "shifted GAE"
        and program.options.get("normalize_advantage")
        and "critic" not in name
    ),
    "a loss's own estimator stops at the rows that its own key excludes": lambda program, _: (
        program.excluded == "own key" and program.estimator == "the loss's"
    ),
    "so a recurrent Q-network takes no next value from them": lambda program, _: (
        program.excluded == "own key"
        and program.loss in ("DQN", "CQL")
        and program.network in ("LSTM", "GRU")
    ),
    "16-bit logits give float32 results": lambda program, _: program.logits_dtype != torch.float32,
    "a MaskedComposite logs each head's entropy": lambda program, name: (
        program.head == "structured" and name.startswith("composite_entropy")
    ),
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "torchrl_shapes"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with the project's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    command = [sys.executable, Path(__file__).with_name("programs.py"), str(FIRST), str(COUNT), "outcomes.pt"]
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, check=True)
    source, outcomes = torch.load(folder / "outcomes.pt")
    assert Path(source).is_relative_to(folder)
    return outcomes


@pytest.mark.slow
def test_random_programs_give_the_same_numbers(released):
    ran = {seed: numbers for seed, numbers in released.items() if not isinstance(numbers, str)}
    assert len(ran) > 0.9 * COUNT
    faults, compared = [], 0
    for seed, expected in ran.items():
        found = outcome(program := draw(seed))
        if isinstance(found, str):
            faults.append(f"{program} raises {found}")
            continue
        for name in sorted(found.keys() | expected.keys()):
            if not any(reaches(program, name) for reaches in INTENDED.values()):
                compared += 1
                try:
                    assert_close(found.get(name), expected.get(name), atol=1e-4, rtol=1e-3, equal_nan=True)
                except (AssertionError, TypeError):
                    now, before = (
                        x.get(name, torch.empty(0)).flatten()[:4].tolist() for x in (found, expected)
                    )
                    faults.append(f"{name} starts {now}, and started {before}, in {program}")
                    break
    assert not faults, "\n".join(faults)
    assert compared > 0.7 * sum(map(len, ran.values()))
