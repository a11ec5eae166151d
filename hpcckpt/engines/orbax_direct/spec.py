"""What the login node knows of `orbax-direct`."""

from hpcckpt.engines.jax_common import JAX_RUNTIME, ORBAX_PACKAGES
from hpcckpt.engines.options import AsyncSave, ReplicaAwareSpec
from hpcckpt.text import MIB
from hpcckpt.workload.layout import Layout

_METADATA_FILES = 5


class OrbaxDirectSpec(ReplicaAwareSpec, frozen=True, kw_only=True):
    name = "orbax-direct"
    packages = ORBAX_PACKAGES
    runtime = JAX_RUNTIME
    needs_file_locks = True
    can_use_gpus = True
    can_insist_on_direct = True
    joins_default_sweep = True

    async_save: AsyncSave = True

    def rank_memory(self, written: Layout, held: Layout) -> int:
        return held.rank_bytes + 270 * MIB

    def files_per_checkpoint(self, written: Layout) -> int:
        folder_and_header = 2
        per_leaf = folder_and_header + self.writing_devices(written)
        return _METADATA_FILES + len(written.leaves) * per_leaf

    def code_to_paste(self) -> str:
        lines = [
            "from hpcckpt.direct import DirectCheckpointer",
            "",
            f"checkpointer = DirectCheckpointer(replica_parallel={self.replica_parallel})",
            "checkpointer.save(path, state)",
            "checkpointer.wait()",
            "restored = checkpointer.restore(path, abstract_state)",
        ]
        return "\n".join(lines)


SPEC = OrbaxDirectSpec
