"""What the login node knows of `orbax-direct`."""

import math
from typing import Annotated

import msgspec

from hpcckpt.engines.jax_common import JAX_RUNTIME, ORBAX_PACKAGES
from hpcckpt.engines.options import (
    TRAIN_HERE,
    USUAL_BYTES_IN_FLIGHT,
    AsyncSave,
    BytesInFlight,
    DirectIoSpec,
)
from hpcckpt.engines.spec import Options
from hpcckpt.parsing.keys import switch
from hpcckpt.text import MIB
from hpcckpt.workload.layout import Layout

_METADATA_FILES = 11
_FILES_PER_RANK = 5  # The values, their index, its manifest, and two folders.
_OF_ITS_FORMAT = {
    "checkpoint_storage_use_ocdbt": True,
    "checkpoint_storage_use_zarr3": True,
    "enable_single_replica_ckpt_restoring": False,
}


class OrbaxDirectSpec(DirectIoSpec, frozen=True, kw_only=True):
    name = "orbax-direct"
    packages = ORBAX_PACKAGES
    runtime = JAX_RUNTIME
    needs_file_locks = True
    can_use_gpus = True
    joins_default_sweep = True
    restore_options = (*DirectIoSpec.restore_options, "bytes_in_flight")
    reads_any_orbax = True
    needs_maxtext_launcher = True

    async_save: AsyncSave = True
    bytes_in_flight: BytesInFlight = USUAL_BYTES_IN_FLIGHT
    checksums: Annotated[bool, switch("Store and verify a CRC-32C of each chunk.")] = True

    @property
    def most_pinned_bytes(self) -> float:
        return self.bytes_in_flight or math.inf

    @property
    def handler_options(self) -> Options:
        """The arguments of DirectCheckpointer. The engine and the advice both use them."""
        options: Options = msgspec.structs.asdict(self)
        del options["async_save"]
        if self.bytes_in_flight:
            options["bytes_in_flight"] = max(self.bytes_in_flight, MIB)  # The least that it takes.
        return options

    def rank_memory(self, written: Layout, held: Layout) -> int:
        return held.rank_bytes + 270 * MIB

    def files_per_checkpoint(self, written: Layout) -> int:
        return _METADATA_FILES + _FILES_PER_RANK * written.ranks

    def notes(self, written: Layout, reading: Layout) -> list[str]:
        notes = super().notes(written, reading)
        if 0 < self.bytes_in_flight < MIB:
            notes.append(
                f"--bytes-in-flight {self.bytes_in_flight} is raised to 1 MiB, the least that "
                f"{self.name} takes. Is a unit missing?"
            )
        return notes

    def code_to_paste(self) -> str:
        usual = OrbaxDirectSpec(bytes_in_flight=0).handler_options
        changed = [f"{k}={v}" for k, v in self.handler_options.items() if v != usual[k]]
        lines = [
            "from hpcckpt.direct import DirectCheckpointer",
            "",
            f"checkpointer = DirectCheckpointer({', '.join(changed)})",
            "checkpointer.save(path, state)",
            *([TRAIN_HERE] if self.async_save else []),
            "checkpointer.wait()",
            "",
            "restored = checkpointer.restore(path, abstract_state)",
        ]
        return "\n".join(lines)

    def maxtext_settings(self, written: Layout) -> Options | None:
        carried = ("async_save", "bytes_in_flight", "replica_parallel")
        if self != OrbaxDirectSpec(**{name: getattr(self, name) for name in carried}):
            return None  # The launcher has no keys for the handler's own options.
        keys = self.as_maxtext_keys(written, self.bytes_in_flight, async_save=self.async_save)
        return keys and keys | _OF_ITS_FORMAT


SPEC = OrbaxDirectSpec
