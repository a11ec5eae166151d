"""The CRC-32Cs that follow a chunk in its file.

The first is of the whole chunk, and is all that TensorStore sees. For a chunk of several blocks,
the CRC so far at the end of each other block follows, so that a reader can verify any block alone.
"""

import errno
import struct

from fastcrc import crc32

CHECKSUM_BYTES = 4
_MIB = 2**20


def block_bytes(chunk_bytes: int) -> int:
    """This is part of the stored format: a change would make existing chunks fail to verify."""
    return _MIB if chunk_bytes > 8 * _MIB else _MIB // 2


def length(chunk_bytes: int, block: int) -> int:
    return CHECKSUM_BYTES * -(-chunk_bytes // block)


def of(chunk: memoryview) -> bytes:
    block, so_far, sums = block_bytes(len(chunk)), 0, []
    for start in range(0, len(chunk), block):
        so_far = crc32.iscsi(chunk[start : start + block], so_far)
        sums.append(so_far)
    return struct.pack(f"<{len(sums)}I", so_far, *sums[:-1])


def verify(key: str, data: memoryview, expected: memoryview | bytes, so_far: int = 0) -> None:
    if crc32.iscsi(data, so_far) != int.from_bytes(expected, "little"):
        raise OSError(errno.EIO, f"chunk {key} fails its checksum")


def verify_blocks(key: str, data: memoryview, sums: bytes, first: int, stop: int) -> None:
    """`data` is the blocks from number `first` up to `stop`, and `sums` all of the chunk's."""
    in_order = bytes(CHECKSUM_BYTES) + sums[CHECKSUM_BYTES:] + sums[:CHECKSUM_BYTES]
    before, after = (in_order[n * CHECKSUM_BYTES :][:CHECKSUM_BYTES] for n in (first, stop))
    verify(key, data, after, int.from_bytes(before, "little"))
