"""`check`, which asks each kind of finding in turn."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDict, TensorDictBase

from ..objectives.call import dense
from ..objectives.table import needs_of
from . import axes, broadcast, contents, ratios, specs
from .report import Finding, Report
from .sandbox import attempt, isolated
from .subject import Subject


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
    if not isinstance(batch, TensorDictBase) or not batch.ndim:
        entries, uneven = dict(contents.tensors(batch)), tuple(contents.leading_dims(batch))
        if uneven or (loss is None and env is None):
            return Report((*uneven, *contents.non_finite(batch, None)), ())
        rows = {key: tensor for key, tensor in entries.items() if tensor.ndim}
        batch = TensorDict(rows, next(iter(rows.values())).shape[:1] if rows else [0])
    if not batch.numel() or 0 in batch.batch_size:
        raise ValueError(f"The batch has size {list(batch.batch_size)}, so there is nothing to check.")
    with isolated():
        return _check(dense(batch).detach().clone(), loss, env, on_policy)


def _check(batch: TensorDictBase, loss: Any, env: Any, on_policy: bool) -> Report:
    is_supported = needs_of(type(loss)) is not None
    if is_supported:
        subjects = [Subject(batch, loss)]
    else:
        named = [] if env is None else env.action_keys
        keys = [
            key
            for key, _ in contents.tensors(batch)
            if key in named or key == "action" or key[-1] == "action"
        ]
        subjects = [Subject(batch, action=key) for key in keys if key[0] != "next"]
    lone = subjects[0].call if len(subjects) == 1 else None
    found: list[Finding] = list(contents.non_finite(batch, None if lone is None else lone.valid))
    for subject in subjects:
        own = list(contents.actions(subject, {} if env is None else specs.widths(env)))
        found += [*axes.findings(subject, any(x.kind == "action" for x in own)), *own]
        found += ratios.findings(subject) if on_policy else ()
        found += specs.findings(subject, env) if env is not None else ()
    if loss is not None:
        result = attempt(loss, batch)
        found += broadcast.findings(batch, loss, not isinstance(result, Exception))
        if isinstance(result, Exception) and not any(finding.failure for finding in found):
            found.append(axes.cannot_run(result))
    return Report(
        tuple(dict.fromkeys(found)), tuple(row for subject in subjects for row in axes.table(subject))
    )
