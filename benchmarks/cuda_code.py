"""Reads the machine code of the CUDA kernels, with no GPU: `python -m benchmarks.cuda_code`.

The figures are static counts, not speeds. results/cuda_code.md says how to read them.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, create_function_from_signature

from torchrl_shapes.kernels import Operands, cuda

GRID_OF_UNITS = (6, 4, 4, 4, 4, 7, 49)
CASES = [
    (4096, (7,), torch.float32),
    (2048, (362,), torch.float32),
    (1024, (4672,), torch.float32),
    (1024, (4672,), torch.bfloat16),
    (256, (50257,), torch.float32),
    (8, (131072,), torch.float32),
    (65536, GRID_OF_UNITS, torch.float32),
    (24, GRID_OF_UNITS * 256, torch.float32),
]


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    options: dict[str, Any]
    compiled: Any


class Code(NamedTuple):
    """What one thread runs. `loads` and `stores` are the loops' widest, in bits. `spills` is in bytes."""

    in_loops: int
    elsewhere: int
    loads: int
    stores: int
    registers: int
    spills: int


def compile_launches(call: Callable[[], object], capability: int = 90) -> list[Launch]:
    """Compile each kernel that `call` launches, as Triton specialises it for those arguments. None runs."""
    target, launches = GPUTarget("cuda", capability, 32), []
    backend = triton.compiler.make_backend(target)

    def run(kernel: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **named: Any) -> None:
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, named, *bind(*args, **named))
        compiled = triton.compile(triton.compiler.ASTSource(kernel, *source), target, vars(options))
        launches.append(Launch(kernel.fn.__name__, grid, named, compiled))

    with mock.patch.object(JITFunction, "run", run):
        call()
    return launches


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, path], text=True)


def _bits(instruction: str, opcode: str) -> int:
    """The width of a load or store of global memory, and 0 for any other instruction."""
    if not (found := re.search(rf"\b{opcode}(\.\S+)", instruction)):
        return 0
    size = re.search(r"\.[US]?(8|16|64|128)\b", found[1])
    return int(size[1]) if size else 32


def read(launch: Launch) -> Code:
    cubin = launch.compiled.asm["cubin"]
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _dump(cubin, "-sass"))
    code = {int(at, 16): text for at, text in lines if not text.startswith("NOP")}
    jumps = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), at) for at, text in code.items()]
    spans = [range(int(found[1], 16), at + 1) for found, at in jumps if found]
    loops = [span for span in spans if any(_bits(code.get(at, ""), "LDG") for at in span)]
    innermost = [x for x in loops if not any(y != x and y[0] in x and y[-1] in x for y in loops)]
    hot = [text for at, text in code.items() if any(at in loop for loop in innermost)]
    usage = dict(re.findall(r"(REG|STACK):(\d+)", _dump(cubin, "-res-usage")))
    widest = (max(_bits(text, opcode) for text in hot) for opcode in ("LDG", "STG"))
    return Code(len(hot), len(code) - len(hot), *widest, int(usage["REG"]), int(usage["STACK"]))


def step(rows: int, nvec: tuple[int, ...], dtype: torch.dtype) -> None:
    logits = torch.empty(rows, sum(nvec), dtype=dtype)
    given = Operands(logits, torch.empty_like(logits, dtype=torch.bool), 1, nvec)
    action = torch.empty(rows, len(nvec), dtype=torch.int64)
    log_prob, entropy, stats = cuda.forward(given, action)
    cuda.backward(given, action, stats, log_prob, entropy)
    cuda.sample(given, torch.empty(1, *action.shape, dtype=torch.float64))


def scan(size: tuple[int, ...], axis: int, is_gae: bool, dtype: torch.dtype = torch.float32) -> None:
    x, flags, setting = torch.empty(size, dtype=dtype), torch.empty(size, dtype=torch.bool), torch.tensor(0.9)
    plain = x, None, None, None, flags, None, None, x, None
    cuda.scan((x, x, x, flags, flags, flags, flags, setting, setting) if is_gae else plain, axis)


def describe_scan(launch: Launch) -> list[object]:
    code, threads = read(launch), 32 * launch.compiled.metadata.num_warps
    slots = launch.options["STEPS"] * launch.options["LANES"] / threads
    counts = (f"{count / slots:.0f}" for count in (code.in_loops, code.in_loops + code.elsewhere))
    grid = f"{prod(launch.grid)} x {threads}"
    return [*counts, "-", f"{code.loads} / {code.stores}", code.registers, code.spills, grid]


def describe(launch: Launch, nvec: tuple[int, ...]) -> list[object]:
    code, threads = read(launch), 32 * launch.compiled.metadata.num_warps
    rows, heads, cols = (launch.options.get(name, 1) for name in ("ROWS", "HEADS", "COLS"))
    slots = rows * heads * cols / threads  # of one tile, for one thread
    groups = [nvec[first : first + heads] for first in range(0, len(nvec), heads)]
    tiles = sum(triton.cdiv(max(group), cols) for group in groups)
    # Programs that split a head each run the code around the loop.
    repeats = len(groups) * prod(launch.grid[2:])
    return [
        f"{code.in_loops / slots:.0f}",
        f"{(code.in_loops + code.elsewhere * repeats / tiles) / slots:.0f}",
        f"{sum(nvec) / (tiles * heads * cols):.0%}",
        f"{code.loads} / {code.stores or '-'}",
        code.registers,
        code.spills,
        f"{prod(launch.grid)} x {threads}",
    ]


def main() -> None:
    print(f"Triton {triton.__version__}, sm_90\n")
    names = ["logits", "kernel", "loops", "all", "used", "load / store", "registers", "spills", "grid"]
    table: list[list[object]] = [[*names], ["---"] * len(names)]
    for rows, nvec, dtype in CASES:
        case = f"[{rows}, {sum(nvec)}]" + f", {len(nvec)} heads" * (len(nvec) > 1)
        case += ", bfloat16" * (dtype == torch.bfloat16)
        for launch in compile_launches(lambda: step(rows, nvec, dtype)):  # noqa: B023
            table.append([case, launch.name, *describe(launch, nvec)])
    for size in (16, 128, 1), (1000, 50, 1):
        (launch,) = compile_launches(lambda: scan(size, 1, True))  # noqa: B023
        table.append([f"GAE of {list(size)}", launch.name, *describe_scan(launch)])
    for line in table:
        print("|", " | ".join(map(str, line)), "|")


if __name__ == "__main__":
    main()
