"""A look at the masks of an environment before its first reset, taken on a copy.

Specs are read first, and only a reset shows the shape of a mask in `info` or from `action_masks()`. To reset
the environment itself would use up one of its episodes.
"""

import io
import pickle
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, GymLikeEnv

from ..shapes import Shape
from .forms import shape_of
from .sources import Moment, find_source, keep_info
from .targets import Target

_SEEN = "_shapes_of_masks"  # on the environment, since TorchRL clones and replans its transforms often


def first_shapes(base: EnvBase, targets: list[Target]) -> list[Shape | None]:
    """The shape of each target's mask after a reset, or None where that cannot be found out."""
    if not targets or not (isinstance(base, GymLikeEnv) or hasattr(base, "action_masks")):
        return [None] * len(targets)
    seen = vars(base).setdefault(_SEEN, {})
    if new := [x for x in targets if (x.name, x.space.key) not in seen]:
        seen.update({(x.name, x.space.key): None for x in new})
        # Whatever fails here is no fault of the environment's, or fails again at its own first reset.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with _copy_of(base) as spare:
                keep_info(spare)
                data = spare.reset()
                now = Moment(spare, data.empty(), data, None, is_step=False)
                for target in new:
                    with suppress(Exception):
                        mask = find_source(target, now, target.mask_key)(target, now)[1]
                        seen[target.name, target.space.key] = shape_of(mask)
    return [seen[x.name, x.space.key] for x in targets]


@contextmanager
def _copy_of(base: EnvBase) -> Iterator[EnvBase]:
    """A copy, whose draws from the random generators that it still shares are undone afterwards."""
    writer = _Writer(file := io.BytesIO())
    writer.dump(base)
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(None if torch.cuda.is_initialized() else []))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for names in {id(x): x for code in writer.shared for x in _namespaces(code)}.values():
            for value in list(names.values()):
                _undo_draws(value, undo)
        spare = _Reader(io.BytesIO(file.getvalue()), writer.shared).load()
        for env in spare.modules():
            if isinstance(env, EnvBase):  # to close it might end a window or simulator of the original
                undo.callback(setattr, env, "is_closed", True)
        yield spare


def _namespaces(code: object) -> list[Mapping[str, object]]:
    if isinstance(code, FunctionType):
        return [code.__globals__]
    classes = code.__mro__ if isinstance(code, type) else ()
    return [getattr(x, "__dict__", {}) for cls in classes for x in (cls, sys.modules.get(cls.__module__))]


def _undo_draws(value: object, undo: ExitStack) -> None:
    if type(value) is np.random.Generator:
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif type(value) is np.random.RandomState or type(value) is torch.Generator:
        undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]


class _Writer(pickle.Pickler):
    """Shares code, but copies what a closure holds. `deepcopy` would leave that to both environments."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, type | ModuleType | CodeType) or (
            type(value) is FunctionType and not value.__closure__
        ):
            self.shared.append(value)
            return len(self.shared) - 1
        return None

    def reducer_override(self, value: object) -> Any:
        if type(value) is FunctionType:
            scope = FunctionType((lambda: None).__code__, value.__globals__)  # shared, as it has no closure
            defaults = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
            return _function, (value.__code__, scope, value.__closure__), (vars(value), defaults)
        if type(value) is CellType:
            return CellType, (), (value.cell_contents,), None, None, _fill
        finaliser = getattr(type(value), "__del__", None)
        is_remote = type(value).__module__.startswith("multiprocessing")
        if is_remote or finaliser not in (None, getattr(EnvBase, "__del__", None)):
            raise pickle.PicklingError("It owns something outside Python, which a copy would share.")
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: list[object]) -> None:
        super().__init__(file)
        self.shared = shared

    def persistent_load(self, at: int) -> object:
        return self.shared[at]


def _function(code: CodeType, scope: FunctionType, cells: tuple[CellType, ...]) -> FunctionType:
    return FunctionType(code, scope.__globals__, closure=cells)


def _fill(cell: CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents
