"""The saves and restores of `orbax`.

Restores use Orbax's v1 API. Saves use the AsyncCheckpointer that v1 wraps, as MaxText does, since
v1 begins each save with a collective, and on CPUs that connects every pair of ranks.
"""

import asyncio
import contextlib
import functools
import threading
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import type_handlers, v1

from hpcckpt.direct.chunking import own_pieces
from hpcckpt.direct.tree_handler import all_processes
from hpcckpt.engines.engine import Moved, PendingSave, Restored, without_scalars
from hpcckpt.engines.jax_common.foreign import ForeignCheckpoint
from hpcckpt.engines.jax_common.runtime import shardings
from hpcckpt.engines.jax_common.tree import JaxTree, Tree
from hpcckpt.engines.orbax import internals
from hpcckpt.engines.orbax.spec import OrbaxSpec
from hpcckpt.storage import durable
from hpcckpt.storage.byte_ranges import FileRanges, whole_files
from hpcckpt.storage.ocdbt import PROCESS_PREFIX
from hpcckpt.storage.stages import BeginStage, Stage
from hpcckpt.workload.layout import Leaf, source_ranks

_TREE_FOLDER = "state"


class _ReportingHandler(ocp.BasePyTreeCheckpointHandler):  # type: ignore[misc]
    """Says when the first process begins to merge the indexes, which Orbax tells only later."""

    def __init__(self, *, on_stage: BeginStage, **options: Any) -> None:
        super().__init__(**options)
        self._on_stage = on_stage

    def finalize(self, directory: object) -> None:
        self._on_stage(Stage.COMMIT)
        super().finalize(directory)


