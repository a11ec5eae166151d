"""jobs.json: the jobs that hpcckpt has queued for a run, and those that it has cancelled."""

from typing import NamedTuple

import msgspec

from hpcckpt.plan.plan import FORMAT, Script
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.stored import decode, encode
from hpcckpt.storage.durable import write_atomically


class Queued(NamedTuple):
    script: Script
    job_id: str


class Ledger(msgspec.Struct):
    format: int = FORMAT
    jobs: list[Queued] = []  # Oldest first.
    cancelled: list[str] = []

    @classmethod
    def load(cls, run: RunDir) -> "Ledger":
        path = run.path / "jobs.json"
        return decode(path, cls) if path.exists() else cls()

    def save(self, run: RunDir) -> None:
        write_atomically(run.path / "jobs.json", encode(self))
