"""How a step went over time, from its ranks' samples: the job's progress, and each node's waits."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpcckpt.ranks.sampler import QUIET_BYTES, TICK, Counters, Sample
from hpcckpt.ranks.world import World
from hpcckpt.records.metadata import Kind, Progress
from hpcckpt.records.samples import SHORTEST_WAIT, Wait

Floats = NDArray[np.float64]
_MOST_POINTS = 100
_ALMOST_NOTHING = 0.05  # As a share of the node's mean rate in the step.
# A step's record lists about this many waits at most, so that it stays small at any scale.
_MOST_WAITS, _LEAST_WAITS_OF_A_NODE = 20_000, 2


class Trace(NamedTuple):
    """One rank's samples, from the end of the step before until after this one."""

    samples: Sequence[Sample]
    first: Counters  # Just before the clock started.
    saw_waits: bool = True


class NodeProgress(NamedTuple):
    times: Floats  # From the start of the step, a tick apart.
    moved: Floats  # Bytes so far.
    is_blocked: NDArray[np.bool_]  # Whether any rank was, during the tick that ends then.
    is_by_engine: bool  # The engine counted the bytes, and not the kernel.


class StepProgress(NamedTuple):
    waits: Sequence[Wait] = ()  # The node's. Only its first rank has them.
    of_job: Progress | None = None


def gather_progress(
    world: World, own: Trace, start: float, seconds: float, kind: Kind, is_direct: bool
) -> StepProgress:
    """Merges the ranks' samples. Each rank calls it, with its own start and length of the step."""
    seconds = world.comm.allreduce(seconds, MPI.MAX)
    points = min(_MOST_POINTS, int(seconds / TICK))
    # The bytes at each point; then the nodes that lack the engine's counts; then the blind nodes.
    sums, waits = np.zeros(points + 2), []
    if traces := world.node_comm.gather(own):
        node = node_progress(traces, start, seconds, kind, is_direct)
        is_blind = not all(trace.saw_waits for trace in traces)
        sums[:points] = np.interp(np.linspace(0, seconds, points + 1)[1:], node.times, node.moved)
        sums[points:] = node.moved[-1] and not node.is_by_engine, is_blind
        most = max(_LEAST_WAITS_OF_A_NODE, _MOST_WAITS * world.local_size // world.size)
        if not is_blind:
            waits = sorted(waits_of(node, seconds), key=lambda wait: -wait.seconds)[:most]
    world.comm.Allreduce(MPI.IN_PLACE, sums)
    *moved, by_counters, blind = sums.tolist()
    shares = tuple(round(each / moved[-1], 4) for each in moved[:-1] if moved[-1])
    return StepProgress(waits, Progress("node" if by_counters else "engine", shares, not blind))


def node_progress(
    traces: Sequence[Trace], start: float, seconds: float, kind: Kind, is_direct: bool
) -> NodeProgress:
    """Merges the samples of a node's ranks onto one grid of ticks."""
    every = [start, start + seconds, *(s.time for trace in traces for s in trace.samples)]
    first_tick = int(min(every) / TICK)
    times = np.arange(first_tick, int(max(every) / TICK) + 2) * TICK - start
    is_blocked = np.zeros(len(times), bool)
    counts = np.zeros((len(times), len(Counters._fields)))
    totals = np.zeros(len(Counters._fields))
    for trace in traces:
        own, total = np.zeros_like(counts), np.subtract(trace.samples[-1].counters, trace.first)
        for sample in trace.samples:
            tick = int(sample.time / TICK) - first_tick
            if sample.time > start:
                own[tick] = np.subtract(sample.counters, trace.first)
            if sample.blocked_since is not None:
                is_blocked[max(0, int(sample.blocked_since / TICK) - first_tick + 1) : tick + 1] = (
                    True
                )
        own[times >= seconds] = total
        counts += np.maximum.accumulate(own)
        totals += total
    by_engine, read, written, fetched, dirtied, written_back = counts.T
    is_by_engine = bool(totals[0])
    moved = by_engine if is_by_engine else written if kind == "save" else read
    whole = moved[-1]
    if not is_direct and kind == "save":  # What the page cache still holds has not moved yet.
        moved = np.maximum(moved, dirtied) - np.maximum(0, dirtied - written_back)
    elif not is_direct:  # One call may read gigabytes.
        moved = np.maximum(moved, fetched)
    moved = np.where(times >= seconds, whole, np.minimum(np.maximum.accumulate(moved), whole))
    times[np.searchsorted(times, seconds)] = seconds  # All has moved by the step's very end.
    return NodeProgress(times, moved, is_blocked, is_by_engine)


def waits_of(node: NodeProgress, seconds: float) -> list[Wait]:
    """The times in which a rank was blocked on storage, and the node moved almost nothing."""
    whole = node.moved[-1]
    # A long stall lowers the mean rate, until the counters' noise alone would exceed its share.
    most = max(QUIET_BYTES, _ALMOST_NOTHING * TICK * whole / seconds)
    is_quiet = np.diff(node.moved, prepend=0) <= most
    waits, tick = [], 0
    for is_waiting, ticks in itertools.groupby(node.is_blocked & is_quiet):
        count = len(list(ticks))
        # On average it began half a tick before the first whole one, and ended as much after.
        start, length = node.times[tick] - 1.5 * TICK, (count + 1) * TICK
        if is_waiting and length >= SHORTEST_WAIT:
            done = node.moved[tick] / whole if whole else 0
            waits.append(Wait(round(float(start), 2), round(length, 2), round(float(done), 2)))
        tick += count
    return waits
