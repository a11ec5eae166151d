"""Turns the steps of the write and the read that count into a result for each variant."""

from dataclasses import dataclass, field
from datetime import timedelta

from hpcckpt.records.history import History, Mishap, Recorded
from hpcckpt.records.metadata import Kind
from hpcckpt.records.samples import Eviction
from hpcckpt.records.standing import Standings
from hpcckpt.records.stored import DamagedRecord
from hpcckpt.results.checks import cold
from hpcckpt.results.checks.cold_cures import cure_for
from hpcckpt.results.checks.facts import Facts
from hpcckpt.results.nodes import TimedStep
from hpcckpt.results.rates import measure
from hpcckpt.results.report import LaunchSummary, ReadRates, Result, WriteRates
from hpcckpt.results.training import add_training_loss
from hpcckpt.storage.filesystems.kinds import kind_of


def facts_of(history: History, standings: Standings) -> Facts:
    plan, merger = history.run.plan, _Merger(history)
    results = [merger.result(index) for index in range(len(plan.variants))]
    summaries = {each.launch: _summary(each) for each in history.launches}
    write, read, in_series = history.complete("write"), history.complete("read"), history.in_series
    return Facts(
        launches=list(summaries.values()),
        write=summaries[write.launch] if write else None,
        read=summaries[read.launch] if read else None,
        standings=standings,
        results=results,
        entry=plan.division_entry(),
        hpc=any(each.record.args.get("hpc") is True for each in history.launches),
        fsync=history.was_fsynced,
        require_cold=plan.settings.require_cold,
        least_bytes_per_second={"write": plan.settings.min_write, "read": plan.settings.min_read},
        same_filesystem=write is not None and write.record.results_on_same_filesystem,
        node_memory_bytes=write.record.node_memory_bytes if write else 0,
        damaged=list(dict.fromkeys(history.damaged + merger.damaged)),
        foreign=[
            f"{launch.name} belongs to run {record.run_id}, and plan.json to run {plan.run_id}."
            for launch, record in history.foreign
        ],
        no_invocations={e.launch.name for e in history.launches if e not in in_series},
        wrong_bytes=list(map(_describe, history.wrong_bytes)),
        unreadable=list(map(_describe, history.unreadable)),
        drop_caches_refused=merger.drop_caches_refused,
    )


@dataclass
class _Merger:
    """Loads the steps' samples, and notes what is wrong with them on the way."""

    history: History
    damaged: list[str] = field(default_factory=list)
    drop_caches_refused: bool = False

    def result(self, index: int) -> Result:
        history, plan = self.history, self.history.run.plan
        variant, write, writes = (
            plan.variants[index],
            history.complete("write"),
            history.series_writes,
        )
        every_checkpoint = range(1, plan.settings.checkpoints + 1)

        saves = self._steps(writes, "save", index)
        stored = {each.step.checkpoint: each.step.moved_bytes for each in saves}
        is_whole = self._is_whole(write, saves, every_checkpoint)
        write_rates = measure(WriteRates(), saves, is_whole, len(plan.variants))
        write_rates.files = max((each.step.files or 0 for each in saves), default=0) or None
        if plan.settings.train_step:
            add_training_loss(write_rates, [each.step for each in saves], plan.settings.train_step)

        reads = [history.read] if history.read else []
        restores = self._steps(reads, "restore", index)
        is_whole = self._is_whole(history.complete("read"), restores, plan.kept_checkpoints)
        read_rates = self._read_rates(reads, restores, stored, is_whole)

        loop_rates = None
        if plan.settings.restore_in_loop:
            in_loop = self._steps(writes, "restore", index)
            is_whole = self._is_whole(write, in_loop, every_checkpoint)
            loop_rates = self._read_rates(writes, in_loop, stored, is_whole)
        return Result(
            engine=variant.engine,
            name=variant.name,
            options=variant.options,
            bytes_per_checkpoint=plan.bytes_per_checkpoint,
            padding_bytes=plan.write.padded_bytes - plan.bytes_per_checkpoint,
            stored_bytes=sum(stored.values()) // len(stored) if stored else None,
            write=write_rates,
            read=read_rates,
            restore_in_loop=loop_rates,
        )

    def _steps(self, launches: list[Recorded], kind: Kind, variant: int) -> list[TimedStep]:
        found = []
        for launch, record in launches:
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
                elif step.logical_bytes != self.history.run.plan.bytes_per_checkpoint:
                    self.damaged.append(f"plan.json and {launch.name} disagree on the size.")
                else:
                    found.append(TimedStep(step, samples, record.hosts))
        return found

    def _is_whole(self, complete: Recorded | None, steps: list[TimedStep], numbers: range) -> bool:
        """Whether the phase is complete, with one step for each of these checkpoints."""
        if complete is None:
            return False
        is_whole = sorted(each.step.checkpoint for each in steps) == list(numbers)
        if not (is_whole or self.damaged or self.history.damaged):
            name = complete.launch.name
            self.damaged.append(f"{name} holds {len(steps)} of {len(numbers)} timings.")
        return is_whole

    def _read_rates(
        self, launches: list[Recorded], steps: list[TimedStep], stored: dict[int, int], whole: bool
    ) -> ReadRates:
        plan = self.history.run.plan
        verified = whole and not self.history.wrong_bytes and all(s.step.verified for s in steps)
        rates = measure(ReadRates(verified=verified), steps, verified, len(plan.variants))
        if not steps:
            return rates
        state = max(plan.write.padded_bytes, 1)
        restores = [
            cold.Restore(each.samples, each.hosts, stored.get(each.step.checkpoint, state) / state)
            for each in steps
        ]
        record = launches[-1].record
        clients = (client for each in self.history.launches for client in each.record.clients)
        sharing = cold.hosts_sharing_a_cache(clients, kind_of(record.filesystem))
        verdict = cold.judge(restores, record.filesystem, sharing)
        rates.cache, rates.evidence, rates.reread_bytes, causes = verdict
        if rates.cache != "cold" and record.phase == "read":
            rates.cure = cure_for(causes, plan)
        if on_disk := sum(stored.get(each.step.checkpoint, 0) for each in steps):
            rates.amplification = sum(each.step.moved_bytes for each in steps) / on_disk
        if plan.settings.evict == Eviction.DROP_CACHES:
            caches = (sample.cache for each in steps for sample in each.samples if sample.cache)
            if any(cache.eviction is Eviction.FADVISE for cache in caches):
                self.drop_caches_refused = True
        return rates


def _describe(mishap: Mishap) -> str:
    return f"checkpoint {mishap.checkpoint.number} in {mishap.launch.name}"


def _summary(recorded: Recorded) -> LaunchSummary:
    launch, record = recorded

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
