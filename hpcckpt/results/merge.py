"""Merges a run's launches: the last complete write, and the read that is bound to it."""

from dataclasses import dataclass, field
from datetime import timedelta

from hpcckpt.plan.plan import Plan
from hpcckpt.records.metadata import EVICTIONS, Checkpoint, Kind, Metadata
from hpcckpt.records.rundir import DamagedRecord, Launch, RunDir
from hpcckpt.results.checks import cold
from hpcckpt.results.checks.facts import Facts
from hpcckpt.results.rates import Timed, measure
from hpcckpt.results.report import LaunchSummary, Rates, ReadRates, Result


@dataclass
class Merged:
    plan: Plan
    records: dict[Launch, Metadata] = field(default_factory=dict)
    damaged: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    drop_caches_refused: bool = False

    @classmethod
    def of(cls, run: RunDir) -> "Merged":
        merged = cls(run.plan)
        for launch in run.launches():
            try:
                record = launch.load()
            except DamagedRecord as error:
                merged.damaged.append(str(error))
                continue
            if record.run_id == run.plan.run_id:
                merged.records[launch] = record
            else:
                other = f"{launch.name} belongs to run {record.run_id}"
                merged.foreign.append(f"{other}, and plan.json to run {run.plan.run_id}.")
        return merged

    def last(self, phase: str, series: str | None = None, complete: bool = True) -> Launch | None:
        found = [
            launch
            for launch, record in self.records.items()
            if record.phase == phase
            and record.series
            and series in (None, record.series)
            and (record.status == "ok" or not complete)
        ]
        return found[-1] if found else None

    def facts(self) -> Facts:
        write = self.last("write")
        shown = write or self.last("write", complete=False)
        series = self.records[shown].series if shown else ""
        read = self.last("read", series) if write else None
        in_series = {key: r for key, r in self.records.items() if series and r.series == series}
        results = self._results(in_series, write, read)

        summaries = {launch: _summary(launch, record) for launch, record in self.records.items()}
        written = self.records[write] if write else None
        return Facts(
            launches=list(summaries.values()),
            write=summaries[write] if write else None,
            read=summaries[read] if read else None,
            results=results,
            entry=self.plan.division_entry(),
            hpc=any(record.args.get("hpc") is True for record in self.records.values()),
            fsync=bool(written and written.args.get("fsync")),
            require_cold=self.plan.settings.require_cold,
            same_filesystem=bool(written and written.results_on_same_filesystem),
            node_memory_bytes=written.node_memory_bytes if written else 0,
            damaged=list(dict.fromkeys(self.damaged)),
            foreign=self.foreign,
            wrong_bytes=_wrong_bytes(self.records),
            unreadable=_unreadable(self.records),
            drop_caches_refused=self.drop_caches_refused,
        )

    def _results(
        self, in_series: dict[Launch, Metadata], write: Launch | None, read: Launch | None
    ) -> list[Result]:
        plan = self.plan
        writes = [launch for launch, record in in_series.items() if record.phase == "write"]
        reads = [launch for launch, record in in_series.items() if record.phase == "read"]
        reads = [read] if read else reads[-1:]
        everything = range(1, plan.settings.checkpoints + 1)
        trusted = not _wrong_bytes(in_series)
        results = []
        for index, variant in enumerate(plan.variants):
            saves = self._timed(writes, "save", index)
            stored = {each.step.checkpoint: each.step.moved_bytes for each in saves}
            restores = self._timed(reads, "restore", index)
            was_read = trusted and self._is_whole(read, restores, plan.kept_checkpoints)
            loop = None
            if plan.settings.restore_in_loop:
                timed = self._timed(writes, "restore", index)
                complete = trusted and self._is_whole(write, timed, everything)
                loop = self._read_rates(writes, timed, stored, complete)
            results.append(
                Result(
                    engine=variant.engine,
                    name=variant.name,
                    options=variant.options,
                    bytes_per_checkpoint=plan.bytes_per_checkpoint,
                    padding_bytes=plan.write.padded_bytes - plan.bytes_per_checkpoint,
                    stored_bytes=sum(stored.values()) // len(stored) if stored else None,
                    write=measure(Rates(), saves, self._is_whole(write, saves, everything)),
                    read=self._read_rates(reads, restores, stored, was_read),
                    restore_in_loop=loop,
                )
            )
        return results

    def _timed(self, launches: list[Launch], kind: Kind, variant: int) -> list[Timed]:
        timed = []
        for launch in launches:
            record = self.records[launch]
            for step in record.steps:
                if (step.kind, step.variant) != (kind, variant):
                    continue
                try:
                    samples = launch.load_samples(record, step)
                except DamagedRecord as error:
                    self.damaged.append(str(error))
                    continue
                if len(samples.seconds) != len(record.hosts):
                    self.damaged.append(f"the hosts of {launch.name} do not match its steps.")
                elif step.logical_bytes != self.plan.bytes_per_checkpoint:
                    self.damaged.append(f"plan.json and {launch.name} disagree on the size.")
                else:
                    timed.append(Timed(step, samples, record.hosts))
        return timed

    def _is_whole(self, launch: Launch | None, timed: list[Timed], numbers: range) -> bool:
        whole = len(timed) == len(numbers) and {t.step.checkpoint for t in timed} == set(numbers)
        if launch and not whole and not self.damaged:
            self.damaged.append(f"{launch.name} holds {len(timed)} of {len(numbers)} timings.")
        return whole and launch is not None

    def _read_rates(
        self, launches: list[Launch], timed: list[Timed], stored: dict[int, int], complete: bool
    ) -> ReadRates:
        verified = complete and bool(timed) and all(each.step.verified for each in timed)
        rates = measure(ReadRates(verified=verified), timed, verified)
        if not timed:
            return rates
        state = max(self.plan.write.padded_bytes, 1)
        restores = [
            cold.Restore(samples, hosts, stored.get(step.checkpoint, state) / state)
            for step, samples, hosts in timed
        ]
        mount = self.records[launches[-1]].filesystem
        rates.cache, rates.evidence, rates.reread_bytes = cold.judge(
            restores, mount, self._shared_kernels()
        )
        if on_disk := sum(stored.get(each.step.checkpoint, 0) for each in timed):
            rates.amplification = sum(each.step.moved_bytes for each in timed) / on_disk
        if self.plan.settings.evict == "drop-caches":
            fadvise = EVICTIONS.index("fadvise")
            self.drop_caches_refused |= any(fadvise in each.samples.evicted for each in timed)
        return rates

    def _shared_kernels(self) -> set[str]:
        """Boot ids seen under two host names: containers, which may share their caches."""
        first_host: dict[str, str] = {}
        return {
            node.boot_id
            for record in self.records.values()
            for node in record.hosts
            if first_host.setdefault(node.boot_id, node.host) != node.host
        }


def _wrong_bytes(records: dict[Launch, Metadata]) -> list[str]:
    return [
        f"checkpoint {step.checkpoint} in {launch.name}"
        for launch, record in records.items()
        for step in record.steps
        if step.verified is False
    ]


def _unreadable(records: dict[Launch, Metadata]) -> list[str]:
    """Checkpoints whose restore failed, and that no later launch has read back."""
    pending: dict[tuple[str, Checkpoint], str] = {}
    for launch, record in records.items():
        for step in record.steps:
            if step.verified:
                pending.pop((record.series, Checkpoint(step.variant, step.checkpoint)), None)
        if lost := record.unreadable:
            pending[record.series, lost] = f"checkpoint {lost.number} in {launch.name}"
    return list(pending.values())


def _summary(launch: Launch, record: Metadata) -> LaunchSummary:
    def count(phase: str) -> int:
        stamped = record.args.get(f"num_checkpoints_{phase}")
        return stamped if isinstance(stamped, int) else 0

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
        writes=count("write"),
        reads=count("read"),
        nodes=len(record.hosts),
        ranks=sum(node.ranks for node in record.hosts),
    )
