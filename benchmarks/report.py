"""The results as Markdown tables."""

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from math import inf
from pathlib import Path

import numpy as np
import torch

from . import plots
from .board_games import DENSE
from .contenders import FLOOR, NETWORKS
from .measure import Timing
from .ppo import BY_HAND
from .suite import (
    EAGER,
    ESTIMATING,
    GRAPHED,
    LAYER,
    LEGAL,
    PPO,
    SAMPLING,
    TRAINING,
    UPDATE,
    WHOLE,
    Suite,
    Target,
)
from .whole import BARE, PARTS, SB3


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _found(target: Target) -> str:
    """With no unit, it is a count."""
    return f"{_number(target.found)}{target.unit}" if target.unit else f"{target.found:.0f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = found[1] if found else platform.processor()
    family = re.search(r"cpu family\s*: (\d+)", info.read_text()) if found else None
    name += f" (family {family[1]})" if family else ""
    hardware = f"{name}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    packages = ["torch", "torchrl", "sb3-contrib", "numba"]
    if device == "cuda":
        hardware, packages = torch.cuda.get_device_name(), [*packages, "triton"]
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"Measured on {hardware}; {platform.system()}, Python {platform.python_version()}, {versions}."


def _by_measure(suite: Suite) -> list[Target]:
    order = [target.what for target in suite.targets]
    return sorted(suite.targets, key=lambda target: order.index(target.what))


def targets(suite: Suite) -> str:
    """What the project aims for on this device, beside what was measured. It is only printed."""
    rows = [
        [
            target.what,
            target.case,
            f"{'at least' if target.at_least else 'at most'} {target.bound:g}{target.unit}",
            _found(target),
            "met" if target.met else "**missed**",
        ]
        for target in _by_measure(suite)
        if (suite.quick or target.device == suite.device) and target.bound != inf
    ]
    return _table(["measure", "case", "target", "measured", "result"], rows)


def _cell(name: str, times: dict[str, Timing]) -> str:
    if name not in times:
        return ""
    median, low, high = (_number(1e3 * seconds) for seconds in times[name])
    if name == "ours":
        return f"{median} ({low} to {high})"
    ratio = times[name].median / times["ours"].median
    return median if name == FLOOR else f"{median} ({_number(ratio)}x)"


def losses(suite: Suite) -> str:
    """For each kind of work and each peer that ever wins it: how often, and the worst case."""
    lost: dict[tuple[str, str], list[tuple[float, str]]] = {}
    for work, cases in suite.times.items():
        for (shape, detail), times in cases.items():
            for name, timing in times.items():
                is_peer = name not in (FLOOR, NETWORKS, BARE) and not name.startswith("ours")
                if is_peer and (ratio := times["ours"].median / timing.median) > 1:
                    lost.setdefault((work, name), []).append((ratio, f"{shape}, {detail}"))
    rows = [
        [
            work,
            name,
            f"{len(cases)} of {len(suite.times[work])}",
            max(cases)[1],
            f"{max(cases)[0]:.2f}x as fast",
        ]
        for (work, name), cases in lost.items()
    ]
    rows += [
        ["peak memory", name, "", shape, f"{peaks['ours'] / peak:.2f}x as small"]
        for shape, peaks in suite.memory.items()
        for name, peak in peaks.items()
        if peak < peaks["ours"]
    ]
    if not rows:
        return "No peer was faster or used less memory in any case measured."
    return _table(["work", "peer", "cases that it wins", "the worst for us", "there it is"], rows)


def _speed_ups(suite: Suite, work: str, peers: Sequence[str], case: str = f"{LEGAL:.0%} legal") -> str:
    """The cases of `work` that match `case`, with our time and our speed-up over each peer."""
    rows = [
        [shape, _number(1e3 * times["ours"].median), *(_ratio(name, times) for name in peers)]
        for (shape, detail), times in suite.times.get(work, {}).items()
        if re.fullmatch(case, detail)
    ]
    return _table(["size", "ours, ms", *(f"over {name}" for name in peers)], rows)


def _ratio(name: str, times: dict[str, Timing]) -> str:
    return f"{_number(times[name].median / times['ours'].median)}x" if name in times else ""


def _whole_training(suite: Suite) -> str:
    rows = [
        [
            shape,
            _number(1e3 * times["ours"].median),
            _ratio(SB3, times),
            _ratio("TorchRL", times),
            *(f"{suite.shares[shape][part]:.0%}" for part in PARTS[:2]),
            f"{times[BARE].median / times['ours'].median:.0%}",
        ]
        for (shape, _), times in suite.times.get(WHOLE, {}).items()
    ]
    header = ["actions, environments, minibatch", "ours, ms a batch", f"over {SB3}", "over TorchRL"]
    return _table([*header, *PARTS[:2], BARE], rows)


