"""What every finding about shapes and actions starts from."""

from typing import Any, NamedTuple

from tensordict import NestedKey, TensorDictBase

from ..errors import ShapeError
from ..objectives import wrap
from ..objectives.probe import Probe, is_wrapped, unwrap
from .report import Finding
from .sandbox import copied, isolated


class Subject(NamedTuple):
    """One action group of a batch.

    Attributes:
        wrapped, plain: private copies of the loss, with and without `wrap`. None with no supported loss.
        is_wrapped: the user's loss is wrapped.
    """

    batch: TensorDictBase
    probe: Probe
    wrapped: Any = None
    plain: Any = None
    is_wrapped: bool = False


def of_loss(batch: TensorDictBase, loss: Any) -> Subject:
    wrapped = wrap(copied(loss))
    with isolated():
        probe = Probe(batch, wrapped, restart=is_wrapped(loss))
    return Subject(batch, probe, wrapped, unwrap(copied(loss)), is_wrapped(loss))


def of_action(batch: TensorDictBase, action: NestedKey) -> Subject:
    return Subject(batch, Probe(batch, None, action))


def refusal(error: ShapeError) -> Finding:
    effect = "A wrapped loss refuses this. Plain TorchRL raises far from the cause, or trains on a broadcast."
    return Finding(
        "shape", error.entry or "batch", " ".join(error.found.split()), effect, " ".join(error.fix.split())
    )
