"""Options that several engines have. One flag sets each for all of them."""

from typing import Annotated, ClassVar

from hpcckpt.engines.spec import EngineSpec, Options
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import Key, keys_of, switch
from hpcckpt.text import GIB, MIB
from hpcckpt.workload.layout import Layout

BLOCK_UNIT = 64 * 2**10  # The largest page size in use, which O_DIRECT's blocks must keep to.
AsyncSave = Annotated[bool, switch("Save in the background.", "async_checkpointing")]
# In the code to paste, between the start of a background save and the wait for it.
TRAIN_HERE = "# Train here, while it saves. Wait only before the next save, and before you exit."
CONCURRENT_GB = "checkpoint_storage_concurrent_gb"
REPLICA_PARALLEL = "replica_parallel"  # The one option that a MaxText run sets without a key.
_UNLIMITED_GB = 10**6
USUAL_BYTES_IN_FLIGHT = 96 * 10**9  # MaxText's.
BytesInFlight = Annotated[
    int,
    Key(
        parsers.size,
        "Most bytes that a rank moves at once; 0 is unlimited.",
        "SIZE",
        alias_in_gb=CONCURRENT_GB,
    ),
]


class ReplicaAwareSpec(EngineSpec, frozen=True, kw_only=True):
    """An engine that can share the writing of a shard among the ranks that hold a copy of it."""

    replica_parallel: Annotated[
        bool, switch("Replicas share the writing.", "checkpoint_save_use_replica_parallel")
    ] = False

    def cures_for_idle_writers(self) -> list[dict[str, object]]:
        return [{"replica_parallel": True}]

    @property
    def replicas_share_writing(self) -> bool:
        return self.replica_parallel

    def writing_devices(self, written: Layout) -> int:
        all_write = self.replica_parallel or written.all_replicas_write
        return written.shards * (written.replicas if all_write else 1)

    def writing_ranks(self, written: Layout) -> int:
        return -(-self.writing_devices(written) // written.devices_per_rank)

    def notes(self, written: Layout, reading: Layout) -> list[str]:
        if self.replica_parallel and written.replicas == 1:
            return ["--replica-parallel has no effect with one replica. Add --replicas 2 or more."]
        return []

    def sweep(self, written: Layout) -> list[Options]:
        return [{"replica_parallel": not self.replica_parallel}] if written.replicas > 1 else []

    def as_maxtext_keys(
        self, written: Layout, bytes_in_flight: int, **options: int
    ) -> Options | None:
        """Those options under MaxText's names. None if its limit, in whole GB, cannot be this."""
        if bytes_in_flight % 10**9:
            return None
        if written.replicas > 1:
            options["replica_parallel"] = self.replica_parallel
        keys = {keys_of(type(self))[name].aliases[0]: value for name, value in options.items()}
        return keys | {CONCURRENT_GB: bytes_in_flight // 10**9 or _UNLIMITED_GB}


class DirectIoSpec(ReplicaAwareSpec, frozen=True, kw_only=True):
    """An engine that moves its bytes with hpcckpt's own parallel I/O."""

    restore_options: ClassVar[tuple[str, ...]] = ("io_threads", "io_block", "buffered")

    io_threads: Annotated[int, Key(parsers.whole(1, 1024), "I/O threads of each rank.", "N")] = 8
    io_block: Annotated[int, Key(parsers.size, "Bytes in one read or write.", "SIZE")] = 16 * MIB
    buffered: Annotated[bool, switch("Go through the page cache, not by O_DIRECT.")] = False

    @property
    def uses_o_direct(self) -> bool:
        return not self.buffered

    def check_options(self) -> None:
        if self.io_block % BLOCK_UNIT or not 0 < self.io_block <= GIB:
            raise InputError(
                f"--io-block {self.io_block} is not a multiple of 64KiB up to 1GiB; is a unit "
                "missing? Write 16MiB, for instance."
            )

    def sweep(self, written: Layout) -> list[Options]:
        return [
            {"buffered": not self.buffered},
            {"io_threads": min(4 * self.io_threads, 1024)},
            {"io_block": MIB if self.io_block != MIB else 16 * MIB},
            *super().sweep(written),
        ]
