"""A launch's folder below invocations/: its record, its samples, and how it ended."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from hpcckpt.errors import Failure
from hpcckpt.masking import OutputMask
from hpcckpt.plan.plan import Plan
from hpcckpt.records import journal
from hpcckpt.records.metadata import Cause, Checkpoint, Metadata, Status, Step, now
from hpcckpt.records.samples import NodeSample, decode_samples, encode_samples
from hpcckpt.records.stored import DamagedRecord, decode, encode
from hpcckpt.storage.durable import write_atomically


class Ending(msgspec.Struct, frozen=True):
    """How a launch ended."""

    status: Status
    error: str | None = None
    unreadable: Checkpoint | None = None
    cause: Cause = Cause.ERROR

    def apply_to(self, record: Metadata) -> None:
        record.status, record.error, record.unreadable = self.status, self.error, self.unreadable
        record.cause = self.cause


class _JobEnding(msgspec.Struct):
    """How the scheduler said that a launch ended. A later step proves it wrong, and voids it."""

    ending: Ending
    steps: int


class Launch(NamedTuple):
    """One start of the ranks.

    Any rank, or the job script, may be the first to learn that the launch is over. Whoever makes
    the file `ending` first decides, so that the original cause is kept. What the login node learns
    goes into another file, `job-ending`. No rank reads that, so polling cannot end a job.
    """

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def number(self) -> int:
        return int(self.name.partition("-")[0])

    @property
    def log(self) -> Path:
        return self.path.parents[1] / "logs" / f"{self.name}.log"

    @property
    def success_mark(self) -> Path:
        """An empty file that tells the job script of success, since bash reads no JSON."""
        return self.path / "ok"

    @property
    def cleaned_mark(self) -> Path:
        """An empty file, which tells that the checkpoints of this write have been removed."""
        return self.path / "cleaned"

    @property
    def _journal(self) -> Path:
        return self.path / "steps.jsonl"

    @property
    def is_opened(self) -> bool:
        """Whether its first record has been written. On a full disk that may never happen.

        The other files show that a missing record was lost, which counts as damage.
        """
        try:
            return bool({"metadata.json", "nodes", "ending", "ok"} & set(os.listdir(self.path)))
        except OSError:
            return True  # Loading it will name the trouble.

    def load(self) -> Metadata:
        """The record as the ranks and the script have left it, without what the scheduler said."""
        record = self._read_record()
        # An ending of ok means that this node still sees an older metadata.json.
        if record.status == "running" and (ending := self.ending()) and ending.status != "ok":
            ending.apply_to(record)
        return record

    def presumed_ending(self, record: Metadata) -> Ending | None:
        """The ending to assume without asking the scheduler, if the launch cannot be running."""
        if noted := self.job_ending(record):
            return noted
        if record.status == "running" and record.is_overdue:
            error = "it was killed: its walltime has passed, and it recorded no end"
            return Ending("failed", error, cause=Cause.KILLED)
        return None

    def job_ending(self, record: Metadata) -> Ending | None:
        """What `note_job_ending` has stored, if it still holds."""
        try:
            noted = msgspec.json.decode((self.path / "job-ending").read_bytes(), type=_JobEnding)
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        return noted.ending if noted.steps == len(record.steps) and record.status != "ok" else None

    def note_job_ending(self, record: Metadata, ending: Ending) -> None:
        """Stores what the scheduler has said, since it will forget. The folder may be read-only."""
        content = encode(_JobEnding(ending, len(record.steps)))
        with contextlib.suppress(OSError):
            write_atomically(self.path / "job-ending", content)

    def job_note(self, name: str) -> list[str]:
        """The lines of `job-name` or `job-cluster`, as the script has noted them."""
        try:
            return (self.path / name).read_text(errors="replace").split("\n")[:-1]
        except OSError:
            return []

    @property
    def changed_at(self) -> float:
        files = [self.path / "metadata.json", *filter(Path.exists, [self._journal])]
        return max(file.stat().st_mtime for file in files)

    def save(self, record: Metadata) -> None:
        """Writes metadata.json, with all the steps that have been added."""
        write_atomically(self.path / "metadata.json", encode(self._with_all_steps(record)))

    def is_ending(self) -> bool:
        return "ending" in os.listdir(self.path)  # Listing makes NFS forget what it has cached.

    def ending(self) -> Ending | None:
        try:
            return msgspec.json.decode((self.path / "ending").read_bytes(), type=Ending)
        except (OSError, ValueError, msgspec.DecodeError):  # Empty, if the disk was full.
            return None

    def claim_ending(self, ending: Ending) -> bool:
        """Makes this the launch's ending. False if it has one, or its record is closed already."""
        try:
            with (self.path / "ending").open("xb") as file:
                file.write(msgspec.json.encode(ending))
            return self._read_record().status == "running"
        except (OSError, DamagedRecord) as error:
            return not isinstance(error, FileExistsError)

    def close(self, ending: Ending) -> None:
        """Puts an ending other than success into metadata.json, unless that says `ok`."""
        record = self._read_record()
        if record.status != "ok" and ending.status != "ok":
            ending.apply_to(record)
            record.error = record.error and self._mask()(record.error)
            record.invocation_end_time = record.invocation_end_time or now()
            self.save(record)

    def add_step(self, record: Metadata, step: Step, samples: Sequence[NodeSample]) -> None:
        """Records a step, at a cost that does not grow with their number. It leaves `record`."""
        content = encode_samples(samples)
        (self.path / "nodes").mkdir(exist_ok=True)
        write_atomically(self.path / step.samples_file, content)
        checksum = step.checksum_with(content, record.filesystem)
        journal.append(self._journal, msgspec.structs.replace(step, checksum=checksum))

    def load_samples(self, record: Metadata, step: Step) -> list[NodeSample]:
        path = f"{self.path}/{step.samples_file}"  # pathlib would take longer than the reading.
        try:
            with open(path, "rb", buffering=0) as file:
                content = file.read()
        except OSError as error:
            raise DamagedRecord(f"{path} cannot be read ({error.strerror}).") from None
        if step.checksum_with(content, record.filesystem) != step.checksum:
            raise DamagedRecord(f"{path} or its step in metadata.json fails its checksum.")
        return decode_samples(content)

    def _mask(self) -> OutputMask:
        try:
            return decode(self.path.parents[1] / "plan.json", Plan).mask
        except Failure:
            return OutputMask()

    def _read_record(self) -> Metadata:
        with contextlib.suppress(OSError):
            os.listdir(self.path)  # Makes NFS forget a file that another node has replaced.
        record = decode(self.path / "metadata.json", Metadata)
        # Rank 0 may add a step while another rank closes the record, so only `ok` has them all.
        return record if record.status == "ok" else self._with_all_steps(record)

    def _with_all_steps(self, record: Metadata) -> Metadata:
        steps = max(record.steps, journal.read(self._journal), key=len)
        return msgspec.structs.replace(record, steps=steps)
