"""Finds operations that broadcast a batch axis against itself, in any loss.

An operation is a suspect if it makes a square out of operands that have none. The loss is then run again with
one batch axis at a size that occurs nowhere else. A square that grew with it is an outer product over rows;
one that is gone was a coincidence of equal sizes.
"""

import traceback
from collections.abc import Iterator, Mapping
from itertools import combinations, count
from pathlib import Path
from typing import Any

import numpy as np
import tensordict
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..shapes import Shape
from .report import Finding
from .sandbox import attempt, describe, tensors

# These broadcast their inputs and then reduce, so their result does not show it.
_REDUCING = ("_loss", "broadcast_tensors", "cosine_similarity", "cross_entropy", "with_logits", "kl_div")
_LIBRARIES = tuple(Path(path).parent for path in (torch.__file__, tensordict.__file__, __file__))


class _Watcher(TorchFunctionMode):
    """Notes, by file and line, each square's size and each pair of sizes that would not broadcast."""

    def __init__(self) -> None:
        super().__init__()
        self.squares: dict[str, tuple[set[int], str]] = {}
        self.clashes: dict[str, tuple[list[set[int]], str]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        inputs = [x for _, x in tensors([*args, *kwargs.values()])]
        shapes = [tuple(x.shape) for x in inputs]
        # Causal and padding masks are squares of integers on purpose.
        compares = name in ("eq", "ne") and len({len(shape) for shape in shapes}) > 1
        if len(inputs) < 2 or not (compares or any(x.is_floating_point() for x in inputs)):
            return func(*args, **kwargs)
        try:
            out = func(*args, **kwargs)
        except RuntimeError as error:
            if "must match the size" in str(error):
                pairs = [
                    {*pair}
                    for a, b in combinations(shapes, 2)
                    for pair in zip(a[::-1], b[::-1], strict=False)
                ]
                place, line = caller()
                self.clashes[place] = (
                    pairs,
                    f"{name} broadcasts one batch axis against another of equal size{line}",
                )
            raise
        result = tuple(out.shape) if isinstance(out, Tensor) else ()
        joint = result if name == "getitem" else _broadcast(shapes)
        if joint == result or name.endswith(_REDUCING):
            sizes = {n for n in joint if n > 1 and joint.count(n) > max(1, *(x.count(n) for x in shapes))}
            if sizes:
                place, line = caller()
                text = (
                    f"{name} broadcasts {' and '.join(str(list(x)) for x in shapes)} into {list(joint)}{line}"
                )
                self.squares.setdefault(place, (set(), text))[0].update(sizes)
        return out


def caller() -> tuple[str, str]:
    """The file and line of the innermost frame outside PyTorch, TensorDict and this folder, and its code."""
    stack = reversed(traceback.extract_stack())
    frame = next(frame for frame in stack if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES)))
    return f"{frame.filename}:{frame.lineno}", f", in `{frame.line}`." if frame.line else "."


def _broadcast(shapes: list[Shape]) -> Shape:
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        return ()


def _resize(data: Any, axis: int, rows: Tensor) -> Any:
    if isinstance(data, Mapping) and not isinstance(data, TensorDictBase):
        return {key: _resize(value, axis, rows) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return type(data)(_resize(value, axis, rows) for value in data)
    if isinstance(data, (Tensor, np.ndarray, TensorDictBase)) and data.ndim:
        return data[(*[slice(None)] * axis, rows.numpy() if isinstance(data, np.ndarray) else rows)]
    return data


def findings(batch: Any, shape: Shape, loss: Any) -> Iterator[Finding]:
    """`batch` is a TensorDict or a dict, whose entries start with `shape`."""
    weights = loss.state_dict().values() if isinstance(loss, nn.Module) else ()
    taken = {n for x in (*weights, *dict(tensors(batch)).values()) if isinstance(x, Tensor) for n in x.shape}
    primes = (n for n in count(23, 2) if all(n % d for d in range(3, n, 2)))
    prime = next(n for n in primes if all(size % n for size in taken if size))
    runs = not isinstance(attempt(loss, batch, given := _Watcher()), Exception)
    found: dict[str, str] = {}
    for axis in [axis for axis, size in enumerate(shape) if size > 1] or range(len(shape))[:1]:
        error = attempt(loss, _resize(batch, axis, torch.arange(prime) % shape[axis]), resized := _Watcher())
        for place, (sizes, text) in resized.squares.items():
            if place in given.squares and sizes - given.squares[place][0]:
                found[place] = given.squares[place][1]
            elif any(size % prime == 0 for size in sizes):  # the given batch is too small to show it
                found.setdefault(place, text)
        if shape.count(shape[axis]) > 1:
            found |= {
                at: text for at, (pairs, text) in resized.clashes.items() if {prime, shape[axis]} in pairs
            }
        if isinstance(error, Exception) and runs and not found:
            text = f"It does not run with {prime} rows along axis {axis}: {describe(error)}"
            effect = "That axis was not fully searched for broadcasts."
            yield Finding("broadcast", "loss", text, effect, "None needed.", failure=False)
    for place, text in found.items():
        effect = "Each row meets every other row's values, so the gradient no longer tells them apart."
        yield Finding(
            "broadcast", place, text, effect, "Give both operands the same axes, with squeeze or unsqueeze."
        )
