"""The one account of a run: which write and which read count, and what they have done.

`status`, `submit`, `clean`, `collect` and the ranks all ask here. The write that counts is the
newest that began. The read that counts is the newest that began on that write's checkpoints.
A launch that was refused before it began leaves an earlier one good.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcckpt.plan.plan import Phase, Plan
from hpcckpt.records.launch import OVERDUE, Ending, Launch
from hpcckpt.records.metadata import Checkpoint, Kind, Metadata
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.stored import DamagedRecord


class RecordedLaunch(NamedTuple):
    """A launch, with its record."""

    launch: Launch
    record: Metadata

    @property
    def began(self) -> bool:
        """Its ranks got as far as the checkpoints."""
        return bool(self.record.series)

    @property
    def is_complete(self) -> bool:
        return self.record.status == "ok"


class Series(NamedTuple):
    """The checkpoints that one write launch began, and that its relaunches went on with."""

    name: str
    saved: frozenset[Checkpoint] = frozenset()
    restored_in_loop: frozenset[Checkpoint] = frozenset()
    seconds: float = 0  # That its launches have used of a time budget.

    @property
    def last(self) -> int:
        """The highest number that any variant has saved."""
        return max((each.number for each in self.saved), default=0)

    def kept(self, plan: Plan) -> list[Checkpoint]:
        """Those that should be on disk: each variant's newest."""
        kept: list[Checkpoint] = []
        for variant in range(len(plan.variants)):
            own = sorted(each for each in self.saved if each.variant == variant)
            kept += own[-plan.most_kept :]
        return kept


class FailedRestore(NamedTuple):
    launch: Launch
    checkpoint: Checkpoint


@dataclass
class RunRecords:
    run: RunDir
    launches: list[RecordedLaunch] = field(default_factory=list)  # Oldest first.
    damaged: list[str] = field(default_factory=list)  # Why a launch's record is left out.
    foreign: list[RecordedLaunch] = field(default_factory=list)  # Launches of another run.

    @classmethod
    def of(cls, run: RunDir, endings: Mapping[Launch, Ending] | None = None) -> "RunRecords":
        """`endings` has all that the scheduler's answer adds to the records.

        Without it, what a scheduler has said earlier counts, and so does a launch's time limit.
        """
        records = cls(run)
        for launch in run.launches():
            if not launch.is_opened:
                continue
            try:
                record = launch.load()
            except DamagedRecord as error:
                records.damaged.append(str(error))
                continue
            ending = presumed_ending(launch, record) if endings is None else endings.get(launch)
            if ending and record.status != "ok":
                ending.apply_to(record)
            # The file `ending` is not masked, nor is the record of an earlier release.
            record.error = record.error and run.plan.mask(record.error)
            is_ours = record.run_id == run.plan.run_id
            (records.launches if is_ours else records.foreign).append(
                RecordedLaunch(launch, record)
            )
        return records

    @property
    def write(self) -> RecordedLaunch | None:
        return _newest([each for each in self.launches if each.record.phase == "write"])

    @property
    def read(self) -> RecordedLaunch | None:
        write = self.write
        later = self.launches[self.launches.index(write) + 1 :] if write else self.launches
        reads = [each for each in later if each.record.phase == "read"]
        return _newest([each for each in reads if each.record.series in ("", self._series_name)])

    @property
    def _series_name(self) -> str:
        source, write = self.run.plan.source, self.write
        return source.series if source else write.record.series if write else ""

    def counting(self, phase: Phase) -> RecordedLaunch | None:
        return self.write if phase == "write" else self.read

    def complete(self, phase: Phase) -> RecordedLaunch | None:
        """The launch that counts, if it is complete. A read is so only after a complete write."""
        write, counting = self.write, self.counting(phase)
        is_written = self.run.plan.source or (write and write.is_complete)
        return counting if is_written and counting and counting.is_complete else None

    @property
    def running(self) -> list[RecordedLaunch]:
        return [each for each in self.launches if each.record.status == "running"]

    @property
    def in_series(self) -> list[RecordedLaunch]:
        """The launches that have handled the checkpoints of the write that counts."""
        name = self._series_name
        return [each for each in self.launches if each.began and each.record.series == name]

    @property
    def series_writes(self) -> list[RecordedLaunch]:
        return [each for each in self.in_series if each.record.phase == "write"]

    @property
    def series(self) -> Series | None:
        if source := self.run.plan.source:
            return Series(source.series, frozenset({Checkpoint(0, source.last)}))
        writes = self.series_writes
        steps = [step for each in writes for step in each.record.steps]

        def done(kind: Kind) -> frozenset[Checkpoint]:
            return frozenset(step.subject for step in steps if step.kind == kind)

        if not writes:
            return None
        seconds = sum(each.record.loop_seconds for each in writes)
        return Series(writes[0].record.series, done("save"), done("restore"), seconds)

    @property
    def series_names(self) -> set[str]:
        return {each.record.series for each in self.launches if each.began}

    @property
    def complete_series_names(self) -> set[str]:
        writes = [each for each in self.launches if each.record.phase == "write"]
        return {each.record.series for each in writes if each.is_complete}

    @property
    def was_fsynced(self) -> bool:
        """Whether every save of the series was."""
        records = [each.record for each in self.series_writes]
        saving = [r for r in records if any(step.kind == "save" for step in r.steps)]
        return all(record.args.get("fsync") is True for record in saving)

    @property
    def wrong_bytes(self) -> list[FailedRestore]:
        """Restores that gave other bytes than were saved. Nothing clears one."""
        return [
            FailedRestore(each.launch, step.subject)
            for each in self.launches
            for step in each.record.steps
            if step.verified is False
        ]

    @property
    def unreadable(self) -> list[FailedRestore]:
        """Checkpoints that could not be restored, and that no later launch has read back."""
        pending: dict[tuple[str, Checkpoint], FailedRestore] = {}
        for launch, record in self.launches:
            for step in record.steps:
                if step.kind == "restore" and step.verified is not False:
                    pending.pop((record.series, step.subject), None)
            if record.unreadable:
                pending[record.series, record.unreadable] = FailedRestore(launch, record.unreadable)
        return list(pending.values())


def presumed_ending(launch: Launch, record: Metadata) -> Ending | None:
    """For a launch whose scheduler cannot be asked."""
    is_overdue = record.status == "running" and record.is_overdue
    return launch.job_ending(record) or (OVERDUE if is_overdue else None)


def _newest(launches: list[RecordedLaunch]) -> RecordedLaunch | None:
    """The newest that began; failing that, the newest at all, which tells why none did."""
    candidates = [each for each in launches if each.began] or launches
    return candidates[-1] if candidates else None
