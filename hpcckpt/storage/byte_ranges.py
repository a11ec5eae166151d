"""Parts of files: what a restore reads, and so what is probed and looked up around it."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

Ranges = Sequence[range]  # Byte ranges of one file. No two overlap.
FileRanges = Mapping[Path, Ranges]
WHOLE_FILE: Ranges = (range(sys.maxsize),)


def whole_files(paths: Iterable[Path]) -> FileRanges:
    return dict.fromkeys(paths, WHOLE_FILE)


def merged(ranges: Iterable[range]) -> list[range]:
    """The ranges in order, with those that touch or overlap joined."""
    found: list[range] = []
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        if found and each.start <= found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, each.stop))
        else:
            found.append(each)
    return found


def union(of_ranks: Iterable[FileRanges]) -> dict[Path, Ranges]:
    found: dict[Path, list[range]] = {}
    for files in of_ranks:
        for path, ranges in files.items():
            found.setdefault(path, []).extend(ranges)
    return {path: merged(found[path]) for path in sorted(found)}


def clipped(ranges: Ranges, bounds: range) -> list[range]:
    cut = (range(max(each.start, bounds.start), min(each.stop, bounds.stop)) for each in ranges)
    return list(filter(None, cut))


def bytes_within(ranges: Ranges, bounds: range) -> int:
    return sum(map(len, clipped(ranges, bounds)))
