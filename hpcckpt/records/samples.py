"""What each node measured in one step, and its stored form in a launch's nodes/ folder."""

import enum
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import msgspec

SHORTEST_WAIT = 1.0  # A node records no wait of fewer seconds.


class Eviction(enum.StrEnum):
    """How a node tried to empty its page cache. Files store the position in this list."""

    NONE = "none"
    FADVISE = "fadvise"
    DROP_CACHES = "drop-caches"


class Network(NamedTuple):
    """What came over the network to a node during one restore, for whichever program."""

    bytes: int
    is_exact: bool = True  # Else it is an upper bound.
    read_by_others: int = 0  # What other programs read from that file system meanwhile.
    uncounted_bytes: int = 0  # Of the probed files, what may have come without being counted.


class CacheEvidence(NamedTuple):
    """What one node saw of its cache around one restore. A probe that cannot tell gives None."""

    probed_bytes: int  # The size of the files, or ranges of a shared file, that hold its shards.
    resident_bytes: int | None  # How much of that was in its page cache just before.
    needed_bytes: int  # The uncompressed size of the distinct shards that it read.
    fetched_bytes: int | None  # What it fetched from storage during the restore.
    eviction: Eviction
    wrote: bool  # It wrote some of those bytes itself.
    read_before: bool
    # Probed only where the client has a cache of its own, which eviction does not reach.
    resident_before_eviction: int | None = None
    least_bytes: int | None = None  # The least that `needed_bytes` can be once compressed.
    # False if the probes ran after the restore, so as not to warm the metadata cache for it.
    probed_first: bool = True
    resident_after: int | None = None  # What they found then.
    # It was in an earlier launch on these checkpoints, and so may have looked their files up.
    took_part: bool = True
    dropped_lookups: bool = False  # It dropped its caches once more after the probes.
    on_node_disk: bool | None = False  # The client keeps one of the files on a disk of its own.
    network: Network | None = None
    read_nearby: bool = False  # It had read some part of the shared file before.


class TargetUse(NamedTuple):
    """One node's use of one storage target in one step."""

    target: int  # Its index.
    bytes: int
    seconds: float  # Until the data of all the node's ranks that used it had moved.
    request_seconds: float | None = None  # Summed over the requests, where the client counts them.


class Wait(NamedTuple):
    """A time in which storage held one of a node's ranks, and the node moved almost nothing."""

    start: float  # From the start of the step. Negative for one between it and the step before.
    seconds: float
    done: float  # The share of the node's bytes that had moved by then.


class NodeSample(NamedTuple):
    """One node's part in one step."""

    seconds: float  # Until its own data had moved.
    moved_bytes: int  # What its ranks asked of the file system.
    direct_bytes: int  # Of those, with O_DIRECT.
    cache: CacheEvidence | None = None  # Of a restore.
    targets: Sequence[TargetUse] = ()  # Slowest first; a sample, if there are many.
    waits: Sequence[Wait] = ()  # Longest first.


_EVICTIONS = list(Eviction)
_STORED_NONE = -1


class _Columns(msgspec.Struct, omit_defaults=True):
    """The stored form. A list for each figure keeps the file small with thousands of nodes."""

    seconds: list[float]
    moved: list[int]
    direct: list[int]
    probed: list[int] = []
    resident: list[int] = []
    needed: list[int] = []
    fetched: list[int] = []
    evicted: list[int] = []
    wrote: list[int] = []
    read_before: list[int] = []
    resident_before_eviction: list[int] = []
    least: list[int] = []
    probed_first: list[bool] = []
    resident_after: list[int | None] = []
    took_part: list[bool] = []
    dropped_lookups: list[bool] = []
    on_node_disk: list[bool | None] = []
    network: list[Network | None] = []
    read_nearby: list[bool] = []
    targets: list[Sequence[TargetUse]] = []
    waits: list[Sequence[Wait]] = []


# Each of these has a column of the same name, which is left out if all nodes have the default.
_OPTIONAL_FIELDS = CacheEvidence._fields[CacheEvidence._fields.index("probed_first") :]


def encode_samples(samples: Sequence[NodeSample]) -> bytes:
    def stored(count: int | None) -> int:
        return _STORED_NONE if count is None else count

    def if_any(counts: list[int | None]) -> list[int]:
        return [] if all(count is None for count in counts) else list(map(stored, counts))

    caches = [sample.cache for sample in samples if sample.cache]
    more: dict[str, Any] = {
        name: [getattr(cache, name) for cache in caches]
        for name in _OPTIONAL_FIELDS
        if any(getattr(cache, name) != CacheEvidence._field_defaults[name] for cache in caches)
    }
    for name in ("targets", "waits"):
        if any(column := [getattr(sample, name) for sample in samples]):
            more[name] = column
    columns = _Columns(
        **more,
        seconds=[round(sample.seconds, 6) for sample in samples],
        moved=[sample.moved_bytes for sample in samples],
        direct=[sample.direct_bytes for sample in samples],
        probed=[cache.probed_bytes for cache in caches],
        resident=[stored(cache.resident_bytes) for cache in caches],
        needed=[cache.needed_bytes for cache in caches],
        fetched=[stored(cache.fetched_bytes) for cache in caches],
        evicted=[_EVICTIONS.index(cache.eviction) for cache in caches],
        wrote=[int(cache.wrote) for cache in caches],
        read_before=[int(cache.read_before) for cache in caches],
        resident_before_eviction=if_any([cache.resident_before_eviction for cache in caches]),
        least=if_any([cache.least_bytes for cache in caches]),
    )
    return msgspec.json.encode(columns)


def decode_samples(content: bytes) -> list[NodeSample]:
    def loaded(counts: list[int]) -> list[int | None]:
        """A column that was left out is unknown for every node."""
        known = [None if count == _STORED_NONE else count for count in counts]
        return known or [None] * len(columns.probed)

    columns = msgspec.json.decode(content, type=_Columns)
    figures = (columns.seconds, columns.moved, columns.direct)
    lists = columns.targets or repeat(()), columns.waits or repeat(())
    if not columns.probed:
        return list(map(NodeSample, *figures, repeat(None), *lists))
    caches = map(
        CacheEvidence,
        columns.probed,
        loaded(columns.resident),
        columns.needed,
        loaded(columns.fetched),
        [_EVICTIONS[index] for index in columns.evicted],
        map(bool, columns.wrote),
        map(bool, columns.read_before),
        loaded(columns.resident_before_eviction),
        loaded(columns.least),
        *(
            getattr(columns, name) or repeat(CacheEvidence._field_defaults[name])
            for name in _OPTIONAL_FIELDS
        ),
    )
    return list(map(NodeSample, *figures, caches, *lists))


def sum_if_known(counts: Iterable[int | None]) -> int | None:
    """The sum, or None if any count is unknown."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total
