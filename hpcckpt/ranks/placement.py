"""Gives each reading node shards that it has not handled before, as IOR's -C does."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from hpcckpt.plan.plan import Phase, Plan
from hpcckpt.ranks.world import World
from hpcckpt.records.metadata import Metadata, Node
from hpcckpt.workload.layout import source_ranks


class Familiarity(NamedTuple):
    """What this node did before with the data that it is about to read."""

    wrote: bool
    read_before: bool


class _Role(NamedTuple):
    """The ranks that a node ran in an earlier launch."""

    phase: Phase
    ranks: range


class _Choices(NamedTuple):
    """A node's earlier roles, and its first rank under each of a few rotations of the nodes."""

    roles: list[_Role]
    first_ranks: list[int]


def place(
    plan: Plan, phase: Phase, world: World, earlier: Sequence[Metadata]
) -> tuple[World, Familiarity]:
    """Numbers each node's ranks in a row, however the launcher dealt them out.

    `earlier`, the launches that have handled these checkpoints, is rank 0's.
    """
    nodes = world.nodes()
    if phase == "write":
        first_ranks = world.from_first(lambda: _first_ranks(nodes))
        return world.renumbered(first_ranks[world.node_index]), Familiarity(True, False)
    own = world.from_first(lambda: _choices(nodes, earlier))[world.node_index]
    under_rotation = [_familiarity(plan, world, own.roles, first) for first in own.first_ranks]
    familiar_ranks = np.array([each.wrote or each.read_before for each in under_rotation], np.int64)
    world.comm.Allreduce(MPI.IN_PLACE, familiar_ranks)
    best = int(familiar_ranks.argmin())
    return world.renumbered(own.first_ranks[best]), under_rotation[best]


def _first_ranks(nodes: Sequence[Node]) -> list[int]:
    return list(itertools.accumulate((node.ranks for node in nodes[:-1]), initial=0))


def _choices(nodes: list[Node], earlier: Sequence[Metadata]) -> list[_Choices]:
    by_host: dict[str, list[tuple[Node, _Role]]] = {}
    for record in earlier:
        for node, first in zip(record.hosts, _first_ranks(record.hosts), strict=False):
            role = _Role(record.phase, range(first, first + node.ranks))
            by_host.setdefault(node.host, []).append((node, role))
    choices = [
        _Choices([role for other, role in by_host.get(node.host, ()) if node.is_same(other)], [])
        for node in nodes
    ]

    def first_stood_at(index: int) -> float:
        roles = choices[index].roles
        return roles[0].ranks.start if roles else math.inf

    # Start from where each node first stood, so that a rotation moves it away from there.
    count = len(nodes)
    order = sorted(range(count), key=first_stood_at)
    for shift in dict.fromkeys(n % count for n in (count // 2, 1, -1, 2, count // 3, 0)):
        rotated = order[shift:] + order[:shift]
        for index, first in zip(rotated, _first_ranks([nodes[n] for n in rotated]), strict=True):
            choices[index].first_ranks.append(first)
    return choices


def _familiarity(plan: Plan, world: World, roles: list[_Role], first_rank: int) -> Familiarity:
    """Judged by whole files of the writing ranks, which errs toward "handled before"."""
    shared = any(spec.replicas_share_writing for spec in plan.specs)
    written: set[int] = set()  # Both hold ranks of the write job, which stand for their files.
    read: set[int] = set()
    for role in roles:
        if role.phase == "write":
            written.update(role.ranks)
        if role.phase == "read" or plan.settings.restore_in_loop:
            for rank in role.ranks[world.local_rank :: world.local_size]:
                read |= source_ranks(plan.write, plan.layout(role.phase), rank, shared)
    read = set().union(*world.on_node.allgather(read))
    own_rank = first_rank + world.local_rank
    needed = source_ranks(plan.write, plan.read, own_rank, shared) if roles else set()
    of_ranks = world.on_node.allgather(Familiarity(bool(needed & written), bool(needed & read)))
    return Familiarity(
        wrote=any(each.wrote for each in of_ranks),
        read_before=any(each.read_before for each in of_ranks),
    )
