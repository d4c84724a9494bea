"""What ClipPPO and GAE cost, in counts that do not depend on the machine: `python -m benchmarks.counts`."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.modules import ValueOperator
from torchrl.objectives.value import GAE

import torchrl_shapes

from . import ppo
from .contenders import collected, make_batch, network

SHAPE = 64, 6


def _set_up(is_padded: bool) -> tuple[list[Any], TensorDict]:
    networks, data = ppo.set_up(make_batch(SHAPE[0], SHAPE[1:], 0.3, "cpu"))
    return networks, ppo.padded(data) if is_padded else data


def _calls(module: Callable[[TensorDict], Any], data: TensorDict) -> Counter[str]:
    """The calls of our Python functions in one warm `forward` on the CPU, by file and function."""
    root, calls = torchrl_shapes.__path__[0] + os.sep, Counter[str]()

    def count(frame: Any, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(root):
            calls[f"{frame.f_code.co_filename.removeprefix(root)}: {frame.f_code.co_name}"] += 1

    for _ in range(3):
        module(data.clone())  # as in a training, each batch is new
    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        module(data)
    finally:
        sys.setprofile(previous)
    return calls


def python_calls(is_padded: bool) -> Counter[str]:
    networks, data = _set_up(is_padded)
    return _calls(torchrl_shapes.wrap(ppo.clip_ppo(*networks, torchrl_shapes)), data)


def python_calls_of_gae(is_padded: bool) -> Counter[str]:
    """With a critic, on a batch with ids and a named axis."""
    data = collected(16, 128, "one long episode, one padded step" if is_padded else "short episodes", False)
    return _calls(
        torchrl_shapes.wrap(GAE(gamma=0.99, lmbda=0.95, value_network=ValueOperator(network(1)))), data
    )


def launches(is_padded: bool) -> Counter[str]:
    """What a warm forward and backward launch beside the networks, on the simulated device with Triton.

    A padded batch has its advantages normalised too. The caller's sum of the three losses is left out.
    """
    from tests.devices import simulated

    def launched(step: Callable[[], Any]) -> Counter[str]:
        for _ in range(3):
            simulated.launches.clear()
            step()
        return Counter(simulated.launches)

    networks, data = _set_up(is_padded)
    kernels = nullcontext() if simulated.INTERPRETED else simulated.with_triton()
    with simulated.other_device("simulated") as device, kernels:
        networks, data = [network.to(device) for network in networks], data.apply(lambda x: x.to(device))
        parameters = [x for network in networks for x in network.parameters()]
        loss = ppo.clip_ppo(*networks, torchrl_shapes, normalize_advantage=is_padded)
        loss = torchrl_shapes.wrap(loss.to(device))

        def backward(outputs: Any) -> None:
            torch.autograd.grad(outputs, parameters, [torch.empty_like(x) for x in outputs])

        whole = launched(lambda: backward(ppo.terms_of(loss)(data)))
        return whole - launched(lambda: backward([network(data["observation"]) for network in networks]))


def main() -> None:
    for counter in python_calls, python_calls_of_gae, launches:
        for is_padded in False, True:
            counts = counter(is_padded)
            print(f"{counter.__name__}{', with padding' * is_padded}: {counts.total()}")
            print("".join(f"{count:5}  {name}\n" for name, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
