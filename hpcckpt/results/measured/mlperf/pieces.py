"""Joins a phase that was run in pieces, as v2.0 allowed, into the one invocation it stands for."""

import dataclasses
import statistics
from collections.abc import Sequence
from itertools import groupby, pairwise

import msgspec

from hpcckpt.plan.division import CLOSED_CHECKPOINTS
from hpcckpt.results.measured.mlperf.invocation import Invocation
from hpcckpt.results.measured.timings import Published, Timings


def with_pieces_joined(invocations: list[Invocation]) -> list[Invocation]:
    joined = []
    for _, group in groupby(invocations, key=lambda each: bool(each.launch.writes)):
        pieces = list(group)
        joined += [_join(pieces)] if _are_one_phase(pieces) else pieces
    return joined


def _are_one_phase(pieces: list[Invocation]) -> bool:
    """Pieces that overlap, differ, or are too many or few stay apart, for the checks to report."""
    launches = [each.launch for each in pieces]
    counts = sum(each.writes for each in launches), sum(each.reads for each in launches)
    return (
        len(pieces) > 1
        and sorted(counts) == [0, CLOSED_CHECKPOINTS]
        and all(each.round.allows_pieces and each.is_complete for each in pieces)
        and len({(each.checkpoints, each.entry.jobs, each.fsync) for each in pieces}) == 1
        and all(
            before.end_time and after.start_time and before.end_time <= after.start_time
            for before, after in pairwise(launches)
        )
    )


def _join(pieces: list[Invocation]) -> Invocation:
    first, last = pieces[0], pieces[-1]
    launch = msgspec.structs.replace(
        first.launch,
        name=f"{first.launch.name} to {last.launch.name}",
        end_time=last.launch.end_time,
        io_end_time=last.launch.io_end_time,
        writes=sum(each.launch.writes for each in pieces),
        reads=sum(each.launch.reads for each in pieces),
    )
    whole = dataclasses.replace(
        first,
        launch=launch,
        returned=last.returned,
        hpc=any(each.hpc for each in pieces),
        missing_checkpoints=sum(each.missing_checkpoints for each in pieces),
    )
    if launch.writes:
        return dataclasses.replace(whole, write=_mean([(p.write, p.launch.writes) for p in pieces]))
    return dataclasses.replace(whole, read=_mean([(p.read, p.launch.reads) for p in pieces]))


def _mean(pieces: Sequence[tuple[Timings, int]]) -> Timings:
    """Each piece comes with its number of checkpoints, which is its weight."""
    weighted = [timings for timings, count in pieces for _ in range(count)]
    seconds = [time for timings, _ in pieces for time in timings.seconds]
    overall = [rate for each in weighted if (rate := each.bytes_over_time)]
    published = Published(
        statistics.fmean(each.gib_per_s or 0 for each in weighted),
        statistics.harmonic_mean(overall) if len(overall) == len(weighted) else None,
    )
    return dataclasses.replace(
        weighted[0], seconds=seconds, is_complete=len(seconds) == len(weighted), published=published
    )
