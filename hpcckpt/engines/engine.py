"""The seam between the driver and an engine. An engine moves bytes, and reads no clock."""

import abc
import importlib
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from hpcckpt.engines.spec import EngineSpec
from hpcckpt.storage.byte_ranges import WHOLE_FILE, FileRanges
from hpcckpt.storage.memory import Array
from hpcckpt.storage.stages import BeginStage
from hpcckpt.workload.layout import Layout, Leaf
from hpcckpt.workload.state import Place, State

T = TypeVar("T")
Spec = TypeVar("Spec", bound=EngineSpec)
Held = TypeVar("Held")  # The state, in the form that the engine's users hold it.
TrainingWork = Callable[[int], None]  # Computes so many units on the state's device, and waits.


class Ranks(Protocol):
    """What an engine may know of the other ranks, and do with them."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    def barrier(self) -> None: ...

    def run_on_root(self, work: Callable[[], T]) -> T: ...


class Rendezvous(NamedTuple):
    """A free port on rank 0's node, at an address that every node has been seen to reach."""

    host: str
    port: int
    own_host: str  # This node's address on the same network.

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def listen(host: str, port: int = 0) -> socket.socket:
    """At this address alone, which is of IPv4 or of IPv6."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


class RuntimeSetup(NamedTuple):
    """What a runtime needs to know to start."""

    rendezvous: Rendezvous
    needs_collectives: bool  # Without them, no rank need connect to any but rank 0.
    on_gpus: bool
    devices_per_rank: int
    gpu_backend: str
    gpu_order: tuple[int, ...]


class Moved(NamedTuple):
    """What one rank did in a save or a restore."""

    bytes: int  # Zero also where the engine could not count them.
    direct_bytes: int = 0  # Of those, with O_DIRECT.
    synced_bytes: int = 0  # Of those, fsynced before the commit.
    all_synced: bool = False  # Known from the engine's settings, in place of that count.
    stages_known: bool = True  # False if the engine never heard that its own I/O had ended.


class PendingSave(NamedTuple):
    """A save that has begun. `wait` returns once it is fsynced and committed.

    The driver may wait in another thread while it trains, so `wait` must not use `ranks`.
    """

    wait: Callable[[], Moved]
    in_background: bool

    @classmethod
    def finished(cls, moved: Moved) -> "PendingSave":
        return cls(lambda: moved, in_background=False)


class Restored(NamedTuple):
    moved: Moved
    shards: Iterable[tuple[Place, Array]]  # Taken outside the clock, so it may copy lazily.


@dataclass
class Engine(abc.ABC, Generic[Spec, Held]):
    """One variant's saves and restores, on one rank. Every rank makes the same calls."""

    spec: Spec
    ranks: Ranks
    written: Layout
    reading: Layout
    begin_stage: BeginStage  # Tells the driver's clock. Any thread may call it.
    timeout_seconds: int  # For the engine's own waits. The driver's limit is shorter.
    insist_on_direct: bool

    def __post_init__(self) -> None:
        """Outside the clock: whatever a training script does once."""

    @abc.abstractmethod
    def prepare_save(self, state: State) -> Held:
        """Outside the clock: turns this rank's shards into what training would hold."""

    @abc.abstractmethod
    def begin_save(self, path: Path, held: Held) -> PendingSave:
        """Returns as soon as training could go on."""

    @abc.abstractmethod
    def prepare_restore(self) -> Held:
        """Outside the clock: the target of one restore."""

    @abc.abstractmethod
    def restore(self, path: Path, target: Held) -> Restored:
        """Returns once this rank's shards are in real memory."""

    def files_to_read(self, path: Path) -> list[Path]:
        """Every file of array data that this rank's restore may read.

        These are evicted and probed, so an engine that cannot list them gets no cold read.
        """
        return []

    def ranges_to_read(self, path: Path) -> FileRanges:
        """In place of `files_to_read`, for an engine whose files hold other nodes' bytes too."""
        return dict.fromkeys(self.files_to_read(path), WHOLE_FILE)

    def bytes_so_far(self) -> int:
        """What this process has moved, for the timeline. Another thread asks, during a step.

        Where it stays the same, the kernel's counters of the process are used instead.
        """
        return 0

    def compresses(self, leaf: Leaf) -> bool:
        """Whether a restore may fetch fewer bytes of this leaf than its shards hold."""
        return False

    @property
    def reads_directly(self) -> bool:
        return self.spec.uses_o_direct

    def for_checkpoint(self, path: Path, trees: Sequence[str], is_bare: bool) -> "AnyEngine":
        """One that restores these items of an Orbax checkpoint, if its spec says that it can."""
        raise NotImplementedError

    def stored_sizes(self) -> dict[Place, float]:
        """Of such a checkpoint: what this rank's shards take in its files."""
        return {}

    def absent_chunks(self) -> set[str]:
        """Of such a checkpoint: the chunks that this rank's shards touch, and that it lacks."""
        return set()

    @property
    def training_work(self) -> TrainingWork | None:
        """None for an engine that holds no device state. Its saves count as synchronous."""
        return None

    def peak_device_memory(self) -> int | None:
        """The most that arrays have taken of any of this rank's devices. None if unknown."""
        return None

    @property
    def pads(self) -> bool:
        """Whether the read job's leaves are larger than the stored ones."""
        pairs = zip(self.written.leaves, self.reading.leaves, strict=True)
        return any(stored.shape != wanted.shape for stored, wanted in pairs)

    @property
    def reads_files(self) -> bool:
        """False on a rank that gets its shards from another rank."""
        return True


AnyEngine = Engine[Any, Any]


def engine_class(spec: EngineSpec) -> type[AnyEngine]:
    folder = type(spec).__module__.rpartition(".")[0]
    found: type[AnyEngine] = importlib.import_module(f"{folder}.run").ENGINE
    return found
