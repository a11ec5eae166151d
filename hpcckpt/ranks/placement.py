"""Gives each reading node shards that it has not handled before, as IOR's -C does."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from hpcckpt.engines.engine import without_scalars
from hpcckpt.errors import Failure
from hpcckpt.plan.plan import Phase, Plan
from hpcckpt.ranks.world import World
from hpcckpt.records.checkpoint_folder import folder_to_read
from hpcckpt.records.metadata import Client, Metadata, Node
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.workload.layout import source_ranks


class PriorAccess(NamedTuple):
    """What a node has done before with the data that it is about to read."""

    wrote: bool
    read_before: bool
    took_part: bool = True  # It was in an earlier launch on these checkpoints, with any shards.
    read_nearby: bool = False  # It has read some part of a shared file, and may have read ahead.


class _Role(NamedTuple):
    """The ranks that a node ran in an earlier launch."""

    phase: Phase
    ranks: range


class _Choices(NamedTuple):
    """A node's earlier roles, and its first rank under each of a few rotations of the nodes."""

    roles: list[_Role]
    first_ranks: list[int]


def clients(plan: Plan, world: World) -> list[Client]:
    """Every node, with its mount of the checkpoint folder. Only rank 0 gets the list."""
    device = folder_to_read(plan).path.stat().st_dev if world.is_node_leader else None
    return world.gather_by_node(Client(world.node, device), lambda of_ranks: of_ranks[0])


def place_readers(world: World, records: RunRecords) -> tuple[World, PriorAccess]:
    """Renumbers the ranks by the rotation of the nodes that leaves the fewest with known shards.

    Only rank 0's `records` are used.
    """
    plan = records.run.plan
    nodes = clients(plan, world)
    choices = world.run_on_root(lambda: _choices(nodes, _earlier_launches(records)))
    own = choices[world.node_index]
    if plan.reads_foreign_checkpoint:  # Its writers are unknown, so a rotation gains nothing.
        return world.renumbered(world.node_index), PriorAccess(False, bool(own.roles))
    under_rotation = [_prior_access(plan, world, own.roles, first) for first in own.first_ranks]
    warm_ranks = np.array([each.wrote or each.read_before for each in under_rotation], np.int64)
    world.comm.Allreduce(MPI.IN_PLACE, warm_ranks)
    best = int(warm_ranks.argmin())
    return world.renumbered(own.first_ranks[best]), under_rotation[best]


def _earlier_launches(records: RunRecords) -> list[Metadata]:
    """The launches that have handled these checkpoints, in this run or in the one it restores."""
    source, launches = records.run.plan.source, list(records.in_series)
    if source and source.run_dir:
        with contextlib.suppress(Failure, OSError):
            launches = [*RunRecords.of(RunDir.open(source.run_dir)).in_series, *launches]
    return [each.record for each in launches]


def _first_ranks(nodes: Sequence[Client]) -> list[int]:
    return list(itertools.accumulate((each.node.ranks for each in nodes[:-1]), initial=0))


def _earlier_roles(nodes: list[Client], earlier: Sequence[Metadata]) -> Iterator[list[_Role]]:
    """Yields each node's own roles, followed by those of other containers that used its mount."""
    by_host: dict[str, list[tuple[Node, _Role]]] = {}
    by_mount: dict[tuple[str, int] | None, list[_Role]] = {}
    survives_a_reboot = any(record.filesystem.caches_on_disk for record in earlier)
    for record in earlier:
        for client, first in zip(record.clients, _first_ranks(record.clients), strict=False):
            role = _Role(record.phase, range(first, first + client.node.ranks))
            by_host.setdefault(client.node.host, []).append((client.node, role))
            if client.mount_id:
                by_mount.setdefault(client.mount_id, []).append(role)
    for client in nodes:
        of_host = by_host.get(client.node.host, ())
        own = [role for node, role in of_host if survives_a_reboot or client.node.is_same(node)]
        yield list(dict.fromkeys(own + by_mount.get(client.mount_id, [])))


def _choices(nodes: list[Client], earlier: Sequence[Metadata]) -> list[_Choices]:
    choices = [_Choices(roles, []) for roles in _earlier_roles(nodes, earlier)]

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


def _prior_access(plan: Plan, world: World, roles: list[_Role], first_rank: int) -> PriorAccess:
    """Counts a writing rank's whole file as touched if any of it was, and so errs toward warm."""
    shared = any(spec.replicas_share_writing for spec in plan.specs)
    layouts = {"write": without_scalars(plan.write), "read": without_scalars(plan.read)}
    written: set[int] = set()  # Both sets name files, by the rank that wrote them.
    read: set[int] = set()
    for role in roles:
        if role.phase == "write":
            written.update(role.ranks)
        if role.phase == "read" or plan.settings.restore_in_loop:
            # A launch of the run that is restored may have had more ranks than this one.
            ranks = range(role.ranks.start, min(role.ranks.stop, layouts[role.phase].ranks))
            for rank in ranks[world.local_rank :: world.local_size]:
                read |= source_ranks(layouts["write"], layouts[role.phase], rank, shared)
    read = set().union(*world.node_comm.allgather(read))
    own_rank = first_rank + world.local_rank
    needed = source_ranks(layouts["write"], layouts["read"], own_rank, shared) if roles else set()
    of_ranks = world.node_comm.allgather(PriorAccess(bool(needed & written), bool(needed & read)))
    return PriorAccess(
        wrote=any(each.wrote for each in of_ranks),
        read_before=any(each.read_before for each in of_ranks),
        took_part=bool(roles or plan.source),  # Other runs may have read a source.
        read_nearby=bool(read),
    )
