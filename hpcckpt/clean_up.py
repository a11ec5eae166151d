"""Removes a run's checkpoints with all ranks, after a good read: python -m hpcckpt.clean_up RUN

A read job on several nodes launches it before `hpcckpt clean-after-read`, which removes what is
left. It is a top-level module, since it needs both `ranks` and the verdict from `results`.
"""

import contextlib
import sys

from mpi4py import MPI

from hpcckpt.ranks.parallel_files import remove_in_parallel
from hpcckpt.ranks.watchdog import Watchdog
from hpcckpt.ranks.world import World
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.storage.locks import exclusively


def main(run: RunDir) -> None:
    limit, folder = run.plan.slow_task_timeout, run.checkpoints
    with Watchdog("read", None, False, limit) as watchdog, contextlib.ExitStack() as held:
        watchdog.abort_job, watchdog.rank = MPI.COMM_WORLD.Abort, MPI.COMM_WORLD.rank
        watchdog.take_signals()
        watchdog.begin_task("removing the checkpoints", limit)
        world = World(MPI.COMM_WORLD)

        def may_remove() -> bool:
            from hpcckpt.results.collect import read_is_final  # Only rank 0 pays for the import.

            is_free = held.enter_context(exclusively(run.launch_lock))
            is_ours = run.owns_checkpoints and folder.is_ours()
            return is_free and is_ours and read_is_final(RunRecords.of(run))

        if world.run_on_root(may_remove):
            remove_in_parallel(world, folder, folder.on_disk)


if __name__ == "__main__":
    main(RunDir.open(sys.argv[1]))
