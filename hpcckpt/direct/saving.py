"""Takes this process's part of some arrays off their devices, and hands it to a store."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from hpcckpt.direct import devices
from hpcckpt.direct.reading import in_groups
from hpcckpt.direct.stores import Store
from hpcckpt.storage.boxes import Box, cut, extent, from_slices, within
from hpcckpt.storage.memory import Array
from hpcckpt.storage.transfer import Transfer
from hpcckpt.storage.zarr import Trailer, ZarrArray, contiguous_chunk_shape, key_prefix

# A reader must take a checksummed chunk whole, so a shard is cut into several. Each costs an entry
# in the index and some Python, which sets the least size.
_CHUNKS_IN_A_SHARD = 4
_LEAST_CHECKSUMMED_BYTES, _MOST_CHECKSUMMED_BYTES = 512 * 2**10, 4 * 2**20
_MOST_UNCHECKED_BYTES = 32 * 2**20  # The least that a limit on bytes in flight can hold to.


class SaveOptions(NamedTuple):
    checksums: bool
    replica_parallel: bool
    bytes_in_flight: int  # 0 is no limit.


class _Cut(NamedTuple):
    """A part of a shard that leaves its device in one copy. Leaves of one kind share it."""

    shard_number: int  # Among this process's.
    shard_box: Box
    box: Box
    nbytes: int
    is_on_device: bool
    chunks: list[tuple[str, tuple[slice, ...]]]  # The end of each key, and where it is in the part.


class _Part(NamedTuple):
    name: str
    value: jax.Array
    cut: _Cut

    @property
    def nbytes(self) -> int:
        """What a copy of it takes. One that is in host memory already needs none."""
        return self.cut.nbytes if self.cut.is_on_device else 0


class Save:
    """One save of one process. Call `write_early` if `must_write_early`, `copy_rest`, `finish`."""

    def __init__(
        self, values: Mapping[str, jax.Array], is_packed: bool, options: SaveOptions
    ) -> None:
        self._options, self._is_packed = options, is_packed
        self._arrays: list[ZarrArray] = []
        parts: list[_Part] = []
        kinds: dict[object, tuple[ZarrArray, list[_Cut]]] = {}
        for name, value in values.items():
            kind = (value.sharding, value.shape, value.dtype)
            if kind not in kinds:
                array = self._describe(value)
                kinds[kind] = array, self._cuts(array, value)
            array, cuts = kinds[kind]
            self._arrays.append(ZarrArray(name, *array[1:]))
            parts += [_Part(name, value, each) for each in cuts]

        # As much as the limit allows is kept for the background, and so comes last.
        limit = options.bytes_in_flight or math.inf
        self._rest = next(in_groups(reversed(parts), limit), [])[::-1]
        self._early = list(in_groups(parts[: len(parts) - len(self._rest)], limit / 2))
        self._on_host: dict[str, Array] = {}

    @property
    def must_write_early(self) -> bool:
        return bool(self._early)

    def write_early(self, store: Store, transfer: Transfer) -> None:
        """Writes what the limit has no room for. One batch is copied while another is written."""
        batches, self._early = self._early, []
        with ThreadPoolExecutor(1) as copier:
            copying = copier.submit(_to_host, batches[0])
            for following in [*batches[1:], []]:
                chunks = copying.result()
                copying = copier.submit(_to_host, following)
                store.add(chunks, transfer, self._options.checksums)
                chunks.clear()

    def copy_rest(self) -> None:
        """After this, the caller may change, donate or delete its arrays."""
        self._on_host, self._rest = _to_host(self._rest), []

    def finish(self, store: Store, transfer: Transfer) -> None:
        chunks, self._on_host = self._on_host, {}
        if chunks:
            store.add(chunks, transfer, self._options.checksums)
        store.finish(self._arrays[jax.process_index() :: jax.process_count()], transfer)

    def _piece_shape(self, value: jax.Array) -> tuple[int, ...]:
        """What one device writes: its shard, or its replica's slice of that."""
        shape = list(value.sharding.shard_shape(value.shape))
        if self._options.replica_parallel:
            copies = value.sharding.num_devices * math.prod(shape) // value.size
            for axis, length in enumerate(shape):
                if length % copies == 0:
                    shape[axis] //= copies
                    break
        return tuple(shape)

    def _describe(self, value: jax.Array) -> ZarrArray:
        shape, item_size = self._piece_shape(value), value.dtype.itemsize
        if self._is_packed:  # Else each chunk would be a file.
            target = _MOST_UNCHECKED_BYTES
            if self._options.checksums:
                share = math.prod(shape) * item_size // _CHUNKS_IN_A_SHARD
                target = min(max(share, _LEAST_CHECKSUMMED_BYTES), _MOST_CHECKSUMMED_BYTES)
            shape = contiguous_chunk_shape(shape, item_size, target)
        trailer = Trailer.CHECKSUM if self._options.checksums else Trailer.NONE
        return ZarrArray("", value.shape, shape, value.dtype.name, trailer)

    def _cuts(self, array: ZarrArray, value: jax.Array) -> list[_Cut]:
        is_on_device, item_size = devices.is_on_device(value.sharding), value.dtype.itemsize
        most_elements = value.size
        if is_on_device and self._options.bytes_in_flight:
            most_elements = self._options.bytes_in_flight // 2 // item_size
        pieces = array._replace(chunk_shape=self._piece_shape(value))
        cuts = []
        for number, shard in enumerate(value.addressable_shards):
            shard_box = from_slices(shard.index, value.shape)
            for _, piece in pieces.chunks(shard_box)[shard.replica_id :][:1]:
                # A part of a shard takes device memory for a moment, so it is kept small.
                is_whole = piece == shard_box and math.prod(extent(piece)) <= most_elements
                small = min(most_elements, devices.MOST_PART_BYTES // item_size)
                for box in [piece] if is_whole else cut(piece, array.chunk_shape, small):
                    chunks = [(key, within(chunk, box)) for key, chunk in array.chunks(box)]
                    nbytes = math.prod(extent(box)) * item_size
                    cuts.append(_Cut(number, shard_box, box, nbytes, is_on_device, chunks))
        return cuts


def _to_host(parts: Sequence[_Part]) -> dict[str, Array]:
    """The chunks of these parts, by key."""
    copies = [_begin_copy(part.value, part.cut) for part in parts]
    chunks: dict[str, Array] = {}
    for part, copy in zip(parts, copies, strict=True):
        data, prefix = np.asarray(copy), key_prefix(part.name)  # A view of the pinned memory.
        chunks |= {prefix + key: data[index] for key, index in part.cut.chunks}
    return chunks


def _begin_copy(value: jax.Array, part: _Cut) -> jax.Array | Array:
    """The part in host memory, or on its way to pinned memory."""
    shard = value.addressable_data(part.shard_number)
    if not part.is_on_device:
        view: Array = np.asarray(shard)[within(part.box, part.shard_box)]
        return view
    pinned = shard.sharding.with_memory_kind("pinned_host")
    copy: jax.Array
    if part.box == part.shard_box:
        copy = jax.device_put(shard, pinned)
        return copy
    corner = [start - base for (start, _), (base, _) in zip(part.box, part.shard_box, strict=True)]
    copy = jax.device_put(jax.lax.dynamic_slice(shard, corner, extent(part.box)), pinned)
    return copy.block_until_ready()  # The slice has then left the device's memory.
