"""All that was recorded of one run, whether by hpcckpt or by mlpstorage."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import msgspec

from hpcckpt.engines import ENGINES
from hpcckpt.engines.spec import EngineSpec
from hpcckpt.plan.plan import PHASES, Phase, Source
from hpcckpt.records.metadata import Client
from hpcckpt.records.status import RunStatus
from hpcckpt.results.measured.timings import Timings, TrainingLoss
from hpcckpt.storage.filesystems.base import DirectAbove, FileSystem
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import Mount
from hpcckpt.storage.filesystems.striping import FEW_TARGETS, FileLayout

_AS_WIDE = 0.9  # Files fall on targets by chance, so equally many files reach a few more or less.


class LaunchSummary(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    status: str
    error: str | None = None
    log: str = ""
    start_time: datetime | None
    end_time: datetime | None
    io_start_time: datetime | None = None
    io_end_time: datetime | None = None
    start_up_seconds: dict[str, float] = {}
    writes: int
    reads: int
    nodes: int = 0
    ranks: int = 0
    versions: dict[str, str] = {}

    @property
    def is_write(self) -> bool:
        """Under a time budget its count may still be 0, so its name counts too."""
        return bool(self.writes) or self.name.partition("-")[2] == "write"

    @property
    def is_read(self) -> bool:
        return bool(self.reads) or self.name.partition("-")[2] == "read"

    @property
    def seconds(self) -> float:
        start, end = self.start_time, self.end_time
        return (end - start).total_seconds() if start and end else 0


class Machine(msgspec.Struct, frozen=True, kw_only=True):
    """The CPU, the memory and the mount are those of the first node that wrote."""

    write_hosts: list[str]
    read_hosts: list[str]
    cpu: str
    memory_bytes: int
    mount_source: str
    mount_point: str
    mount_options: str
    striping: str


class Storage(NamedTuple):
    """Identifies a file system. It leaves out device names and server addresses, which change."""

    type: str
    export: str  # Its name on the server, if it has one.
    mount_point: str

    def __str__(self) -> str:
        name = f"{self.type} :{self.export}" if self.export else self.type
        return f"{name} at {self.mount_point}" if self.mount_point else name


@dataclass(frozen=True, kw_only=True)
class Variant:
    engine: str
    name: str
    options: dict[str, bool | int] = field(default_factory=dict)
    padding_bytes: int = 0
    write: Timings
    read: Timings
    in_loop: Timings | None = None  # The restores inside the write job.
    training: TrainingLoss | None = None

    @property
    def spec(self) -> EngineSpec:
        """Only for hpcckpt's own runs, since MLPerf's engine is none of ours."""
        return ENGINES[self.engine](**self.options)

    @property
    def is_ceiling(self) -> bool:
        return self.engine in ENGINES and ENGINES[self.engine].is_ceiling

    @property
    def files(self) -> int | None:
        """How many files and folders a checkpoint has."""
        return max((step.files or 0 for step in self.write.steps), default=0) or None

    @property
    def layout(self) -> FileLayout:
        """The striping that its files really got. Empty if that is unknown, or there is none."""
        layouts = [step.layout for step in self.write.steps if step.layout]
        return statistics.mode(layouts) if layouts else ()

    @property
    def targets(self) -> int | None:
        """How many storage targets hold a checkpoint."""
        counts = [step.targets for step in self.write.steps if step.targets]
        return statistics.median_low(counts) if counts else None

    @property
    def stored_by_checkpoint(self) -> dict[int, int]:
        """Leaves out the checkpoints whose bytes the engine could not count."""
        return {step.checkpoint: step.moved_bytes for step in self.write.steps if step.moved_bytes}

    @property
    def stored_bytes(self) -> int | None:
        stored = self.stored_by_checkpoint
        return sum(stored.values()) // len(stored) if stored else None

    def amplification(self, restores: Timings) -> float | None:
        """The bytes that were read, over those that are stored."""
        stored = self.stored_by_checkpoint
        on_disk = [stored.get(step.checkpoint, 0) for step in restores.steps]
        moved = [step.moved_bytes for step in restores.steps]
        return sum(moved) / sum(on_disk) if moved and all(moved + on_disk) else None


class MlperfRun(NamedTuple):
    """What only a run of mlpstorage has."""

    round: str
    has_gap_limit: bool = True
    pause_seconds: float | None = None  # From the write's return to the read's call.
    first_hosts: tuple[str, ...] = ()  # Of the write and of the read.
    is_subset: bool = False
    missing_checkpoints: int = 0  # Saves and loads that were asked for, and are not recorded.
    counted_hosts: int = 0  # Of the write, by its summary.


@dataclass(frozen=True, kw_only=True)
class MeasuredRun:
    run_dir: str
    run_id: str = ""
    mlperf: MlperfRun | None = None
    source: Source | None = None  # What --restore-from named. Such a run has no write.
    launches: Sequence[LaunchSummary] = ()
    # Those that MLPerf's rules count: not the refused ones, nor those of an earlier write.
    invocations: Sequence[LaunchSummary] = ()
    write: LaunchSummary | None = None  # The last complete write.
    read: LaunchSummary | None = None  # The last complete read of its checkpoints.
    earlier_reads: Sequence[LaunchSummary] = ()  # Complete reads that `read` has replaced.
    variants: Sequence[Variant]
    status: RunStatus | None = None
    is_finished: bool = True  # Nothing that is queued or running can change its verdict.

    write_loop_seconds: float = 0  # What a time budget counts.
    hpc: bool = False  # It is stamped with the HPC exemption.
    fsync: bool = True
    storage: Storage | None = None
    machine: Machine | None = None
    direct_above: DirectAbove | None = None
    node_memory_bytes: int = 0
    results_on_same_filesystem: bool = False
    versions: Mapping[str, str] = field(default_factory=dict)
    clients: Sequence[Client] = ()
    overlaps: Mapping[str, float] = field(default_factory=dict)  # Seconds, by the other's folder.

    damaged: Sequence[str] = ()
    foreign: Sequence[str] = ()
    wrong_bytes: Sequence[str] = ()
    unreadable: Sequence[str] = ()
    log_tail: Sequence[str] = ()  # Of a phase that failed.
    next_command: str = ""  # For a run that is not complete.

    repeat_command: str = ""  # Empty if the run has no settings file.
    rendered_at: float = 0
    study_dir: str = ""  # If it is one of a study's runs.

    @property
    def mount(self) -> str:
        """Unlike `storage`, it tells apart two servers that export the same name."""
        storage, machine = self.storage, self.machine
        if storage and storage.export and machine:
            return " at ".join(filter(None, [machine.mount_source, storage.mount_point]))
        return str(storage or "")

    @property
    def phases(self) -> tuple[Phase, ...]:
        return ("read",) if self.source else PHASES

    @property
    def filesystem(self) -> FileSystem:
        return kind_of(Mount(self.storage.type) if self.storage else Mount())

    @property
    def folder_layout(self) -> FileLayout:
        """The striping that the checkpoint folder gives to new files."""
        return self.filesystem.layout_in(self.machine.striping) if self.machine else ()

    @property
    def checksummed_share(self) -> float | None:
        """For an Orbax checkpoint that hpcckpt did not write, the share that has checksums."""
        if not (self.source and self.source.trees):
            return None
        return self.source.checksummed_bytes / (self.variants[0].read.bytes_per_checkpoint or 1)

    @cached_property
    def raw(self) -> Variant | None:
        """The variant that `share_of_raw` refers to: a ceiling, and the user's own if it is one."""
        variants = (each for each in self.variants if each.is_ceiling)
        return min(
            variants, key=lambda v: (not self.can_be_ceiling(v), v.name != v.engine), default=None
        )

    @property
    def ceiling(self) -> Variant | None:
        """The variant that shows what the storage can do."""
        return raw if (raw := self.raw) and self.can_be_ceiling(raw) else None

    def can_be_ceiling(self, variant: Variant) -> bool:
        """`raw` is no ceiling if others reached more targets, or if its one file lay on few."""
        most = max(each.targets or 0 for each in self.variants)
        is_as_wide = (variant.targets or most) >= _AS_WIDE * most
        return variant.is_ceiling and is_as_wide and not self.shares_a_narrow_file(variant)

    def shares_a_narrow_file(self, variant: Variant) -> bool:
        """Whether its ranks shared one file on few targets, and a layout could give it more."""
        if not (variant.targets and self.write and variant.spec.shares_a_file):
            return False
        # A file has only the components that it has reached.
        has_all = any(each.count == -1 for each in self.folder_layout[: len(variant.layout)])
        return variant.targets < min(self.write.ranks, FEW_TARGETS) and not has_all

    @property
    def start_time(self) -> datetime | None:
        began = self.write or (self.source and self.read) or next(iter(self.launches), None)
        return began.start_time if began else None

    @property
    def reread_time(self) -> datetime | None:
        return self.read.start_time if self.read and self.earlier_reads else None

    @property
    def changed_versions(self) -> dict[str, tuple[str, str]]:
        """The versions that differ between the write and the read."""
        old, new = (each.versions if each else {} for each in (self.write, self.read))
        return {
            name: (old[name], new[name]) for name in old if new.get(name, old[name]) != old[name]
        }

    @property
    def gap_seconds(self) -> float | None:
        write, read = self.write, self.read
        if write and read and write is not read and write.end_time and read.start_time:
            return (read.start_time - write.end_time).total_seconds()
        return None

    @property
    def total_seconds(self) -> float | None:
        if self.write and self.read and self.write.start_time and self.read.end_time:
            return (self.read.end_time - self.write.start_time).total_seconds()
        return None
