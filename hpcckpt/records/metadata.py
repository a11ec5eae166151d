"""A launch's metadata.json: what its ranks observed. Only the collector judges it."""

import enum
import zlib
from datetime import UTC, datetime
from typing import Annotated, Literal, NamedTuple

import msgspec

from hpcckpt.plan.plan import FORMAT, Phase
from hpcckpt.storage.filesystems.base import DirectAbove
from hpcckpt.storage.filesystems.mounts import Mount
from hpcckpt.storage.filesystems.striping import Component

Status = Literal["running", "ok", "failed", "stopped"]
Kind = Literal["save", "restore"]
Time = Annotated[datetime, msgspec.Meta(tz=True)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]
_KILL_DELAY = 300  # Schedulers enforce a walltime late.


class Cause(enum.StrEnum):
    """The kind of thing that ended a launch early."""

    ERROR = "error"
    SETTINGS = "settings"  # The same scripts would fail in the same way again.
    SIGNAL = "signal"  # The job was cancelled, preempted or out of time, or another rank died.
    KILLED = "killed"  # Without warning, so that no rank could say why.
    OUT_OF_TIME = "out-of-time"


class Node(msgspec.Struct, frozen=True, array_like=True):
    host: str
    boot_id: str
    ranks: int

    def is_same(self, other: "Node") -> bool:
        """Whether it is the same host with the same caches, which a reboot would have emptied."""
        rebooted = self.boot_id and other.boot_id and self.boot_id != other.boot_id
        return self.host == other.host and not rebooted


class Client(NamedTuple):
    """A node, and its mount of the checkpoints' file system."""

    node: Node
    device: int | None  # The mount's device number. Records of earlier releases lack it.

    @property
    def mount_id(self) -> tuple[str, int] | None:
        """Equal for containers that share one mount, and so its cache. None if it is unknown."""
        if not self.node.boot_id or self.device is None:
            return None
        return self.node.boot_id, self.device


class Checkpoint(NamedTuple):
    """Names one checkpoint of a series."""

    variant: int
    number: int


class TracedStep(NamedTuple):
    """One step of the training loop."""

    end: float  # In seconds from the start of the save.
    seconds: float


class TrainingSteps(msgspec.Struct, frozen=True, kw_only=True):
    """The stand-in training loop around one save, as rank 0 saw it. All ranks step together."""

    steps: Annotated[int, msgspec.Meta(ge=1)]  # From the save's start until every rank's commit.
    seconds: Seconds  # The time of those steps, including the save's blocking.
    baseline_steps: Annotated[int, msgspec.Meta(ge=1)]  # Undisturbed, just before and just after.
    baseline_step_seconds: Seconds  # Their mean.
    baseline_deviation: float
    trace: list[TracedStep] = []  # For a plot. Only the first checkpoints have one.


class Progress(NamedTuple):
    """How one step's bytes moved over its time."""

    source: Literal["engine", "node"]  # Who counted the bytes: the engine, or the node's kernel.
    # The share of the bytes that had moved after each of several equal intervals but the last.
    shares: tuple[float, ...] = ()
    has_waits: bool = True  # Every node could see whether storage held its ranks.


class Step(msgspec.Struct, frozen=True, kw_only=True):
    """One save or restore of one checkpoint, over all ranks."""

    kind: Kind
    variant: int
    checkpoint: int
    start_time: Time
    seconds: Seconds
    blocking_seconds: Seconds
    stages: dict[str, float] = {}  # Mean seconds over the ranks. They sum to `seconds`.
    cpu_seconds: float
    cores: float | None = None  # How many all the ranks together may use.
    busy_share: float | None = None  # The share of those cores' time that any program used.
    files: int | None = None  # How many files and folders a save made.
    layout: tuple[Component, ...] = ()  # The striping that most of its bytes have.
    targets: int | None = None  # How many storage targets hold its files.
    peak_rank_memory: int
    logical_bytes: int
    moved_bytes: int
    direct_bytes: int
    fsynced: bool | None = None  # Of a save.
    verified: bool | None = None  # None in a restore of a checkpoint whose values are not known.
    absent_chunks: int = 0  # Chunks that such a checkpoint lacks. Orbax restores them as zeros.
    training: TrainingSteps | None = None
    progress: Progress | None = None
    checksum: int = 0

    @property
    def subject(self) -> Checkpoint:
        return Checkpoint(self.variant, self.checkpoint)

    @property
    def samples_file(self) -> str:
        return f"nodes/{self.kind}-{self.variant}-{self.checkpoint}.json"

    def checksum_with(self, samples: bytes, filesystem: Mount) -> int:
        """Covers the figures behind the results, so that damage cannot pass for a measurement.

        Stored checksums depend on these figures and their order, so neither may change.
        """
        figures: tuple[object, ...] = (
            self.seconds,
            self.blocking_seconds,
            self.logical_bytes,
            self.moved_bytes,
            self.verified,
            filesystem.type,
            filesystem.source,
        )
        if self.training:
            figures += msgspec.structs.astuple(self.training)[:5]
        return zlib.crc32(repr(figures).encode() + samples)


class Rehearsal(msgspec.Struct, frozen=True, kw_only=True):
    """A launch's first save or restore at full size, which pays the one-time costs."""

    kind: Kind
    variant: int
    seconds: Seconds


class Metadata(msgspec.Struct, kw_only=True):
    """A launch's metadata.json."""

    # These three stay first: the scripts of runs that version 0.1 rendered look for them there.
    status: Status = "running"
    error: str | None = None
    invocation_end_time: Time | None = None

    format: int = FORMAT
    phase: Phase
    run_id: str
    invocation_start_time: Time
    time_limit_seconds: int
    job_id: str = ""
    args: dict[str, object]
    series: str = ""  # The write launch that began the checkpoints; resumes and reads name it.
    versions: dict[str, str] = {}
    platform: str = ""
    filesystem: Mount = Mount()
    mount_options: str = ""
    results_on_same_filesystem: bool = False
    striping: str = ""  # The folder's layout, as the file system's tool prints it.
    direct_above: DirectAbove | None = None
    cpu: str = ""  # This and the memory are of the first node.
    node_memory_bytes: int = 0
    start_up_seconds: dict[str, float] = {}
    peak_device_memory: int | None = None  # Of any GPU, once the launch's steps are done.
    rehearsals: list[Rehearsal] = []
    steps: list[Step] = []
    cause: Cause | None = None  # The kind of `error`.
    unreadable: Checkpoint | None = None  # The checkpoint whose restore ended this launch.
    hosts: list[Node] = []  # In the order of the shards that they took.
    mount_devices: list[int | None] = []  # The device number of `filesystem` on each host.

    @property
    def clients(self) -> list[Client]:
        if len(self.mount_devices) != len(self.hosts):
            return [Client(node, None) for node in self.hosts]
        return list(map(Client, self.hosts, self.mount_devices))

    @property
    def loop_seconds(self) -> float:
        """The time from the start of its first step to the end of its last."""
        if not self.steps:
            return 0
        first, last = self.steps[0], self.steps[-1]
        return max(0, (last.start_time - first.start_time).total_seconds()) + last.seconds

    @property
    def is_overdue(self) -> bool:
        """Whether it has been silent for longer than a whole job may last.

        The time counts from its last step, since the job's limit may have been raised by hand.
        """
        last = self.steps[-1].start_time if self.steps else self.invocation_start_time
        return (now() - last).total_seconds() > self.time_limit_seconds + _KILL_DELAY


def now() -> datetime:
    return datetime.now(UTC)
