"""Finds operations that broadcast a batch axis against itself, in any loss.

The loss is run again with one batch axis resized to a prime that occurs nowhere else. A shape in which that
size turns up twice can then only be an outer product.
"""

import traceback
from collections.abc import Iterator
from itertools import combinations, count
from math import prod
from pathlib import Path
from typing import Any

import tensordict
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .contents import tensors
from .report import Finding
from .sandbox import attempt, describe

# These broadcast their inputs and then reduce, so their result does not show it.
_REDUCING = ("_loss", "broadcast_tensors", "cosine_similarity", "cross_entropy", "with_logits", "kl_div")
_LIBRARIES = tuple(
    Path(file).parent.as_posix() + "/" for file in (torch.__file__, tensordict.__file__, __file__)
)


class _Watcher(TorchFunctionMode):
    def __init__(self, sizes: dict[int, int], twin: int | None) -> None:
        """`sizes` maps marked sizes to real ones. `twin` is the size of another, equal batch axis."""
        super().__init__()
        self.sizes, self.twin = sizes, twin
        self.found: dict[str, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        inputs = [x for _, x in tensors([*args, *(kwargs or {}).values()])]
        # Comparing two ranges of integers is how a causal or padding mask is made.
        if len(inputs) < 2 or not any(x.is_floating_point() for x in inputs):
            return func(*args, **(kwargs or {}))
        shapes = [tuple(x.shape) for x in inputs]
        try:
            out = func(*args, **(kwargs or {}))
        except RuntimeError as error:
            for a, b in combinations(shapes, 2) if "must match the size" in str(error) else ():
                if any(
                    {x, y} - set(self.sizes) == {self.twin} and x != y
                    for x, y in zip(a[::-1], b[::-1], strict=False)
                ):
                    self._note(name, [a, b], "only because two batch axes have the same size")
            raise
        result = tuple(out.shape) if isinstance(out, Tensor) else None
        joint = _broadcast(shapes)
        if name == "__getitem__" and result is not None:
            joint = result
        if (
            joint
            and (joint == result or name.endswith(_REDUCING))
            and self._marks(joint) > max(1, *map(self._marks, shapes))
        ):
            self._note(name, shapes, f"into {self._real(joint)}")
        return out

    def _marks(self, shape: tuple[int, ...]) -> int:
        return max(shape.count(size) for size in self.sizes)

    def _real(self, shape: tuple[int, ...]) -> list[int]:
        return [self.sizes.get(size, size) for size in shape]

    def _note(self, name: str, shapes: list[tuple[int, ...]], outcome: str) -> None:
        frame = next(
            f
            for f in traceback.extract_stack()[::-1]
            if not Path(f.filename).as_posix().startswith(_LIBRARIES)
        )
        operands = " and ".join(str(self._real(shape)) for shape in shapes)
        text = f"{name.strip('_')} broadcasts {operands} {outcome}" + (
            f", in `{frame.line}`." if frame.line else "."
        )
        self.found.setdefault(f"{frame.filename}:{frame.lineno}", text)


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        return None


def findings(batch: TensorDictBase, loss: Any, runs: bool) -> Iterator[Finding]:
    """`runs`: the loss runs on `batch` as it is."""
    weights = loss.state_dict().values() if isinstance(loss, nn.Module) else ()
    taken = {
        size for x in (*weights, *dict(tensors(batch)).values()) if isinstance(x, Tensor) for size in x.shape
    }
    primes = (n for n in count(11, 2) if all(n % d for d in range(3, n, 2)))
    prime = next(n for n in primes if all(size % n for size in taken if size))
    shape, found = tuple(batch.batch_size), dict[str, str]()
    for axis in [axis for axis, size in enumerate(shape) if size > 1] or range(len(shape))[:1]:
        others = prod(shape) // shape[axis]
        watcher = _Watcher(
            {prime: shape[axis], prime * others: prod(shape)},
            shape[axis] if shape.count(shape[axis]) > 1 else None,
        )
        resized = batch[(*[slice(None)] * axis, torch.arange(prime) % shape[axis])]
        error = attempt(loss, resized, watcher)
        found |= watcher.found
        if isinstance(error, Exception) and runs and not watcher.found:
            text = f"It does not run with {prime} rows along axis {axis}: {describe(error)}"
            yield Finding(
                "broadcast",
                "loss",
                text,
                "That axis was not fully searched for broadcasts.",
                "None needed.",
                False,
            )
    for place, text in found.items():
        effect = "Each row meets every other row's values, so the gradient no longer tells them apart."
        yield Finding(
            "broadcast",
            place,
            text,
            effect,
            "Give both operands the same axes there, with squeeze or unsqueeze.",
        )
