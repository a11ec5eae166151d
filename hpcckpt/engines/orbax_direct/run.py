"""The saves and restores of `orbax-direct`."""

import functools
from pathlib import Path

import jax
from orbax.checkpoint import v1

from hpcckpt.direct import DirectCheckpointer
from hpcckpt.engines.engine import Moved, PendingSave, Restored
from hpcckpt.engines.jax_common.tree import JaxTree, Tree
from hpcckpt.engines.orbax.internals import file_bytes
from hpcckpt.engines.orbax_direct.spec import OrbaxDirectSpec
from hpcckpt.storage.stages import Stage
from hpcckpt.storage.transfer import Transfer

_MOST_INDEX = 0.02  # Of the bytes of the arrays.


class OrbaxDirect(JaxTree[OrbaxDirectSpec]):
    def __post_init__(self) -> None:
        _ = self._checkpointer  # Made before any clock starts.

    def begin_save(self, path: Path, held: Tree) -> PendingSave:
        self._checkpointer.save(path, held)

        def wait() -> Moved:
            self._checkpointer.wait()
            return self._moved

        return PendingSave(wait, True) if self.spec.async_save else PendingSave.finished(wait())

    def restore(self, path: Path, target: Tree) -> Restored:
        tree = jax.block_until_ready(self._checkpointer.restore(path, target, pad=self.pads))
        return Restored(self._moved, self.shards_of(tree))

    def load_tree(
        self, folder: Path, target: object, may_lack_chunks: bool
    ) -> tuple[object, Moved]:
        """Stock Orbax reads the arrays that are compressed, and counts their bytes."""
        self._moved, before = Moved(0), file_bytes("read")
        context = v1.Context()
        context.array.loading.raise_array_data_missing_error = not may_lack_chunks
        with context:
            tree = self._checkpointer.restore_item(folder, target, pad=self.pads)
        jax.block_until_ready(tree)
        by_stock = file_bytes("read") - before
        is_only_the_index = by_stock < _MOST_INDEX * self._moved.bytes
        nbytes = self._moved.bytes + (0 if is_only_the_index else by_stock)
        return tree, self._moved._replace(bytes=nbytes, stages_known=is_only_the_index)

    def bytes_so_far(self) -> int:
        return Transfer.bytes_of_all

    def files_to_read(self, path: Path) -> list[Path]:
        return self.chunk_files(path)

    @functools.cached_property
    def _checkpointer(self) -> DirectCheckpointer:
        return DirectCheckpointer(
            timeout_seconds=self.timeout_seconds,
            insist_on_direct=self.insist_on_direct,
            on_stage=self.begin_stage,
            on_transfer=self._note_own_io,
            **self.spec.handler_options,
        )

    def _note_own_io(self, transfer: Transfer) -> None:
        self._moved = Moved(transfer.bytes, transfer.direct_bytes, transfer.synced_bytes)
        self.begin_stage(Stage.WAIT)


ENGINE = OrbaxDirect
