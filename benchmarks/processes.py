"""What `process_group` adds to a ClipPPO step under `DistributedDataParallel`, with two gloo processes."""

import os
import socket
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torchrl_shapes import wrap

from . import ppo
from .contenders import make_batch


def _time_steps(folder: Path, shape: tuple[int, int], legal: float, rounds: int) -> None:
    networks, data = ppo.set_up(make_batch(shape[0], shape[1:], legal, "cpu"))
    steps = [
        ppo.our_step(
            networks, data, lambda loss, x=group: DistributedDataParallel(wrap(loss, process_group=x))
        )
        for group in (None, dist.group.WORLD)
    ]
    times: list[list[float]] = [[], []]
    for _ in range(rounds):  # a fixed number, as both processes must make the same calls
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
    torch.save([statistics.median(own) for own in times], folder / f"{dist.get_rank()}.pt")


def _process(rank: int, folder: Path, *settings: object) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    _time_steps(folder, *settings)
    dist.destroy_process_group()


def step_times(shape: tuple[int, int], legal: float, rounds: int) -> list[float]:
    """Median seconds a step, without the group and with it."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_process, (Path(folder), shape, legal, rounds), nprocs=2)
        return torch.load(Path(folder) / "0.pt")
