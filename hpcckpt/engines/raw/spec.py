"""What the login node knows of `raw`."""

import shlex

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

    def ior_command(self, written: Layout, checkpoints: int, folder: str) -> str:
        """IOR has no threads, so a task stands for each. With -C, another node reads."""
        share = written.padded_bytes // self.writing_ranks(written)
        threads = max(1, min(self.io_threads, share // self.io_block))
        transfer = min(self.io_block, max(MIB, share - share % MIB))
        block = max(1, round(share / threads / transfer)) * transfer
        tasks, per_node = self.writing_ranks(written) * threads, written.ranks_per_node * threads
        direct = [] if self.buffered else ["--posix.odirect"]
        words = ["mpiexec", "-n", str(tasks), "-ppn", str(per_node), "ior", "-a", "POSIX", *direct]
        words += f"-F -e -g -C -w -r -t {transfer // 1024}k -b {block // 1024}k".split()
        return shlex.join([*words, "-i", str(checkpoints), "-o", f"{folder}/ior"])


SPEC = RawSpec
