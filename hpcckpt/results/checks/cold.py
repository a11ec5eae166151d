"""Was a read cold? It is as warm as its warmest node at its warmest checkpoint."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.records.metadata import Node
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


class _Judged(NamedTuple):
    host: str
    moved_bytes: int
    cache: CacheEvidence
    rule: Rule


def judge(restores: Sequence[Restore], mount: Mount, shared_kernels: Set[str]) -> Verdict:
    """`shared_kernels` holds the boot ids that several host names have."""
    filesystem = kind_of(mount)
    reads = list(_judge_each(restores, filesystem, shared_kernels))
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
    return Verdict(verdict, evidence, reread // len(restores))


def _judge_each(
    restores: Sequence[Restore], filesystem: FileSystem, shared_kernels: Set[str]
) -> Iterator[_Judged]:
    rule_for = functools.cache(deciding_rule)  # Thousands of nodes come to a few cases.
    for restore in restores:
        for node, sample in zip(restore.hosts, restore.samples, strict=True):
            if sample.cache and sample.cache.needed_bytes:  # Else another replica read for it.
                shares_kernel = node.boot_id in shared_kernels
                read = NodeRead.of(
                    sample, sample.cache, filesystem, restore.stored_share, shares_kernel
                )
                yield _Judged(node.host, sample.moved_bytes, sample.cache, rule_for(read))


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
