"""The saves and restores of `torch-dcp`."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor, Replicate, Shard

from hpcckpt.engines.engine import (
    Engine,
    Moved,
    PendingSave,
    Restored,
    TrainingWork,
    raising_the_first_error,
)
from hpcckpt.engines.torch_dcp import runtime
from hpcckpt.engines.torch_dcp.spec import TorchDcpSpec
from hpcckpt.storage import durable
from hpcckpt.storage.byte_ranges import FileRanges, whole_files
from hpcckpt.storage.stages import BeginStage, Stage
from hpcckpt.workload.layout import Layout
from hpcckpt.workload.state import State, allocate


class _Held(NamedTuple):
    state_dict: dict[str, DTensor]
    shards: State  # The same memory.


class TorchDcp(Engine[TorchDcpSpec, _Held]):
    def prepare_save(self, state: State) -> _Held:
        return _as_dtensors(state, self.written)

    def begin_save(self, path: Path, held: _Held) -> PendingSave:
        writer = self._last_writer = _Writer(path, self.spec.writer_threads, self.begin_stage)

        def committed() -> Moved:
            # DCP fsyncs its files, but not the folders that name them.
            if self.ranks.rank == 0:
                durable.fsync(path)
                durable.fsync(path.parent)
            return Moved(writer.nbytes, synced_bytes=writer.nbytes if writer.sync_files else 0)

        if not self.spec.async_save:
            _raising_its_cause(lambda: dcp.save(held.state_dict, storage_writer=writer))
            return PendingSave.finished(committed())
        future = dcp.async_save(held.state_dict, storage_writer=writer)

        def wait() -> Moved:
            _raising_its_cause(future.result)
            return committed()

        return PendingSave(wait, in_background=True)

    def prepare_restore(self) -> _Held:
        # Its pages are first touched in the clock.
        return _as_dtensors(allocate(self.reading, self.ranks.rank), self.reading)

    def restore(self, path: Path, target: _Held) -> Restored:
        reader = _Reader(path, self.begin_stage)
        planner = _PaddingPlanner() if self.pads else None
        _raising_its_cause(
            lambda: dcp.load(target.state_dict, storage_reader=reader, planner=planner)
        )
        return Restored(Moved(reader.nbytes), target.shards.items())

    def ranges_to_read(self, path: Path, scalars: bool = True) -> FileRanges:
        metadata = dcp.FileSystemReader(path).read_metadata()
        tensors = self.prepare_restore().state_dict
        items = _read_items({n: t for n, t in tensors.items() if scalars or t.ndim}, metadata)
        names = {metadata.storage_data[item.storage_index].relative_path for item in items}
        return whole_files(path / name for name in names)

    def ranges_written(self, path: Path) -> FileRanges:
        return whole_files(path / name for name in self._last_writer.file_names)

    @property
    def training_work(self) -> TrainingWork | None:
        return runtime.training_work


class _Writer(dcp.FileSystemWriter):  # type: ignore[misc]
    """DCP's own writer, which also reports its stages and counts its bytes."""

    def __init__(self, path: Path, threads: int, begin_stage: BeginStage) -> None:
        # To copy ahead, a lone thread would take a stream on GPU 0, even for tensors on the CPU.
        super().__init__(path, thread_count=threads, per_thread_copy_ahead=0)
        self.nbytes, self._begin_stage = 0, begin_stage

    def write_data(self, plan: Any, planner: Any) -> Any:
        self._begin_stage(Stage.TRANSFER)
        with raising_the_first_error(), _errors_of_threads() as errors:
            written = super().write_data(plan, planner)
        # DCP drops the errors of its other threads, and would commit what is left.
        if lost := len(plan.items) - len(written.wait()):
            causes = "; ".join(sorted(errors))
            raise OSError(f"a writer thread failed and left {lost} shards unwritten: {causes}")
        self.nbytes = sum(result.size_in_bytes for result in written.wait())
        self.file_names = {result.storage_data.relative_path for result in written.wait()}
        self._begin_stage(Stage.WAIT)
        return written

    def finish(self, metadata: Any, results: Any) -> None:
        self._begin_stage(Stage.COMMIT)
        super().finish(metadata, results)


class _Reader(dcp.FileSystemReader):  # type: ignore[misc]
    def __init__(self, path: Path, begin_stage: BeginStage) -> None:
        super().__init__(path)
        self.nbytes, self._begin_stage = 0, begin_stage

    def read_data(self, plan: Any, planner: Any) -> Any:
        done = super().read_data(plan, planner)
        self.nbytes = sum(self.storage_data[item.storage_index].length for item in plan.items)
        self._begin_stage(Stage.WAIT)
        return done


class _PaddingPlanner(dcp.DefaultLoadPlanner):  # type: ignore[misc]
    """For leaves that are larger than the stored ones, which DCP's own planner refuses."""

    def create_local_plan(self) -> Any:
        return dcp.LoadPlan(list(_read_items(self.state_dict, self.metadata)))


def _read_items(state_dict: dict[str, DTensor], metadata: Any) -> Iterator[Any]:
    for name, tensor in state_dict.items():
        stored = metadata.state_dict_metadata[name]
        yield from create_read_items_for_chunk_list(name, stored, tensor.__create_chunk_list__())


def _as_dtensors(state: State, layout: Layout) -> _Held:
    # Each axis makes a process group, so those of one device are left out.
    axes = [axis for axis, length in enumerate(layout.mesh) if length > 1] or [0]
    mesh = runtime.mesh_of(tuple(layout.mesh[axis] for axis in axes))
    state_dict = {}
    for place, data in state.items():
        leaf = layout.leaves[place.leaf]
        sharded = {axis: Shard(dim) for dim, own in enumerate(leaf.spec) for axis in own}
        local = torch.from_numpy(data.view(f"i{data.itemsize}")).view(getattr(torch, leaf.dtype))
        strides = [math.prod(leaf.shape[dim + 1 :]) for dim in range(len(leaf.shape))]
        state_dict[leaf.name] = DTensor.from_local(
            local,
            mesh,
            [sharded.get(axis, Replicate()) for axis in axes],
            run_check=False,
            shape=torch.Size(leaf.shape),
            stride=tuple(strides),
        )
    return _Held(state_dict, state)


@contextlib.contextmanager
def _errors_of_threads() -> Iterator[set[str]]:
    """Gathers the errors that end other threads meanwhile. They still reach the log."""
    errors: set[str] = set()
    log = threading.excepthook

    def keep(ended: threading.ExceptHookArgs) -> None:
        errors.add(str(ended.exc_value and (ended.exc_value.__context__ or ended.exc_value)))
        log(ended)

    threading.excepthook = keep
    try:
        yield errors
    finally:
        threading.excepthook = log


def _raising_its_cause(call: Callable[[], object]) -> None:
    """DCP wraps the ranks' errors in one whose text is all of their tracebacks."""
    try:
        call()
    except dcp.CheckpointException as wrapped:
        rank, (error, _) = min(wrapped.failures.items())
        raise OSError(f"on rank {rank}: {type(error).__name__}: {error}") from None


ENGINE = TorchDcp
