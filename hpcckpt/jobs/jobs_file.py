"""jobs.json: the jobs that hpcckpt has queued for a run, and those that it has cancelled."""

import time
from typing import NamedTuple

import msgspec

from hpcckpt.plan.plan import FORMAT, PHASES, Script
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.stored import DamagedRecord, decode, encode
from hpcckpt.schedulers.states import JobId
from hpcckpt.storage.durable import write_atomically


class SubmittedJob(NamedTuple):
    script: Script
    # Slurm's NUMBER;CLUSTER, or an id alone. It is empty from just before the job is submitted
    # until its id is known, so that a submission that is cut short is not forgotten.
    job_id: str
    queued_at: float = 0  # In seconds since 1970.
    launches_before: int = 0  # An earlier launch with the same id ran in another job.

    @classmethod
    def now(cls, run: RunDir, script: Script) -> "SubmittedJob":
        before = max((launch.number for launch in run.launches()), default=0)
        return cls(script, "", time.time(), before)

    def of(self, job: JobId) -> "SubmittedJob":
        return self._replace(job_id=f"{job.number};{job.cluster}".rstrip(";"))

    def id_in(self, run: RunDir) -> JobId:
        number, _, cluster = self.job_id.partition(";")
        return JobId(number, run.job_name(self.script), cluster)


class JobsFile(msgspec.Struct):
    format: int = FORMAT
    jobs: list[SubmittedJob] = []  # Oldest first.
    cancelled: list[str] = []
    cancelled_at: float = 0  # Of the last of them, in seconds since 1970.

    @classmethod
    def load(cls, run: RunDir) -> "JobsFile":
        path = run.path / "jobs.json"
        try:
            return decode(path, cls) if path.exists() else cls()
        except DamagedRecord:
            # As after submissions that were cut short: their jobs are looked for by name.
            scripts = dict.fromkeys(map(run.plan.script_of, PHASES))
            lost_at = path.stat().st_mtime
            return cls(
                jobs=[SubmittedJob.now(run, each)._replace(queued_at=lost_at) for each in scripts]
            )

    def save(self, run: RunDir) -> None:
        write_atomically(run.path / "jobs.json", encode(self))

    def was_cancelled(self, job: JobId) -> bool:
        return any(each.partition(";")[0] == job.number for each in self.cancelled)
