"""What the login node knows of `raw`."""

import math
from typing import Annotated

from hpcckpt.engines.options import DirectIoSpec
from hpcckpt.engines.spec import IorRun
from hpcckpt.parsing.keys import switch
from hpcckpt.text import MIB
from hpcckpt.workload.layout import Layout


class RawSpec(DirectIoSpec, frozen=True, kw_only=True):
    name = "raw"
    is_ceiling = True

    shared_file: Annotated[bool, switch("All ranks write parts of one file.")] = False

    @property
    def shares_a_file(self) -> bool:
        return self.shared_file

    def rank_memory(self, written: Layout, held: Layout) -> int:
        return held.rank_bytes + 85 * MIB

    def files_per_checkpoint(self, written: Layout) -> int:
        return 1 + (1 if self.shared_file else self.writing_ranks(written))

    def as_ior(self, written: Layout, cpus_per_rank: int, stripe_unit: int) -> IorRun:
        """IOR has no threads, so a task stands for each. With -C, another node reads."""
        nodes = -(-self.writing_ranks(written) // written.ranks_per_node)
        ranks_per_node = -(-self.writing_ranks(written) // nodes)
        share = written.padded_bytes // (nodes * ranks_per_node)
        threads = max(1, min(self.io_threads, share // self.io_block, cpus_per_rank or share))
        transfer = min(self.io_block, max(MIB, share - share % MIB))
        unit = math.lcm(transfer, stripe_unit) if self.shared_file else transfer
        block = max(1, round(share / threads / unit)) * unit
        options = ["-a", "POSIX", *([] if self.buffered else ["--posix.odirect"])]
        options += [] if self.shared_file else ["-F"]
        options += f"-e -g -C -w -r -t {transfer // 1024}k -b {block // 1024}k".split()
        return IorRun(nodes, ranks_per_node * threads, options)


SPEC = RawSpec
