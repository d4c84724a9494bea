"""Evaluates the critic for a wrapped value estimator. Batches and values are in the caller's layout."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import set_skip_existing, skip_existing
from torch import Tensor
from torchrl.envs import step_mdp
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import hold_out_net

from ... import _upstream, _versions
from ...excluded import any_agent
from ...keys import join
from ...time.rows_of_sequences import SequenceTimeline
from ...time.timeline import Timeline
from ...transfers import to_device
from ..batch.junk import without_padding_junk
from ..networks import known
from ..networks.recurrent import require_restartable
from ..swap import twin
from .steps import Steps

_FOLLOWS = "_follows"
_Values = tuple[Tensor, Tensor]


def needs_order(network: Any) -> bool:
    """Whether we restart `network` at each fragment. One that reads ahead has no state to restart from."""
    return bool(known.memories(network)) and not known.is_bidirectional(network)


def input_keys(estimator: Any, data: TensorDictBase) -> list[Any]:
    """The entries of `data` that `values` reads."""
    keys = estimator.tensor_keys
    wanted = [*estimator.value_network.in_keys]
    # With `skip_existing`, these are the result.
    wanted += [keys.value] * (keys.value in data and (estimator.shifted or join("next", keys.value) in data))
    flags = [join("next", keys.done), join("next", keys.terminated)]
    return [*wanted, *(join("next", key) for key in wanted), *flags, "step_count"]


def values(
    estimator: Any,
    data: TensorDictBase,
    timeline: Timeline | None,
    valid: Tensor | None,
    only_next: bool = False,
    **options: Any,
) -> _Values:
    """The value of each observation and next observation. `options` are those of TorchRL's method.

    With `only_next`, the first result may be anything.
    """

    def evaluate(inputs: TensorDictBase) -> _Values:
        if timeline is not None and needs_order(estimator.value_network):
            return _recurrent(estimator, inputs, timeline, only_next, options)
        if estimator.shifted and not _versions.HAS_SHIFTED_BUDGET:
            return _unshifted(estimator, inputs, options)
        if timeline is not None and estimator.shifted:
            return _shifted(estimator, inputs, timeline, options)
        if known.has_torch_rnn(estimator.value_network):
            return _torchrls(twin(estimator, deactivate_vmap=True), inputs, options)
        return _torchrls(estimator, inputs, options)

    return _despite_padding(evaluate, estimator.value_network, data, valid)


def evaluate_into(estimator: Any, data: TensorDictBase, params: Any, target_params: Any) -> None:
    """Have `estimator` write its critic's values into `data`, as its `forward` would."""
    params = None if params is None else params.detach()
    skip = skip_existing() if estimator.skip_existing is None else estimator.skip_existing
    with (
        torch.set_grad_enabled(estimator.differentiable),
        set_skip_existing(skip),
        hold_out_net(estimator.value_network),
    ):
        getattr(estimator, _upstream.VALUES)(
            data=data,
            params=params,
            next_params=params if target_params is None else target_params,
            single_call=estimator.shifted,
            value_key=estimator.tensor_keys.value,
            detach_next=True,
            vmap_randomness=estimator.vmap_randomness,
        )


def next_values(
    estimator: Any, data: TensorDictBase, timeline: Timeline | None, valid: Tensor | None, params: Any
) -> Tensor:
    """The value of each next observation, for `value_estimate`."""
    network, key = estimator.value_network, estimator.tensor_keys.value
    if network is None:
        return step_mdp(data, keep_other=False)[key]
    with hold_out_net(network) if params is None else _with(params, network):
        if needs_order(network):
            inputs = data.select(*input_keys(estimator, data), strict=False)
            options = {"params": None, "next_params": None, "value_key": key, "detach_next": False}
            return values(estimator, inputs, timeline, valid, only_next=True, **options)[1]
        return _despite_padding(
            lambda x: _called(network, x)[key], network, step_mdp(data, keep_other=False), valid
        )


def _called(network: Any, data: TensorDictBase) -> TensorDictBase:
    out = network(data)
    return out if isinstance(out, TensorDictBase) else data


def _with(params: Any, network: Any) -> Any:
    return nullcontext() if params is None else _versions.with_params(params, network)


