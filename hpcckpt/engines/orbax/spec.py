"""What the login node knows of `orbax`. The options default to MaxText's values."""

import math
from typing import Annotated

from hpcckpt import text
from hpcckpt.engines.jax_common import JAX_RUNTIME, ORBAX_PACKAGES
from hpcckpt.engines.options import (
    TRAIN_HERE,
    USUAL_BYTES_IN_FLIGHT,
    AsyncSave,
    BytesInFlight,
    ReplicaAwareSpec,
)
from hpcckpt.engines.spec import Limit, Options
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import Key, switch
from hpcckpt.text import MIB
from hpcckpt.workload.layout import Layout, Leaf
from hpcckpt.workload.tensors import ITEM_SIZES, Shape

_BROADCAST_LIMIT = 1000 * MIB  # MaxText's. Orbax would size it from the whole node's memory.
_SINGLE_REPLICA = "enable_single_replica_ckpt_restoring"
_USUAL_FILE_SIZE = 2**31
_UNLIMITED_FILE_SIZE = 2**50
_METADATA_FILES = 12
_SMALLEST_CHUNK = 4096
_MEMORY_PER_CHUNK = 8 * 2**10  # TensorStore's bookkeeping, as measured with tiny chunks.
_MOST_RANKS_BROADCAST_ON = 8  # The largest job that it has been run in.


