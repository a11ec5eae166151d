"""The layout and the OSTs that a file really has, from its `lustre.lov` attribute.

That takes one system call and no tool. The structures are those of lustre_user.h.
"""

import itertools
import os
import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hpcckpt.storage.byte_ranges import WHOLE_FILE, Ranges, clipped
from hpcckpt.storage.filesystems.striping import Component, StoredFile, ranges

_PLAIN, _PLAIN_WITH_POOL, _COMPOSITE = 0x0BD10BD0, 0x0BD30BD0, 0x0BD60BD0
_ON_MDT, _OVERSTRIPED, _COMPRESSED = 0x100, 0x200, 0x800
_IS_INSTANTIATED = 0x10
_END_OF_FILE = 2**64 - 1
_HEADER = struct.Struct("=II16xIH2x")  # Magic number, pattern, stripe size and stripe count.
_POOL = struct.Struct("16s")
_OBJECT = struct.Struct("=20xI")  # The index of its OST.
_COMPOSITE_HEADER = struct.Struct("=I10xHH14x")  # Magic number, components and further mirrors.
_ENTRY = struct.Struct("=4xI8xQI20x")  # Flags, the end of its range, and where its layout lies.


def stored_file(path: Path, wanted: Ranges = WHOLE_FILE) -> StoredFile | None:
    try:
        return decode(os.getxattr(path, "lustre.lov"), path.stat().st_size, wanted)
    except OSError:
        return None


def stripe_sizes(path: Path) -> list[int]:
    """Those of every component and mirror, whether it is in use or not. Empty if unknown."""
    try:
        attribute = os.getxattr(path, "lustre.lov")
        headers = [_HEADER.unpack_from(attribute, at) for *_, at in _entries(attribute)]
    except (OSError, struct.error):
        return []
    return [size for magic, _, size, _ in headers if size and magic in (_PLAIN, _PLAIN_WITH_POOL)]


def decode(attribute: bytes, file_size: int, wanted: Ranges = WHOLE_FILE) -> StoredFile | None:
    """The layout, and the wanted bytes on each OST. None for an unknown kind of layout."""
    try:
        parts = list(_components(attribute))
    except (struct.error, ValueError):
        return None
    layout = tuple(component for component, _ in parts)
    nbytes: Counter[int] = Counter()
    for (component, held), (_, osts) in zip(ranges(layout, file_size), parts, strict=True):
        for each, (stripe, ost) in itertools.product(clipped(wanted, held), enumerate(osts)):
            before, until = (_in_stripe(stripe, component, end) for end in (each.start, each.stop))
            nbytes[ost] += until - before
    return StoredFile(layout, dict(+nbytes)) if layout else None


def _in_stripe(stripe: int, component: Component, end: int) -> int:
    """How many of a file's first `end` bytes fall to this stripe."""
    rounds, rest = divmod(end, component.size * component.count)
    return rounds * component.size + min(max(rest - stripe * component.size, 0), component.size)


def _entries(attribute: bytes) -> list[tuple[int, ...]]:
    """An `_ENTRY` for each component. A plain layout counts as one."""
    magic, entries, _ = _COMPOSITE_HEADER.unpack_from(attribute)
    if magic != _COMPOSITE:
        return [(_IS_INSTANTIATED, _END_OF_FILE, 0)]
    places = (_COMPOSITE_HEADER.size + index * _ENTRY.size for index in range(entries))
    return [_ENTRY.unpack_from(attribute, place) for place in places]


def _components(attribute: bytes) -> Iterator[tuple[Component, list[int]]]:
    """The components that the file has reached, each with its OSTs."""
    magic, _, mirrors = _COMPOSITE_HEADER.unpack_from(attribute)
    if magic == _COMPOSITE and mirrors:
        raise ValueError("any of the mirrors may serve a read")
    for flags, end, at in _entries(attribute):
        if flags & _IS_INSTANTIATED:
            yield _plain(attribute[at:], None if end == _END_OF_FILE else end)


def _plain(attribute: bytes, end: int | None) -> tuple[Component, list[int]]:
    magic, pattern, size, count = _HEADER.unpack_from(attribute)
    if magic not in (_PLAIN, _PLAIN_WITH_POOL) or not size:
        raise ValueError("a foreign layout")
    pool, first_object = b"", _HEADER.size
    if magic == _PLAIN_WITH_POOL:
        (pool,) = _POOL.unpack_from(attribute, _HEADER.size)
        first_object += _POOL.size
    component = Component(
        count=0 if pattern & _ON_MDT else count,
        size=size,
        pool=pool.partition(b"\0")[0].decode(errors="replace"),
        end=end,
        on_metadata_server=bool(pattern & _ON_MDT),
        is_overstriped=bool(pattern & _OVERSTRIPED),
        is_compressed=bool(pattern & _COMPRESSED),
    )
    places = (first_object + stripe * _OBJECT.size for stripe in range(component.count))
    return component, [_OBJECT.unpack_from(attribute, place)[0] for place in places]
