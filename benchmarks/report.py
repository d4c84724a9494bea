"""The results as Markdown tables and a plot."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from matplotlib.figure import Figure

from .contenders import FLOOR, NETWORKS
from .measure import Timing
from .suite import LEGAL, SAMPLING, TRAINING, Suite, Target

_COLOURS = {
    "ours": "#d55e00",
    "torch.compile": "#0072b2",
    "PyTorch eager": "#56b4e9",
    "sb3-contrib": "#009e73",
    "TorchRL": "#444444",
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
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
    """What the project aims for on a CPU, beside what was measured. It is only printed."""
    rows = [
        [
            target.what,
            target.case,
            f"{'at least' if target.at_least else 'at most'} {target.bound:g}{target.unit}",
            f"{_number(target.found)}{target.unit}",
            "met" if target.met else "**missed**",
        ]
        for target in _by_measure(suite)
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


def _losses(suite: Suite) -> str:
    lost = [
        f"- {work}, {shape}, {detail}: {name} is {times['ours'].median / timing.median:.2f}x as fast."
        for work, cases in suite.times.items()
        for (shape, detail), times in cases.items()
        for name, timing in times.items()
        if name not in (FLOOR, NETWORKS)
        and not name.startswith("ours")
        and timing.median < times["ours"].median
    ]
    lost += [
        f"- Peak memory, {shape}: {name} needs {peak:.2f} times the logits, and we need {peaks['ours']:.2f}."
        for shape, peaks in suite.memory.items()
        for name, peak in peaks.items()
        if peak < peaks["ours"]
    ]
    return "\n".join(lost) or "No peer was faster or used less memory in any case measured."


def markdown(suite: Suite) -> str:
    """Every table of measurements."""
    sections = {"Where we lose": _losses(suite)}
    for work, cases in suite.times.items():
        names = list(next(iter(cases.values())))
        rows = [[*case, *(_cell(name, times) for name in names)] for case, times in cases.items()]
        sections[f"Milliseconds: {work}"] = _table(["size", "case", *names], rows)
    names = list(next(iter(suite.memory.values())))
    rows = [[shape, *(f"{peaks[name]:.2f}" for name in names)] for shape, peaks in suite.memory.items()]
    sections["Peak extra memory of forward and backward, in multiples of the logits"] = _table(
        ["logits", *names], rows
    )
    rows = [[x.what, x.case, f"{_number(x.found)}{x.unit}"] for x in _by_measure(suite) if x.is_alone]
    sections["Other measurements"] = _table(["measure", "case", "result"], rows)
    head = f"{_machine(suite.device)}\n\n![Time a call, for us and each peer](performance-{suite.device}.png)"
    return "\n\n".join([head, *(f"### {title}\n\n{body}" for title, body in sections.items())])


def plot(suite: Suite, path: Path) -> None:
    """Dots, as bars would have no meaningful length on a log axis."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for axes, work in zip(figure.subplots(1, 2, sharey=True), (TRAINING, SAMPLING), strict=True):
        cases = {
            shape: times
            for (shape, detail), times in suite.times[work].items()
            if detail == f"{LEGAL:.0%} legal"
        }
        for index, (name, colour) in enumerate(_COLOURS.items()):
            points = [
                (1e3 * t[name].median, y + 0.1 * (index - 2))
                for y, t in enumerate(cases.values())
                if name in t
            ]
            if points:
                axes.scatter(
                    *zip(*points, strict=True), color=colour, label=name, s=70 if name == "ours" else 36
                )
        floors = [1e3 * times[FLOOR].median for times in cases.values()]
        axes.scatter(
            floors, range(len(cases)), marker="|", s=300, color="#999999", label="copying the logits"
        )
        axes.set(title=work, xscale="log", xlabel="milliseconds a call (less is better)")
        axes.set_yticks(range(len(cases)), list(cases))
        axes.set_yticks([y + 0.5 for y in range(len(cases) - 1)], minor=True)
        axes.set_ylim(len(cases) - 0.5, -0.5)
        axes.tick_params(axis="y", which="both", length=0)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(axis="x", color="#eeeeee")
        axes.grid(axis="y", which="minor", color="#cccccc")
        axes.set_axisbelow(True)
    figure.axes[0].set_ylabel("logits [rows, actions]")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
    )
    figure.suptitle(
        f"{'One CPU thread' if suite.device == 'cpu' else 'CUDA'}, float32, {LEGAL:.0%} of actions legal"
    )
    figure.savefig(path, dpi=110)


def write(suite: Suite, page: Path) -> None:
    """Replace what lies between this device's markers in `page`, and put the plot beside it."""
    start, end = f"<!-- {suite.device}:start -->", f"<!-- {suite.device}:end -->"
    text = page.read_text()
    page.write_text(f"{text[: text.index(start)]}{start}\n{markdown(suite)}\n{text[text.index(end) :]}")
    plot(suite, page.with_name(f"performance-{suite.device}.png"))