class OrbaxSpec(ReplicaAwareSpec, frozen=True, kw_only=True):
    name = "orbax"
    packages = ORBAX_PACKAGES
    runtime = JAX_RUNTIME
    needs_file_locks = True
    can_use_gpus = True
    restore_options = ("bytes_in_flight", "single_replica_restore")
    reads_any_orbax = True

    async_save: AsyncSave = True
    ocdbt: Annotated[
        bool, switch("Pack chunks into large files.", "checkpoint_storage_use_ocdbt")
    ] = True
    zarr3: Annotated[bool, switch("Write zarr 3, not 2.", "checkpoint_storage_use_zarr3")] = True
    compression: Annotated[bool, switch("Compress with zstd.", "use_compression")] = True
    target_file_size: Annotated[
        int,
        Key(
            parsers.size,
            "Size of OCDBT data files; 0 is unlimited.",
            "SIZE",
            ("checkpoint_storage_target_data_file_size_bytes",),
        ),
    ] = _USUAL_FILE_SIZE
    chunk_size: Annotated[
        int,
        Key(
            parsers.size,
            "Largest chunk; else the target file size.",
            "SIZE",
            ("checkpoint_storage_pytree_chunk_size_bytes",),
        ),
    ] = 0
    bytes_in_flight: BytesInFlight = USUAL_BYTES_IN_FLIGHT
    single_replica_restore: Annotated[
        bool, switch("One replica reads and broadcasts.", _SINGLE_REPLICA)
    ] = False

    pinned_transfer: Annotated[
        bool,
        Key(
            parsers.switch,
            "On GPUs, copy to pinned host memory.",
            aliases=("enable_pinned_host_transfer",),
            needs_gpus=True,
        ),
    ] = True
    copy_on_device: Annotated[
        bool,
        switch(
            "Return once the state is copied within the GPU.",
            "copy_device_arrays_for_async_transfer",
        ),
    ] = False
    transfer_limit: Annotated[
        int,
        Key(
            parsers.size,
            "Most bytes that a rank has copied to the host at once; 0 is unlimited.",
            "SIZE",
            ("transfer_concurrent_bytes",),
        ),
    ] = 0

    @property
    def copies_on_gpu(self) -> int:
        return 2 if self.copy_on_device else 1

    @property
    def most_pinned_bytes(self) -> float:
        return (self.transfer_limit or math.inf) if self.pinned_transfer else 0

    @property
    def file_size(self) -> int:
        """The target to give Orbax, which would otherwise cap a larger chunk at it."""
        return max(self.target_file_size, self.chunk_size) if self.target_file_size else 0

    @property
    def largest_chunk(self) -> int | None:
        return self.chunk_size or self.target_file_size or None

    def context_settings(self) -> dict[str, bool | int | None]:
        """Attributes of an orbax.checkpoint.v1.Context. The engine and the advice both use them."""
        settings: dict[str, bool | int | None] = {
            "array.saving.use_ocdbt": self.ocdbt,
            "array.saving.use_zarr3": self.zarr3,
            "array.saving.use_compression": self.compression,
            "array.saving.use_replica_parallel": self.replica_parallel,
            "array.saving.ocdbt_target_data_file_size": self.file_size,
            "array.saving.storage_options.chunk_byte_size": self.largest_chunk,
            "memory.write_concurrent_bytes": self.bytes_in_flight or None,
            "memory.read_concurrent_bytes": self.bytes_in_flight or None,
        }
        # Only where they are set, since older releases of Orbax lack some.
        if not self.pinned_transfer:
            settings["array.saving.enable_pinned_host_transfer"] = False
        if self.copy_on_device:
            settings["memory.copy_device_arrays_for_async_transfer"] = True
        if self.transfer_limit:
            settings["memory.transfer_concurrent_bytes"] = self.transfer_limit
        if self.single_replica_restore:
            settings["array.loading.use_load_and_broadcast"] = True
            limit = "array.loading.load_and_broadcast_options.broadcast_memory_limit_bytes"
            settings[limit] = _BROADCAST_LIMIT
        return settings

    @property
    def compresses(self) -> bool:
        return self.compression

    def rank_memory(self, written: Layout, held: Layout) -> int:
        # OCDBT holds the compressed copy of everything in flight until it commits. Peaks of 0.85
        # to 1.35 copies were measured; more threads, and repeated restores, give the higher ones.
        copies = 1.2 if self.ocdbt and self.compression else 0.8
        touched = chunks = 0
        for stored, wanted in zip(written.leaves, held.leaves, strict=True):
            chunk = self._chunk_shape(written, stored)
            elements = _elements_touched(stored.shape, chunk, held.shard_shape(wanted))
            touched += elements * ITEM_SIZES[stored.dtype] * held.devices_per_rank
            chunks += elements // math.prod(chunk) * held.devices_per_rank
        # A reader whose shards cut across the stored chunks holds those chunks whole.
        in_flight = int(max(held.rank_bytes * copies, touched * 0.8))
        if self.bytes_in_flight:
            in_flight = min(in_flight, 2 * self.bytes_in_flight)  # As stored, and decoded.
        return held.rank_bytes + in_flight + chunks * _MEMORY_PER_CHUNK + 280 * MIB

    def _chunk_shape(self, written: Layout, leaf: Leaf) -> Shape:
        """About the one that Orbax chooses: a shard, with its longest side halved until it fits."""
        shape = list(written.shard_shape(leaf))
        most_elements = max(1, (self.largest_chunk or 2**62) // ITEM_SIZES[leaf.dtype])
        while math.prod(shape) > most_elements:
            longest = shape.index(max(shape))
            shape[longest] = math.ceil(shape[longest] / 2)
        return tuple(shape)

    def files_per_checkpoint(self, written: Layout) -> int:
        of_arrays = self._ocdbt_files(written) if self.ocdbt else self._chunk_files(written)
        return _METADATA_FILES + written.ranks + of_arrays

    def _ocdbt_files(self, written: Layout) -> int:
        folders_and_index = 5
        full_files = written.rank_bytes // self.file_size if self.file_size else 0
        commits = 1
        if self.bytes_in_flight:
            # Shards are then committed in batches, a file each, as they become ready. Their number
            # was measured to grow more slowly than the square root of the number of shards.
            shards = len(written.leaves) * written.devices_per_rank
            batches = 2 * math.isqrt(shards) + 2 * written.rank_bytes // self.bytes_in_flight
            commits = min(shards, batches)
        return self.writing_ranks(written) * (folders_and_index + commits + full_files)

    def _chunk_files(self, written: Layout) -> int:
        files = 0
        for leaf in written.leaves:
            shard_bytes = written.shard_bytes(leaf)
            chunks = math.ceil(shard_bytes / (self.largest_chunk or shard_bytes))
            # Zarr 3 nests a folder for each dimension but the last.
            files_per_chunk = max(1, len(leaf.shape)) if self.zarr3 else 1
            files += 3 + chunks * self.writing_devices(written) * files_per_chunk
        return files

    def check_options(self) -> None:
        sizes = {"--chunk-size": self.chunk_size, "--target-file-size": self.target_file_size}
        sizes["--transfer-limit"] = self.transfer_limit
        for flag, size in sizes.items():
            if 0 < size < _SMALLEST_CHUNK:
                raise InputError(
                    f"{flag} {size} is below {text.size(_SMALLEST_CHUNK)}; is a unit missing? "
                    f"Write {size}MiB, for instance."
                )

    def check(self, written: Layout, reading: Layout) -> None:
        if self.single_replica_restore and reading.replicas == 1:
            raise InputError("a single-replica restore needs replicas. Add --replicas 2 or more.")
        if self.single_replica_restore and reading.all_replicas_write:
            raise InputError(
                "no single replica holds a state that is sharded over the replicas. Leave out "
                "--single-replica-restore or shard_optimizer_over_data."
            )
        for stored, wanted in zip(written.leaves, reading.leaves, strict=True):
            # Orbax fails on a shard that reaches the limit.
            shapes = written.shard_shape(stored), reading.shard_shape(wanted)
            nbytes = _elements_touched(stored.shape, *shapes) * ITEM_SIZES[stored.dtype]
            if self.bytes_in_flight and nbytes >= self.bytes_in_flight:
                raise InputError(
                    f"--bytes-in-flight {text.size(self.bytes_in_flight)} must exceed the "
                    f"{text.size(nbytes)} that one shard of {stored.name} takes. Raise it, or use "
                    "more ranks."
                )

    @property
    def restores_by_broadcast(self) -> bool:
        return self.single_replica_restore

    @property
    def saves_by_computing(self) -> bool:
        return self.copy_on_device

    def notes(self, written: Layout, reading: Layout) -> list[str]:
        notes = super().notes(written, reading)
        if self.chunk_size and not self.ocdbt and self.target_file_size != _USUAL_FILE_SIZE:
            notes.append("--target-file-size has no effect without OCDBT, given a --chunk-size.")
        if self.single_replica_restore and reading.ranks > _MOST_RANKS_BROADCAST_ON:
            pairs = reading.ranks * (reading.ranks - 1) // 2
            notes.append(
                f"--single-replica-restore is unproven beyond {_MOST_RANKS_BROADCAST_ON} ranks. On "
                f"CPUs it connects every pair of these {reading.ranks:,} ({pairs:,} connections), "
                f"so each rank must be allowed over {reading.ranks:,} open files (ulimit -Hn)."
            )
        return notes

    def sweep(self, written: Layout) -> list[Options]:
        # Sizes are taken from the largest shard, so that each has an effect.
        power_of_two = 1 << max(map(written.shard_bytes, written.leaves)).bit_length()
        return [
            {"compression": not self.compression},
            {"ocdbt": not self.ocdbt},
            {"chunk_size": min(max(power_of_two // 8, MIB), 64 * MIB)},
            {"target_file_size": min(max(power_of_two // 2, MIB), 256 * MIB)},
            {"bytes_in_flight": 0},
            *super().sweep(written),
        ]

    def sweep_on_gpus(self, written: Layout) -> list[Options]:
        quarter = max(written.rank_bytes // 4 // MIB, 1) * MIB
        return [
            {"pinned_transfer": not self.pinned_transfer},
            {"copy_on_device": not self.copy_on_device},
            {"transfer_limit": 0 if self.transfer_limit else quarter},
        ]

    def needs_rehearsal(self, written: Layout) -> bool:
        # Orbax compiles its slicing, its broadcasts and its copies for each shape.
        uses_replicas = self.replica_parallel or self.single_replica_restore
        return (written.replicas > 1 and uses_replicas) or self.copy_on_device

    def cures_for(self, limit: Limit) -> list[dict[str, object]]:
        direct: dict[str, object] = {"engine": ("orbax-direct",)}
        if limit == "client-cpu" and self.compression:
            return [{"compression": False}, direct]
        if limit == "metadata" and not self.ocdbt:
            return [{"ocdbt": True}]
        return [direct] if limit in ("client-cpu", "metadata") else []

    def code_to_paste(self) -> str:
        save = ["    ocp.save(path, state)"]
        if self.async_save:
            save = ["    saving = ocp.save_async(path, state)", TRAIN_HERE, "saving.result()"]
        lines = [
            "from orbax.checkpoint import v1 as ocp",
            "",
            "context = ocp.Context()",
            *(f"context.{name} = {value}" for name, value in self.context_settings().items()),
            "with context:",
            *save,
            "",
            "with context:",
            "    restored = ocp.load(path, abstract_state)",
        ]
        return "\n".join(lines)

    def maxtext_settings(self, written: Layout) -> Options | None:
        changes_transfer = not self.pinned_transfer or self.copy_on_device or self.transfer_limit
        if not self.compression or changes_transfer:
            return None
        keys = self.as_maxtext_keys(
            written,
            self.bytes_in_flight,
            async_save=self.async_save,
            ocdbt=self.ocdbt,
            zarr3=self.zarr3,
            # MaxText makes it the chunk size too, which must not be 0.
            target_file_size=self.file_size or _UNLIMITED_FILE_SIZE,
            **({"chunk_size": self.chunk_size} if self.chunk_size else {}),
        )
        return keys and keys | {_SINGLE_REPLICA: self.single_replica_restore}


def _elements_touched(whole: Shape, chunk: Shape, shard: Shape) -> int:
    """The most elements in the chunks that one shard overlaps."""
    elements = 1
    for length, chunk_length, shard_length in zip(whole, chunk, shard, strict=True):
        furthest_start = chunk_length - math.gcd(chunk_length, shard_length)  # Within a chunk.
        overlapped = math.ceil((furthest_start + shard_length) / chunk_length)
        elements *= min(length, overlapped * chunk_length)
    return elements


SPEC = OrbaxSpec
