"""`check`, which asks each kind of finding in turn."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from .._upstream import uncompiled
from ..nested import dense
from ..objectives import probe
from . import axes, broadcast, contents, padding, ratios, specs, turns
from .report import Finding, Report
from .sandbox import attempt, isolated
from .subject import Subject, of_action, of_loss


def check(
    batch: TensorDictBase | Mapping[str, Any], loss: Any = None, env: Any = None, *, on_policy: bool = True
) -> Report:
    """Look for everything in a freshly collected batch that would spoil training. Nothing is changed.

    Args:
        batch: a TensorDict, or nested dicts of tensors or arrays.
        loss: wrapped or not. Any other module or function of the batch is searched for broadcasts.
        env: its specs are compared with the actions, the masks and the policy's head.
        on_policy: the loss's policy collected the batch, and must reproduce the stored log-probs.
    """
    if not isinstance(batch, (TensorDictBase, Mapping)):
        raise TypeError(f"batch must be a TensorDict or a dict, but is a {type(batch).__name__}.")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a module or a function of the batch, but is a {type(loss).__name__}.")
    loss = uncompiled(loss)
    is_supported = probe.is_supported(loss)
    with isolated(), torch.compiler.set_stance("force_eager"):
        table: Any = batch
        if not isinstance(batch, TensorDictBase) or not batch.ndim:
            uneven = tuple(contents.leading_dims(batch))
            if uneven and is_supported and not isinstance(attempt(loss, batch), Exception):
                table = table.unsqueeze(0)  # one step
            elif uneven:
                return Report((*uneven, *contents.non_finite(batch, None)), ())
            else:
                rows = {key: tensor for key, tensor in contents.tensors(batch) if tensor.ndim}
                table = TensorDict(rows, next(iter(rows.values())).shape[:1] if rows else [0])
        if 0 in table.batch_size:
            raise ValueError(f"The batch has size {list(table.batch_size)}, so there is nothing to check.")

        given, table = table, dense(table).detach().clone()
        subjects = [of_loss(table, loss)] if is_supported else _action_groups(table, env)
        found = list(contents.attached(given, subjects[0])) if is_supported else []
        found += contents.non_finite(table, subjects[0].probe.valid if len(subjects) == 1 else None)
        # TorchRL's shapes say nothing about a plain dict that no TorchRL loss reads.
        is_torchrl = is_supported or isinstance(batch, TensorDictBase)
        for subject in subjects:
            found += _about(subject, env, on_policy, is_torchrl)
        if loss is not None:
            given = table if is_torchrl else batch
            found += broadcast.findings(given, tuple(table.batch_size), loss)
            found += padding.findings(table, loss) if is_torchrl else ()
            if not any(x.failure for x in found) and isinstance(result := attempt(loss, given), Exception):
                found.append(axes.cannot_run(result))
    shapes = [row for subject in subjects for row in axes.table(subject) if is_torchrl]
    return Report(tuple(dict.fromkeys(found)), tuple(shapes))


def _action_groups(batch: TensorDictBase, env: Any) -> list[Subject]:
    named = [] if env is None else env.action_keys
    keys = [key for key, _ in contents.tensors(batch) if key in named or "action" in (key, key[-1])]
    return [of_action(batch, key) for key in keys if key[0] != "next"]


def _about(subject: Subject, env: Any, on_policy: bool, with_axes: bool) -> Iterator[Finding]:
    actions = list(contents.actions(subject, {} if env is None else specs.widths(env)))
    if with_axes:
        yield from axes.findings(subject, any(finding.kind == "action" for finding in actions))
    yield from actions
    yield from contents.dead_ends(subject)
    yield from turns.findings(subject)
    if on_policy:
        yield from ratios.findings(subject)
    if env is not None:
        yield from specs.findings(subject, env)
