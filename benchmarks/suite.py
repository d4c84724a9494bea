"""What is measured, and the target of each measurement."""

import contextlib
import functools
import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any

import torch

from torchrl_shapes.kernels.bits import Bits, private_copy

from . import (
    board_games,
    contenders,
    counts,
    environments,
    gpu,
    learning,
    measure,
    ppo,
    processes,
    slates,
    tokens,
    whole,
)
from .contenders import FLOOR, NETWORKS, Calls, make_batch
from .measure import Timing

SHAPES = [(256, 6), (4096, 18), (2048, 362), (1024, 4672), (256, 50257)]
GPU_SHAPES = [(8192, 4672), (2048, 50257)]  # large enough to be bound by its memory
LEGAL = 0.3  # the share of legal actions that the targets are set at
TRAINING = "constructor + log_prob + entropy + backward"
SAMPLING = "constructor + sample + log_prob"
PPO = "ClipPPO loss + backward"
UPDATE = "ClipPPO loss + backward + Adam"
EAGER, GRAPHED = "eager", "in `CudaGraphModule`"
ESTIMATING = "GAE on 32 features"
MULTI = "multi-discrete, forward and backward"
LAYER = "last layer from 256 features + log_prob + entropy + backward"
SLATE = "slate: constructor + log_prob + backward"
GRPO = "GRPO on a language model, loss + backward"
BLOCKS = "`masked_linear_log_prob_and_entropy` from 128 features, objective + backward"
WHOLE = "a batch of a whole training"
# Actions, environments and minibatch, and the speed-up over MaskablePPO.
TRAININGS = {(6, 8, 64): 1.05, (362, 32, 512): 2, (4672, 32, 512): 7}
# Speed-ups over TorchRL, in the order of SHAPES.
SPEED_UPS = {TRAINING: [3.5, 20, 70, 70, 30], SAMPLING: [1.5, 8, 15, 15, 15]}
# For each size, our speed as a multiple of each peer's.
PPO_SHAPES = {
    (64, 6): {ppo.BY_HAND: 1.1},
    (256, 6): {ppo.BY_HAND: 1.1},
    (4096, 18): {ppo.BY_HAND: 1, NETWORKS: 0.9},
    (2048, 362): {ppo.BY_HAND: 1, NETWORKS: 0.9},
    (1024, 4672): {ppo.BY_HAND: 1, "TorchRL": 10},
}
# Environments and steps, and the speed-up over TorchRL with a critic.
GAE_SHAPES = {(1, 2048): 10, (16, 128): 2.5, (256, 128): 1.7, (1000, 50): 1}
LINEAR = 15  # ten times the rows may cost this much more, as the data moves out of a cache level


@dataclass
class Target:
    what: str
    case: str
    found: float
    bound: float
    at_least: bool
    unit: str = "x"
    is_alone: bool = True  # no table of times or memory shows it
    device: str = "cpu"  # the one that the bound is for

    @property
    def met(self) -> bool:
        return self.found >= self.bound if self.at_least else self.found <= self.bound


class _OutOfTime(Exception):
    pass


