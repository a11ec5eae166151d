"""Reads a run's records into one measured value."""

import contextlib
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from hpcckpt.config.settings_file import SETTINGS_FILE
from hpcckpt.masking import mask_passwords
from hpcckpt.plan.plan import Plan
from hpcckpt.records.metadata import Kind, Metadata
from hpcckpt.records.next_step import next_step
from hpcckpt.records.run_records import FailedRestore, RecordedLaunch, RunRecords
from hpcckpt.records.status import RunStatus
from hpcckpt.records.stored import DamagedRecord
from hpcckpt.records.study import is_study
from hpcckpt.results.measured.asked import shared_command
from hpcckpt.results.measured.run import LaunchSummary, Machine, MeasuredRun, Storage, Variant
from hpcckpt.results.measured.timings import TimedStep, Timings, training_loss
from hpcckpt.storage.filesystems.mounts import Mount

_LOG_LINES, _LOG_BYTES = 20, 2**14
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def measure(
    records: RunRecords, status: RunStatus, overlaps: Mapping[str, float] | None = None
) -> MeasuredRun:
    """`status` adds what the scheduler says to what the records do."""
    run, plan, loader = records.run, records.run.plan, _StepLoader(records)
    variants = [loader.variant(index) for index in range(len(plan.variants))]
    damaged = list(dict.fromkeys(records.damaged + loader.damaged))
    is_spoiled = bool(damaged or records.foreign) and not records.running
    summaries = {each.launch: _summary(each) for each in records.launches}
    write, read = records.complete("write"), records.complete("read")
    reads = [e for e in records.in_series if e.record.phase == "read" and e.is_complete]
    started = [each.record for each in records.launches if each.record.versions]
    machine = _machine(records)
    on_storage = [records.write.record] if records.write and machine else started
    next_command = "" if status.read.done else next_step(records, status).command
    failed_log = next((each.log for each in status if each.failed and each.log), None)
    settings_file = run.path / SETTINGS_FILE
    repeat_command = shlex.join(["hpcckpt", "submit", "--config", str(settings_file)])
    return MeasuredRun(
        run_dir=str(run.path),
        run_id=plan.run_id,
        source=plan.source,
        launches=list(summaries.values()),
        invocations=[summaries[each.launch] for each in records.in_series],
        write=summaries[write.launch] if write else None,
        read=summaries[read.launch] if read else None,
        earlier_reads=[summaries[each.launch] for each in reads if read and each != read],
        variants=variants,
        status=status,
        is_finished=status.finished or is_spoiled,
        write_loop_seconds=sum(each.record.loop_seconds for each in records.series_writes),
        hpc=any(each.record.args.get("hpc") is True for each in records.launches),
        fsync=records.was_fsynced,
        storage=_storage(on_storage[-1]) if on_storage else None,
        machine=machine,
        direct_above=next((each.direct_above for each in started if each.direct_above), None),
        node_memory_bytes=machine.memory_bytes if machine and (write or read) else 0,
        results_on_same_filesystem=write is not None and write.record.results_on_same_filesystem,
        versions=_versions(started[-1]) if started else {},
        clients=[client for each in records.launches for client in each.record.clients],
        overlaps=overlaps or {},
        damaged=damaged,
        foreign=[
            f"{launch.name} belongs to run {record.run_id}, and plan.json to run {plan.run_id}."
            for launch, record in records.foreign
        ],
        wrong_bytes=[_describe(each, plan) for each in records.wrong_bytes],
        unreadable=[_describe(each, plan) for each in records.unreadable],
        log_tail=plan.mask(_tail(failed_log)).splitlines() if failed_log else [],
        next_command=shared_command(next_command),
        repeat_command=repeat_command if settings_file.exists() else "",
        rendered_at=(run.path / "plan.json").stat().st_mtime,
        study_dir=str(run.path.parent) if is_study(run.path.parent) else "",
    )


