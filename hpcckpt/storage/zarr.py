"""A zarr array: its header, and the keys of its chunks."""

import enum
import functools
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt.storage.boxes import Box, cell_box, cells_touching

HEADER_NAMES = ("zarr.json", ".zarray")  # In zarr 3, and in zarr 2.
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC32C = {"name": "crc32c"}
_KINDS_REMEMBERED = 256  # A model's thousands of leaves have few distinct shapes.


class Trailer(enum.IntEnum):
    """What follows a chunk's bare bytes. The value is its length."""

    NONE = 0
    CHECKSUM = 4
    SHARD_INDEX = 20  # Stock Orbax wraps each zarr 3 chunk in a shard of one.


class ZarrArray(NamedTuple):
    name: str
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    dtype: str
    trailer: Trailer | None  # None if a chunk is not its bare bytes, as when it is compressed.
    key_prefix: tuple[str, ...] = ("c",)
    separator: str = "."

    @classmethod
    def parse(cls, name: str, content: bytes) -> "ZarrArray":
        return cls(name, *_parse(content)[1:])

    def header(self) -> bytes:
        return _header(_nameless(self))

    def chunks(self, box: Box) -> list[tuple[str, Box]]:
        """The key and the box of each chunk that overlaps this one."""
        prefix = key_prefix(self.name)
        return [(prefix + key, chunk) for key, chunk in _chunks(_nameless(self), box)]


def _nameless(array: ZarrArray) -> ZarrArray:
    return ZarrArray("", *array[1:])


@functools.lru_cache(_KINDS_REMEMBERED)
def _chunks(array: ZarrArray, box: Box) -> list[tuple[str, Box]]:
    return [
        (
            array.separator.join([*array.key_prefix, *map(str, cell)]) or "0",
            cell_box(cell, array.chunk_shape),
        )
        for cell in cells_touching(box, array.chunk_shape, array.shape)
    ]


@functools.lru_cache(_KINDS_REMEMBERED)
def _parse(content: bytes) -> ZarrArray:
    header = json.loads(content)
    shape = tuple(header["shape"])
    if header["zarr_format"] == 2:
        is_bare = header["order"] == "C" and not (header["compressor"] or header["filters"])
        trailer = Trailer.NONE if is_bare else None
        separator = header.get("dimension_separator", ".")
        return ZarrArray(
            "", shape, tuple(header["chunks"]), header["dtype"], trailer, (), separator
        )
    keys = header["chunk_key_encoding"]
    chunk_shape = header["chunk_grid"]["configuration"]["chunk_shape"]
    return ZarrArray(
        "",
        shape,
        tuple(chunk_shape),
        header["data_type"],
        _trailer(header["codecs"], chunk_shape) if keys["name"] == "default" else None,
        separator=keys.get("configuration", {}).get("separator", "/"),
    )


@functools.lru_cache(_KINDS_REMEMBERED)
def _header(array: ZarrArray) -> bytes:
    zeros: dict[str, object] = {"bool": False, "complex64": [0, 0], "complex128": [0, 0]}
    header = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": array.shape,
        "data_type": array.dtype,
        "fill_value": zeros.get(array.dtype, 0),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": array.chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [_BYTES, _CRC32C] if array.trailer is Trailer.CHECKSUM else [_BYTES],
    }
    return json.dumps(header, separators=(",", ":")).encode()


def key_prefix(name: str) -> str:
    """The prefix that TensorStore gives to all keys of the array of this name."""
    return name if not name or name.endswith("/") else f"{name}/"


def contiguous_chunk_shape(shape: Sequence[int], item_size: int, target: int) -> tuple[int, ...]:
    """Cuts a C-ordered array evenly into contiguous chunks of about `target` bytes or fewer."""
    for axis, length in enumerate(shape):
        row_bytes = math.prod(shape[axis + 1 :]) * item_size
        if row_bytes > target:
            continue
        small = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
        divisors = {*small, *(length // n for n in small)}
        fitting = [n for n in divisors if n * row_bytes <= target]
        rows = max([n for n in fitting if n * row_bytes >= target // 8], default=0)
        if length in fitting:
            rows = length
        elif not rows:  # A prime length: one large chunk is better than thousands of tiny ones.
            rows = min(divisors - set(fitting))
        return (*[1] * axis, rows, *shape[axis + 1 :])
    return tuple(1 for _ in shape)


def _trailer(codecs: list[dict[str, object]], chunk_shape: list[int]) -> Trailer | None:
    # TensorStore leaves the byte order out for types of one byte.
    bare: list[object] = [[_BYTES], [{"name": "bytes"}]]
    if codecs in bare:
        return Trailer.NONE
    if codecs[:1] in bare and codecs[1:] == [_CRC32C]:
        return Trailer.CHECKSUM
    shard_of_one = {"chunk_shape": chunk_shape, "index_codecs": [_BYTES, _CRC32C]}
    wrapped = [
        [{"name": "sharding_indexed", "configuration": shard_of_one | {"codecs": inner}}]
        for inner in bare
    ]
    return Trailer.SHARD_INDEX if codecs in wrapped else None
