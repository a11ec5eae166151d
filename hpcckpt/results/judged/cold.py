"""Was a read cold? It is as warm as its warmest node at its warmest checkpoint."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.records.metadata import Client
from hpcckpt.records.samples import CacheEvidence, Eviction, sum_if_known
from hpcckpt.results.judged.cold_rules import (
    MOST_RESIDENT,
    WARMEST_FIRST,
    Cache,
    MetadataVerdict,
    NodeRead,
    Rule,
    cached_bytes,
    deciding_rule,
    delivered_bytes,
    judge_metadata,
)
from hpcckpt.results.measured.run import MeasuredRun, Variant
from hpcckpt.results.measured.timings import Timings
from hpcckpt.storage.filesystems.base import FileSystem
from hpcckpt.storage.filesystems.kinds import kind_of


class ColdVerdict(NamedTuple):
    cache: Cache
    evidence: str
    reasons: Sequence[str] = ()  # Of the rules that decided it, the commonest first.
    causes: frozenset[NodeRead] = frozenset()  # The kinds of read that they decided.
    reread_bytes: int = 0
    evictions: frozenset[Eviction] = frozenset()
    metadata: MetadataVerdict = MetadataVerdict()


class _Judged(NamedTuple):
    host: str
    moved_bytes: int
    cache: CacheEvidence
    seen: NodeRead
    rule: Rule


def hosts_sharing_a_cache(clients: Iterable[Client], filesystem: FileSystem) -> set[str]:
    """Hosts with one boot id are containers. They share a cache unless each has its own mount."""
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


def judge_reads(run: MeasuredRun) -> list[ColdVerdict]:
    """A verdict for each variant."""
    return [judge_restores(variant.read, variant, run) for variant in run.variants]


def read_is_final(run: MeasuredRun, verdicts: Sequence[ColdVerdict], require_cold: bool) -> bool:
    """Whether the checkpoints may be deleted: the read verified every byte, and was cold enough."""
    good_enough = {"cold"} if require_cold else {"cold", "unproven"}
    is_verified = all(variant.read.is_complete for variant in run.variants)
    return is_verified and all(verdict.cache in good_enough for verdict in verdicts)


def judge_restores(restores: Timings, variant: Variant, run: MeasuredRun) -> ColdVerdict:
    if run.mlperf and run.mlperf.first_hosts:
        return ColdVerdict("unproven", _mlperfs_evidence(*run.mlperf.first_hosts))
    filesystem = kind_of(restores.mount)
    sharing = hosts_sharing_a_cache(run.clients, filesystem)
    reads = list(_judge_each(restores, variant, filesystem, sharing, run.source is None))
    if not reads:
        return ColdVerdict("unproven", "nothing was read")
    cache = min({read.rule.verdict for read in reads}, key=WARMEST_FIRST.index)
    deciding = [read for read in reads if read.rule.verdict == cache]
    reasons = [reason for reason, _ in Counter(r.rule.reason for r in deciding).most_common()]
    hosts = sorted({read.host for read in deciding})
    where = f"{len(deciding):,} of {len(reads):,} reads by a node ({text.some(hosts)})"
    if cache == "cold":
        where = f"every read on {text.count(len(hosts), 'node')}"
    return ColdVerdict(
        cache,
        f"on {restores.mount.type}, in {where}, {' or '.join(reasons)}{_probes(reads, filesystem)}",
        reasons,
        causes=frozenset(read.seen for read in deciding),
        reread_bytes=sum(_reread_bytes(read, filesystem) for read in reads) // len(restores.timed),
        evictions=frozenset(read.cache.eviction for read in reads),
        metadata=judge_metadata({read.seen for read in reads}),
    )


def _mlperfs_evidence(writer: str, reader: str) -> str:
    whose = "the writer's" if reader == writer else f"not the writer's ({writer})"
    return f"MLPerf records no cache evidence, and the reader's first host, {reader}, is {whose}"


def _judge_each(
    restores: Timings,
    variant: Variant,
    filesystem: FileSystem,
    sharing: Set[str],
    past_is_known: bool,
) -> Iterator[_Judged]:
    """`sharing` holds the hosts that may share a cache with another."""
    rule_for = functools.cache(deciding_rule)  # Thousands of nodes come to a few cases.
    state = max(restores.bytes_per_checkpoint + variant.padding_bytes, 1)
    stored = variant.stored_by_checkpoint
    for step, samples, hosts in restores.timed:
        stored_share = stored.get(step.checkpoint, state) / state
        for node, sample in zip(hosts, samples, strict=True):
            if sample.cache and sample.cache.needed_bytes:  # Else another replica read for it.
                shares_cache = node.host in sharing
                read = NodeRead.of(
                    sample, sample.cache, filesystem, stored_share, shares_cache, past_is_known
                )
                yield _Judged(node.host, sample.moved_bytes, sample.cache, read, rule_for(read))


def _reread_bytes(read: _Judged, filesystem: FileSystem) -> int:
    """What the node's ranks asked for a second time, which its cache may have served."""
    once = read.cache.probed_bytes
    fetched = delivered_bytes(read.cache, filesystem)
    if read.rule.verdict == "cold" and fetched is not None:
        once = min(once, fetched)
    # Indexes and headers make a small excess that is no second read of the data.
    return read.moved_bytes - once if read.moved_bytes > once * (1 + MOST_RESIDENT) else 0


def _probes(reads: list[_Judged], filesystem: FileSystem) -> str:
    """What the probes and counters saw in all, in brackets."""
    probed = sum(read.cache.probed_bytes for read in reads)
    resident = sum_if_known(cached_bytes(read.cache, filesystem) for read in reads)
    fetched = sum_if_known(delivered_bytes(read.cache, filesystem) for read in reads)
    parts = []
    if probed and resident is not None and (filesystem.page_cache_only or resident):
        parts.append(f"{resident / probed:.1%} resident")
    if fetched is not None:
        moved = [read.moved_bytes for read in reads]
        of_all = f" for {text.size(sum(moved))} read" if all(moved) else ""
        parts.append(f"{text.size(fetched)} fetched{of_all}")
    return f" ({', '.join(parts)})" if parts else ""
