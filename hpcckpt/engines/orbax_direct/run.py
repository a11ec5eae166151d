"""The saves and restores of `orbax-direct`."""

from pathlib import Path

import jax
from orbax.checkpoint import v1

from hpcckpt.direct import DirectCheckpointer
from hpcckpt.direct.stores import own_folder_name
from hpcckpt.engines.engine import Moved, PendingSave, Restored
from hpcckpt.engines.jax_common.foreign import ForeignCheckpoint
from hpcckpt.engines.jax_common.tree import JaxTree, Tree
from hpcckpt.engines.orbax.internals import file_bytes
from hpcckpt.engines.orbax_direct.spec import OrbaxDirectSpec
from hpcckpt.storage.byte_ranges import FileRanges, whole_files

_MOST_INDEX = 0.02  # The index takes less than this share of the arrays' bytes.


class OrbaxDirect(JaxTree[OrbaxDirectSpec]):
    def __post_init__(self) -> None:
        self._transfers: list[Moved] = []  # A restore that pads some leaves makes two.
        self._checkpointer = DirectCheckpointer(
            timeout_seconds=self.timeout_seconds,
            insist_on_direct=self.insist_on_direct,
            on_stage=self.begin_stage,
            on_transfer=lambda transfer: self._transfers.append(Moved.of(transfer)),
            **self.spec.handler_options,
        )

    def begin_save(self, path: Path, held: Tree) -> PendingSave:
        self._checkpointer.save(path, held)

        def wait() -> Moved:
            self._checkpointer.wait()
            return self._take_moved()

        return PendingSave(wait, True) if self.spec.async_save else PendingSave.finished(wait())

    def restore(self, path: Path, target: Tree) -> Restored:
        tree = jax.block_until_ready(self._checkpointer.restore(path, target, pad=self.pads))
        return Restored(self._take_moved(), self.shards_of(tree))

    def ranges_to_read(self, path: Path, scalars: bool = True) -> FileRanges:
        return self.chunk_files(path, self.own_shards(scalars))

    def ranges_written(self, path: Path) -> FileRanges:
        return whole_files((path / own_folder_name(self.ranks.rank) / "d").glob("values*"))

    def _take_moved(self) -> Moved:
        transfers, self._transfers = self._transfers, []
        return Moved.total([Moved(0), *transfers])


class ForeignOrbaxDirect(ForeignCheckpoint[OrbaxDirectSpec], OrbaxDirect):
    def load_tree(
        self, folder: Path, target: object, may_lack_chunks: bool
    ) -> tuple[object, Moved]:
        """Stock Orbax reads the arrays that are compressed, and counts their bytes."""
        context, before = v1.Context(), file_bytes("read")
        context.array.loading.raise_array_data_missing_error = not may_lack_chunks
        with context:
            tree = self._checkpointer.restore_item(folder, target, pad=self.pads)
        jax.block_until_ready(tree)
        moved, by_stock = self._take_moved(), file_bytes("read") - before
        is_only_the_index = by_stock < _MOST_INDEX * moved.bytes
        return tree, moved if is_only_the_index else Moved.total([moved, Moved(by_stock)])


ENGINE, FOREIGN_ENGINE = OrbaxDirect, ForeignOrbaxDirect
