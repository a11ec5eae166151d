"""Changes to the ranks that only the benchmark makes. It puts this folder on their PYTHONPATH."""

import atexit
import os
import sys

if "hpcckpt.ranks" in sys.orig_argv:
    from backed_memory import touch_and_free

    from hpcckpt.ranks.driver import Driver

    patch, start_clock = os.environ["BENCHMARK_PATCH"], Driver._start_clock

    def start_clock_on_backed_memory(driver, first_stage):
        touch_and_free(2 * driver.layout.rank_bytes)
        return start_clock(driver, first_stage)

    Driver._start_clock = start_clock_on_backed_memory

    if patch == "fresh memory":
        # Every real restore goes into memory that it has not touched, so this is the limit for one.
        from hpcckpt.engines.raw import run

        run.touch_pages = lambda shard: None

        reads, preadv = [], os.preadv

        def counted_preadv(descriptor, buffers, offset):
            nbytes = preadv(descriptor, buffers, offset)
            suffix = os.path.splitext(os.readlink(f"/proc/self/fd/{descriptor}"))[1]
            reads.append(f"{suffix or '-'} {nbytes}\n")
            return nbytes

        def log_reads():
            with open(os.environ["BENCHMARK_READS"], "a") as log:
                log.write("".join(reads))

        os.preadv = counted_preadv
        atexit.register(log_reads)

    if patch == "as on GPUs":
        # CPU arrays need no copy to the host, so a limit on such copies would have nothing to hold.
        from hpcckpt.direct import devices

        devices.has_own_memory = lambda device: True
