"""MPI's communicators for a launch: all of its ranks, and those of each node."""

import array
import re
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from mpi4py import MPI

from hpcckpt.records.metadata import Node
from hpcckpt.storage import page_cache

T = TypeVar("T")


class World:
    """Every method is collective: all ranks must call it."""

    # Set while this rank waits for others. A hang is then another rank's fault.
    waiting = threading.Event()

    def __init__(self, comm: MPI.Comm) -> None:
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size
        self.node_comm = comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank, self.local_size = self.node_comm.rank, self.node_comm.size
        self.is_node_leader = self.local_rank == 0
        self._leaders = comm.Split(0 if self.is_node_leader else MPI.UNDEFINED, self.rank)
        self.node = Node(_short_host_name(), page_cache.boot_id(), self.local_size)
        self.node_index: int = self.node_comm.bcast(
            self._leaders.rank if self.is_node_leader else None
        )

    def renumbered(self, position_of_node: int) -> "World":
        """Numbers the ranks node by node, with the nodes in the order of their positions."""
        return World(self.comm.Split(0, position_of_node))

    def barrier(self) -> None:
        self._sleep_until_done(self.comm.Ibarrier())

    def all_true(self, own: bool) -> bool:
        """Whether `own` is true on every rank."""
        flag = array.array("i", [own])
        self._sleep_until_done(self.comm.Iallreduce(MPI.IN_PLACE, flag, MPI.MIN))
        return bool(flag[0])

    def _sleep_until_done(self, request: MPI.Request) -> None:
        """Sleeps where MPI would spin, which would take CPU from the ranks still at work."""
        pause = 2e-5
        self.waiting.set()
        while not request.Test():
            time.sleep(pause)
            pause = min(pause * 1.5, 1e-3)
        self.waiting.clear()

    def spinning_barrier(self) -> None:
        """A barrier that releases all ranks at nearly the same moment."""
        self.barrier()
        self.comm.Barrier()

    def run_on_root(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result."""
        result = work() if self.rank == 0 else None
        self.barrier()
        shared: T = self.comm.bcast(result)
        return shared

    def gather_by_node(self, own: T, combine: Callable[[Sequence[T]], T]) -> list[T]:
        """Combines the values of each node's ranks. Only rank 0 gets the list of the nodes'."""
        of_ranks = self.node_comm.gather(own)
        if of_ranks is None:
            return []
        return self._leaders.gather(combine(of_ranks)) or []


def _short_host_name() -> str:
    """Without its domain, since a node may have several long names."""
    host = socket.gethostname()
    is_address = host.replace(".", "").isdigit()
    return host if is_address else host.partition(".")[0]


def unlink_shared_memory() -> None:
    """Unlinks MPICH's shared memory. Every rank must have started MPI, and so have it mapped.

    MPICH names it after the launcher's process id, and a job that is killed leaves it behind. The
    next job whose launcher gets that id would take it over as it is, and fail in MPI_Init.
    """
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    for name in re.findall(r"/dev/shm/mpich_(?:shm|vci)_\w+$", mapped, re.MULTILINE):
        Path(name).unlink(missing_ok=True)
