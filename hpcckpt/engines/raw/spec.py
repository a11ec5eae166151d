"""What the login node knows of `raw`."""

from hpcckpt.engines.options import DirectIoSpec
from hpcckpt.text import MIB
from hpcckpt.workload.layout import Layout


class RawSpec(DirectIoSpec, frozen=True, kw_only=True):
    name = "raw"
    is_ceiling = True

    def rank_memory(self, written: Layout, held: Layout) -> int:
        return held.rank_bytes + 85 * MIB

    def files_per_checkpoint(self, written: Layout) -> int:
        return 1 + self.writing_ranks(written)


SPEC = RawSpec
