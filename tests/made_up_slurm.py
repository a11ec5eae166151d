"""A Slurm in this process, which lags, forgets, fails in new words, requeues and reuses ids.

It answers the commands that hpcckpt types. Its jobs write real records, and run no ranks.
"""

import copy
import os
import time
from dataclasses import dataclass
from pathlib import Path

from hpcckpt.commands import Reply
from hpcckpt.records.launch import Ending, Launch
from hpcckpt.records.metadata import Cause, Checkpoint, Step, now
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.samples import CacheEvidence, Eviction, NodeSample
from tests.synthetic import record_of

LIVE = ("PENDING", "RUNNING")
HEADER = "JOBID|STATE|PARTITION|TIME_LIMIT|REASON|~|NAME|~|COMMAND"
FAULTS = {
    "times out": Reply(1, "", "slurm_load_jobs error: Socket timed out on send/recv operation"),
    "new words": Reply(1, "", "error: the flux capacitor is recharging"),
    "a banner": Reply(0, "Maintenance until noon.\n", ""),
    "hangs": Reply(None, "", "timed out after 120 s"),
}


@dataclass
class Job:
    id: str
    name: str
    script: str = ""
    after: tuple[str, ...] = ()
    state: str = "PENDING"
    reason: str = "Priority"
    limit: str = "1:00:00"
    cluster: str = "home"
    launch: Launch | None = None

    @property
    def phase(self):
        return Path(self.script).stem