def _despite_padding(
    evaluate: Callable[[TensorDictBase], Any], network: Any, data: TensorDictBase, valid: Tensor | None
) -> Any:
    """An unknown network gets the padding as it is, and zeros only if it cannot run on that."""
    if valid is None:
        return evaluate(data.copy())
    is_known = known.is_known(network)
    try:
        return evaluate(without_padding_junk(data, valid, is_known))
    except (IndexError, RuntimeError):  # a fault that is not the padding's comes again
        if is_known:
            raise
    return evaluate(without_padding_junk(data, valid, is_known=True))


def _torchrls(estimator: Any, inputs: TensorDictBase, options: dict[str, Any]) -> _Values:
    return getattr(estimator._plain_class, _upstream.VALUES)(estimator, data=inputs, **options)[:2]


def _unshifted(estimator: Any, inputs: TensorDictBase, options: dict[str, Any]) -> _Values:
    """The values of a shifted pass, from two calls of the critic."""
    return _torchrls(twin(estimator, deactivate_vmap=True), inputs, options | {"single_call": False})


def _goes_on(estimator: Any, data: TensorDictBase, ends: Tensor) -> Tensor:
    """Bool `[*batch]`: the estimator's flag or `ends` stops the return here, and it needs a next value."""
    keys = estimator.tensor_keys
    done = data["next", keys.done].bool()
    terminated = data.get(("next", keys.terminated), done).bool()
    alive, stops = (any_agent(x, tuple(data.batch_size)) for x in (~terminated, done))
    if done.numel() == terminated.numel():
        stops = any_agent(done & ~terminated.reshape(done.shape), tuple(data.batch_size))
    return (stops | to_device(ends, alive.device)) & alive


def _shifted(estimator: Any, data: TensorDictBase, timeline: Timeline, options: dict[str, Any]) -> _Values:
    batch, slots = tuple(data.batch_size), _goes_on(estimator, data, estimator._running_estimate.cuts)
    if timeline.valid is not None:
        slots = slots & to_device(timeline.valid, slots.device)
    if timeline.time_dim is not None:
        return _one_pass(estimator, data, slots, timeline.axis, options)
    steps = Steps.in_order(batch, timeline)
    found = _one_pass(
        twin(estimator, value_chunk_dim=0), steps.arrange(data), steps.arrange(slots), 0, options
    )
    return steps.restore(found[0]), steps.restore(found[1])


def _one_pass(
    estimator: Any, data: TensorDictBase, slots: Tensor, axis: int, options: dict[str, Any]
) -> _Values:
    """TorchRL's shifted pass, with a slot for the next observation after each step of `slots [*batch]`."""
    data = named(data, axis)
    data["next"].update({"_slot": slots.unsqueeze(-1), "_never": torch.zeros_like(slots).unsqueeze(-1)})
    # The last step of a row always has one. With enough of them, no step is dropped.
    needed = 1 + int(slots.narrow(axis, 0, slots.shape[axis] - 1).sum(axis).max())
    estimator = twin(
        estimator,
        {"done": "_slot", "terminated": "_never"},
        shifted_budget=max(estimator.shifted_budget, needed),
    )
    return _torchrls(estimator, data, options | {"single_call": True})


def named(data: TensorDictBase, axis: int) -> TensorDictBase:
    """A shallow copy in which `axis` is named "time"."""
    data = data.copy()
    data.names = None
    data.names = ["time" if index == axis else None for index in range(data.ndim)]
    return data


def in_rows(network: Any, data: TensorDictBase, timeline: Timeline) -> tuple[Steps, TensorDictBase, Tensor]:
    """`data` as a recurrent `network` is to read it, and the steps `[..., time]` where it restarts."""
    steps = Steps.in_order(tuple(data.batch_size), timeline)
    starts = steps.arrange(~timeline.follows) if steps.index is None else timeline.last.roll(1)
    rows = steps.arrange(data).copy()
    starts = to_device(starts, next(iter(rows.values(True, True))).device)
    real = steps.real(timeline.valid)
    require_restartable(
        known.memories(network), rows, starts if real is None else starts & to_device(real, starts.device)
    )
    return steps, rows, starts


