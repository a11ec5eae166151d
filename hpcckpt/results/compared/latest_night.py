"""Which runs the gate of `history` judges: the newest, and the others of its night."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from hpcckpt.results.compared.differences import place_of
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.measured.folders import Unreadable

# These may differ from night to night in what is meant as the same run.
_INCIDENTAL = {"label", "run_dir", "checkpoint_folder", "checkpoints", "time_budget"}
_INCIDENTAL |= {"walltime", "timeout", "server_cache"}


class _Keys(NamedTuple):
    """A run repeats an earlier one if they agree in one of these. The closest match is first."""

    in_folder: Hashable
    on_storage: Hashable  # Each night may have a folder of its own.
    with_any_settings: Hashable


class Night(NamedTuple):
    """The runs since the last time that the newest run's settings were run."""

    runs: list[JudgedRun]
    previous: JudgedRun | None  # The run that the newest repeats. The night begins after it.

    def may_include(self, unreadable: Unreadable) -> bool:
        """Judged by what is left of its records, or else by when its folder last changed."""
        if not self.runs or any(run.measured.study_dir == unreadable.path for run in self.runs):
            return True
        boundary = (self.previous or self.runs[0]).measured
        last = boundary.launches[-1].start_time if boundary.launches else None
        if unreadable.last_start and last:
            return unreadable.last_start > last
        return unreadable.changed_at >= boundary.rendered_at

    def earlier_runs(self, run: JudgedRun, workload: Sequence[JudgedRun]) -> list[JudgedRun]:
        """Those of its workload that it is compared with. Copies of a run count once."""
        distinct = {each.measured.run_id: each for each in workload}
        earlier = list(distinct.values())[: list(distinct).index(run.measured.run_id)]
        return self.comparable(run, earlier)

    def comparable(self, run: JudgedRun, others: Sequence[JudgedRun]) -> list[JudgedRun]:
        """Leaves out the runs that another run of this night repeats."""
        taken = {key for each in self.runs for key in _keys(each)[:2]} - {*_keys(run)}
        return [each for each in others if taken.isdisjoint(_keys(each))]


def latest_night(runs: Sequence[JudgedRun]) -> Night:
    """`runs` come in time order, and those that have not started last.

    The newest is the last to start, unless one that was rendered after it has not started.
    """
    if not runs:
        return Night([], None)
    started = [each for each in runs if each.measured.start_time]
    unstarted = sorted((each for each in runs if not each.measured.start_time), key=_rendered_at)
    newest = max(started[-1:] + unstarted, key=_rendered_at)
    own = _keys(newest)
    before = [each for each in started if each.measured.run_id != newest.measured.run_id]
    keys = [_keys(each) for each in before]
    # The run that the newest repeats: the latest of those that match it most closely.
    repeated = (n for key in own for n in reversed(range(len(keys))) if key in keys[n])
    previous, judged = None, {}
    if (at := next(repeated, None)) is not None:
        previous = before[at]
        waiting = [each for each in unstarted if _rendered_at(each) > _rendered_at(previous)]
        recurring = {key for each in keys[:at] for key in each} - {own.with_any_settings}
        for each in sorted([*before[at + 1 :], *waiting], key=_rendered_at):
            # A single experiment with other settings is not a part of the night.
            if not (each.measured.machine and recurring.isdisjoint(_keys(each))):
                judged[_keys(each).in_folder] = each  # A repeat replaces the earlier try.
    judged[own.in_folder] = newest
    chosen = {each.run_dir for each in judged.values()}
    studies = {each.measured.study_dir for each in judged.values()} - {""}
    night = [run for run in runs if run.run_dir in chosen or run.measured.study_dir in studies]
    return Night(night, previous)


def _keys(run: JudgedRun) -> _Keys:
    chosen = sorted(i for i in run.asked.shared_settings.items() if i[0] not in _INCIDENTAL)
    settings, place = repr([chosen, [each.name for each in run.variants]]), place_of(run)
    return _Keys((settings, place), (settings, run.measured.storage), (run.asked.workload, place))


def _rendered_at(run: JudgedRun) -> float:
    return run.measured.rendered_at
