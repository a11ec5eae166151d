"""h5py, with a file for each rank and a dataset for each of its shards."""

from pathlib import Path

import h5py

from hpcckpt.ranks.engines import Moved
from hpcckpt.ranks.engines.file_per_rank import Entry, FilePerRank
from hpcckpt.storage import durable
from hpcckpt.storage.boxes import overlap, within
from hpcckpt.storage.memory import Array
from hpcckpt.workload import state


class Hdf5(FilePerRank):
    suffix = ".h5"

    def write_file(self, path: Path, pieces: dict[Entry, Array]) -> Moved:
        # No other process opens the file before the commit, and many mounts have no locks.
        with h5py.File(path, "x", locking=False) as file:
            for entry, data in pieces.items():
                dataset = file.create_dataset(self._name(entry), data=data)
                dataset.attrs["dtype"] = self.written.leaves[entry[0]].dtype
                dataset.attrs["start"] = [start for start, _ in entry[1].box]
        durable.fsync(path)  # HDF5 never does.
        return Moved(path.stat().st_size)

    def restore(self, path: Path) -> Moved:
        self.target = state.allocate(self.reading, self.world.rank)
        moved = 0
        for rank, wanted in self.wanted.items():
            with h5py.File(self.file(path, rank), "r", locking=False) as file:
                for entry, place in wanted:
                    stored, box, target = entry[1].box, place[1], self.target[place]
                    common = overlap(stored, box) or ()
                    source, destination = within(common, stored), within(common, box)
                    file[self._name(entry)].read_direct(target, source, destination)
                    moved += target[destination].nbytes
        return Moved(moved)

    def _name(self, entry: Entry) -> str:
        return f"{self.written.leaves[entry[0]].name}/device-{entry[1].device}"


ENGINE = Hdf5