def with_is_init(rows: TensorDictBase, starts: Tensor) -> TensorDictBase:
    given = rows.get("is_init", None)
    is_init = starts if given is None else starts | any_agent(given.bool(), tuple(rows.batch_size))
    return rows.set("is_init", is_init.unsqueeze(-1))


def _recurrent(
    estimator: Any, data: TensorDictBase, timeline: Timeline, only_next: bool, options: dict[str, Any]
) -> _Values:
    """Run a critic with `memories` from the stored state of each fragment."""
    network, params, next_params = estimator.value_network, options["params"], options["next_params"]
    steps, rows, starts = in_rows(network, data, timeline)
    rows, memories = with_is_init(rows, starts), known.memories(network)
    observed = [key for key in network.in_keys if key not in ("is_init", *known.state_keys(memories))]
    lacks_next = any(key in rows and join("next", key) not in rows for key in observed)
    if lacks_next:
        _versions.require((0, 13), 'A recurrent critic whose input is not in "next"', "store it there")
    # One pass is cheaper, but its extra slots would show in a module that mixes along time on its own.
    # Counting those slots is a host sync too.
    in_one_pass = _versions.HAS_SHIFTED_BUDGET and (
        estimator.shifted
        or (known.is_known(network) and not isinstance(timeline, SequenceTimeline))
        or known.stateless(memories)
        or lacks_next
    )
    found = []
    for each in [params] if next_params is None or next_params is params else [params, next_params]:
        with set_recurrent_mode(True), _with(each, network):
            if in_one_pass:
                found.append(
                    _restarting_pass(
                        estimator, rows, starts.roll(-1, -1), steps.real(timeline.valid), options
                    )
                )
            else:
                found.append(_two_passes(network, rows, options["value_key"], only_next))
    return steps.restore(found[0][0]), steps.restore(found[-1][1])


class _Restarting:
    """The network, with its restarts in an entry that TorchRL's shifted pass moves like any other."""

    def __init__(self, network: Any) -> None:
        self.network = network
        self.in_keys = [key for key in network.in_keys if key != "is_init"] + [_FOLLOWS]

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        return self.network(data.set("is_init", ~data[_FOLLOWS]))


def _restarting_pass(
    estimator: Any, rows: TensorDictBase, ends: Tensor, real: Tensor | None, options: dict[str, Any]
) -> _Values:
    if real is not None:  # a state may run on into trailing padding, but a next value must not come from it
        ends = ends | to_device(real.flip(-1).cumsum(-1).flip(-1) == 1, ends.device)
    slots = ends & _goes_on(estimator, rows, ends) if estimator.shifted else ends
    slots = slots if real is None else slots & to_device(real, slots.device)
    rows = rows.copy().set(_FOLLOWS, ~rows["is_init"])
    rows["next", _FOLLOWS] = torch.ones_like(rows[_FOLLOWS])
    options = options | {
        "params": None,
        "next_params": None,
        "value_net": _Restarting(estimator.value_network),
    }
    whole = twin(estimator, value_chunk_size=None, num_chunks=None, value_chunk_dim=0)
    return _one_pass(whole, rows, slots, rows.ndim - 1, options)


def _two_passes(network: Any, rows: TensorDictBase, key: Any, only_next: bool) -> _Values:
    """One pass over the observations and one over the next ones, as TorchRL makes them."""
    root = rows.select(*network.in_keys, key, strict=False)
    after = rows["next"].select(*network.in_keys, key, strict=False)
    for name, tensor in list(after.items(True, True)):  # NaN marks an observation that was not stored
        if name != key and name in root and tensor.is_floating_point():
            after[name] = torch.where(tensor.isnan(), root[name], tensor)
    # The stored next states may be stale or blank, so take one step from the stored states.
    with set_recurrent_mode(False):
        stepped = network(root.exclude(key).set("is_init", torch.zeros_like(root["is_init"])))
    for state, written in known.state_keys(known.memories(network)).items():
        after[state] = stepped[written] if written in stepped else rows[written]
    after["is_init"] = root["is_init"]
    if only_next:
        return (value := network(after)[key]), value
    return network(root)[key], network(after)[key]