@dataclass
class _StepLoader:
    """Loads the steps' samples, and notes what is wrong with them on the way."""

    records: RunRecords
    damaged: list[str] = field(default_factory=list)

    def variant(self, index: int) -> Variant:
        records, plan = self.records, self.records.run.plan
        write, read = records.complete("write"), records.complete("read")
        written = _stamped_count(write.record, "write") if write else 0
        kept = _stamped_count(read.record, "read") if read else 0
        last = plan.source.last if plan.source else written
        every, newest = range(1, written + 1), range(last - kept + 1, last + 1)
        writes, reads = records.series_writes, [records.read] if records.read else []

        saves = self._timings(writes, "save", index, write, every)
        in_loop, train_step = plan.settings.restore_in_loop, plan.settings.train_step
        return Variant(
            engine=plan.variants[index].engine,
            name=plan.variants[index].name,
            options=plan.variants[index].options,
            padding_bytes=plan.write.padded_bytes - plan.bytes_per_checkpoint,
            write=saves,
            read=self._timings(reads, "restore", index, read, newest),
            in_loop=self._timings(writes, "restore", index, write, every) if in_loop else None,
            training=training_loss(saves.steps, train_step) if train_step else None,
        )

    def _timings(
        self,
        launches: list[RecordedLaunch],
        kind: Kind,
        variant: int,
        complete: RecordedLaunch | None,
        numbers: range,
    ) -> Timings:
        """A phase that is `complete` must have one step for each of these checkpoints."""
        timed = [each for recorded in launches for each in self._steps(recorded, kind, variant)]
        found = sorted(each.step.checkpoint for each in timed)
        has_all = 0 < len(found) == len(numbers) and found == list(numbers)
        if complete and not (has_all or self.damaged or self.records.damaged):
            name = complete.launch.name
            self.damaged.append(f"{name} holds {len(timed)} of {len(numbers)} timings.")
        is_verified = not self.records.wrong_bytes and all(
            each.step.verified or self.records.run.plan.reads_foreign_checkpoint for each in timed
        )
        rehearsals = (each for recorded in launches for each in recorded.record.rehearsals)
        firsts = (
            each.seconds for each in rehearsals if (each.kind, each.variant) == (kind, variant)
        )
        return Timings(
            bytes_per_checkpoint=self.records.run.plan.bytes_per_checkpoint,
            seconds=[each.step.seconds for each in timed],
            is_complete=bool(complete) and has_all and (kind == "save" or is_verified),
            timed=timed,
            rehearsal_seconds=next(firsts, None),
            mount=launches[-1].record.filesystem if launches else Mount(),
        )

    def _steps(self, recorded: RecordedLaunch, kind: Kind, variant: int) -> list[TimedStep]:
        found, (launch, record) = [], recorded
        for step in record.steps:
            if step.kind != kind or step.variant != variant:
                continue
            try:
                samples = launch.load_samples(record, step)
            except DamagedRecord as error:
                self.damaged.append(str(error))
                continue
            if len(samples) != len(record.hosts):
                self.damaged.append(f"the hosts of {launch.name} do not match its steps.")
            elif step.logical_bytes != self.records.run.plan.bytes_per_checkpoint:
                self.damaged.append(f"plan.json and {launch.name} disagree on the size.")
            else:
                found.append(TimedStep(step, samples, record.hosts))
        return found


def _stamped_count(record: Metadata, phase: str) -> int:
    """The checkpoints of the whole phase, as the launch's arguments give them."""
    stamped = record.args.get(f"num_checkpoints_{phase}", 0)
    if stamped is None:  # A time budget has left it open, and the launch has not finished.
        return max((step.checkpoint for step in record.steps), default=0)
    return stamped if isinstance(stamped, int) and 0 <= stamped < sys.maxsize else 0


def _tail(log: Path) -> str:
    """The last lines of a log, for a reader who cannot open the run directory."""
    with contextlib.suppress(OSError), log.open("rb") as file:
        if file.seek(max(0, log.stat().st_size - _LOG_BYTES)):
            file.readline()  # The rest of a line may be a secret whose name was cut off.
        lines = _COLOUR_CODE.sub("", file.read().decode(errors="replace")).splitlines()
        return "\n".join(lines[-_LOG_LINES:])
    return ""


def _describe(restore: FailedRestore, plan: Plan) -> str:
    if plan.source and plan.reads_foreign_checkpoint:  # Its numbers only count the restores.
        return f"{plan.source.path} in {restore.launch.name}"
    return f"checkpoint {restore.checkpoint.number} in {restore.launch.name}"


def _versions(record: Metadata) -> dict[str, str]:
    return record.versions | {"device": record.platform} if record.versions else {}


def _storage(record: Metadata) -> Storage:
    _, is_remote, export = mask_passwords(record.filesystem.source).rpartition(":/")
    return Storage(record.filesystem.type, f"/{export}" * bool(is_remote), record.filesystem.point)


def _machine(records: RunRecords) -> Machine | None:
    write, read = (each.record if each else None for each in (records.write, records.read))
    first = read if records.run.plan.source else write
    if first is None or not first.hosts:
        return None
    return Machine(
        write_hosts=[node.host for node in write.hosts] if write else [],
        read_hosts=[node.host for node in read.hosts] if read else [],
        cpu=first.cpu,
        memory_bytes=first.node_memory_bytes,
        mount_source=mask_passwords(first.filesystem.source),
        mount_point=first.filesystem.point,
        mount_options=mask_passwords(first.mount_options),
        striping=first.striping,
    )


def _summary(recorded: RecordedLaunch) -> LaunchSummary:
    launch, record = recorded
    last = record.steps[-1] if record.steps else None
    try:
        io_end_time = last.start_time + timedelta(seconds=last.seconds) if last else None
    except OverflowError:  # The step's checksum reports the damage.
        io_end_time = None
    return LaunchSummary(
        name=launch.name,
        status=record.status,
        error=record.error,
        log=str(launch.log),
        start_time=record.invocation_start_time,
        end_time=record.invocation_end_time,
        io_start_time=record.steps[0].start_time if record.steps else None,
        io_end_time=io_end_time,
        start_up_seconds=record.start_up_seconds,
        writes=_stamped_count(record, "write"),
        reads=_stamped_count(record, "read"),
        nodes=len(record.hosts),
        ranks=sum(node.ranks for node in record.hosts),
        versions=_versions(record),
    )
