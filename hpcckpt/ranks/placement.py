"""Gives each reading node shards that it has not handled before, as IOR's -C does."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from hpcckpt.plan.plan import Phase, Plan
from hpcckpt.ranks.world import World
from hpcckpt.records.metadata import Metadata, Node
from hpcckpt.workload.layout import source_ranks

Role = tuple[Phase, range]  # The ranks that a node ran in an earlier launch.


class History(NamedTuple):
    """What this node did before with the data that it is about to read."""

    wrote: bool
    read_before: bool


def place_readers(plan: Plan, world: World, earlier: Sequence[Metadata]) -> tuple[World, History]:
    """Renumbers the ranks. `earlier`, the launches that handled these files, is rank 0's."""
    nodes = world.nodes()
    table = world.from_first(lambda: _choices(nodes, earlier))
    roles, first_ranks = table[world.node_index]
    histories = [_history(plan, world, roles, first) for first in first_ranks]
    familiar = np.array([any(history) for history in histories], np.int64)
    world.comm.Allreduce(MPI.IN_PLACE, familiar)
    best = int(familiar.argmin())
    return world.renumbered(first_ranks[best]), histories[best]


def in_node_order(world: World) -> World:
    """Numbers each node's ranks in a row, however the launcher dealt them out."""
    nodes = world.nodes()
    first_ranks = world.from_first(lambda: _first_ranks(nodes))
    return world.renumbered(first_ranks[world.node_index])


def _first_ranks(nodes: Sequence[Node]) -> list[int]:
    return list(itertools.accumulate((node.ranks for node in nodes), initial=0))


def _choices(nodes: list[Node], earlier: Sequence[Metadata]) -> list[tuple[list[Role], list[int]]]:
    """For each node: its earlier roles, and its first rank under each of a few rotations."""
    by_host: dict[str, list[tuple[Node, Role]]] = {}
    for record in earlier:
        for node, first in zip(record.hosts, _first_ranks(record.hosts), strict=False):
            role = (record.phase, range(first, first + node.ranks))
            by_host.setdefault(node.host, []).append((node, role))
    roles = [
        [role for other, role in by_host.get(node.host, ()) if node.is_same(other)]
        for node in nodes
    ]
    # Start from where each node first stood, so that a rotation moves it away from there.
    count = len(nodes)
    order = sorted(range(count), key=lambda n: roles[n][0][1].start if roles[n] else 2**62)
    first_ranks: list[list[int]] = [[] for _ in nodes]
    for shift in dict.fromkeys(n % count for n in (count // 2, 1, -1, 2, count // 3, 0)):
        rotated = order[shift:] + order[:shift]
        for index, first in zip(rotated, _first_ranks([nodes[n] for n in rotated]), strict=False):
            first_ranks[index].append(first)
    return list(zip(roles, first_ranks, strict=True))


def _history(plan: Plan, world: World, roles: list[Role], first_rank: int) -> History:
    """Judged by whole files of the writing ranks, which errs toward "handled before"."""
    shared = any(variant.options.get("replica_parallel") for variant in plan.variants)
    local, size = world.on_node.rank, world.on_node.size
    wrote: set[int] = set()
    read: set[int] = set()
    for phase, ranks in roles:
        if phase == "write":
            wrote.update(ranks)
        if phase == "read" or plan.settings.restore_in_loop:
            for rank in ranks[local::size]:
                read |= source_ranks(plan.write, plan.layout(phase), rank, shared)
    read = set().union(*world.on_node.allgather(read))
    needs = source_ranks(plan.write, plan.read, first_rank + local, shared) if roles else set()
    seen = world.on_node.allgather(History(bool(needs & wrote), bool(needs & read)))
    return History(*map(any, zip(*seen, strict=True)))
