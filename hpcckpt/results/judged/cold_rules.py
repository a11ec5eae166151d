"""Was one node's restore cold? The first rule that holds decides, and they err against cold.

Warmth is believed from any probe. Cold needs one that is known to hold on that file system.
docs/cold-reads.md lists the rules under the same names, in the same order.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from hpcckpt.records.samples import CacheEvidence, Eviction, NodeSample
from hpcckpt.storage.filesystems.base import FileSystem

Cache = Literal["cold", "warm", "unproven"]
WARMEST_FIRST: tuple[Cache, ...] = ("warm", "unproven", "cold")
MOST_RESIDENT = 0.01
# Compression makes the distinct bytes that a node must fetch an estimate, hence the margin.
LEAST_FETCHED = 0.9
# To commit a save, one rank may read the indexes in every rank's files. They are less than this.
_MOST_INDEX = 0.1


def cached_bytes(cache: CacheEvidence, filesystem: FileSystem) -> int | None:
    """The bytes cached before the restore. Evicted ones count if the client has its own cache."""
    before = cache.resident_before_eviction
    if filesystem.own_cache and before and before > _MOST_INDEX * cache.probed_bytes:
        return before
    return cache.resident_bytes


def delivered_bytes(cache: CacheEvidence, filesystem: FileSystem) -> int | None:
    """What storage delivered to the node during the restore, where that is known exactly."""
    is_exact = cache.network.is_exact if cache.network else filesystem.counts_fetches
    return cache.fetched_bytes if is_exact else None


def _was_resident(cache: CacheEvidence, filesystem: FileSystem, most: float) -> bool | None:
    """Whether over `most` bytes were in the page cache before the restore."""
    if cache.probed_first:
        resident = cached_bytes(cache, filesystem)
        return None if resident is None else resident > most
    if cache.resident_after is None or cache.network is None:
        return None
    # What is there afterwards, and did not come over the network, was there before. Other programs
    # may have caused some of the traffic.
    network = cache.network
    at_least = cache.resident_after - network.bytes - network.uncounted_bytes
    if at_least > most:
        return True
    return False if network.is_exact and at_least + network.read_by_others <= most else None


def _was_delivered(cache: CacheEvidence, filesystem: FileSystem, least: float) -> bool | None:
    """Whether storage delivered `least` bytes. An upper bound can only show that it did not."""
    if network := cache.network:
        if network.bytes + network.uncounted_bytes < least:
            return False
        return (
            True if network.is_exact and network.bytes - network.read_by_others >= least else None
        )
    fetched = delivered_bytes(cache, filesystem)
    return None if fetched is None else fetched >= least


def _stored_size_of_shards(cache: CacheEvidence, stored_share: float) -> float:
    """Estimates the stored size of the shards that a node needed, as the lower of two figures.

    With small leaves, most of what a save writes is metadata and superseded copies of its index,
    so `stored_share` alone would hide that the shards were compressed.
    """
    by_share = cache.needed_bytes * min(stored_share or 1, 1)
    return min(by_share, cache.least_bytes or cache.needed_bytes)


class NodeRead(NamedTuple):
    """One node's restore of one checkpoint, in the terms that the rules use."""

    filesystem: FileSystem
    covered: bool  # The probed files hold the bytes that it needed.
    direct: bool  # Every byte went by O_DIRECT.
    resident: bool | None  # Over 1% was in the page cache beforehand. None: no probe works.
    delivered: bool | None  # Storage delivered 90% of the bytes. None: no counter is exact.
    delivered_all: bool  # By a counter that no other program can move.
    had_the_bytes: bool  # The node had written or read some of them before.
    evicted: bool
    shares_cache: bool  # Possibly, with another node, as containers do.
    counted: bool = True  # The engine told how many bytes it read.
    read_nearby: bool = False  # The node had read some part of the shared file.
    on_node_disk: bool | None = False  # None: the client would not say.
    # The page cache was probed only afterwards, and the counters do not tell how it was before.
    probed_too_late: bool = False
    opened_first: bool = True  # The probes had looked the files up when the clock started.
    took_part: bool = True  # The node was in an earlier launch on these checkpoints.
    came_by_network: bool = False  # All of it did, even after taking off other programs' reads.
    past_is_known: bool = True  # The run's records tell of every launch that has had these bytes.

    @classmethod
    def of(
        cls,
        sample: NodeSample,
        cache: CacheEvidence,
        filesystem: FileSystem,
        stored_share: float = 1.0,
        shares_cache: bool = False,
        past_is_known: bool = True,
    ) -> "NodeRead":
        """`stored_share` is what the save wrote for each byte of state, or 0 if unknown."""
        wanted = _stored_size_of_shards(cache, stored_share)
        distinct = min(wanted, cache.probed_bytes, sample.moved_bytes)
        resident = _was_resident(cache, filesystem, MOST_RESIDENT * distinct)
        delivered = _was_delivered(cache, filesystem, LEAST_FETCHED * distinct)
        own_fetched = None if filesystem.remote else delivered_bytes(cache, filesystem)
        nearly_all = (1 - MOST_RESIDENT) * min(sample.moved_bytes, cache.probed_bytes)
        return cls(
            filesystem=filesystem,
            covered=sample.moved_bytes > 0 and cache.probed_bytes >= LEAST_FETCHED * wanted,
            direct=sample.direct_bytes >= sample.moved_bytes,
            resident=resident,
            delivered=delivered,
            delivered_all=own_fetched is not None and own_fetched >= nearly_all,
            had_the_bytes=cache.wrote or cache.read_before,
            evicted=cache.eviction is not Eviction.NONE,
            shares_cache=shares_cache,
            counted=sample.moved_bytes > 0,
            read_nearby=cache.read_nearby,
            on_node_disk=cache.on_node_disk,
            probed_too_late=cache.resident_after is not None
            and (resident is None or not delivered),
            opened_first=cache.probed_first and not cache.dropped_lookups,
            took_part=cache.took_part,
            came_by_network=bool(cache.network and _was_delivered(cache, filesystem, nearly_all)),
            past_is_known=past_is_known,
        )


