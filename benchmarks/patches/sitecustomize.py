"""Changes to the ranks that only the benchmark makes. It puts this folder on their PYTHONPATH."""

import os
import sys

patch = os.environ.get("BENCHMARK_PATCH") if "hpcckpt.ranks" in sys.orig_argv else None

if patch == "fresh memory":
    # Every real restore goes into memory that it has not touched, so this is the limit for one.
    from hpcckpt.engines.raw import run

    run.touch_pages = lambda shard: None

if patch == "as on GPUs":
    # CPU arrays need no copy to the host, so a limit on such copies would have nothing to hold.
    from hpcckpt.direct import devices

    devices.has_own_memory = lambda device: True
