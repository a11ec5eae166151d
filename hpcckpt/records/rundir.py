"""The run directory's file names, and reading and writing its records."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import msgspec

from hpcckpt.errors import Failure, InputError
from hpcckpt.plan.plan import FORMAT, Phase, Plan
from hpcckpt.records.metadata import Checkpoint, Metadata, Samples, Status, Step, now
from hpcckpt.storage.durable import write_atomically

T = TypeVar("T")


class DamagedRecord(Failure):
    pass


class _Stamp(msgspec.Struct):
    format: int


def encode(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def decode(path: Path, kind: type[T]) -> T:
    try:
        content = path.read_bytes()
        if (found := msgspec.json.decode(content, type=_Stamp).format) > FORMAT:
            raise InputError(
                f"{path} has format {found}, and this hpcckpt reads up to {FORMAT}. Upgrade it."
            )
        return msgspec.json.decode(content, type=kind)
    except OSError as error:
        raise DamagedRecord(f"{path} cannot be read ({error.strerror}).") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DamagedRecord(f"{path} is damaged ({error}).") from None


class Launch(NamedTuple):
    """One folder below invocations/."""

    path: Path
    abandoned: str = ""  # Why it is known to be over, whatever its record says.

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def number(self) -> int:
        return int(self.name.partition("-")[0])

    @property
    def phase(self) -> str:
        return self.name.partition("-")[2]

    @property
    def log(self) -> Path:
        return self.path.parents[1] / "logs" / f"{self.name}.log"

    def load(self) -> Metadata:
        """A record still `running` past its deadline reads as failed."""
        with contextlib.suppress(OSError):
            os.listdir(self.path)  # Makes NFS forget a file that another node has replaced.
        record = decode(self.path / "metadata.json", Metadata)
        try:
            overdue = record.status == "running" and now() > record.deadline
        except OverflowError:
            raise DamagedRecord(f"{self.path}/metadata.json has an impossible deadline.") from None
        if overdue or (self.abandoned and record.status == "running"):
            killed = "it was killed: its walltime has passed, and it recorded no end"
            record.status, record.error = "failed", self.abandoned or killed
        return record

    def save(self, record: Metadata) -> None:
        write_atomically(self.path / "metadata.json", encode(record))

    def close(self, status: Status, error: str, unreadable: Checkpoint | None = None) -> None:
        """Ends a record that is still running; the first cause to be recorded stays."""
        record = decode(self.path / "metadata.json", Metadata)
        if record.status == "running":
            record.status, record.error, record.invocation_end_time = status, error, now()
            record.unreadable = unreadable
            self.save(record)

    def add_step(self, record: Metadata, step: Step, samples: Samples) -> None:
        content = msgspec.json.encode(samples)
        (self.path / "nodes").mkdir(exist_ok=True)
        write_atomically(self.path / step.samples_file, content)
        checksum = step.checksum_with(content, record.filesystem)
        record.steps.append(msgspec.structs.replace(step, checksum=checksum))

    def load_samples(self, record: Metadata, step: Step) -> Samples:
        path = self.path / step.samples_file
        try:
            content = path.read_bytes()
        except OSError as error:
            raise DamagedRecord(f"{path} cannot be read ({error.strerror}).") from None
        if step.checksum_with(content, record.filesystem) != step.checksum:
            raise DamagedRecord(f"{path} or its step in metadata.json fails its checksum.")
        return msgspec.json.decode(content, type=Samples)


class RunDir(NamedTuple):
    path: Path
    plan: Plan
    abandoned: Mapping[str, str] = MappingProxyType({})  # By launch name.

    @classmethod
    def open(cls, path: str | Path) -> "RunDir":
        folder = Path(os.path.abspath(path))
        if not (folder / "plan.json").exists():
            raise InputError(
                f"{folder} is not a run directory: it has no plan.json. "
                "Give the folder that run, render or submit printed."
            )
        plan = decode(folder / "plan.json", Plan)
        if not plan.is_coherent():
            raise DamagedRecord(f"{folder}/plan.json is damaged, or from a newer hpcckpt.")
        return cls(folder, plan)

    @property
    def is_elsewhere(self) -> bool:
        """It was copied or moved from where its scripts and its plan point."""
        return self.path.resolve() != Path(self.plan.settings.run_dir).resolve()

    @property
    def launch_lock(self) -> Path:
        return self.path / ".launch.lock"

    def script(self, job: str) -> Path:
        return self.path / f"{job}.sh"

    def scheduler_log(self, job: str) -> Path:
        return self.path / "logs" / f"{job}.out"

    def launches(self) -> list[Launch]:
        found = (self.path / "invocations").glob("*")
        named = (path for path in found if re.fullmatch(r"\d+-(write|read)", path.name))
        launches = (Launch(path, self.abandoned.get(path.name, "")) for path in named)
        return sorted(launches, key=lambda launch: (launch.number, launch.name))

    def readable_records(self) -> list[tuple[Launch, Metadata]]:
        records = []
        for launch in self.launches():
            try:
                records.append((launch, launch.load()))
            except DamagedRecord:
                continue
        return records

    def last_write(self) -> tuple[Launch, Metadata] | None:
        """A launch that was refused before it touched the folder leaves an earlier write good."""
        writes = [pair for pair in self.readable_records() if pair[1].phase == "write"]
        begun = [pair for pair in writes if pair[1].series] or writes
        return begun[-1] if begun else None

    def new_launch(self, phase: Phase) -> Launch:
        """For ranks that no job script started."""
        number = max((launch.number for launch in self.launches()), default=0) + 1
        launch = Launch(self.path / "invocations" / f"{number:03d}-{phase}")
        launch.path.mkdir(parents=True)
        launch.save(
            Metadata(
                phase=phase,
                run_id=self.plan.run_id,
                invocation_start_time=now(),
                time_limit_seconds=self.plan.settings.walltime,
                args=self.plan.stamped_args(phase),
            )
        )
        return launch