class Orbax(JaxTree[OrbaxSpec]):
    def __post_init__(self) -> None:
        self._checkpointer = self._new_checkpointer()
        self._fsyncs = internals.tensorstore_fsyncs(self.spec.ocdbt)

    def begin_save(self, path: Path, held: Tree) -> PendingSave:
        before = internals.file_bytes("written")
        watching = contextlib.ExitStack()
        own_io = watching.enter_context(self._watching_own_io())
        chunking = ocp.SaveArgs(chunk_byte_size=self.spec.largest_chunk)
        tree = ocp.args.PyTreeSave(
            held,
            save_args=jax.tree.map(lambda _: chunking, held),
            ocdbt_target_data_file_size=self.spec.file_size,
        )
        self._checkpointer.save(path, args=ocp.args.Composite(**{_TREE_FOLDER: tree}))
        self.begin_stage(Stage.TRANSFER)

        def wait() -> Moved:
            with watching:
                self._checkpointer.wait_until_finished()
            self.begin_stage(Stage.COMMIT)
            _sync_metadata(path)
            moved = internals.file_bytes("written") - before
            return Moved(moved, all_synced=self._fsyncs, stages_known=own_io.is_set())

        return PendingSave(wait, True) if self.spec.async_save else PendingSave.finished(wait())

    def restore(self, path: Path, target: Tree) -> Restored:
        before = internals.file_bytes("read")
        with self._watching_own_io() as own_io, self._context():
            tree = jax.block_until_ready(v1.load(path, target))
        moved = Moved(internals.file_bytes("read") - before, stages_known=own_io.is_set())
        return Restored(moved, self.shards_of(tree))

    def bytes_so_far(self) -> int:
        return internals.file_bytes("read") + internals.file_bytes("written")

    @property
    def reads_files(self) -> bool:
        in_first_replica = self.reading.devices(self.ranks.rank)[0] < self.reading.shards
        return in_first_replica or not self.spec.single_replica_restore

    def ranges_to_read(self, path: Path, scalars: bool = True) -> FileRanges:
        tree = path / _TREE_FOLDER
        if not self.reads_files:
            return {}
        if not self.spec.ocdbt:
            return self.chunk_files(tree, self.own_shards(scalars))
        written, reading = self.written, self.reading
        if not scalars:
            written, reading = without_scalars(written), without_scalars(reading)
        writers = source_ranks(written, reading, self.ranks.rank, self.spec.replicas_share_writing)
        folders = [_data_folder(tree, rank) for rank in sorted(writers)]
        folders.append(tree / "d")  # The merged index holds the smallest chunks itself.
        return whole_files(file for each in folders if each.is_dir() for file in each.iterdir())

    def ranges_written(self, path: Path) -> FileRanges:
        tree = path / _TREE_FOLDER
        if self.spec.ocdbt:
            return whole_files(_data_folder(tree, self.ranks.rank).glob("*"))
        pairs = zip(self.written.leaves, shardings(self.written), strict=True)
        shared = self.spec.replicas_share_writing
        return self.chunk_files(tree, [own_pieces(leaf.shape, on, shared) for leaf, on in pairs])

    def compresses(self, leaf: Leaf) -> bool:
        writers = self.written.replicas if self.spec.replica_parallel else 1
        is_small = self.written.shard_bytes(leaf) <= internals.LARGEST_IN_INDEX * writers
        return self.spec.compression or (self.spec.ocdbt and is_small)

    def _new_checkpointer(self) -> ocp.AsyncCheckpointer:
        spec, processes = self.spec, all_processes()
        arrays = type_handlers.ArrayHandler(
            use_replica_parallel=spec.replica_parallel,
            array_metadata_store=v1.Context().array.saving.array_metadata_store,
        )
        options = {
            "use_ocdbt": spec.ocdbt,
            "use_zarr3": spec.zarr3,
            "use_compression": spec.compression,
            "multiprocessing_options": processes,
            "type_handler_registry": type_handlers.create_type_handler_registry(
                (jax.Array, arrays)
            ),
        }
        # The outer handler takes its limit only in whole GB, and cannot do without one.
        inner = _ReportingHandler(
            on_stage=self.begin_stage,
            save_concurrent_bytes=spec.bytes_in_flight or None,
            save_device_host_concurrent_bytes=spec.transfer_limit or None,
            enable_pinned_host_transfer=None if spec.pinned_transfer else False,
            copy_device_arrays_for_async_transfer=spec.copy_on_device,
            **options,
        )
        handlers = ocp.DefaultCheckpointHandlerRegistry()
        handlers.add(
            _TREE_FOLDER,
            ocp.args.PyTreeSave,
            ocp.PyTreeCheckpointHandler(handler_impl=inner, **options),
        )
        composite = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(multiprocessing_options=processes),
            handler_registry=handlers,
        )
        return ocp.AsyncCheckpointer(
            composite, timeout_secs=self.timeout_seconds, multiprocessing_options=processes
        )

    def _watching_own_io(self) -> contextlib.AbstractContextManager[threading.Event]:
        return internals.watching_own_io(lambda: self.begin_stage(Stage.WAIT))

    def _context(self, may_lack_chunks: bool = False) -> contextlib.AbstractContextManager[object]:
        context: contextlib.AbstractContextManager[object] = v1.Context()
        settings = self.spec.context_settings() | {
            "array.loading.enable_padding_and_truncation": self.pads,
            "array.loading.raise_array_data_missing_error": not may_lack_chunks,
            "multiprocessing.active_processes": set(range(self.ranks.size)),
        }
        for name, value in settings.items():
            *parents, attribute = name.split(".")
            owner = functools.reduce(getattr, parents, context)
            getattr(owner, attribute)  # Orbax would accept a name that it does not know.
            setattr(owner, attribute, value)
        return context


class ForeignOrbax(ForeignCheckpoint[OrbaxSpec], Orbax):
    def load_tree(
        self, folder: Path, target: object, may_lack_chunks: bool
    ) -> tuple[object, Moved]:
        """`v1.load` takes only a whole checkpoint, and not every one that v0 wrote."""

        async def load() -> object:
            path = v1.Context().file.path_class(folder)
            return await (await v1.handlers.PyTreeHandler().load(path, target))

        before = internals.file_bytes("read")
        with self._context(may_lack_chunks):
            tree = jax.block_until_ready(asyncio.run(load()))
        return tree, Moved(internals.file_bytes("read") - before)


def _data_folder(tree: Path, rank: int) -> Path:
    """Where OCDBT keeps the values that this rank has written."""
    return tree / f"{PROCESS_PREFIX}{rank}" / "d"


def _sync_metadata(checkpoint: Path) -> None:
    """Orbax fsyncs its arrays, but neither its small files nor the rename that commits them."""
    if jax.process_index() == 0:
        for folder in (checkpoint / _TREE_FOLDER, checkpoint):
            for path in (*(folder / name for name in internals.SMALL_FILES), folder):
                if path.exists():
                    durable.fsync(path)
        durable.fsync(checkpoint.parent)


ENGINE, FOREIGN_ENGINE = Orbax, ForeignOrbax
