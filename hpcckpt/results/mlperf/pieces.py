"""Joins a phase that was run in pieces, as v2.0 allowed, into the one invocation it stands for."""

import dataclasses
import statistics
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import TypeVar

import msgspec

from hpcckpt.plan.division import CLOSED_CHECKPOINTS
from hpcckpt.results.mlperf.invocation import Invocation
from hpcckpt.results.rates import with_rates
from hpcckpt.results.report import Rates, ReadRates, WriteRates

R = TypeVar("R", bound=Rates)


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
        first, launch=launch, returned=last.returned, hpc=any(each.hpc for each in pieces)
    )
    nbytes = first.bytes_per_checkpoint
    if launch.writes:
        each_write = [each.write for each in pieces for _ in range(each.launch.writes)]
        seconds = [time for each in pieces for time in each.write.seconds]
        whole.write = _mean(WriteRates(seconds=seconds), each_write, nbytes)
    else:
        each_read = [each.read for each in pieces for _ in range(each.launch.reads)]
        seconds = [time for each in pieces for time in each.read.seconds]
        whole.read = _mean(ReadRates(seconds=seconds, verified=None), each_read, nbytes)
    return whole


def _mean(whole: R, by_checkpoint: Sequence[Rates], nbytes: int) -> R:
    """`by_checkpoint` has each piece's rates once for each of its checkpoints, to weight them."""
    overall = [rate for each in by_checkpoint if (rate := each.bytes_over_time_gib_per_s)]
    if len(whole.seconds) == len(by_checkpoint):
        with_rates(whole, nbytes, whole.seconds)
    elif len(overall) == len(by_checkpoint):
        whole.bytes_over_time_gib_per_s = statistics.harmonic_mean(overall)
    published = statistics.fmean(each.gib_per_s or 0 for each in by_checkpoint)
    whole.gib_per_s = whole.mean_of_rates_gib_per_s = published
    return whole
