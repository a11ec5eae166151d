"""jobs.json: the jobs that hpcckpt has submitted for a run, and those that it has cancelled."""

import time
from typing import NamedTuple

import msgspec

from hpcckpt.plan.plan import FORMAT, PHASES, Script
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.stored import DamagedRecord, decode, encode
from hpcckpt.schedulers.states import JobId
from hpcckpt.storage.durable import write_atomically

JOBS_FILE = "jobs.json"


class SubmittedJob(NamedTuple):
    script: Script
    # The id, or Slurm's NUMBER;CLUSTER. The entry is saved with an empty id before the job is
    # submitted, so that a submission which is interrupted is not forgotten.
    job_id: str
    queued_at: float = 0  # In seconds since 1970.
    launches_before: int = 0  # The launches up to this number ran in earlier jobs.

    @classmethod
    def now(cls, run: RunDir, script: Script) -> "SubmittedJob":
        return cls(script, "", time.time(), run.last_launch_number)

    def with_id(self, job: JobId) -> "SubmittedJob":
        return self._replace(job_id=f"{job.number};{job.cluster}".rstrip(";"))

    def id_in(self, run: RunDir) -> JobId:
        number, _, cluster = self.job_id.partition(";")
        return JobId(number, run.job_name(self.script), cluster)


class JobsFile(msgspec.Struct):
    format: int = FORMAT
    jobs: list[SubmittedJob] = []  # Oldest first.
    cancelled: list[str] = []
    cancelled_at: float = 0  # The time of the last cancel, in seconds since 1970.

    @classmethod
    def load(cls, run: RunDir) -> "JobsFile":
        path = run.path / JOBS_FILE
        try:
            loaded = decode(path, cls) if path.exists() else cls()
        except DamagedRecord:
            # Assume that every job was submitted with no id noted. They are then found by name.
            scripts, lost_at = dict.fromkeys(map(run.plan.script_of, PHASES)), path.stat().st_mtime
            entries = [SubmittedJob(each, "", lost_at, run.last_launch_number) for each in scripts]
            return cls(jobs=entries)
        # An earlier release noted cancelled jobs with their cluster.
        loaded.cancelled = [each.partition(";")[0] for each in loaded.cancelled]
        return loaded

    def save(self, run: RunDir) -> None:
        write_atomically(run.path / JOBS_FILE, encode(self))
