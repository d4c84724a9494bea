"""Time us against the peers, and rewrite benchmarks/results/ and the results in the manual."""

import argparse
import os
from math import inf
from pathlib import Path

import torch

from . import report
from .suite import Suite

# This leaves two of eight minutes for the start, and for the measurement or compilation that is under way.
GPU_SECONDS = 360


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="a smoke run on tiny inputs; it writes nothing")
    parser.add_argument("--root", type=Path, help="write to this copy of the checkout instead")
    parser.add_argument(
        "--seconds", type=float, help=f"start no measurement after this long (default: {GPU_SECONDS} on CUDA)"
    )
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    seconds = {"cpu": inf, "cuda": GPU_SECONDS}[args.device] if args.seconds is None else args.seconds
    root = args.root or (None if args.quick else Path(__file__).parents[1])

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler logs each start and stop
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(
        False
    )  # speeds up the peers; our checks stay on
    torch._dynamo.config.recompile_limit = 64  # the compiled peers get a static kernel for each shape
    suite = Suite(args.device, args.quick)
    suite.run(seconds)
    print(report.targets(suite), end="\n\n")
    print(report.full(suite))
    if root:
        report.write(suite, root)


if __name__ == "__main__":
    main()