def _learning(suite: Suite) -> str:
    rows = [
        [name, _number(np.median(runs[:, -1, 0])), ", ".join(f"{x:.1f}" for x in runs[:, -5:, 1].mean(1))]
        for name, runs in suite.curves.items()
    ]
    table = _table(
        ["on Taxi", "median seconds", "each seed's greedy return, over the last five batches"], rows
    )
    return f"![Greedy return on Taxi against time, for us and {SB3}](learning.png)\n\n{table}" if rows else ""


def _memory(suite: Suite) -> str:
    names = list(next(iter(suite.memory.values()), ()))
    rows = [[shape, *(f"{peaks[name]:.2f}" for name in names)] for shape, peaks in suite.memory.items()]
    return _table(["logits", *names], rows)


def _others(suite: Suite, wanted: str = "") -> str:
    found = [x for x in _by_measure(suite) if x.is_alone and re.search(wanted, x.what)]
    return _table(
        ["measure", "case", "result"], [[x.what.removeprefix("tokens: "), x.case, _found(x)] for x in found]
    )


def _sections(level: str, suite: Suite, sections: dict[str, str]) -> str:
    """Those that have figures, after the machine and what was not measured."""
    head = _machine(suite.device)
    if suite.unfinished:
        head += f" The run stopped before it finished these: {', '.join(suite.unfinished)}."
    return "\n\n".join([head, *(f"{level} {title}\n\n{body}" for title, body in sections.items() if body)])


def full(suite: Suite) -> str:
    """Every table of measurements."""
    sections = {}
    for work, cases in suite.times.items():
        names = list(next(iter(cases.values())))
        rows = [[*case, *(_cell(name, times) for name in names)] for case, times in cases.items()]
        sections[f"Milliseconds: {work}"] = _table(["size", "case", *names], rows)
    sections["Peak extra memory of forward and backward, in multiples of the logits"] = _memory(suite)
    sections["Other measurements"] = _others(suite)
    head = (
        "# Full results\n\n`python -m benchmarks` writes this file, and "
        "[Performance](../../docs/performance.md) has its method.\nOur median time has its 10th and 90th "
        "percentiles beside it, and each peer's has its ratio to ours.\n\n"
    )
    return head + _sections("##", suite, sections)


def summary(suite: Suite) -> str:
    """One table for each question that a user asks."""
    peers = ["TorchRL", "sb3-contrib", "PyTorch eager", "torch.compile"]
    sampling = _speed_ups(suite, SAMPLING, peers)
    plot = f"![Time a call, for us and each peer](performance-{suite.device}.png)"
    sections = {
        "How fast is an update with Adam?": _speed_ups(suite, UPDATE, ["TorchRL", BY_HAND], EAGER),
        "How fast is it when each is in a CUDA graph?": _speed_ups(
            suite, UPDATE, ["TorchRL", BY_HAND], GRAPHED
        ),
        "What does the graph gain, and how near are the kernels to a copy?": _others(
            suite, "graphed|bandwidth"
        ),
        "How fast is a whole training?": _whole_training(suite),
        "Does it learn as well?": _learning(suite),
        "How fast are the log-prob, the entropy and their gradient?": _speed_ups(suite, TRAINING, peers),
        "How fast is sampling?": sampling and f"{sampling}\n\n{plot}",
        "How fast are ClipPPO's loss and backward?": _speed_ups(suite, PPO, ["TorchRL", BY_HAND, NETWORKS]),
        "How fast is GAE with a critic?": _speed_ups(
            suite, ESTIMATING, ["TorchRL"], "a critic, short episodes"
        ),
        "How fast is `MaskedLinear`, with 20 to 35 legal actions?": _speed_ups(
            suite, LAYER, ["TorchRL", DENSE], "(20|35) legal"
        ),
        "What do token policies gain?": _others(suite, "tokens: "),
        "How much memory do forward and backward take, in multiples of the logits?": _memory(suite),
    }
    if suite.device == "cpu":
        sections["What does the rest cost?"] = _others(suite, "DQN|ReadActionMask|process_group|import|first")
    sections["Where do we lose?"] = losses(suite) if suite.times else ""
    return _sections("###", suite, sections)


def write(suite: Suite, root: Path) -> None:
    """Rewrite this device's full results, its part of the manual and its plots, in the checkout `root`."""
    device, docs = suite.device, root / "docs"
    (root / "benchmarks" / "results" / f"{device}.md").write_text(f"{full(suite)}\n")
    page = docs / ("performance.md" if device == "cpu" else "gpu.md")
    start, end, text = f"<!-- {device}:start -->", f"<!-- {device}:end -->", page.read_text()
    page.write_text(f"{text[: text.index(start)]}{start}\n{summary(suite)}\n{text[text.index(end) :]}")
    if SAMPLING in suite.times:
        plots.calls(suite, docs / f"performance-{device}.png")
    if suite.curves:
        plots.learning(suite.curves, docs / "learning.png")
