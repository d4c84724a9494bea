"""Finds operations that broadcast an axis of rows, agents or tokens against itself, in any loss.

An operation is a suspect if it makes a square out of operands that have none. The loss is then run again with
one axis at a size that occurs nowhere else. A square that grew with it is an outer product over rows;
one that is gone was a coincidence of equal sizes.
"""

import traceback
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import combinations, count
from pathlib import Path
from typing import Any

import numpy as np
import tensordict
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchrl.objectives import LossModule

from ..shapes import Shape
from .inspection import is_wrapped, unwrap
from .report import Finding, Findings, Unexamined
from .sandbox import copied, describe, tensors, watch

# These broadcast their inputs and then reduce, so their result does not show it.
_REDUCING = ("_loss", "broadcast_tensors", "cosine_similarity", "cross_entropy", "with_logits", "kl_div")
_LIBRARIES = tuple(Path(path).parent for path in (torch.__file__, tensordict.__file__, __file__))
_OURS = "The line is right in the unwrapped loss: wrap gave one operand another shape, and not the other."
_NAME_IT = (
    "Name the other operand in the LossSpec too, so that both are aligned. Or squeeze the last axis of the "
    "one that it names: scalars and values come as [..., 1]."
)


class _Watcher(TorchFunctionMode):
    """Notes, by file and line, each square's size and each pair of sizes that would not broadcast."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.loss_class = type(loss)
        self.in_networks: set[str] = set()
        self.from_vectors: set[str] = set()  # no operand has a square of its own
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
                both = [zip(a[::-1], b[::-1], strict=False) for a, b in combinations(shapes, 2)]
                place, line = caller()
                text = f"{name} broadcasts one batch axis against another of equal size{line}"
                self.clashes[place] = [{*pair} for sizes in both for pair in sizes], text
            raise
        result = tuple(out.shape) if isinstance(out, Tensor) else ()
        joint = result if name == "getitem" else _broadcast(shapes)
        if joint == result or name.endswith(_REDUCING):
            sizes = {n for n in joint if n > 1 and joint.count(n) > max(1, *(x.count(n) for x in shapes))}
            if sizes:
                place, line = caller()
                operands = " and ".join(str(list(x)) for x in shapes)
                text = f"{name} broadcasts {operands} into {list(joint)}{line}"
                self.squares.setdefault(place, (set(), text))[0].update(sizes)
                if self._is_in_a_network():
                    self.in_networks.add(place)
                if all(joint.count(n) == 2 for n in sizes):
                    self.from_vectors.add(place)
        return out

    def _is_in_a_network(self) -> bool:
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "forward")
        module = next((x for frame in frames if isinstance(x := frame.f_locals.get("self"), nn.Module)), None)
        is_loss = isinstance(module, self.loss_class | LossModule) or "Loss" in type(module).__name__
        return module is not None and not is_loss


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


def _resize_inner(data: Any, ndim: int, size: int, rows: Tensor, only_groups: bool) -> Any:
    """Resize each entry's first axis of `size` after the batch dims, or only groups of so many agents."""
    is_table = isinstance(data, TensorDictBase)
    if isinstance(data, Tensor | np.ndarray | TensorDictBase) and size in data.shape[ndim:]:
        return _resize(data, data.shape.index(size, ndim), rows) if is_table or not only_groups else data
    if not is_table and not isinstance(data, Mapping):
        return data
    entries = {key: _resize_inner(value, ndim, size, rows, only_groups) for key, value in data.items()}
    return data.empty().update(entries) if is_table else entries


def findings(batch: Any, shape: Shape, loss: Any) -> list[Finding | Unexamined]:
    """`batch` is a TensorDict or a dict, whose entries start with `shape`."""
    found = list(_search(batch, shape, loss))
    if is_wrapped(loss) and any(isinstance(x, Finding) for x in found):
        plain = unwrap(copied(loss))
        if watch(plain, batch, nullcontext()) is None:
            theirs = [x.entry for x in _search(batch, shape, plain) if isinstance(x, Finding)]
            for at, x in enumerate(found):
                if isinstance(x, Finding) and x.entry not in theirs:
                    found[at] = replace(x, found=f"{x.found} {_OURS}", fix=_NAME_IT)
    return found


def _search(batch: Any, shape: Shape, loss: Any) -> Findings:
    weights = loss.state_dict().values() if isinstance(loss, nn.Module) else ()
    taken = {n for x in (*weights, *dict(tensors(batch)).values()) if isinstance(x, Tensor) for n in x.shape}
    primes = (n for n in count(23, 2) if all(n % d for d in range(3, n, 2)))
    prime = next(n for n in primes if all(size % n for size in taken if size))
    runs = watch(loss, batch, given := _Watcher(loss)) is None
    found: dict[str, str] = {}
    for axis in [axis for axis, size in enumerate(shape) if size > 1] or range(len(shape))[:1]:
        data = _resize(batch, axis, torch.arange(prime) % shape[axis])
        error = watch(loss, data, resized := _Watcher(loss))
        for place, (sizes, text) in resized.squares.items():
            if place in given.squares and sizes - given.squares[place][0]:
                found[place] = given.squares[place][1]
            elif any(size % prime == 0 for size in sizes):  # the given batch is too small to show it
                found.setdefault(place, text)
        if shape.count(shape[axis]) > 1:
            sizes = {prime, shape[axis]}
            found |= {at: text for at, (pairs, text) in resized.clashes.items() if sizes in pairs}
        if error is not None and runs and not found:
            yield Unexamined(
                f"Broadcasts along batch axis {axis}, since the loss does not run with {prime} rows there: "
                f"{describe(error)}"
            )
    for place, (sizes, text) in given.squares.items():
        for size in sorted(sizes) if place not in found else ():
            verdict = _is_over_inner_axis(batch, len(shape), loss, given, place, size, prime)
            if verdict:
                found[place] = text
            elif verdict is None:
                yield Unexamined(f"Whether agents or tokens are meant to meet in pairs at {place}: {text}")
    effect = "Each row, agent or token meets all the others' values, so the gradient cannot tell them apart."
    fix = "Give both operands the same axes, with squeeze or unsqueeze."
    yield from (Finding("broadcast", place, text, effect, fix) for place, text in found.items())


def _is_over_inner_axis(
    batch: Any, ndim: int, loss: Any, given: _Watcher, place: str, size: int, prime: int
) -> bool | None:
    """Whether the square at `place` is over an axis that follows the batch dims. None if unknown."""
    counts = [tensor.shape[ndim:].count(size) for _, tensor in tensors(batch)]
    if not any(counts):
        return False
    if place in given.in_networks:  # attention and graph layers compare all pairs on purpose
        return None
    groups = batch.values(True) if isinstance(batch, TensorDictBase) else ()
    has_agents = any(isinstance(x, TensorDictBase) and size in x.shape[ndim:] for x in groups)
    for only_groups in (True, False) if has_agents else (False,):
        data = _resize_inner(batch, ndim, size, torch.arange(prime) % size, only_groups)
        error = watch(loss, data, resized := _Watcher(loss))
        if (has_grown := prime in resized.squares.get(place, [()])[0]) or error is None:
            return has_grown
    # A network that is built for so many agents runs with no other number. No other axis has their size.
    return True if has_agents and max(counts) == 1 and place in given.from_vectors else None
