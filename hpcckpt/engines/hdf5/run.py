"""The saves and restores of `hdf5`."""

from pathlib import Path

import h5py

from hpcckpt.engines.engine import Moved, Restored, raising_the_first_error
from hpcckpt.engines.file_per_rank import Entry, FilePerRank
from hpcckpt.engines.hdf5.spec import Hdf5Spec
from hpcckpt.storage import durable
from hpcckpt.storage.boxes import overlap, within
from hpcckpt.storage.memory import Array
from hpcckpt.storage.stages import Stage
from hpcckpt.workload.state import State


class Hdf5(FilePerRank[Hdf5Spec]):
    suffix = ".h5"

    def write_file(self, path: Path, contents: dict[Entry, Array]) -> Moved:
        # No other process opens the file before the commit, and many mounts have no locks.
        with raising_the_first_error(), h5py.File(path, "x", locking=False) as file:
            self.begin_stage(Stage.TRANSFER)
            for entry, data in contents.items():
                dataset = file.create_dataset(self._dataset_name(entry), data=data)
                dataset.attrs["dtype"] = self.written.leaves[entry.leaf].dtype
                dataset.attrs["start"] = [start for start, _ in entry.piece.box]
        self.begin_stage(Stage.FSYNC)
        synced = durable.fsync(path)  # HDF5 never does.
        return Moved(path.stat().st_size, synced_bytes=synced)

    def restore(self, path: Path, target: State) -> Restored:
        moved = 0
        for rank, entries in self.entries_to_read.items():
            with h5py.File(self.file(path, rank), "r", locking=False) as file:
                for entry, place in entries:
                    common = overlap(entry.piece.box, place.box) or ()
                    source, destination = within(common, entry.piece.box), within(common, place.box)
                    file[self._dataset_name(entry)].read_direct(target[place], source, destination)
                    moved += target[place][destination].nbytes
        return Restored(Moved(moved), target.items())

    def _dataset_name(self, entry: Entry) -> str:
        return f"{self.written.leaves[entry.leaf].name}/device-{entry.piece.device}"


ENGINE = Hdf5
