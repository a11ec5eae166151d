"""What the login node knows of `hdf5`."""

from hpcckpt.engines.options import ReplicaAwareSpec
from hpcckpt.engines.spec import Package
from hpcckpt.text import MIB
from hpcckpt.workload.layout import Layout


class Hdf5Spec(ReplicaAwareSpec, frozen=True, kw_only=True):
    name = "hdf5"
    packages = (Package("h5py", "h5py"),)

    def rank_memory(self, written: Layout, held: Layout) -> int:
        return held.rank_bytes + 85 * MIB

    def files_per_checkpoint(self, written: Layout) -> int:
        return 1 + self.writing_ranks(written)


SPEC = Hdf5Spec
