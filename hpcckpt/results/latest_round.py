"""Which runs the gate of `history` judges: the newest, and the others of its night."""

import contextlib
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.errors import Failure
from hpcckpt.records.launch import Launch
from hpcckpt.records.study import is_study
from hpcckpt.results.report import Report
from hpcckpt.results.storage import place_of, storage_of

# These may differ from night to night in what is meant as the same run.
_INCIDENTAL = ("label", "run_dir", "checkpoint_folder", "checkpoints", "walltime", "timeout")


class _Keys(NamedTuple):
    """Ways in which a run repeats an earlier one, the closest first."""

    in_folder: Hashable
    on_storage: Hashable  # Each night may have a folder of its own.
    with_any_settings: Hashable


class Round(NamedTuple):
    runs: list[Report]
    previous: Report | None  # The run that the newest repeats. The round begins after it.

    def may_include(self, unreadable: Path) -> bool:
        """By what is left of its records; failing that, by when its folder last changed."""
        if not self.runs or any(Path(run.run_dir).parent == unreadable for run in self.runs):
            return True
        boundary, starts = self.previous or self.runs[0], []
        with contextlib.suppress(OSError, Failure):
            launches = [*unreadable.glob("invocations/*"), *unreadable.glob("*/invocations/*")]
            records = [Launch(path).load() for path in launches]
            starts = [each.invocation_start_time for each in records]
        if starts and boundary.launches and (last := boundary.launches[-1].start_time):
            return max(starts) > last
        return unreadable.stat().st_mtime >= _rendered_at(boundary)

    def forerunners(self, run: Report, workload: Sequence[Report]) -> list[Report]:
        """The workload's earlier runs, without those that another run of the round repeats."""
        rivals = {key for each in self.runs for key in _keys(each)[:2]} - {*_keys(run)}
        distinct = {each.run_id: each for each in workload}  # Copies go.
        earlier = list(distinct.values())[: list(distinct).index(run.run_id)]
        return [each for each in earlier if rivals.isdisjoint(_keys(each))]


def latest_round(reports: Sequence[Report]) -> Round:
    """`reports` come in time order, and those that have not started last.

    The newest is the last to start, unless one that was rendered after it has not started.
    """
    started = [each for each in reports if each.start_time]
    unstarted = sorted((each for each in reports if not each.start_time), key=_rendered_at)
    if not reports:
        return Round([], None)
    newest = max(started[-1:] + unstarted, key=_rendered_at)
    own = _keys(newest)
    before = [each for each in started if each.run_id != newest.run_id]
    keys = [_keys(each) for each in before]
    repeated = (n for key in own for n in reversed(range(len(keys))) if key in keys[n])
    previous, judged = None, {}
    if (at := next(repeated, None)) is not None:
        previous = before[at]
        waiting = [each for each in unstarted if _rendered_at(each) > _rendered_at(previous)]
        # A single experiment with other settings is not a part of the night.
        recurring = {key for each in keys[:at] for key in each} - {own.with_any_settings}
        judged = {
            _keys(each).in_folder: each
            for each in sorted([*before[at + 1 :], *waiting], key=_rendered_at)
            if not (each.machine and recurring.isdisjoint(_keys(each)))
        }
    judged[own.in_folder] = newest
    chosen = {each.run_dir for each in judged.values()}
    studies = {folder for path in chosen if is_study(folder := Path(path).parent)}
    runs = [r for r in reports if r.run_dir in chosen or Path(r.run_dir).parent in studies]
    return Round(runs, previous)


def shape_of(report: Report) -> str:
    """The number of checkpoints, which comes first, does not make another workload."""
    return report.workload.partition(" x ")[2]


def _keys(report: Report) -> _Keys:
    chosen = sorted(item for item in report.settings.items() if item[0] not in _INCIDENTAL)
    settings, place = repr([chosen, [each.name for each in report.results]]), place_of(report)
    return _Keys((settings, place), (settings, storage_of(report)), (shape_of(report), place))


def _rendered_at(report: Report) -> float:
    return Path(report.run_dir, "plan.json").stat().st_mtime
