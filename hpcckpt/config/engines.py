"""What the login node knows of each engine. The code is in ranks/engines/, under the same name."""

from typing import NamedTuple

from hpcckpt.text import MIB


class EngineTraits(NamedTuple):
    options: tuple[str, ...]  # The settings that it obeys.
    packages: tuple[str, ...]
    copies: float  # Of a rank's share, that it holds at its peak besides the share itself.
    memory_base: int
    o_direct: bool = False

    @property
    def uses_jax(self) -> bool:
        return "jax" in self.packages


ORBAX_OPTIONS = (
    "async_save",
    "ocdbt",
    "zarr3",
    "compression",
    "target_file_size",
    "chunk_size",
    "bytes_in_flight",
    "replica_parallel",
    "single_replica_restore",
)
_ORBAX = ("jax", "orbax.checkpoint")

ENGINES = {
    "orbax": EngineTraits(ORBAX_OPTIONS, _ORBAX, 0.8, 280 * MIB),
    "orbax-direct": EngineTraits(("async_save", "replica_parallel"), _ORBAX, 0, 270 * MIB, True),
    "hdf5": EngineTraits(("replica_parallel",), ("h5py",), 0, 85 * MIB),
    "raw": EngineTraits(("replica_parallel",), (), 0, 85 * MIB, True),
}
