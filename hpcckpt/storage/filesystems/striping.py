"""How a parallel file system spreads a file over its storage targets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from hpcckpt import text
from hpcckpt.storage.byte_ranges import WHOLE_FILE, Ranges, bytes_within

UNKNOWN = "unknown"  # In a record, where the file system's tool would not tell a folder's layout.
FEW_TARGETS = 16  # Fewer than this are taken to hold a job of many ranks back.


class Striping(NamedTuple):
    """What the user has asked for. Zero and empty text keep that part of the folder's layout."""

    stripe_count: int = 0  # -1 is all targets.
    stripe_size: int = 0
    ost_pool: str = ""


class Component(msgspec.Struct, frozen=True, omit_defaults=True):
    """The layout of one range of a file. A plain layout has only one."""

    count: int = 0  # In a folder's layout, -1 is all targets, and 0 the servers' default.
    size: int = 0
    pool: str = ""
    end: int | None = None  # None is the end of the file.
    on_metadata_server: bool = False
    is_overstriped: bool = False  # One target may hold several stripes.
    is_compressed: bool = False

    def __str__(self) -> str:
        words = text.count(self.count, "stripe") if self.count > 0 else "stripes"
        words += f" of {text.size(self.size)}" if self.size else ""
        words += " on every OST" if self.count == -1 else ""
        words += f" in pool {self.pool}" if self.pool else ""
        words = "on the metadata server" if self.on_metadata_server else words
        return words + (f" up to {text.size(self.end)}" if self.end else "")


FileLayout = Sequence[Component]  # Empty where it is unknown.


class StoredFile(NamedTuple):
    layout: FileLayout
    bytes_by_target: dict[int, int]


def describe(layout: FileLayout) -> str:
    return ", then ".join(map(str, layout))


def ranges(layout: FileLayout, file_size: int) -> Iterator[tuple[Component, range]]:
    """The bytes that each component holds of a file of this size."""
    start = 0
    for component in layout:
        stop = max(start, min(component.end or file_size, file_size))
        yield component, range(start, stop)
        start = stop


def uncounted_bytes(layout: FileLayout, file_size: int, wanted: Ranges = WHOLE_FILE) -> int:
    """The wanted bytes that may reach a client without showing in its counters for the targets."""
    parts = ranges(layout, file_size)
    return sum(
        bytes_within(wanted, held)
        for part, held in parts
        if part.on_metadata_server or part.is_compressed
    )


def is_on_one_stripe(layout: FileLayout, file_size: int) -> bool:
    """Whether most of a file of this size lies on one stripe, as it does by servers' default."""
    narrow = sum(len(held) for part, held in ranges(layout, file_size) if part.count in (0, 1))
    return narrow > file_size / 2


def departures(layout: FileLayout, asked: Striping) -> list[str]:
    """The names of the settings that were asked for, and that this layout does not meet."""
    last = layout[-1]
    got = Striping(last.count, last.size, last.pool)
    is_met = {
        name: value in (0, -1, "", own)
        for name, value, own in zip(Striping._fields, asked, got, strict=True)
    }
    is_met["ost_pool"] |= asked.ost_pool.endswith(f".{got.ost_pool}")  # As FILESYSTEM.POOL.
    return [name for name in is_met if not is_met[name]]


def target_name(index: int) -> str:
    return f"OST{index:04x}"
