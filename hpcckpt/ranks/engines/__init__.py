"""Engines only move bytes. Each is one module here, named like it, with a class `ENGINE`."""

import abc
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hpcckpt.config.settings import Settings
from hpcckpt.plan.variants import Variant
from hpcckpt.ranks.world import World
from hpcckpt.storage.memory import Array
from hpcckpt.workload.layout import Layout, source_ranks
from hpcckpt.workload.state import Place, State


class Moved(NamedTuple):
    """What one rank did in a save or restore. Times are from time.perf_counter."""

    bytes: int
    direct_bytes: int = 0
    own_done_at: float | None = None  # Before it waited for other ranks.
    returned_at: float | None = None  # When a background save gave control back.


@dataclass
class Engine(abc.ABC):
    options: dict[str, bool | int]
    settings: Settings
    world: World
    written: Layout
    reading: Layout

    def stage(self, state: State) -> Any:
        """Outside the clock: the state in the form that the engine's users hold it."""
        return state

    @abc.abstractmethod
    def save(self, path: Path, staged: Any) -> Moved:
        """Returns once the checkpoint is fsynced and committed under `path`."""

    def prepare_restore(self) -> None:  # noqa: B027  (most engines have nothing to prepare)
        """Outside the clock."""

    @abc.abstractmethod
    def files(self, path: Path) -> list[Path]:
        """Every file of array data that this rank's restore may read."""

    @abc.abstractmethod
    def restore(self, path: Path) -> Moved:
        """Returns once this rank's shards are in real memory."""

    @abc.abstractmethod
    def restored(self) -> Iterator[tuple[Place, Array]]:
        """Outside the clock: hands over the restored shards, and forgets them."""

    @property
    def reads_files(self) -> bool:
        return True

    @property
    def replica_parallel(self) -> bool:
        return bool(self.options["replica_parallel"])

    def sources(self) -> list[int]:
        ranks = source_ranks(self.written, self.reading, self.world.rank, self.replica_parallel)
        return sorted(ranks)


def engine_class(name: str) -> type[Engine]:
    found: type[Engine] = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").ENGINE
    return found


def create_engine(
    variant: Variant, settings: Settings, world: World, written: Layout, reading: Layout
) -> Engine:
    return engine_class(variant.engine)(variant.options, settings, world, written, reading)
