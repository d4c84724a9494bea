"""`check`, which asks each kind of finding in turn."""

from collections.abc import Iterable, Iterator, Mapping
from pickle import PicklingError
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from .._private import inner_loss, submodules
from .._tensors import dense, keep, label
from ..shapes import Shape
from ..transforms import base_env, holds_others
from ..values import always_checking
from . import axes, broadcast, contents, excluded, inspection, legality, play, ratios, results, specs, tokens
from .report import Finding, Findings, Report, Unexamined
from .sandbox import attempt, copied, describe, isolated
from .subject import Subject, actions_of, of_each_action, of_loss


def check(
    batch: TensorDictBase | Mapping[str, Any], loss: Any = None, env: Any = None, *, on_policy: bool = True
) -> Report:
    """Look for everything in a freshly collected batch that would spoil training. Nothing is changed.

    Args:
        batch: a TensorDict, or nested dicts of tensors or arrays.
        loss: wrapped or not. Any other module or function of the batch is searched for broadcasts.
        env: its specs are compared with the actions, the masks and the policy's head.
        on_policy: the loss's policy collected the batch, and must reproduce the stored log-probs. Its
            actions must look sampled.

    Returns:
        The faults, with their effects and fixes, and what could not be examined.

    Example:
        >>> import torch
        >>> from torchrl_shapes import check
        >>> batch = {"value": torch.zeros(8, 1), "target": torch.zeros(8)}
        >>> report = check(batch, lambda data: (data["value"] - data["target"]).square().mean())
        >>> report.findings[0].found[:41]
        'sub broadcasts [8, 1] and [8] into [8, 8]'
    """
    if not isinstance(batch, (TensorDictBase, Mapping)):
        raise TypeError(f"batch must be a TensorDict or a dict, but is a {type(batch).__name__}.")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a module or a function of the batch, but is a {type(loss).__name__}.")
    estimated = excluded.unweighted(loss := inner_loss(loss))
    loss, knows_policy, limits = _private_copy(loss, batch)
    is_supported = inspection.is_supported(loss)
    with isolated(), inspection.alone(), always_checking(), torch.compiler.set_stance("force_eager"):
        if inspection.scores_tokens(loss) and isinstance(batch, TensorDictBase):
            return _report([*limits, *tokens.findings(batch, loss, on_policy and knows_policy)], [])
        table: Any = batch
        if not isinstance(batch, TensorDictBase) or not batch.ndim:
            uneven = tuple(contents.leading_dims(batch))
            if uneven and is_supported and not isinstance(attempt(loss, batch), Exception):
                table = table.unsqueeze(0)  # one step
            elif uneven:
                rest = Unexamined("All else, since the entries do not form one batch.")
                return _report([*uneven, *contents.non_finite(batch, None), rest], [])
            else:
                rows = {key: tensor for key, tensor in contents.tensors(batch) if tensor.ndim}
                table = TensorDict(rows, next(iter(rows.values())).shape[:1] if rows else [0])
        if 0 in table.batch_size:
            raise ValueError(f"The batch has size {list(table.batch_size)}, so there is nothing to check.")

        # TorchRL's shapes say nothing about a plain dict that no TorchRL loss reads.
        is_torchrl = is_supported or isinstance(batch, TensorDictBase)
        given, table, known = table, dense(table).detach().clone(), actions_of(env)
        table, filled = excluded.marked(table, loss)
        subjects = [of_loss(table, loss, known)] if is_supported else list(of_each_action(table, env, known))
        found: list[Finding | Unexamined] = [*contents.attached(given, subjects[0])] if is_supported else []
        valid = subjects[0].probe.valid if len(subjects) == 1 else None
        found += contents.non_finite(_in_use(table, subjects), valid)
        found += [*filled, *estimated, *limits, *contents.n_step_targets(table)]
        for subject in subjects:
            found += _about(subject, env, on_policy, is_torchrl)
            found += ratios.findings(subject, on_policy) if knows_policy else ()
        if loss is not None:
            given = table if is_torchrl else batch
            found += broadcast.findings(given, tuple(table.batch_size), loss)
            found += excluded.plain_means(table, loss) if is_torchrl else ()
            # Any other fault may be why the loss fails, or may hide what it reads.
            unknown = Unexamined("Whether the loss and its gradients are finite. Mend the faults first.")
            found += [unknown] if _fails(found) else results.not_finite(loss, given)
            if knows_policy and not _fails(found, "shape", "broadcast", "loss", "non-finite"):
                of_table = loss if is_torchrl else lambda data: loss(results.like(batch, data))
                unread = [x for subject in subjects for x in results.unread_masks(subject, of_table)]
                found += unread
                if not _fails(unread) and not _fails(found, "spec"):
                    found += [x for subject in subjects for x in play.findings(subject, loss)]
    found += _not_given(loss, env, is_supported)
    shapes = [row for subject in subjects for row in subject.probe.shapes() if is_torchrl]
    return _report(found, [(label(row.entry.key), row.found, row.expected) for row in shapes])


