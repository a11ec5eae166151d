"""What the login node knows of `torch-dcp`."""

from typing import Annotated

from hpcckpt.engines.options import AsyncSave
from hpcckpt.engines.spec import EngineSpec, Options, Package
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import Key
from hpcckpt.text import MIB
from hpcckpt.workload.layout import Layout

_MOST_RANKS_RUN_ON = 8


class TorchDcpSpec(EngineSpec, frozen=True, kw_only=True):
    name = "torch-dcp"
    packages = (Package("torch", "torch", extra="torch"),)
    runtime = f"{__package__}.runtime"

    async_save: AsyncSave = True
    writer_threads: Annotated[
        int, Key(parsers.whole(1, 256), "Threads of each rank that write, a file each.", "N")
    ] = 1

    @property
    def replicas_share_writing(self) -> bool:
        return True  # DCP gives each shard to whichever of its replicas has the least to write.

    def rank_memory(self, written: Layout, held: Layout) -> int:
        # A background save copies the state. A restore holds a stored shard as read, and as parsed.
        largest = max(map(written.shard_bytes, written.leaves))
        copy = held.rank_bytes if self.async_save else 0
        return held.rank_bytes + max(copy, 2 * largest) + 330 * MIB

    def files_per_checkpoint(self, written: Layout) -> int:
        return 2 + written.ranks * self.writer_threads

    def check(self, written: Layout, reading: Layout) -> None:
        if written.devices_per_rank > 1:
            raise InputError(f"{self.name} has one device a rank. Leave out --devices-per-rank.")

    def notes(self, written: Layout, reading: Layout) -> list[str]:
        ranks = max(written.ranks, reading.ranks)
        if ranks <= _MOST_RANKS_RUN_ON:
            return []
        return [
            f"{self.name} is unproven beyond {_MOST_RANKS_RUN_ON} ranks. Its Gloo connects "
            f"every pair of these {ranks:,}."
        ]

    def sweep(self, written: Layout) -> list[Options]:
        return [{"writer_threads": 1 if self.writer_threads > 1 else 8}]


SPEC = TorchDcpSpec
