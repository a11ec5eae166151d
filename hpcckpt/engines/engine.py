"""The interface between the driver and an engine. An engine moves bytes, and reads no clock."""

import abc
import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from hpcckpt.engines.spec import EngineSpec
from hpcckpt.storage.byte_ranges import FileRanges
from hpcckpt.storage.memory import Array
from hpcckpt.storage.stages import BeginStage
from hpcckpt.storage.transfer import Transfer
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


class Moved(NamedTuple):
    """The bytes that a rank moved in a save or a restore."""

    bytes: int  # Also 0 where the engine could not count them.
    direct_bytes: int = 0  # Those moved with O_DIRECT.
    synced_bytes: int = 0  # Those fsynced before the commit.
    all_synced: bool = False  # In place of that count, where the engine's settings promise it.
    stages_known: bool = True  # False if the engine never heard that its own I/O had ended.

    @classmethod
    def of(cls, transfer: Transfer) -> "Moved":
        return cls(transfer.bytes, transfer.direct_bytes, transfer.synced_bytes)

    @classmethod
    def total(cls, parts: Sequence["Moved"]) -> "Moved":
        return cls(
            sum(part.bytes for part in parts),
            sum(part.direct_bytes for part in parts),
            sum(part.synced_bytes for part in parts),
            all(part.all_synced for part in parts),
            any(part.stages_known for part in parts),  # A rank with nothing to move hears nothing.
        )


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
    shards: Iterable[tuple[Place, Array]]  # Iterated outside the clock, so it may copy lazily.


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

    def ranges_to_read(self, path: Path, scalars: bool = True) -> FileRanges:
        """All the array data that this rank's restore may read.

        It is evicted and probed, so an engine that cannot list it gets no cold read. Without
        `scalars`, it leaves out the files from which the rank needs only scalars.
        """
        return {}

    def ranges_written(self, path: Path) -> FileRanges:
        """The array data that this rank's save has written. It tells which targets it used."""
        return {}

    def bytes_so_far(self) -> int:
        """The bytes that this process has moved. Another thread asks during a step.

        If the count does not change, the timeline uses the kernel's counters instead.
        """
        return Transfer.bytes_of_all

    def compresses(self, leaf: Leaf) -> bool:
        """Whether a restore may fetch fewer bytes of this leaf than its shards hold."""
        return False

    @property
    def reads_directly(self) -> bool:
        return self.spec.uses_o_direct

    def stored_sizes(self) -> dict[Place, float]:
        """Of a foreign checkpoint: the stored size of each of this rank's shards."""
        return {}

    def absent_chunks(self) -> set[str]:
        """Of a foreign checkpoint: the chunks of this rank's shards that it lacks."""
        return set()

    @property
    def training_work(self) -> TrainingWork | None:
        """None for an engine that holds no device state. Its saves count as synchronous."""
        return None

    def peak_device_memory(self) -> int:
        """The peak memory of this rank's fullest device. 0 if that is unknown."""
        return 0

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


def engine_class(spec: EngineSpec, is_foreign: bool = False) -> type[AnyEngine]:
    """An engine whose spec `reads_any_orbax` has a second class, for foreign checkpoints."""
    module = importlib.import_module(f"{type(spec).__module__.rpartition('.')[0]}.run")
    found: type[AnyEngine] = module.FOREIGN_ENGINE if is_foreign else module.ENGINE
    return found


@contextlib.contextmanager
def raising_the_first_error() -> Iterator[None]:
    """h5py and PyTorch hide a full disk behind the RuntimeError of then closing their file."""
    try:
        yield
    except RuntimeError as error:
        raise error.__context__ or error from None


def without_scalars(layout: Layout) -> Layout:
    """One rank writes a step counter, and all read it. So few bytes do not count as use."""
    arrays = tuple(leaf for leaf in layout.leaves if leaf.shape)
    return msgspec.structs.replace(layout, leaves=arrays or layout.leaves)
