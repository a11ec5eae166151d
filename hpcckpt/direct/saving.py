"""Takes this process's part of some arrays off their devices, and hands it to its store."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from hpcckpt.direct import devices
from hpcckpt.direct.chunking import OwnChunk
from hpcckpt.direct.save_plan import SavePlan
from hpcckpt.direct.stores import OwnStore
from hpcckpt.storage.batches import batched_by_bytes
from hpcckpt.storage.boxes import corner, extent, within
from hpcckpt.storage.memory import Array
from hpcckpt.storage.transfer import Transfer

_NO_MESH = jax.sharding.Mesh(np.empty((), object), ())


class _Part(NamedTuple):
    key: str
    value: jax.Array
    chunk: OwnChunk

    @property
    def nbytes(self) -> int:
        return self.chunk.copied_bytes


class Save:
    """One process's save. Call `write_early` if it must, then `copy_rest` and `write_rest`."""

    def __init__(
        self, plan: SavePlan, values: Sequence[jax.Array], store: OwnStore, transfer: Transfer
    ) -> None:
        self._store, self._transfer = store, transfer
        parts = [_Part(key, values[number], chunk) for key, number, chunk in plan.parts]
        # As much as the limit allows is kept for the background, and so comes last.
        limit = plan.rules.bytes_in_flight or math.inf
        self._rest = next(batched_by_bytes(reversed(parts), limit), [])[::-1]
        self._early = list(batched_by_bytes(parts[: len(parts) - len(self._rest)], limit / 2))
        self._on_host: dict[str, Array] = {}

    @property
    def must_write_early(self) -> bool:
        return bool(self._early)

    def write_early(self) -> None:
        """Writes what the limit has no room for. One batch is copied while another is written."""
        batches, self._early = self._early, []
        with ThreadPoolExecutor(1) as copier:
            copying = copier.submit(_to_host, batches[0])
            for following in [*batches[1:], []]:
                chunks = copying.result()
                copying = copier.submit(_to_host, following)
                self._store.add(chunks, self._transfer)
                chunks.clear()

    def copy_rest(self) -> None:
        """Copies the rest to the host. The caller may then change, donate or delete its arrays."""
        self._on_host, self._rest = _to_host(self._rest), []

    def write_rest(self) -> None:
        chunks, self._on_host = self._on_host, {}
        if chunks:
            self._store.add(chunks, self._transfer)


@devices.moving_bytes()
def _to_host(parts: Sequence[_Part]) -> dict[str, Array]:
    """The chunks, by key. Each is a view of pinned memory, or of the array itself on the CPU."""
    with jax.set_mesh(_NO_MESH):  # The script's mesh does not fit an operation on one shard.
        copies = [_begin_copy(part.value, part.chunk) for part in parts]
    return {part.key: np.asarray(copy) for part, copy in zip(parts, copies, strict=True)}


def _begin_copy(value: jax.Array, part: OwnChunk) -> jax.Array | Array:
    """Returns the chunk in host memory, or on its way to pinned memory."""
    shard, is_whole = value.addressable_data(part.shard_number), part.box == part.shard_box
    if not part.copied_bytes:
        return shard if is_whole else np.asarray(shard)[within(part.box, part.shard_box)]
    pinned = shard.sharding.with_memory_kind("pinned_host")
    copy: jax.Array
    if is_whole:
        copy = jax.device_put(shard, pinned)
        return copy
    sliced = jax.lax.dynamic_slice(shard, corner(part.box, part.shard_box), extent(part.box))
    copy = jax.device_put(sliced, pinned)
    return copy.block_until_ready()  # The slice has then left the device's memory.