def _private_copy(loss: Any, batch: Any) -> tuple[Any, bool, list[Unexamined]]:
    """`loss` without the user's hooks, or None. Whether its policy is then the same, and what is left out."""
    hooked: list[torch.nn.Module] = []
    try:
        loss = copied(loss, hooked)
    except (TypeError, RuntimeError, PicklingError) as error:
        return None, True, [Unexamined(f"The loss, which cannot be copied: {describe(error)}.")]
    if not (hooked := [x for x in hooked if x is not loss]):
        return loss, True, []
    text = f"The hooks of {', '.join(dict.fromkeys(type(x).__name__ for x in hooked))}, which are not fired"
    with inspection.alone():
        if isinstance(found := attempt(loss, batch), Exception):
            return None, True, [Unexamined(f"{text}, and the loss, which then raises {describe(found)}.")]
    knows_policy = set(hooked) <= set(submodules(getattr(loss, "critic_network", None)))
    rest = "" if knows_policy else ", the stored log-probs, and whether the policy obeys its mask"
    return loss, knows_policy, [Unexamined(f"{text}{rest}.")]


def _in_use(table: TensorDictBase, subjects: list[Subject]) -> TensorDictBase:
    """With zeros for what unused heads store, which may be anything."""
    table = table.copy()
    for subject in subjects:
        for key, unused in subject.probe.unused().items():
            table[key] = keep(~unused, table[key].reshape(*unused.shape, -1)).reshape(table[key].shape)
    return table


def _about(subject: Subject, env: Any, on_policy: bool, with_axes: bool) -> Findings:
    actions = list(legality.findings(subject))
    if with_axes:
        yield from axes.findings(subject, _fails(actions, "action"))
    yield from actions
    yield from contents.dead_ends(subject)
    yield from excluded.turns_as_masks(subject)
    yield from ratios.greedy_actions(subject) if on_policy else ()
    if env is not None:
        yield from specs.findings(subject, env)


def _fails(found: Iterable[Finding | Unexamined], *kinds: str) -> bool:
    """Whether there is a fault of one of these kinds, or of any."""
    return any(isinstance(x, Finding) and x.failure and (not kinds or x.kind in kinds) for x in found)


def _not_given(loss: Any, env: Any, is_supported: bool) -> Iterator[Unexamined]:
    if loss is None:
        yield Unexamined("The loss, its gradients, the stored log-probs and what reads the masks. Pass loss.")
    elif not is_supported:
        yield Unexamined(
            "The shapes of the networks' outputs, and the stored log-probs. Wrap the loss with a LossSpec."
        )
    if env is None:
        yield Unexamined("Whether actions, masks and heads fit the environment's specs. Pass env.")
    elif holds_others(base_env(env)):
        name = type(base_env(env)).__name__
        yield Unexamined(
            f"Whether the action spaces inside the {name} have a start, or OpenSpiel's rewards there are "
            "returns. A ReadActionMask in each environment sees to both."
        )


def _report(found: Iterable[Finding | Unexamined], shapes: list[tuple[str, Shape, Shape]]) -> Report:
    unique = dict.fromkeys(found)
    findings = tuple(x for x in unique if isinstance(x, Finding))
    return Report(findings, tuple(shapes), tuple(x.text for x in unique if isinstance(x, Unexamined)))
