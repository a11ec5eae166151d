"""The values in a leaf. They follow from a seed and the position, so any layout can verify them.

Each stretch of a row is a window on a pool of normally distributed numbers, with its sign and
mantissa bits flipped by a window on a pool of random bits. A hash of the position picks both
windows. That runs at the speed of a copy, compresses like trained weights, and never repeats
a block for a deduplicating store to find.
"""

import functools
import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hpcckpt.storage.boxes import Box, extent, overlap, whole, within
from hpcckpt.storage.memory import Array
from hpcckpt.workload.tensors import ITEM_SIZES, Shape

_POOL = 2**17
_STRETCH = 2**15
_BATCH_BYTES = 2**18  # Fits the CPU's cache.
_MANTISSA_BITS = {
    "float8_e5m2": 2,
    "float8_e4m3fn": 3,
    "bfloat16": 7,
    "float16": 10,
    "float32": 23,
    "float64": 52,
}


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def fill(data: Array, seed: int, dtype: str, shape: Shape, box: Box) -> None:
    rows = _as_rows(data)
    for where, base, flips in _batches(seed, dtype, shape, box):
        np.bitwise_xor(base, flips, out=rows[where])


def matches(data: Array, seed: int, dtype: str, shape: Shape, box: Box) -> bool:
    """Compares bits. Where the box reaches past the stored shape, it must hold zeros."""
    if data.shape != extent(box) or data.itemsize != ITEM_SIZES[dtype]:
        return False
    stored = overlap(box, whole(shape))
    if stored is None:
        return not _as_rows(data).any()
    rows = _as_rows(data[within(stored, box)])
    if stored != box and np.count_nonzero(_as_rows(data)) != np.count_nonzero(rows):
        return False
    return all(
        np.array_equal(np.bitwise_xor(base, flips, out=base), rows[where])
        for where, base, flips in _batches(seed, dtype, shape, stored)
    )


def _as_rows(data: Array) -> Array:
    return data.view(f"u{data.itemsize}").reshape(-1, data.shape[-1] if data.ndim else 1)


def _batches(
    seed: int, dtype: str, shape: Shape, box: Box
) -> Iterator[tuple[tuple[slice, slice], Array, Array]]:
    shape, box = shape or (1,), box or ((0, 1),)
    rows = np.zeros(1, np.uint64)
    for length, (start, stop) in zip(shape[:-1], box[:-1], strict=True):
        rows = np.add.outer(rows * np.uint64(length), np.arange(start, stop, dtype=np.uint64))
        rows = rows.ravel()
    first, last = box[-1]
    bases, flips = _pools(dtype)
    for stretch in range(first // _STRETCH, -(-last // _STRETCH)):
        origin = stretch * _STRETCH
        low, high = max(first, origin), min(last, origin + _STRETCH)
        hashes = _mix(_mix(rows + np.uint64(seed)) + np.uint64(stretch))
        base_at = (hashes % _POOL).astype(np.intp) + (low - origin)
        flips_at = ((hashes >> 32) % _POOL).astype(np.intp) + (low - origin)
        base_windows = sliding_window_view(bases, high - low)
        flip_windows = sliding_window_view(flips, high - low)
        step = max(1, _BATCH_BYTES // ((high - low) * bases.itemsize))
        for row in range(0, rows.size, step):
            batch = slice(row, row + step)
            where = (batch, slice(low - first, high - first))
            yield where, base_windows[base_at[batch]], flip_windows[flips_at[batch]]


def _mix(numbers: Array) -> Array:
    """SplitMix64."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = numbers ^ (numbers >> 31)
    return mixed


@functools.cache
def _pools(dtype: str) -> tuple[Array, Array]:
    width, unsigned = 8 * ITEM_SIZES[dtype], f"u{ITEM_SIZES[dtype]}"
    bases, flips, draws = _mix(np.arange(3 * (_POOL + _STRETCH), dtype=np.uint64)).reshape(3, -1)
    mask, exponents = 1 if dtype == "bool" else 2**width - 1, np.zeros_like(bases)
    if mantissa := _MANTISSA_BITS.get(dtype):
        # A sum of four uniform integers: near enough to normal, and the same bits on every CPU.
        normal = (draws.view(np.uint16).reshape(-1, 4).sum(axis=1, dtype=np.int64) - 2**17) / 2**21
        biased = np.frexp(np.abs(normal) + 2**-22)[1] + 2 ** (width - mantissa - 2) - 2
        # No zeros or subnormals: Orbax broadcasts to replicas by adding, which changes their bits.
        exponents = np.maximum(biased, 1).astype(np.uint64) << np.uint64(mantissa)
        mask = 1 << (width - 1) | (1 << mantissa) - 1
    return (bases & mask | exponents).astype(unsigned), (flips & mask).astype(unsigned)
