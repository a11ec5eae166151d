"""Was a read cold? Knows what each probe is worth on each file system, and errs against cold."""

from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.records.metadata import BLIND, Node, Samples
from hpcckpt.results.report import Cache
from hpcckpt.storage.mounts import LOOP_DEVICE, RAM_DISKS, Mount

MOST_RESIDENT = 0.01
# Compression makes the distinct bytes that a node must fetch an estimate, hence the margin.
LEAST_FETCHED = 0.9
SCOPE = "Cold means the clients' caches were empty. Storage servers' caches cannot be seen."


class Trust(NamedTuple):
    """What is known to hold on a kind of file system."""

    pages: bool = False  # Its only client cache is the page cache, which mincore sees.
    fetches: bool = False  # The counter of fetched bytes is exact.
    direct: bool = False  # O_DIRECT bypasses every client cache.
    remote: bool = False  # A node caches only what it has itself written or read.
    own_cache: bool = False  # It has a client cache that eviction does not reach.
    memory: bool = False


_DISK = Trust(pages=True, fetches=True)
# Not overlayfs or bindfs: what lies below them may be cached on this node, unseen by the probes.
_TRUST = {
    **dict.fromkeys(("ext2", "ext3", "ext4", "xfs"), _DISK),
    **dict.fromkeys(("btrfs", "f2fs"), Trust(pages=True)),  # They may compress.
    **dict.fromkeys(("nfs", "nfs4"), Trust(pages=True, fetches=True, remote=True)),
    **dict.fromkeys(("tmpfs", "ramfs", "devtmpfs", "rootfs"), Trust(memory=True)),
    **dict.fromkeys(("beegfs", "ceph", "dvs", "panfs", "wekafs"), Trust(remote=True)),
    "lustre": Trust(pages=True, direct=True, remote=True),
    "fuse.daos": Trust(pages=True, remote=True),
    "gpfs": Trust(remote=True, own_cache=True),
    "zfs": Trust(own_cache=True),
}


class Seen(NamedTuple):
    """One node's restore of one checkpoint: a row of Samples."""

    moved: int
    direct: int
    probed: int
    resident: int
    needed: int
    fetched: int
    evicted: int
    wrote: int
    read_before: int


class Restore(NamedTuple):
    samples: Samples
    hosts: Sequence[Node]
    stored_share: float  # Stored bytes for each byte of state.


class Verdict(NamedTuple):
    cache: Cache
    evidence: str
    reread_bytes: int = 0


def trust_in(mount: Mount) -> Trust:
    if mount.source.startswith(RAM_DISKS):
        return Trust(memory=True)
    if mount.source.startswith(LOOP_DEVICE):  # The backing file has a page cache of its own.
        return Trust()
    return _TRUST.get(mount.type, Trust())


def judge_node(
    seen: Seen, trust: Trust, stored_share: float = 1.0, shares_kernel: bool = False
) -> tuple[Cache, str]:
    """The verdict and its reason. Warmth is believed from any probe; cold needs a trusted one."""
    wanted = seen.needed * min(stored_share, 1)
    distinct = min(wanted, seen.probed, seen.moved)
    counted = trust.fetches and seen.fetched != BLIND
    direct = seen.direct >= seen.moved > 0
    if trust.memory:
        return "warm", "the file system is held in memory"
    if seen.probed < LEAST_FETCHED * wanted or not seen.moved:
        return "unproven", "the probes did not cover the bytes that were read"
    delivered = counted and seen.fetched >= LEAST_FETCHED * distinct
    if direct and (delivered or trust.direct):
        return "cold", "O_DIRECT bypassed the cache"
    if seen.resident > MOST_RESIDENT * distinct and not direct:
        return "warm", f"over {MOST_RESIDENT:.0%} of the bytes were in the page cache beforehand"
    if counted and not delivered:
        return "warm", f"storage delivered under {LEAST_FETCHED:.0%} of the bytes"
    if trust.pages and BLIND != seen.resident <= MOST_RESIDENT * distinct:
        return "cold", f"at most {MOST_RESIDENT:.0%} of the bytes were in the page cache beforehand"
    if counted and seen.fetched >= (1 - MOST_RESIDENT) * min(seen.moved, seen.probed):
        return "cold", "storage delivered every byte"
    if direct and seen.resident > MOST_RESIDENT * distinct:
        return "unproven", "the bytes were cached, and O_DIRECT is not known to bypass that here"
    if seen.wrote or seen.read_before:
        handled = "the node wrote those bytes" if seen.wrote else "the node had read those bytes"
        if not direct and trust.own_cache:
            return "warm", f"{handled}, and eviction does not reach this file system's cache"
        if not direct and not seen.evicted:
            return "warm", f"{handled}, and nothing was evicted"
        return "unproven", f"{handled}, and no probe that works here confirms their eviction"
    if trust.remote and not shares_kernel:
        return "cold", "the node had never written or read those bytes"
    return "unproven", "no probe is known to work here"


def judge(restores: Sequence[Restore], mount: Mount, shared_kernels: Set[str]) -> Verdict:
    """As warm as the warmest node at its warmest checkpoint."""
    trust = trust_in(mount)
    reasons: dict[Cache, Counter[str]] = {
        "warm": Counter(),
        "unproven": Counter(),
        "cold": Counter(),
    }
    hosts: dict[Cache, set[str]] = {cache: set() for cache in reasons}
    rows, reread = [], 0
    for samples, nodes, stored_share in restores:
        for node, *row in zip(nodes, *(getattr(samples, f) for f in Seen._fields), strict=True):
            seen = Seen(*row)
            if seen.needed:  # Else another replica read for it.
                cache, reason = judge_node(
                    seen, trust, stored_share, node.boot_id in shared_kernels
                )
                reasons[cache][reason] += 1
                hosts[cache].add(node.host)
                rows.append(seen)
                counted = trust.fetches and cache == "cold" and seen.fetched != BLIND
                once = min(seen.probed, seen.fetched) if counted else seen.probed
                reread += _beyond(seen.moved, once)
    worst = next((cache for cache in reasons if reasons[cache]), None)
    if worst is None:
        return Verdict("unproven", "nothing was read")
    why = " or ".join(reason for reason, _ in reasons[worst].most_common())
    names = sorted(hosts[worst])
    where = f"every read on {text.count(len(names), 'node')}"
    if worst != "cold":
        where = f"{reasons[worst].total():,} of {len(rows):,} reads by a node ({text.some(names)})"
    evidence = f"on {mount.type}, in {where}, {why}{_measured(rows, trust)}"
    return Verdict(worst, evidence, reread // len(restores))


def _beyond(moved: int, once: int) -> int:
    """Indexes and headers make a small excess that is no second read of the data."""
    return moved - once if moved > once * (1 + MOST_RESIDENT) else 0


def _measured(rows: list[Seen], trust: Trust) -> str:
    parts = []
    probed, moved = sum(row.probed for row in rows), sum(row.moved for row in rows)
    resident = [row.resident for row in rows]
    if probed and BLIND not in resident and (trust.pages or any(resident)):
        parts.append(f"{sum(resident) / probed:.1%} resident")
    if trust.fetches and all(row.fetched != BLIND for row in rows):
        fetched = sum(row.fetched for row in rows)
        parts.append(f"{text.size(fetched)} fetched for {text.size(moved)} read")
    return f" ({', '.join(parts)})" if parts else ""
