"""Gives the stored entries to a network that a user's loss reaches past its proxies.

The spec may not name it, or the loss may call it from a list, a closure or `vmap`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import FunctionType

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torch.compiler import is_compiling
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from ..._private import submodules
from ..._tensors import label, parts
from ..._versions import attributes
from ...errors import ShapeError
from ..batch.align import Batch, as_stored
from ..batch.networks import plain
from .context import is_under_checkpoint, running

_READING_ALIGNED = (LossModule, TensorDictSequential, ValueEstimatorBase)


def stored_inputs(loss: LossModule, batch: Batch) -> AbstractContextManager[object]:
    """A context in which each network of `loss` reads what we aligned as it was stored."""
    if not batch.changes:
        return nullcontext()
    names = [parts(change.key)[-1] for change in batch.changes]
    found = [x for network in _held(loss) for x in submodules(network) if isinstance(x, TensorDictModuleBase)]
    found = [x for x in found if not isinstance(x, _READING_ALIGNED)]
    readers = [x for x in found if any([parts(key)[-1] in names for key in getattr(x, "in_keys", ())])]
    return _hooked(readers, batch) if readers else nullcontext()


def _held(loss: LossModule) -> list[nn.Module]:
    """The modules that `loss` holds, also in closures. A copy's `vmap` runs the original's network."""
    own = attributes(loss)
    found: list[object] = [x for name, x in loss.named_children() if name not in own] + list(own.values())
    if is_compiling():  # hooks break the graph, and a proxy does without them
        return [x for x in found if isinstance(x, nn.Module) and plain(x) is x]
    for function in found:
        for cell in (function.__closure__ or ()) if isinstance(function, FunctionType) else ():
            with suppress(ValueError):  # the cell is empty
                if not any(cell.cell_contents is x for x in found):
                    found.append(cell.cell_contents)
    return [plain(x) for x in found if isinstance(x, nn.Module)]


@contextmanager
def _hooked(readers: list[TensorDictModuleBase], batch: Batch) -> Iterator[None]:
    swapped: list[tuple[TensorDictBase, dict[NestedKey, tuple[Tensor, Tensor]]]] = []

    def is_ours(args: tuple[object, ...]) -> bool:  # another thread may be running the network too
        is_running = running.batch is not None and (running.batch.whole or running.batch) is batch
        return is_running and bool(args) and isinstance(args[0], TensorDictBase)

    def swap(module: TensorDictModuleBase, args: tuple[TensorDictBase, ...]) -> None:
        if not is_ours(args):
            return
        data, stored = args[0], as_stored(batch, args[0], module.in_keys)
        swapped.append((data, {key: (data.get(key), tensor) for key, tensor in stored.items()}))
        if stored and is_under_checkpoint():
            name = label(next(iter(stored)))
            raise ShapeError(
                f"A {type(module).__name__} reads {name} under checkpoint. The loss has that entry in "
                "another shape than was stored, and the network would get that shape during backward.",
                fix="Name the network in the LossSpec, and call it through its attribute of the loss.",
                entry=name,
            )
        data.update(stored)

    def swap_back(module: TensorDictModuleBase, args: tuple[TensorDictBase, ...], _: object) -> None:
        if is_ours(args):
            data, pairs = swapped.pop()
            data.update({key: ours for key, (ours, stored) in pairs.items() if data.get(key, None) is stored})

    with ExitStack() as hooks:
        for module in dict.fromkeys(readers):
            hooks.enter_context(module.register_forward_pre_hook(swap, prepend=True))
            hooks.enter_context(module.register_forward_hook(swap_back, always_call=True))
        yield
