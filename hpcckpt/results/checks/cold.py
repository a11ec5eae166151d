"""Was a read cold? It is as warm as its warmest node at its warmest checkpoint."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.records.metadata import Client, Node
from hpcckpt.records.samples import CacheEvidence, NodeSample, sum_if_known
from hpcckpt.results.checks.cold_rules import MOST_RESIDENT, NodeRead, Rule, deciding_rule
from hpcckpt.results.report import Cache
from hpcckpt.storage.filesystems.kinds import FileSystem, kind_of
from hpcckpt.storage.filesystems.mounts import Mount

SCOPE = "Cold means the clients' caches were empty. Storage servers' caches cannot be seen."
_WARMEST_FIRST: tuple[Cache, ...] = ("warm", "unproven", "cold")


class Restore(NamedTuple):
    samples: Sequence[NodeSample]
    hosts: Sequence[Node]
    stored_share: float  # Stored bytes for each byte of state.


class Verdict(NamedTuple):
    cache: Cache
    evidence: str
    reread_bytes: int = 0
    causes: frozenset[NodeRead] = frozenset()  # The kinds of read that decided it.


class _Judged(NamedTuple):
    host: str
    moved_bytes: int
    cache: CacheEvidence
    seen: NodeRead
    rule: Rule


def hosts_sharing_a_cache(clients: Iterable[Client], filesystem: FileSystem) -> set[str]:
    """Host names of one kernel are containers. Only mounts of their own keep their caches apart."""
    by_kernel: dict[str, set[tuple[str, int | None]]] = {}
    for node, device in clients:
        by_kernel.setdefault(node.boot_id, set()).add((node.host, device))
    sharing: set[str] = set()
    for mounts in by_kernel.values():
        are_apart = filesystem.cache_per_mount and all(device is not None for _, device in mounts)
        by_cache: dict[int | None, set[str]] = {}
        for host, device in mounts:
            by_cache.setdefault(device if are_apart else None, set()).add(host)
        sharing.update(*(hosts for hosts in by_cache.values() if len(hosts) > 1))
    return sharing


def judge(restores: Sequence[Restore], mount: Mount, sharing: Set[str]) -> Verdict:
    """`sharing` holds the hosts that may share a cache with another."""
    filesystem = kind_of(mount)
    reads = list(_judge_each(restores, filesystem, sharing))
    if not reads:
        return Verdict("unproven", "nothing was read")
    verdict = min({read.rule.verdict for read in reads}, key=_WARMEST_FIRST.index)
    deciding = [read for read in reads if read.rule.verdict == verdict]
    reasons = Counter(read.rule.reason for read in deciding)
    why = " or ".join(reason for reason, _ in reasons.most_common())
    hosts = sorted({read.host for read in deciding})
    if verdict == "cold":
        where = f"every read on {text.count(len(hosts), 'node')}"
    else:
        where = f"{len(deciding):,} of {len(reads):,} reads by a node ({text.some(hosts)})"
    evidence = f"on {mount.type}, in {where}, {why}{_measured(reads, filesystem)}"
    reread = sum(_reread_bytes(read, filesystem) for read in reads)
    return Verdict(verdict, evidence, reread // len(restores), frozenset(r.seen for r in deciding))


def _judge_each(
    restores: Sequence[Restore], filesystem: FileSystem, sharing: Set[str]
) -> Iterator[_Judged]:
    rule_for = functools.cache(deciding_rule)  # Thousands of nodes come to a few cases.
    for restore in restores:
        for node, sample in zip(restore.hosts, restore.samples, strict=True):
            if sample.cache and sample.cache.needed_bytes:  # Else another replica read for it.
                read = NodeRead.of(
                    sample, sample.cache, filesystem, restore.stored_share, node.host in sharing
                )
                yield _Judged(node.host, sample.moved_bytes, sample.cache, read, rule_for(read))


def _reread_bytes(read: _Judged, filesystem: FileSystem) -> int:
    """What the node's ranks asked for a second time, which its cache may have served."""
    once = read.cache.probed_bytes
    fetched = read.cache.fetched_bytes
    if filesystem.fetch_counter and read.rule.verdict == "cold" and fetched is not None:
        once = min(once, fetched)
    # Indexes and headers make a small excess that is no second read of the data.
    return read.moved_bytes - once if read.moved_bytes > once * (1 + MOST_RESIDENT) else 0


def _measured(reads: list[_Judged], filesystem: FileSystem) -> str:
    parts = []
    probed = sum(read.cache.probed_bytes for read in reads)
    resident = sum_if_known(read.cache.resident_bytes for read in reads)
    if probed and resident is not None and (filesystem.page_cache_only or resident):
        parts.append(f"{resident / probed:.1%} resident")
    fetched = sum_if_known(read.cache.fetched_bytes for read in reads)
    if filesystem.fetch_counter and fetched is not None:
        moved = sum(read.moved_bytes for read in reads)
        parts.append(f"{text.size(fetched)} fetched for {text.size(moved)} read")
    return f" ({', '.join(parts)})" if parts else ""