class MadeUpSlurm:
    def __init__(self, monkeypatch):
        self.jobs, self.accounts, self.calls = [], [], []
        self.fault = None  # The reply to every command. sbatch queues its job all the same.
        self.cache = None  # What squeue lists while it lags, and since when.
        self.next_id, self.seconds_ahead = 7, 0
        real_time = time.time
        monkeypatch.setattr("time.time", lambda: real_time() + self.seconds_ahead)
        monkeypatch.setattr("hpcckpt.schedulers.slurm.call", self.call)
        monkeypatch.setattr("hpcckpt.schedulers.slurm._name_of_cluster", lambda *_: "home")
        monkeypatch.setattr("hpcckpt.jobs.submit._PAUSES_WHILE_ENDING", (0, 0))
        monkeypatch.setattr("hpcckpt.jobs.waiting.sleep_until_records_change", self._sleep)

    def _sleep(self, run, seconds):
        self.seconds_ahead += seconds
        assert self.seconds_ahead < 10**5, "it waits for ever"

    @property
    def live(self):
        return [job for job in self.jobs if job.state in LIVE]

    def job(self, number):
        return next((job for job in self.jobs if job.id == number), None)

    def call(self, command, *words, **_):
        self.calls.append(command)
        if command == "sbatch":
            reply = self._sbatch(*words)
            return self.fault or reply
        cluster = words[1] if words[0] == "-M" else "home"
        return self.fault or getattr(self, f"_{command}")(cluster, *words)

    def _sbatch(self, *words):
        options = dict(word.partition("=")[::2] for word in words[:-1])
        if "--test-only" in options:
            return Reply(0, "", "sbatch: Job 1 to start at 2026-01-01T00:00:00 in partition main")
        after = options.get("--dependency", "").replace(",", ":").split(":")
        job = self.add(options["--job-name"], words[-1], tuple(filter(str.isdigit, after)))
        if "--clusters=other" in Path(job.script).read_text():
            job.cluster = "other"
            return Reply(0, f"{job.id};other\n", "")
        return Reply(0, f"{job.id}\n", "")

    def add(self, name, script="", after=()):
        while self.job(str(self.next_id)):
            self.next_id += 1
        reason = "Dependency" if after else "Priority"
        self.jobs.append(Job(str(self.next_id), name, str(script), after, reason=reason))
        self.next_id += 1
        return self.jobs[-1]

    def _squeue(self, cluster, *words):
        jobs = [
            job for job in (self.cache[0] if self.cache else self.jobs) if job.cluster == cluster
        ]
        rows = [f"{j.id}|{j.state}|main|{j.limit}|{j.reason}|~|{j.name}|~|{j.script}" for j in jobs]
        heading = [f"CLUSTER: {cluster}"] if "-M" in words else []
        return Reply(0, "\n".join(["Welcome!", *heading, HEADER, *rows, ""]), "")

    def _sacct(self, cluster, *words):
        assert words[words.index("-o") + 1] == "JobID,State,Timelimit,JobName"  # As in sacct(1).
        return Reply(
            0, "".join(f"{j.id}|{j.state}|{j.limit}|{j.name}\n" for j in self.accounts), ""
        )

    def _sinfo(self, cluster, *words):
        partition = "main*" if cluster == "home" else "far*"
        return Reply(0, "" if "-N" in words else f"{partition}|infinite|1-infinite\n", "")

    def _scontrol(self, cluster, *words):
        return Reply(0, "PartitionName=main AllowAccounts=ALL\n", "")

    def _scancel(self, cluster, *words):
        job = self.job(words[-1])
        if job in self.live and job.cluster == cluster and f"--name={job.name}" in words:
            self.end(job, "CANCELLED", Cause.SIGNAL)
        return Reply(0, "", "")

    def lag(self):
        self.cache = self.cache or (copy.deepcopy(self.jobs), time.time())

    def let_pass(self, seconds):
        """Running jobs show a sign of life, and no cache gets older than a minute."""
        self.seconds_ahead += seconds
        if self.cache and time.time() - self.cache[1] > 60:
            self.cache = None
        for job in self.live:
            if job.launch:
                self._touch(job.launch)

    def forget(self):
        self.jobs = self.live

    def start(self, job):
        run = RunDir.open(Path(job.script).parent)
        job.state, job.reason, job.launch = "RUNNING", "None", run.new_launch(job.phase)
        (job.launch.path / "job-name").write_text(f"{job.name}\n")
        (job.launch.path / "job-cluster").write_text(f"{job.cluster}\n")
        record = record_of(job.launch, run.plan.layout(job.phase), now(), "lustre")
        series = RunRecords.of(run).complete("write")
        record.job_id, record.series = job.id, job.launch.name
        if job.phase == "write":
            run.checkpoints.claim()
            run.checkpoints.checkpoint(record.series, Checkpoint(0, 1)).mkdir(parents=True)
        elif series and not run.checkpoints.read_problem(series.record.series, range(1, 2)):
            record.series = series.record.series
        else:
            record.series = ""
        job.launch.save(record)
        self._touch(job.launch)
        if not record.series:
            self.end(job, "FAILED", Cause.ERROR)

    def finish(self, job):
        plan, record = RunDir.open(Path(job.script).parent).plan, job.launch.load()
        share, is_read = plan.write.padded_bytes // plan.write.nodes, job.phase == "read"
        step = Step(
            kind="restore" if is_read else "save",
            variant=0,
            checkpoint=1,
            start_time=now(),
            seconds=1e-6,
            blocking_seconds=1e-6,
            cpu_seconds=1,
            peak_rank_memory=1,
            logical_bytes=plan.bytes_per_checkpoint,
            moved_bytes=plan.write.padded_bytes,
            direct_bytes=0,
            verified=is_read or None,
        )
        cache = CacheEvidence(share, 0, share, 0, Eviction.FADVISE, False, False)
        samples = [NodeSample(1e-6, share, 0, cache if is_read else None)] * plan.write.nodes
        job.launch.add_step(record, step, samples)
        record.status, record.invocation_end_time = "ok", now()
        job.launch.save(record)
        self.end(job, "COMPLETED", None)

    def end(self, job, state, cause):
        """Without a cause the record stays as it is, as after a power cut. PENDING requeues it."""
        if job.launch and cause:
            ending = Ending("failed", f"it got {cause}", cause=cause)
            job.launch.claim_ending(ending)
            job.launch.close(ending)
        if job.launch:
            self._touch(job.launch)
        job.state, job.reason, job.launch = state, "None", None
        for waiting in [each for each in self.live if job.id in each.after and state != "PENDING"]:
            waiting.after = tuple(each for each in waiting.after if each != job.id)
            if state != "COMPLETED" and waiting.phase == "read":
                self.end(waiting, "CANCELLED", None)
                waiting.reason = "DependencyNeverSatisfied"

    def run_all(self):
        while ready := [job for job in self.live if job.script and not job.after]:
            if ready[0].state == "PENDING":
                self.start(ready[0])
            if ready[0].launch:
                self.finish(ready[0])

    def _touch(self, launch):
        os.utime(launch.path / "metadata.json", (time.time(), time.time()))
