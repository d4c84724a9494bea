"""One call of a wrapped loss: its aligned batch, and the record of what its networks gave."""

import threading
from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.compiler import is_compiling

from ... import values
from ..._tensors import any_agent, label, spread
from ...rows import quiet
from ...shapes import Shape
from .aligned import AlignedBatch, rows_of
from .junk import GuardGradient, is_sound, without_junk, written
from .layout import conform
from .picked import agents_in, is_part, narrowed


class Met(NamedTuple):
    """A mask or a network's output: its shape after the batch dims, and the axes that it was given."""

    rest: Shape
    agents: Shape
    event: Shape


class Record:
    """What turns up while a loss runs. Tensors have one value for each row of `S`."""

    def __init__(self) -> None:
        self.met: dict[NestedKey, Met] = {}
        self.checked_actions: list[NestedKey] = []
        self.doubts: list[Tensor] = []  # True for bad values that could not be checked
        self.value: Tensor | None = None  # the last output of a value network
        self.value_is_team_wide = False
        self.target: Tensor | None = None  # what the loss's own estimator gave
        self.entropy: Tensor | TensorDictBase | None = None
        self.log_ratio: Tensor | None = None
        self.log_behaviour_ratio: Tensor | None = None  # with any further importance weight
        self.kl_approx: Tensor | None = None
        self.critic_inputs: tuple[Tensor, Tensor, Tensor | None] | None = None  # target, value and old value
        self.critic_terms: Tensor | None = None
        self.ran_inner_forward = (
            False  # a subclass called the `forward` below it, which mended its own metrics
        )


class Call:
    """What the views of a loss's networks need to know.

    Attributes:
        is_stock: the method that runs is TorchRL's own.
        finite_logits: the loss multiplies `probs` by `logits`, so masked slots must not hold `-inf`.
        checks_actions: a stored action that is out of range or forbidden is an error.
        whole: the call on the whole batch, if this one is on other rows.
    """

    def __init__(
        self,
        batch: AlignedBatch,
        is_stock: bool = True,
        finite_logits: bool = False,
        checks_actions: bool = True,
    ) -> None:
        self.batch, self.layout, self.record = batch, batch.layout, Record()
        self.is_stock, self.finite_logits, self.checks_actions = is_stock, finite_logits, checks_actions
        self.whole: Call | None = None

    def on(self, data: TensorDictBase) -> "Call | None":
        """This call, for the rows that a user's method gives to a network. None if their axes are unknown."""
        if self.is_stock or data is self.batch.inputs:
            return self
        if data.batch_size == self.layout.batch and is_part(data, self.batch):
            return self
        whole = self.whole or self
        if (agents := agents_in(data, whole.batch)) is None:
            return None
        part = Call(narrowed(whole.batch, data, agents), False, self.finite_logits, self.checks_actions)
        part.record, part.whole = self.record, whole
        return part

    def run(self, network: Callable[[TensorDictBase], Any], data: TensorDictBase) -> Any:
        """`network(data)`. If the excluded rows make it fail, it runs again with a valid row in each."""
        batch = self.batch
        if batch.valid is None or batch.cleaning.replace or data.batch_size != self.layout.batch:
            return network(data)
        if not values.is_free_to_read(batch.valid):  # a failure then surfaces as it is
            return network(data)

        def attempt(inputs: TensorDictBase) -> tuple[Any, bool]:
            before, out = inputs.copy(), network(inputs)
            return out, is_sound(before, out if isinstance(out, TensorDictBase) else inputs)

        given, first = data.copy(), None
        with suppress(IndexError, RuntimeError, ValueError):  # a fault that is not the padding's comes again
            first, is_done = attempt(data)
            if is_done:
                return first
        masks = {key: batch.entries[key] for key in batch.masks}
        everything = batch.cleaning._replace(replace=True, reads=None)
        clean = given.update(without_junk(given, masks, batch.valid, everything)[0])
        before = clean.copy()
        second, is_done = attempt(clean)
        if first is not None and not is_done:
            return first
        data.update(written(before, clean))
        return data if second is clean else second

    def conform(
        self, key: NestedKey, tensor: Tensor, batch: Shape, agents: Shape, event: Shape, share: bool = True
    ) -> Tensor:
        """`layout.conform` for a tensor that turns up while the networks run."""
        self.record.met[key] = Met(tuple(tensor.shape[len(batch) :]), agents, event)
        return conform(key, tensor, batch, agents, event, share)

    def guarded(self, output: Tensor, batch: Shape) -> Tensor:
        """A network's `output [*S, ...]`, safe from the NaN that a user's maths may make in excluded rows."""
        if self.is_stock or not output.requires_grad:
            return output
        valid, whole = self.batch.intact_in(batch), (self.whole or self).batch
        if valid is None and whole.intact is not None and prod(batch) == prod(whole.layout.batch):
            # A copy that lost the masks. A wrong guess costs nothing, as finite gradients are never changed.
            valid = any_agent(whole.intact, whole.layout.batch).reshape(batch)
        valid = rows_of(valid, output, batch)
        return output if valid is None else GuardGradient.apply(output, spread(valid, output))

    def filled_rows(self, batch: Shape) -> Tensor | None:
        """`[*S]`: where False, a policy's parameters are made up. A user's method may read the real ones."""
        if not self.is_stock or batch != self.layout.batch:
            return None
        return self.batch.intact if self.batch.on_turn is None else self.batch.on_turn

    def action_mask(self, key: NestedKey, mask: Tensor, batch: Shape, agents: Shape, n: int) -> Tensor:
        """Return an action mask as bool `[*batch, *agents, n]`. Excluded rows may hold anything."""
        mask, intact = self.conform(key, mask, batch, agents, (n,)), self.batch.intact_in(batch)
        if intact is not None and mask.dtype != torch.bool:
            mask = torch.where(spread(intact, mask), mask, mask != 0)
        mask, odd = values.read_mask(mask, label(key))
        if odd is not None:
            self.record.doubts.append(odd)
        return mask


class Scope(threading.local):
    """Where the views of a loss's networks find this thread's call. Between calls they do nothing."""

    def __init__(self) -> None:
        self.call: Call | None = None
        self.stock_calls = 0  # how often TorchRL's own `forward` was entered

    def __reduce__(self) -> Any:
        return Scope, ()


# The call of whichever loss runs in this thread. `valid_mean` is not told the loss.
running = Scope()


def within(
    scope: Scope, call: Call | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run `function` with `call` as the running one."""
    token = None if is_compiling() else quiet.set(True)
    outer, before = scope.call, running.call
    scope.call = running.call = call
    try:
        return function(*args, **kwargs)
    finally:
        scope.call, running.call = outer, before
        if token is not None:
            quiet.reset(token)
