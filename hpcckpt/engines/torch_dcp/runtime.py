"""Starts torch.distributed from the ranks."""

import functools
import os
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hpcckpt.engines.engine import Ranks, TrainingWork
from hpcckpt.engines.runtime import RuntimeSetup, listen

NAME = "torch"
_TIMEOUT = timedelta(days=1)  # The watchdog ends a rank that hangs, and says more.
_WIDTH = 128
training_work: TrainingWork | None = None


def start(ranks: Ranks, setup: RuntimeSetup) -> str:
    global training_work
    # On a GPU run this state is not where training's would be, so its saves count as synchronous.
    training_work = None if setup.on_gpus else _work
    torch.set_num_threads(1)  # As torchrun does.
    host, port, own_host = setup.rendezvous
    os.environ["GLOO_SOCKET_IFNAME"] = _interface_of(own_host)
    # Given only a port, the store would listen on every interface.
    listening = None if ranks.rank else listen(host, port)
    ranks.barrier()
    store = dist.TCPStore(
        host,
        port,
        ranks.size,
        is_master=listening is not None,
        master_listen_fd=listening.detach() if listening else None,
    )
    dist.init_process_group(
        "gloo", store=store, rank=ranks.rank, world_size=ranks.size, timeout=_TIMEOUT
    )
    return "cpu"


@functools.cache
def mesh_of(shape: tuple[int, ...]) -> DeviceMesh:
    return init_device_mesh("cpu", shape)


def _interface_of(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    name = next(name for name, own in interfaces if any(each.address == address for each in own))
    return name.partition(":")[0]  # Not an alias of it.


@functools.cache
def _weights() -> torch.Tensor:
    return torch.randn(_WIDTH, _WIDTH, generator=torch.manual_seed(0)) * (2 / _WIDTH**0.5)


def _work(units: int) -> None:
    """A training step. Each product is dispatched from Python, as eager PyTorch does."""
    values = _weights()
    for _ in range(units):
        values = torch.tanh(values @ _weights())
