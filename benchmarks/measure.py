"""Time, peak memory and start-up."""

import compileall
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

import torchrl_shapes

from .contenders import Calls


class Timing(NamedTuple):
    """Seconds a call: the median, and the 10th and 90th percentiles."""

    median: float
    low: float
    high: float


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def interleave(calls: Calls, seconds: float) -> dict[str, Timing]:
    """Time the calls in turns of 20 ms or one call, for three rounds or `seconds`, whichever takes longer.

    Taking turns spreads the machine's noise over all of them. Of the variants `"name: a"` and `"name: b"`,
    the faster is reported as `"name"`.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    gc.collect()
    gc.freeze()  # or a full collection, over all that was ever imported, lands in someone's turn
    begin, rounds = _now(), 0
    while rounds < 3 or _now() - begin < seconds:
        rounds += 1
        for name, call in calls.items():
            turn = _now()
            while True:
                start = _now()
                call()
                samples[name].append(_now() - start)
                if _now() - turn > 0.02:
                    break
    gc.unfreeze()
    best: dict[str, Timing] = {}
    for variant, times in samples.items():
        deciles = statistics.quantiles(times, n=10, method="inclusive")
        name, timing = variant.split(":")[0], Timing(deciles[4], deciles[0], deciles[8])
        best[name] = min(best.get(name, timing), timing)
    return best


def peak_bytes(call: Callable[[], Any], device: str) -> int:
    """The most that PyTorch's allocator held during a call, above what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


_FIRST_CALL = """
import time, torch, torchrl.envs, torchrl.modules, torchrl.objectives
logits, mask = torch.zeros(256, 6, requires_grad=True), torch.ones(256, 6, dtype=torch.bool)
action = torch.zeros(256, dtype=torch.int64)
start = time.perf_counter()
import torchrl_shapes
imported = time.perf_counter()
dist = torchrl_shapes.MaskedCategorical(logits, mask=mask)
(dist.log_prob(action) + dist.entropy()).sum().backward()
print([imported - start, time.perf_counter() - imported])
"""


def start_up(warm_runs: int) -> tuple[float, float, float]:
    """Seconds to import, and for a first forward and backward with an empty and with a filled Numba cache."""
    compileall.compile_dir(torchrl_shapes.__path__[0], quiet=1)  # as pip does when it installs
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-c", _FIRST_CALL]
        runs = [json.loads(subprocess.check_output(command, env=env)) for _ in range(1 + warm_runs)]
    imports, calls = zip(*runs, strict=True)
    return statistics.median(imports[1:]), calls[0], statistics.median(calls[1:])