def _went_past_the_cache(read: NodeRead) -> bool:
    """A remote file system's counter covers the whole node, so it can only disprove this."""
    if read.filesystem.remote:
        return read.filesystem.direct_bypasses_cache and read.delivered is not False
    return read.delivered is True


def _may_have_had_a_copy(read: NodeRead) -> bool:
    """A node that had never opened the files cannot have had them on its disk."""
    if read.on_node_disk is None:
        return read.had_the_bytes or read.opened_first or not read.past_is_known
    return read.on_node_disk


class Rule(NamedTuple):
    name: str
    verdict: Cache
    reason: str
    holds: Callable[[NodeRead], bool]


RULES = (
    Rule(
        "memory",
        "warm",
        "the file system is held in memory",
        lambda read: read.filesystem.in_memory,
    ),
    Rule(
        "not-counted",
        "unproven",
        "the engine could not count the bytes that it read",
        lambda read: not read.counted,
    ),
    Rule(
        "not-covered",
        "unproven",
        "the probes did not cover the bytes that were read",
        lambda read: not read.covered,
    ),
    Rule(
        "node-disk",
        "warm",
        "the client served the files from a cache on its own disk",
        lambda read: read.on_node_disk is True and read.delivered is False,
    ),
    Rule(
        "maybe-node-disk",
        "unproven",
        "the client may have served the files from a cache on its own disk",
        lambda read: (
            _may_have_had_a_copy(read)
            and read.delivered is not False
            and (read.direct or not read.resident)
        ),
    ),
    Rule(
        "direct",
        "cold",
        "O_DIRECT bypassed the cache",
        lambda read: read.direct and _went_past_the_cache(read),
    ),
    Rule(
        "resident",
        "warm",
        f"over {MOST_RESIDENT:.0%} of the bytes were in the page cache beforehand",
        lambda read: read.resident is True and not read.direct,
    ),
    Rule(
        "not-delivered",
        "warm",
        f"storage delivered under {LEAST_FETCHED:.0%} of the bytes",
        lambda read: read.delivered is False,
    ),
    Rule(
        "probed-too-late",
        "unproven",
        "the node's counters could not tell this read's traffic from other programs'",
        lambda read: read.probed_too_late,
    ),
    Rule(
        "not-resident",
        "cold",
        f"at most {MOST_RESIDENT:.0%} of the bytes were in the page cache beforehand",
        lambda read: read.resident is False and read.filesystem.page_cache_only,
    ),
    Rule(
        "delivered",
        "cold",
        "storage delivered every byte",
        lambda read: read.delivered_all,
    ),
    Rule(
        "evicted-and-delivered",
        "cold",
        "the files were evicted, and every byte then came over the network",
        lambda read: read.evicted and read.filesystem.page_cache_only and read.came_by_network,
    ),
    Rule(
        "direct-past-cache",
        "unproven",
        "the bytes were cached, and O_DIRECT is not known to bypass that here",
        lambda read: read.resident is True,
    ),
    Rule(
        "own-cache",
        "warm",
        "the node had written or read those bytes, and eviction does not reach this cache",
        lambda read: read.had_the_bytes and not read.direct and read.filesystem.own_cache,
    ),
    Rule(
        "not-evicted",
        "warm",
        "the node had written or read those bytes, and nothing was evicted",
        lambda read: read.had_the_bytes and not read.direct and not read.evicted,
    ),
    Rule(
        "familiar",
        "unproven",
        "the node had written or read those bytes, and no probe here confirms their eviction",
        lambda read: read.had_the_bytes,
    ),
    Rule(
        "read-ahead",
        "unproven",
        "the node had read another part of the file, and may have read ahead into this one",
        lambda read: read.read_nearby,
    ),
    Rule(
        "other-node",
        "cold",
        "the node had never written or read those bytes",
        lambda read: read.filesystem.remote and read.past_is_known and not read.shares_cache,
    ),
    Rule(
        "no-probe",
        "unproven",
        "no probe is known to work here",
        lambda read: True,
    ),
)


def deciding_rule(read: NodeRead) -> Rule:
    return next(rule for rule in RULES if rule.holds(read))


class MetadataVerdict(NamedTuple):
    """Cold if the restore's time includes the files' lookups and locks, as a restart's would."""

    cache: Cache = "unproven"
    reason: str = "nothing on it is recorded"


def judge_metadata(reads: Iterable[NodeRead]) -> MetadataVerdict:
    """The verdict of the warmest of these reads."""
    return min(map(_metadata_of, reads), key=lambda each: (WARMEST_FIRST.index(each.cache), each))


def _metadata_of(read: NodeRead) -> MetadataVerdict:
    data = deciding_rule(read).verdict
    if read.opened_first and read.had_the_bytes:
        return MetadataVerdict("warm", "a node had written or read those files")
    if read.opened_first:
        return MetadataVerdict("warm", "a node had to open the files first, to probe its cache")
    if data == "warm":
        return MetadataVerdict("warm", "a node had the files in its cache")
    if read.took_part:
        return MetadataVerdict("unproven", "a node may have known the files from an earlier job")
    if data != "cold" or read.shares_cache or not read.filesystem.remote:
        return MetadataVerdict("unproven", "another program may have looked the files up")
    return MetadataVerdict("cold", "no node had opened the files when the clock started")
