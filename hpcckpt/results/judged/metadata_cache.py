"""Were the files' lookups, locks and layouts in a restore's clock, as in a restarted job's?"""

from collections.abc import Iterable
from typing import NamedTuple

from hpcckpt.results.judged.cold_rules import WARMEST_FIRST, Cache, NodeRead, deciding_rule


class MetadataVerdict(NamedTuple):
    cache: Cache = "unproven"
    reason: str = "nothing on it is recorded"


def judge_metadata(reads: Iterable[NodeRead]) -> MetadataVerdict:
    """It is as warm as its warmest node at its warmest checkpoint."""
    return min(map(_of_node, reads), key=lambda each: (WARMEST_FIRST.index(each.cache), each))


def _of_node(read: NodeRead) -> MetadataVerdict:
    data = deciding_rule(read).verdict
    if read.opened_first and read.familiar:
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
