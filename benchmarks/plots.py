"""The plots of docs/performance.md."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from torchrl_shapes.demo import OPTIMUM

from .contenders import FLOOR
from .learning import Curves
from .suite import LEGAL, SAMPLING, TRAINING, Suite

_COLOURS = {
    "ours": "#d55e00",
    "torch.compile": "#0072b2",
    "PyTorch eager": "#56b4e9",
    "sb3-contrib": "#009e73",
    "TorchRL": "#444444",
}


def calls(suite: Suite, path: Path) -> None:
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


def learning(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, runs), colour in zip(curves.items(), (_COLOURS["ours"], _COLOURS["sb3-contrib"]), strict=True):
        for run in runs:
            axes.plot(*run.T, color=colour, alpha=0.25, linewidth=0.8)
        axes.plot(*np.median(runs, 0).T, color=colour, linewidth=2.2, label=f"{name}, median")
    axes.axhline(OPTIMUM, color="gray", linestyle=":", label=f"optimum, {OPTIMUM}")
    title = f"Masked PPO on Taxi: {len(runs)} seeds, the same networks and settings"
    axes.set(title=title, xlabel="seconds of training, on one thread", ylabel="mean greedy return")
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
