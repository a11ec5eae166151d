"""Finds runs whose I/O overlapped on one file system, so that each slowed the other."""

import contextlib
import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.errors import Failure
from hpcckpt.records.launch import Launch
from hpcckpt.records.metadata import Metadata
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.study import STUDY_FILE, is_study
from hpcckpt.storage.filesystems.kinds import kind_of

_CLOCK_SKEW = 3600  # Between a file server's clock and a node's.


class _Activity(NamedTuple):
    """The timed steps of one launch, in seconds since 1970."""

    run_dir: Path
    record: Metadata
    spans: list[tuple[float, float]]


def find_overlaps(runs: Sequence[RunRecords], look_beside: bool) -> list[dict[str, float]]:
    """For each run, the seconds that it shared with others, by their folders.

    With `look_beside`, the runs that lie next to these count too.
    """
    activities = [each for records in runs for each in _activities(records, every_launch=True)]
    if look_beside and activities:
        folders = {records.run.path for records in runs}
        activities += _beside(folders, since=min(each.spans[0][0] for each in activities))
    # A run may be given twice, or as a copy, and its I/O must count once.
    distinct = {(each.record.run_id, each.spans[0]): each for each in activities}
    activities = sorted(distinct.values(), key=lambda each: each.spans[0])
    starts = [each.spans[0][0] for each in activities]
    longest = max((each.spans[-1][1] - each.spans[0][0] for each in activities), default=0)
    found = []
    for records in runs:
        seconds: dict[str, float] = {}
        for activity in _activities(records):
            start, end = activity.spans[0][0], activity.spans[-1][1]
            for other in activities[
                bisect_left(starts, start - longest) : bisect_left(starts, end)
            ]:
                if common := _seconds_in_common(activity, other):
                    seconds[str(other.run_dir)] = seconds.get(str(other.run_dir), 0) + common
        found.append(seconds)
    return found


def _activities(records: RunRecords, every_launch: bool = False) -> Iterator[_Activity]:
    counting = [*records.series_writes, *filter(None, [records.read])]
    for _, record in records.launches if every_launch else counting:
        if record.steps:
            yield _activity(records.run.path, record)


def _activity(run_dir: Path, record: Metadata) -> _Activity:
    starts = [step.start_time.timestamp() for step in record.steps]
    spans = [(at, at + step.seconds) for at, step in zip(starts, record.steps, strict=True)]
    return _Activity(run_dir, record, spans)


def _beside(run_dirs: set[Path], since: float) -> Iterable[_Activity]:
    """The recent launches of the runs beside these. A study's runs count as lying where it does."""
    homes = {path.parents[1] if is_study(path.parent) else path.parent for path in run_dirs}
    studies = {file.parent for home in homes for file in home.glob(f"*/{STUDY_FILE}")}
    found = []
    for parent in homes | studies | {path.parent for path in run_dirs}:
        for file in parent.glob("*/invocations/*/metadata.json"):
            launch = Launch(file.parent)
            with contextlib.suppress(OSError, Failure):  # A damaged neighbour is left out.
                is_recent = launch.changed_at >= since - _CLOCK_SKEW
                if is_recent and file.parents[2] not in run_dirs:
                    record = launch.load()
                    found += [_activity(file.parents[2], record)] if record.steps else []
    return found


def _seconds_in_common(first: _Activity, second: _Activity) -> float:
    if first.record.run_id == second.record.run_id or not _share_storage(first, second):
        return 0
    common, reached = 0.0, -math.inf
    # A launch's steps follow each other, so time that two spans share is shared by both launches.
    for start, end in heapq.merge(first.spans, second.spans):
        common += max(0, min(end, reached) - start)
        reached = max(reached, end)
    return common


def _share_storage(first: _Activity, second: _Activity) -> bool:
    mount, other = first.record.filesystem, second.record.filesystem
    if (mount.type, mount.source) != (other.type, other.source):
        return False
    hosts, other_hosts = ({node.host for node in each.record.hosts} for each in (first, second))
    # The local disks of two machines may have the same name.
    return kind_of(mount).remote or ":" in mount.source or bool(hosts & other_hosts)
