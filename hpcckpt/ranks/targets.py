"""Which storage targets a step used, from its files' layouts and the client's counters."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mpi4py import MPI

from hpcckpt.ranks.world import World
from hpcckpt.records.samples import NodeSample, TargetUse
from hpcckpt.storage.filesystems.base import Traffic
from hpcckpt.storage.filesystems.striping import Component, StoredFile

# A step's record lists about this many uses at most, so that it stays small at any scale.
_MOST_USES, _LEAST_USES_OF_A_NODE = 20_000, 4
# A target with less than this share of a rank's fullest one holds only an index, and is left out.
_LEAST_SHARE_OF_A_RANK = 0.01
Layouts = Counter[tuple[Component, ...]]  # The bytes that lie in each layout.


class RankUse(NamedTuple):
    """The bytes that one rank moved on each target, and when it was done."""

    bytes_by_target: dict[int, int]
    seconds: float


class StepTargets(NamedTuple):
    of_node: Sequence[TargetUse] = ()
    layout: tuple[Component, ...] = ()  # This and the next are the job's. Only rank 0 has them.
    number_used: int | None = None


def gather_targets(
    world: World, stored: Sequence[StoredFile | None], own: NodeSample, traffic: Traffic | None
) -> StepTargets:
    """Merges the ranks' use of targets. Each rank calls it, with the files it wrote or read."""
    layouts: Layouts = Counter()
    held: Counter[int] = Counter()
    for file in filter(None, stored):
        layouts[tuple(file.layout)] += sum(file.bytes_by_target.values())
        held.update(file.bytes_by_target)
    total, least = held.total(), _LEAST_SHARE_OF_A_RANK * max(held.values(), default=0)
    # A rank may have read only a part of its files.
    moved = {index: n * own.moved_bytes // total for index, n in held.items() if n >= least}
    most = max(_LEAST_USES_OF_A_NODE, _MOST_USES * world.local_size // world.size)
    of_node = node_uses(world.node_comm.allgather(RankUse(moved, own.seconds)), traffic, most)
    is_known = world.all_true(all(stored))
    used, of_job = world.comm.reduce(set(moved), MPI.BOR), world.comm.reduce(layouts, _add)
    if not (is_known and of_job):
        return StepTargets(of_node)
    return StepTargets(of_node, of_job.most_common(1)[0][0], len(used or ()))


def node_uses(ranks: Sequence[RankUse], traffic: Traffic | None, most: int) -> list[TargetUse]:
    """The node's use of each target, slowest first. More than `most` are thinned out evenly."""
    uses = []
    for index in {index for rank in ranks for index in rank.bytes_by_target}:
        users = [rank for rank in ranks if index in rank.bytes_by_target]
        nbytes = sum(rank.bytes_by_target[index] for rank in users)
        use = TargetUse(index, nbytes, round(max(rank.seconds for rank in users), 6))
        if traffic and (counted := traffic.targets.get(index)):
            waited = round(counted.request_seconds, 6)
            use = use._replace(bytes=counted.bytes, request_seconds=waited)
        uses.append(use)
    uses.sort(key=lambda use: ((use.request_seconds or 0) / max(use.bytes, 1), use.seconds))
    uses.reverse()
    if len(uses) <= most:
        return uses
    return [uses[n * (len(uses) - 1) // (most - 1)] for n in range(most)]


def _add(first: Layouts, second: Layouts) -> Layouts:
    """`+` would drop a layout that holds no bytes on any target."""
    first.update(second)
    return first
