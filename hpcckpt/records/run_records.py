"""The records of all of a run's launches, and which write and which read of them count.

Every command and the ranks use this, so that they agree. The write that counts is the newest one
that began, that is, whose ranks reached the checkpoints. The read that counts is the newest one
that began on that write's checkpoints. A launch that fails earlier does not replace a good one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcckpt.plan.plan import Phase, Plan
from hpcckpt.records.launch import Ending, Launch
from hpcckpt.records.metadata import Checkpoint, Metadata
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.stored import DamagedRecord


class RecordedLaunch(NamedTuple):
    """A launch, with its record."""

    launch: Launch
    record: Metadata

    @property
    def began(self) -> bool:
        """Whether its ranks got as far as the checkpoints."""
        return bool(self.record.series)

    @property
    def is_complete(self) -> bool:
        return self.record.status == "ok"


class Series(NamedTuple):
    """The checkpoints that one write launch began, and that its relaunches went on with."""

    name: str
    saved: frozenset[Checkpoint] = frozenset()
    restored_in_loop: frozenset[Checkpoint] = frozenset()
    seconds: float = 0  # How much of a time budget its launches have used.

    @property
    def last(self) -> int:
        """The highest number that any variant has saved."""
        return max((each.number for each in self.saved), default=0)

    def kept(self, plan: Plan) -> list[Checkpoint]:
        """The checkpoints that should still be on disk: each variant's newest."""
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
        """Loads the records. `endings` says how the scheduler reports launches to have ended.

        Without it, each launch gets its presumed ending.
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
            ending = launch.presumed_ending(record) if endings is None else endings.get(launch)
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
        """The launch that counts, if it is complete. A read also needs a complete write."""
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
        if not (writes := [each.record for each in self.series_writes]):
            return None
        steps = [step for record in writes for step in record.steps]
        return Series(
            writes[0].series,
            saved=frozenset(step.subject for step in steps if step.kind == "save"),
            restored_in_loop=frozenset(step.subject for step in steps if step.kind == "restore"),
            seconds=sum(record.loop_seconds for record in writes),
        )

    @property
    def series_names(self) -> set[str]:
        return {each.record.series for each in self.launches if each.began}

    @property
    def complete_series_names(self) -> set[str]:
        writes = [each for each in self.launches if each.record.phase == "write"]
        return {each.record.series for each in writes if each.is_complete}

    @property
    def was_fsynced(self) -> bool:
        """Whether every save of the series was fsynced."""
        records = [each.record for each in self.series_writes]
        saving = [r for r in records if any(step.kind == "save" for step in r.steps)]
        return all(record.args.get("fsync") is True for record in saving)

    @property
    def wrong_bytes(self) -> list[FailedRestore]:
        """Restores that gave other bytes than were saved. No later launch makes up for one."""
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


def _newest(launches: list[RecordedLaunch]) -> RecordedLaunch | None:
    """The newest launch that began. If none did, the newest of all, whose record tells why."""
    candidates = [each for each in launches if each.began] or launches
    return candidates[-1] if candidates else None
