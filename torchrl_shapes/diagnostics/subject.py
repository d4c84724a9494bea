"""A batch as a wrapped loss would read it. Every finding about shapes and actions starts from here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

from ..errors import ShapeError
from ..objectives import excluded, wrap
from ..objectives.call import Call
from ..objectives.heads import Head, join, picks_action, run_step, steps
from ..objectives.layout import Layout, loss_mask_keys
from ..objectives.recurrent import with_starts
from ..objectives.replay import distribution
from ..objectives.subclass import Wrapped
from ..objectives.table import STEP, needs_of
from ..shapes import Shape, solid
from .report import Finding
from .sandbox import copied, isolated


def refusal(error: ShapeError) -> Finding:
    """The finding for an error of the shape logic, whose first sentence says what and whose rest says how."""
    found, _, fix = " ".join(str(error).split()).partition(". ")
    effect = "A wrapped loss refuses this. Plain TorchRL raises far from the cause, or trains on a broadcast."
    # The entry is what stands before the first shape in the message.
    entry = re.search(r"(\([^()]*\)|\w+) \[\d", found)
    return Finding("shape", entry[1] if entry else "batch", found + ".", effect, fix)


class Subject:
    """One action group of a batch, with private copies of the loss.

    Attributes:
        wrapped, plain: the loss with and without `wrap`; None if there is no supported loss.
        sound: the batch without the entries that no reshaping can mend.
        call: the aligned batch, or None if even its rows cannot be told.
        dist: the policy's distribution on it, if that could be built.
        outputs: what the networks write before an action is picked.
        refusals: everything that the shape logic refused.
    """

    def __init__(self, batch: TensorDictBase, loss: Any = None, action: NestedKey = "action") -> None:
        self.batch, self.sound, self.outputs = batch, batch.copy(), batch.empty()
        self.is_wrapped = isinstance(loss, Wrapped)
        self.wrapped: Any = None if loss is None else wrap(copied(loss))
        self.plain: Any = None if loss is None else copied(loss)
        if self.is_wrapped:
            self.plain.__class__ = loss._plain_class
            with suppress(ShapeError):  # shuffled steps have a finding of their own
                self.sound = with_starts(self.wrapped, self.sound)
        self.refusals: list[Finding] = []
        self.call: Call | None = None
        self.dist: Any = None
        self.heads: list[Head] = []
        with self._noting_refusals():
            self.layout = self._layout(action)
            self.heads = self.layout.heads
            for entry in self.layout.entries:
                with self._noting_refusals():
                    self.sound.pop(entry.key)
                    self.layout.align(entry)
                    self.sound.set(entry.key, entry.tensor)
            self.layout.entries = [entry for entry in self.layout.entries if entry.key in self.sound]
            self.call = Call(self.sound, self.layout, getattr(self.wrapped, "tensor_keys", None))
            self.call.checks_actions = False
        if self.call is not None and all(head.key in self.sound for head in self.layout.heads):
            self._meet_networks(self.call)

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except ShapeError as error:
            if refusal(error) not in self.refusals:
                self.refusals.append(refusal(error))

    def _layout(self, action: NestedKey) -> Layout:
        loss, batch = self.wrapped, self.batch
        if loss is not None:
            needs = needs_of(type(loss))
            assert needs is not None
            if needs.columns and loss.tensor_keys.advantage not in batch:  # its estimator reads these
                needs = needs._replace(next_columns=tuple(STEP))
            return Layout.of_loss(loss, needs, batch, loss_mask_keys(loss, batch))

        # With no loss to ask, entries go by TorchRL's default names.
        def sibling(name: str) -> NestedKey:
            return name if isinstance(action, str) else (*action[:-1], name)

        tensor, mask, kind = batch[action], batch.get(sibling("action_mask"), None), "other"
        if isinstance(mask, Tensor) and mask.shape[-1] > 1 and solid(tensor.shape) == solid(mask.shape):
            kind = "one-hot"
        elif isinstance(mask, Tensor) and solid(tensor.shape) == solid(mask.shape[:-1]):
            kind = "index"
        others: list[tuple[NestedKey, str, Shape]] = [(excluded.PADDING, "mask", ())]
        if not isinstance(action, str):  # PettingZoo marks the players on turn like this
            others.append((sibling("mask"), "mask", ()))
        others += [(sibling(name), "column", (1,)) for name in ("advantage", "value_target", "state_value")]
        others += [(join("next", sibling(name)), role, (1,)) for name, role in STEP.items()]
        return Layout(
            batch, [Head(action, sibling("action_log_prob"), kind, sibling("action_mask"))], False, others
        )

    def _meet_networks(self, call: Call) -> None:
        """Run each network alone, so that one's fault does not hide another's."""
        loss = self.wrapped
        if loss is None:
            head, (entry,) = self.layout.heads[0], self.layout.actions.values()
            if head.kind != "other":
                with self._noting_refusals():
                    mask = self.batch[head.mask]
                    call.action_mask(head.mask, mask, self.layout.batch, entry.agents, mask.shape[-1])
            return
        for name, gives, _ in loss._needs.networks:
            network = getattr(loss, name)
            if not isinstance(network, torch.nn.Module):
                continue
            with running(), self._noting_refusals(), _ignoring_other_errors():
                if gives != "v":
                    self.outputs = _before_picking(network, call.inputs.copy())
                if gives == "policy":
                    self.dist = distribution(call, network)
                else:
                    loss._within(call, network, call.data.copy())

    def stored_mask(self, head: Head) -> Tensor | None:
        mask = None if head.mask is None else self.batch.get(head.mask, None)
        return mask if isinstance(mask, Tensor) else None

    def parameter_keys(self) -> dict[str, NestedKey]:
        """By name, the entries that a single-headed policy builds its distribution from, or the Q-values."""
        if self.wrapped is None or self.layout.composite:
            return {}
        if self.wrapped._needs.networks[0][1] == "q":
            return {"logits": self.wrapped.tensor_keys.action_value}
        last = steps(self.wrapped.actor_network)[-1]
        if not isinstance(last, ProbabilisticTensorDictModule):
            return {}
        return {
            name if isinstance(name, str) else name[-1]: key
            for name, key in zip(last.dist_keys, last.in_keys, strict=True)
        }


@contextmanager
def running(seed: int = 0, recurrent: bool = True) -> Iterator[None]:
    """The modes in which a loss runs its networks."""
    mode = ExplorationType.DETERMINISTIC
    with isolated(seed), torch.no_grad(), set_recurrent_mode(recurrent), set_exploration_type(mode):
        yield


@contextmanager
def _ignoring_other_errors() -> Iterator[None]:
    """The run of the whole loss meets them again, and reports them."""
    try:
        yield
    except ShapeError:
        raise
    except Exception:
        return


def _before_picking(network: Any, data: TensorDictBase) -> TensorDictBase:
    for module in steps(network):
        if picks_action(module):
            break
        data = run_step(module, data)
    return data
