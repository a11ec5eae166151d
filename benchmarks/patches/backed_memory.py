"""Takes a hypervisor's cost out of the first touch of fresh memory.

A virtual machine may hand back pages that have been free for two seconds, and touching one of those
costs eight times as much. That would punish whichever contender had to wait longer for its turn.
"""

import subprocess
import sys

import psutil

# In a process of its own, so that it does not count as the rank's memory or CPU time.
_TOUCH = """
import mmap, sys
pages = int(sys.argv[1]) // mmap.PAGESIZE
memory = mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
memory.madvise(mmap.MADV_HUGEPAGE)
memory[:: mmap.PAGESIZE] = bytes(pages)
"""
_MOST_OF_THE_FREE = 0.3  # For each of the two ranks.


def touch_and_free(nbytes: int) -> None:
    nbytes = min(nbytes, int(_MOST_OF_THE_FREE * psutil.virtual_memory().available))
    subprocess.run([sys.executable, "-S", "-c", _TOUCH, str(nbytes)], check=True)
