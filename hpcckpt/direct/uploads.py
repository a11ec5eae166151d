"""Restores shards to devices with memory of their own, through a few reused host buffers."""

import functools
import math
import threading
from typing import NamedTuple

import jax

from hpcckpt.direct import devices
from hpcckpt.direct.reading import Reader, Shard
from hpcckpt.storage.batches import batched_by_bytes
from hpcckpt.storage.boxes import corner, extent
from hpcckpt.storage.memory import Array, ThreadBuffer
from hpcckpt.storage.transfer import Transfer, in_parallel

_BUFFERS = 3  # One is uploaded while two are read into.
_WITH_PADDING = 1.03  # Each part begins on a page of its own.


class _Part(NamedTuple):
    """What is read and uploaded in one go: a shard, or some of a large one."""

    own: Shard
    of: Shard
    devices: list[jax.Device]
    memory_kind: str | None

    @property
    def nbytes(self) -> int:
        return self.own.nbytes


class Uploader:
    """Each buffer has a thread, which reads into it and then uploads from it."""

    def __init__(self, reader: Reader, transfer: Transfer, bytes_in_flight: int) -> None:
        self._reader, self._transfer = reader, transfer
        share = bytes_in_flight // _BUFFERS if bytes_in_flight else math.inf
        self._buffer_bytes = int(min(share, devices.MOST_PART_BYTES))
        self._buffer = ThreadBuffer(int(self._buffer_bytes * _WITH_PADDING))
        self._lock = threading.Lock()
        self._uploaded: dict[tuple[Shard, jax.Device], jax.Array] = {}

    def upload(
        self, wanted: dict[Shard, list[jax.Device]], memory_kinds: dict[str, str | None]
    ) -> dict[str, list[jax.Array]]:
        """Returns the shards of each array, on their devices. Arrays go by their names."""
        self._missing_bytes = {shard: shard.nbytes for shard in wanted}
        parts = (
            _Part(Shard(shard.array, box), shard, holders, memory_kinds[shard.array.name])
            for shard, holders in wanted.items()
            for box in self._reader.parts(shard, self._buffer_bytes)
        )
        in_parallel(self._move, batched_by_bytes(parts, self._buffer_bytes), _BUFFERS)
        shards: dict[str, list[jax.Array]] = {name: [] for name in memory_kinds}
        for shard, holders in wanted.items():
            shards[shard.array.name] += [self._uploaded[shard, device] for device in holders]
        return shards

    @devices.moving_bytes()
    def _move(self, parts: list[_Part]) -> None:
        on_host = self._reader.read([part.own for part in parts], self._transfer, self._buffer.take)
        copies = [
            [_upload(data, device) for device in part.devices]
            for part, data in zip(parts, on_host, strict=True)
        ]
        jax.block_until_ready(copies)  # The buffer is free again.
        with self._lock:
            for part, own_copies in zip(parts, copies, strict=True):
                self._missing_bytes[part.of] -= part.nbytes
                for device, copy in zip(part.devices, own_copies, strict=True):
                    self._uploaded[part.of, device] = self._with_part(part, device, copy)

    def _with_part(self, part: _Part, device: jax.Device, copy: jax.Array) -> jax.Array:
        """The shard on this device, with one more of its parts."""
        shard = copy
        if part.own != part.of:
            so_far = self._uploaded.get((part.of, device))
            if so_far is None:
                so_far = jax.numpy.zeros(extent(part.of.box), copy.dtype, device=device)
            shard = _insert(so_far, copy, corner(part.own.box, part.of.box))
        is_whole, kind = not self._missing_bytes[part.of], part.memory_kind
        if is_whole and kind and kind != shard.sharding.memory_kind:
            shard = jax.device_put(shard, shard.sharding.with_memory_kind(kind))
        return shard.block_until_ready()


def _upload(data: Array, device: jax.Device) -> jax.Array:
    uploaded: jax.Array = jax.device_put(data, device)
    return uploaded.copy() if device.platform == "cpu" else uploaded  # There it shares the buffer.


@functools.partial(jax.jit, donate_argnums=0)
def _insert(shard: jax.Array, part: jax.Array, at: list[int]) -> jax.Array:
    return jax.lax.dynamic_update_slice(shard, part, at)