@dataclass
class Suite:
    """Runs the measurements. `quick` shrinks them until they only show that the benchmark works."""

    device: str
    quick: bool
    targets: list[Target] = field(default_factory=list)
    # By work, then by (shape, what else varies), then by contender.
    times: dict[str, dict[tuple[str, str], dict[str, Timing]]] = field(default_factory=dict)
    # By shape, then by contender, in multiples of the logits.
    memory: dict[str, dict[str, float]] = field(default_factory=dict)
    # By size, the share of our whole training that each part takes.
    shares: dict[str, dict[str, float]] = field(default_factory=dict)
    curves: learning.Curves = field(default_factory=dict)
    unfinished: list[str] = field(default_factory=list)
    deadline: float = inf

    def run(self, seconds: float = inf) -> None:
        """Measure what matters most first. No measurement starts after `seconds`."""
        self.deadline = time.monotonic() + seconds
        steps = [self.updates, self.bandwidth] if self.device == "cuda" or self.quick else []
        steps += [
            self.ppo,
            self.distributions,
            self.single_row,
            self.bfloat16,
            self.ppo_layouts,
            self.wrapping,
            self.estimating,
            self.multi_discrete,
            self.slates,
            self.last_layer,
            self.grpo,
            self.in_blocks,
            self.whole_rows,
            self.scaling,
        ]
        if self.device == "cpu":
            steps += [self.counts, self.whole_training, self.taxi, self.process_group]
            steps += [self.stepping, self.threads, self.sequences, self.start_up]
        self.unfinished = [step.__name__ for step in steps]
        with contextlib.suppress(_OutOfTime):
            for step in steps:
                self.require_time()
                print(f"Measuring {step.__name__}", flush=True)
                step()
                self.unfinished.pop(0)

    def require_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise _OutOfTime

    def batch(self, rows: int, *nvec: int, legal: float = LEGAL, **options: Any) -> contenders.Batch:
        self.require_time()
        return make_batch(max(2, rows // 128) if self.quick else rows, nvec, legal, self.device, **options)

    def time(self, calls: Calls, seconds: float = 1.5) -> dict[str, Timing]:
        self.require_time()
        # A GPU's times vary less, and its whole run is to fit in a short loan of one.
        return measure.interleave(
            calls, 0 if self.quick else seconds if self.device == "cpu" else seconds / 4
        )

    def record(
        self, work: str, shape: Any, detail: str, calls: Calls, seconds: float = 1.5
    ) -> dict[str, float]:
        """Time `calls` for the tables, and return our speed-up over each."""
        times = self.times.setdefault(work, {})[str(list(shape)), detail] = self.time(calls, seconds)
        found = ", ".join(f"{name} {1e3 * timing.median:.4g} ms" for name, timing in times.items())
        print(f"  {work}, {list(shape)}, {detail}: {found}", flush=True)
        return {name: timing.median / times["ours"].median for name, timing in times.items()}

    def note(self, target: Target) -> None:
        self.targets.append(target)
        print(f"  {target.what}, {target.case}: {target.found:.3g}{target.unit}", flush=True)

    def updates(self) -> None:
        for shape in SHAPES[: 1 if self.quick else 4]:
            (eager, graphed), case = gpu.updates(self.batch(*shape)), str(list(shape))
            contenders.require_agreement(eager)
            found = self.record(UPDATE, shape, EAGER, eager, 6)["TorchRL"]
            self.note(Target("an eager update, over TorchRL's", case, found, 2, True, device="cuda"))
            if "ours" in graphed:
                contenders.require_agreement(graphed)
                self.record(UPDATE, shape, GRAPHED, graphed, 4)
                times = self.times[UPDATE]
                found = times[case, EAGER]["TorchRL"].median / times[case, GRAPHED]["ours"].median
                what = "a graphed update, over TorchRL's eager one"
                self.note(Target(what, case, found, 8, True, device="cuda"))

    def bandwidth(self) -> None:
        for shape in GPU_SHAPES:
            calls, moved = gpu.kernels(self.batch(*shape))
            seconds = {name: timing.median / gpu.REPEATS for name, timing in self.time(calls, 4).items()}
            copied = moved[gpu.COPY] / seconds.pop(gpu.COPY)
            for name, spent in seconds.items():
                what, share = f"the {name} kernel, of a copy's bandwidth", 100 * moved[name] / spent / copied
                case = f"{list(shape)}, {1e3 * spent:.3g} ms, a copy at {copied / 1e9:,.0f} GB/s"
                self.note(Target(what, case, share, 80, True, "%", device="cuda"))

    def counts(self) -> None:
        case = str(list(counts.SHAPE))
        for is_padded, bound in (False, 80), (True, 130):
            what, found = "our Python calls in a warm ClipPPO `forward`", counts.python_calls(is_padded)
            self.note(Target(what, case + ", padding" * is_padded, found.total(), bound, False, ""))
        for is_padded, bound in [(False, 15), (True, 25)] if importlib.util.find_spec("triton") else []:
            what = "launches beside the networks' in ClipPPO's loss and backward, on the simulated device"
            detail = ", padding and normalised advantages" * is_padded
            self.note(Target(what, case + detail, counts.launches(is_padded).total(), bound, False, ""))

    def expect_speed_up(self, work: str, shape: tuple[int, int], found: float) -> None:
        bound = SPEED_UPS[work][SHAPES.index(shape)] if shape in SHAPES else 5
        self.note(Target(f"{work}, over TorchRL", str(list(shape)), found, bound, True, is_alone=False))

    def distributions(self) -> None:
        for shape in (
            SHAPES[:2] if self.quick else SHAPES if self.device == "cpu" else SHAPES[:3] + GPU_SHAPES
        ):
            for legal in [LEGAL] if self.quick else [0.01, LEGAL, 0.9]:
                batch, detail, case = self.batch(*shape, legal=legal), f"{legal:.0%} legal", str(list(shape))
                training = contenders.training(batch, compiled=not self.quick)
                sampling = contenders.sampling(batch, compiled=not self.quick)
                contenders.require_agreement(training)
                contenders.require_right_samples(sampling, batch)
                trained = self.record(TRAINING, shape, detail, training)
                sampled = self.record(SAMPLING, shape, detail, sampling, 1)
                if legal != LEGAL:
                    continue
                self.expect_speed_up(TRAINING, shape, trained["TorchRL"])
                self.expect_speed_up(SAMPLING, shape, sampled["TorchRL"])
                if shape != SHAPES[0] and not self.quick:
                    what = f"{TRAINING}, over `torch.compile`"
                    self.note(Target(what, case, trained["torch.compile"], 3, True, is_alone=False))
                peaks = self.memory[case] = {}
                packed_bytes = copy.data.nbytes if isinstance(copy := private_copy(batch.mask), Bits) else 0
                for variant in [name for name in training if name != FLOOR]:
                    name = variant.split(":")[0]
                    # NumPy allocates our packed copy of the mask, so the profiler does not see it.
                    unseen = packed_bytes if name == "ours" else 0
                    peak = (measure.peak_bytes(training[variant], self.device) + unseen) / batch.logits.nbytes
                    peaks[name] = min(peak, peaks.get(name, peak))
                self.note(
                    Target(
                        "peak extra memory, over the logits", case, peaks["ours"], 1.1, False, is_alone=False
                    )
                )

    def single_row(self) -> None:
        """All overhead, so the least favourable case for us."""
        batch = make_batch(1, (18,), LEGAL, self.device)
        training, sampling = contenders.training(batch), contenders.sampling(batch)
        contenders.require_agreement(training)
        contenders.require_right_samples(sampling, batch)
        for work, calls in (TRAINING, training), (SAMPLING, sampling):
            found = self.record(work, (1, 18), f"{LEGAL:.0%} legal, one row", calls, 3)["PyTorch eager"]
            self.note(Target(f"{work}, over PyTorch eager", "[1, 18]", found, 1, True, is_alone=False))

    def bfloat16(self) -> None:
        """Only timed: in bfloat16, TorchRL's own rounding is too coarse to compare results with."""
        for shape in SHAPES[:1] if self.quick else SHAPES[1:4]:
            batch = self.batch(*shape, dtype=torch.bfloat16)
            for work, calls in (TRAINING, contenders.training(batch)), (SAMPLING, contenders.sampling(batch)):
                calls["ours"]()
                chosen = {name: calls[name] for name in ("ours", "TorchRL", FLOOR)}
                self.record(work, shape, f"{LEGAL:.0%} legal, bfloat16", chosen, 0.5)

    def ppo(self) -> None:
        for shape in [*PPO_SHAPES][: 1 if self.quick else None]:
            compiled = not self.quick and (self.device == "cpu" or shape == SHAPES[0])
            calls, case = ppo.against_peers(self.batch(*shape), compiled), str(list(shape))
            contenders.require_agreement(calls)
            found = self.record(PPO, shape, f"{LEGAL:.0%} legal", calls, 6)
            for peer, bound in (PPO_SHAPES[shape] if self.device == "cpu" else {"TorchRL": 2}).items():
                what = f"{PPO}, over {peer}"
                self.note(Target(what, case, found[peer], bound, True, is_alone=False, device=self.device))

    def ppo_layouts(self) -> None:
        for shape in [*PPO_SHAPES][: 1 if self.quick else 4]:
            layouts = ppo.layouts(make_batch(shape[0], shape[1:], LEGAL, self.device))
            for calls in layouts:
                contenders.require_agreement(calls)
            names = "ours", "a tenth padding", f"teams of {ppo.AGENTS} agents"
            times = self.time({name: calls["ours"] for name, calls in zip(names, layouts, strict=True)}, 4)
            for name in names[1:]:
                what, speed = (
                    f"ClipPPO's speed with {name}, over without",
                    times["ours"].median / times[name].median,
                )
                self.note(Target(what, str(list(shape)), speed, 0.85, True))

    def wrapping(self) -> None:
        calls = contenders.dqn_steps(self.batch(*SHAPES[0]))
        contenders.require_agreement(calls)
        wrapped, plain = self.time(calls, 4).values()
        what = "time of a wrapped DQN step, over unwrapped"
        self.note(Target(what, str(list(SHAPES[0])), wrapped.median / plain.median, 1.1, False))

    def estimating(self) -> None:
        for shape, bound in {(4, 10): 1}.items() if self.quick else GAE_SHAPES.items():
            for critic, source in (True, "a critic"), (False, "stored values"):
                for episodes, counted in [
                    *((name, True) for name in contenders.EPISODES),
                    ("short episodes", False),
                ]:
                    calls = contenders.estimating(*shape, episodes, critic, counted, self.device)
                    contenders.require_agreement(calls)
                    detail = f"{source}, {episodes}" + ", no step counts" * (not counted)
                    found, case = (
                        self.record(ESTIMATING, shape, detail, calls, 1)["TorchRL"],
                        f"{list(shape)}, {detail}",
                    )
                    self.note(
                        Target("GAE, over TorchRL", case, found, bound if critic else 1, True, is_alone=False)
                    )

    def multi_discrete(self) -> None:
        rows, nvec = 65536, (6, 4, 4, 4, 4, 7, 49)
        calls = contenders.multi_discrete(self.batch(rows, *nvec), nvec)
        contenders.require_agreement(calls)
        found = self.record(MULTI, (rows, sum(nvec)), f"nvec {list(nvec)}", calls, 3)["sb3-contrib"]
        self.note(
            Target(f"{MULTI}, over sb3-contrib", str([rows, sum(nvec)]), found, 10, True, is_alone=False)
        )

    def slates(self) -> None:
        shape, k = (256, 1000), 10
        calls = slates.log_prob(self.batch(*shape), k)
        contenders.require_agreement(calls)
        found = self.record(SLATE, shape, f"k = {k}, {LEGAL:.0%} legal", calls, 3)[slates.PASSES]
        what = f"{SLATE}, over {slates.PASSES}"
        self.note(Target(what, f"{list(shape)}, k = {k}", found, 5, True, is_alone=False))

    def last_layer(self) -> None:
        # Rows, actions, legal ones, and the speed-ups wanted over TorchRL and the dense layer.
        games = [(1024, 4672, 35, 30, 5), (256, 27472, 20, 40, 8)]
        others = [(rows, 4672, legal, None, 0.9) for rows in (1024, 1) for legal in (250, 350, 1400, 4672)]
        for rows, n, legal, *bounds in (
            games[:1] if self.quick else [*games, *others, (1, 4672, 35, None, 0.9)]
        ):
            batch = make_batch(2 if self.quick else rows, (n,), (legal - 1) / (n - 1), self.device)
            calls = board_games.last_layer(batch)
            contenders.require_agreement(calls)
            if bounds[0] is None:
                del calls["TorchRL"]
            found = self.record(LAYER, (rows, n), f"{legal} legal", calls, 3)
            for peer, bound in zip(("TorchRL", board_games.DENSE), bounds, strict=True):
                if bound is not None:
                    case = f"{[rows, n]}, {legal} legal"
                    self.note(
                        Target(f"last layer, over {peer}", case, found[peer], bound, True, is_alone=False)
                    )

    def grpo(self) -> None:
        if not importlib.util.find_spec("transformers"):
            return
        shape = (2, 8, 100) if self.quick else (4, 64, 50257)
        calls, case = tokens.grpo(*shape, self.device), str(list(shape))
        contenders.require_agreement(calls)
        found = self.record(GRPO, shape, "a one-layer Qwen2", calls, 3)["TorchRL"]
        self.note(Target("tokens: wrapped GRPO's speed, over TorchRL's", case, found, 3, True))
        for name, call in calls.items():
            peak = measure.peak_bytes(call, self.device) / (4 * prod(shape))
            bound = 2.2 if name == "ours" else inf
            self.note(
                Target("tokens: GRPO's peak memory, over the logits", f"{case}, {name}", peak, bound, False)
            )

    def in_blocks(self) -> None:
        rows, n = (16, 100) if self.quick else (2048, 50257)
        speed, memory = "tokens: the last layer in blocks, speed", "tokens: its peak memory, over the logits"
        for size, legal in (
            ((rows, n), None),
            ((rows, n), LEGAL),
            ((rows, n), 0.001),
            ((rows, n // 11), 0.007),
        ):
            mask = legal and make_batch(size[0], size[1:], legal, self.device).mask
            calls, detail = tokens.last_layer(*size, 128, self.device, mask), f"{legal or 1:.1%} legal"
            contenders.require_agreement(calls)
            found, case = self.record(BLOCKS, size, detail, calls, 5), f"{list(size)}, {detail}"
            for name in list(calls)[1:]:
                self.note(Target(speed, f"{case}, over {name}", found[name], 1, True))
            for name in calls if legal is None else ["ours"] * (legal == LEGAL):
                peak = measure.peak_bytes(calls[name], self.device) / (4 * prod(size))
                self.note(Target(memory, f"{case}, {name}", peak, 0.25 if name == "ours" else inf, False))
        peaks = []
        for count in rows, 10 * rows:  # less the gradient of the hidden state, which is a result
            call = tokens.last_layer(count, n, 128, self.device)["ours"]
            peaks.append(measure.peak_bytes(call, self.device) - 4 * count * 128)
        growth = peaks[1] / peaks[0]
        self.note(
            Target("tokens: its peak memory at ten times the rows", str([rows, n]), growth, 1.05, False)
        )

    def whole_rows(self) -> None:
        for work, make, rows, peer, bound in (
            ("soft-target cross-entropy + backward", board_games.cross_entropy, 1024, "PyTorch eager", 3),
            ("KL + backward", board_games.kl, 1024, "PyTorch eager", 3),
            ("constructor + probs", board_games.probs, 1024, "PyTorch eager", 2),
            ("constructor + probs", board_games.probs, 1, "ours, unfused", 3),
        ):
            for legal in 35, 1400:
                calls = make(make_batch(1 if self.quick else rows, (4672,), legal / 4672, self.device))
                contenders.require_agreement(calls)
                found = self.record(work, (rows, 4672), f"{legal} legal", calls)[peer]
                self.note(
                    Target(
                        f"{work}, over {peer}",
                        f"{[rows, 4672]}, {legal} legal",
                        found,
                        bound,
                        True,
                        is_alone=False,
                    )
                )

    def scaling(self) -> None:
        for rows, n in (40_000, 18), (20_000, 362):
            calls = {
                str(size): contenders.training(self.batch(size, n))["ours"] for size in (rows, 10 * rows)
            }
            small, large = self.time(calls).values()
            little, much = (measure.peak_bytes(call, self.device) for call in calls.values())
            for what, growth in ("time", large.median / small.median), ("memory", much / little):
                self.note(Target(f"{what} at ten times the rows", str([rows, n]), growth, LINEAR, False))

    def whole_training(self) -> None:
        for size, bound in [*TRAININGS.items()][: 1 if self.quick else None]:
            game = functools.partial(whole.NearlyFree, size[0], LEGAL)
            settings = whole.Settings(game, *size[1:], steps=8 if self.quick else whole.STEPS)
            calls = {
                "ours": (ours := whole.WithTorchRL(settings)),
                whole.SB3: whole.WithSB3(settings),
                "TorchRL": whole.WithTorchRL(settings, is_ours=False),
                whole.BARE: whole.bare_collector(settings, size[0]),
            }
            for call in calls.values():
                call()
            ours.spent.clear()
            found, case = self.record(WHOLE, size, f"{LEGAL:.0%} legal", calls, 20), str(list(size))
            self.shares[case] = {part: x / sum(ours.spent.values()) for part, x in ours.spent.items()}
            what = f"{WHOLE}, over {whole.SB3}"
            self.note(Target(what, case, found[whole.SB3], bound, True, is_alone=False))

    def taxi(self) -> None:
        self.curves = learning.curves(1, 1) if self.quick else learning.curves(5, 50)

    def process_group(self) -> None:
        alone, together = processes.step_times(SHAPES[0], LEGAL, 3 if self.quick else 1000)
        case = f"{list(SHAPES[0])}, 2 gloo processes, {1e3 * (together - alone):.2f} ms more"
        self.note(
            Target("a ClipPPO step with `process_group`, over without", case, together / alone, 1.5, False)
        )

    def threads(self) -> None:
        def with_threads(count: int, call: Callable[[], Any]) -> None:
            torch.set_num_threads(count)
            call()
            torch.set_num_threads(1)

        for shape in SHAPES[3:]:
            call = contenders.training(self.batch(*shape))["ours"]
            one, two = self.time(
                {str(n): functools.partial(with_threads, n, call) for n in (1, 2)}, 2
            ).values()
            self.note(Target("two threads, over one", str(list(shape)), one.median / two.median, 1.6, True))

    def stepping(self) -> None:
        for game in environments.GAMES:
            times = self.time(environments.stepping(game, 3 if self.quick else 100), 4)
            cost = times["ours"].median / times["StepCounter"].median
            self.note(Target("a step with `ReadActionMask`, over `StepCounter`", game, cost, 1.15, False))

    def sequences(self) -> None:
        steps = 1000 if self.quick else 1_000_000
        small, large = self.time({str(n): contenders.cutting(n) for n in (steps, 10 * steps)}).values()
        growth, case = large.median / small.median, f"{10 * steps:,} steps, {large.median:.2g} s"
        self.note(Target("`to_sequences`", f"{steps:,} steps", small.median, 1, False, " s"))
        self.note(Target("`to_sequences` at ten times the steps", case, growth, LINEAR, False))

    def start_up(self) -> None:
        imported, cold, warm = measure.start_up(1 if self.quick else 3)
        self.note(Target("`import torchrl_shapes`", "after TorchRL", imported, 0.1, False, " s"))
        self.note(Target("first forward and backward", "empty cache", cold, 5, False, " s"))
        self.note(Target("first forward and backward", "warm cache", warm, 1, False, " s"))
