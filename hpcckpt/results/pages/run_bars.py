"""The bar and column charts of one run."""

import itertools
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TypeVar

from hpcckpt import text
from hpcckpt.results.document.blocks import Bar, Bars, Columns, Series
from hpcckpt.results.document.colours import DARK, GREY, PALE, colour_of
from hpcckpt.results.measured.run import LaunchSummary
from hpcckpt.results.worded.schema import Rates, Result
from hpcckpt.storage.stages import Stage

T = TypeVar("T")
_MOST_LAUNCHES, _MOST_COLUMNS = 12, 100
# Shades and stripes, since colours stand for engines.
_STRIPES = "repeating-linear-gradient(45deg, {0} 0 3px, #fff 3px 5px)"
_STAGE_LOOKS = {
    Stage.COPY: _STRIPES.format(GREY),
    Stage.CREATE: _STRIPES.format(DARK),
    Stage.TRANSFER: DARK,
    Stage.FSYNC: "#7a848f",
    Stage.WAIT: PALE,
    Stage.COMMIT: GREY,
}


def checkpoints(results: Sequence[Result]) -> Columns:
    """Of very many, a column stands for the slowest of several, so that no stall is hidden."""

    def series(result: Result, rates: Rates) -> list[Series]:
        if not rates.gib_per_s:
            return []
        each = [result.bytes_per_checkpoint / text.GIB / time for time in rates.seconds]
        step = -(-len(each) // _MOST_COLUMNS)
        values = [min(each[start : start + step]) for start in range(0, len(each), step)]
        spread = f"{rates.in_words(min(each))} to {text.figure(max(each))}"
        return [Series(result.name, values, colour_of(result.engine), spread)]

    return Columns(_by_phase(results, "GiB/s", series))


def engines(results: Sequence[Result]) -> Bars:
    def bars(result: Result, rates: Rates) -> list[Bar]:
        rate = rates.gib_per_s
        return [Bar(result.name, {result.engine: rate}, rates.in_words(rate))] if rate else []

    colours = {result.engine: colour_of(result.engine) for result in results}
    return Bars(_by_phase(results, "GiB/s", bars), colours)


def stages(results: Sequence[Result]) -> Bars:
    def bars(result: Result, rates: Rates) -> list[Bar]:
        total = text.duration(sum(rates.stages.values()))
        return [Bar(result.name, rates.stages, total)] if rates.stages else []

    looks = {stage.value: look for stage, look in _STAGE_LOOKS.items()}
    return Bars(_by_phase(results, "mean time", bars), looks, has_legend=True)


def launches(summaries: Sequence[LaunchSummary]) -> Bars:
    looks = {"gap (queue)": PALE, "start-up": GREY, "I/O, with making and verifying": DARK}
    ended, bars = [each for each in summaries if each.start_time and each.end_time], []
    for before, launch in zip([None, *ended], ended, strict=False):
        io_start = launch.io_start_time or launch.end_time
        times = [before.end_time if before else None, launch.start_time, io_start, launch.end_time]
        seconds = list(itertools.starmap(_seconds_between, itertools.pairwise(times)))
        parts = dict(zip(looks, seconds, strict=True))
        bars.append(Bar(f"{launch.name} ({launch.status})", parts, text.duration(sum(seconds))))
    return Bars({"": bars[-_MOST_LAUNCHES:]}, looks, has_legend=True)


def _seconds_between(start: datetime | None, end: datetime | None) -> float:
    return max(0.0, (end - start).total_seconds()) if start and end else 0.0


def _by_phase(
    results: Sequence[Result], unit: str, bars: Callable[[Result, Rates], list[T]]
) -> dict[str, list[T]]:
    return {
        f"Write, {unit}": [bar for result in results for bar in bars(result, result.write)],
        f"Read, {unit}": [bar for result in results for bar in bars(result, result.read)],
    }
