"""What matters most on a GPU: a whole update, and each kernel beside a copy.

Without a GPU, `CudaGraphModule` calls its function as it is, so a quick run tests this on the CPU.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule

from torchrl_shapes.kernels import Operands, backends

from . import ppo
from .contenders import Batch, Calls

COPY = "copy"
REPEATS = 10  # of a kernel in one graph, so that the host's time does not count
_WARM_UP = 3


def _graphed(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*without CUDA")
        return CudaGraphModule(function, warmup=_WARM_UP, **options)


def _warm(calls: Calls) -> Calls:
    """Call each equally often, until the graphs among them replay."""
    for call in calls.values():
        for _ in range(_WARM_UP + 1):
            call()
    return calls


def _update(contender: ppo.Contender) -> Callable[[TensorDict], TensorDict]:
    is_cuda = contender.parameters[0].is_cuda
    optimiser = torch.optim.Adam(contender.parameters, 1e-5, fused=True, capturable=is_cuda)

    def update(data: TensorDict) -> TensorDict:
        optimiser.zero_grad()
        first, *others = contender.terms(data)
        total = sum(others, first)
        total.backward()
        optimiser.step()
        return TensorDict(loss=total.detach())

    return update


def _syncs(call: Callable[[], Any]) -> bool:
    """Whether `call` waits for the GPU. Its capture would fail, and might spoil what is measured later."""
    if not torch.cuda.is_initialized():
        return False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def updates(batch: Batch) -> tuple[Calls, Calls]:
    """ClipPPO's loss, its backward pass and a step of Adam: eager, and in a graph for those that can be."""
    networks, data = ppo.set_up(batch)

    def call(update: Callable[[TensorDict], TensorDict]) -> Callable[[], Any]:
        own = data.clone()  # `CudaGraphModule` replaces its entries
        return lambda: (update(own)["loss"],)

    eager = _warm({name: call(_update(each)) for name, each in ppo.contenders(networks).items()})
    refused = [name for name, each in eager.items() if _syncs(each)]
    if refused:
        print(f"These wait for the GPU, and cannot be captured: {', '.join(refused)}", flush=True)
    graphed = {
        name: call(_graphed(_update(each), in_keys=[]))
        for name, each in ppo.contenders(networks).items()
        if name not in refused
    }
    return eager, _warm(graphed)


def kernels(batch: Batch) -> tuple[Calls, dict[str, int]]:
    """Each kernel and a copy of the logits, `REPEATS` times over, and the least bytes that each must move."""
    logits, action = batch.logits.detach(), batch.action[:, None]
    given = Operands(logits, batch.mask, 1, (logits.shape[1],))
    backend = backends.load("triton" if logits.is_cuda else "numba")
    log_prob, entropy, stats = backend.forward(given, action)
    noise = torch.rand(action.shape, dtype=torch.float64, device=logits.device)
    read = logits.nbytes + batch.mask.nbytes
    work = {
        COPY: (2 * logits.nbytes, torch.empty_like(logits).copy_, logits),
        "forward": (read, backend.forward, given, action),
        "backward": (read + logits.nbytes, backend.backward, given, action, stats, log_prob, entropy),
        "sample": (read, backend.sample, given, noise),
    }

    def repeat(function: Callable[..., Any], *arguments: Any) -> None:
        for _ in range(REPEATS):
            function(*arguments)

    calls: Calls = {name: _graphed(functools.partial(repeat, *call)) for name, (_, *call) in work.items()}
    return _warm(calls), {name: moved for name, (moved, *_) in work.items()}
