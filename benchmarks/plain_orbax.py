"""One rank of an ordinary Orbax script. Of hpcckpt it takes only the state and the eviction."""

import gc
import sys
import time

import jax
import numpy as np
from mpi4py import MPI
from orbax.checkpoint import v1 as ocp

from benchmarks.patches.backed_memory import touch_and_free
from hpcckpt.direct.restoring import assemble
from hpcckpt.engines.jax_common import runtime as jax_runtime
from hpcckpt.engines.runtime import RuntimeSetup
from hpcckpt.ranks.rendezvous import find_rendezvous
from hpcckpt.ranks.world import World
from hpcckpt.records.rundir import RunDir
from hpcckpt.storage import page_cache
from hpcckpt.workload import state

run, phase, world = RunDir.open(sys.argv[1]), sys.argv[2], World(MPI.COMM_WORLD)
plan, layout = run.plan, run.plan.write
jax_runtime.start(world, RuntimeSetup(find_rendezvous(world, ""), True, False, 1, "none", ()))
like = [
    jax.ShapeDtypeStruct(leaf.shape, np.dtype(leaf.dtype), sharding=sharding)
    for leaf, sharding in zip(layout.leaves, jax_runtime.shardings(layout), strict=True)
]
context = ocp.Context()
context.array.saving.use_replica_parallel = False
context.array.saving.ocdbt_target_data_file_size = plan.settings.target_file_size
context.array.saving.storage_options.chunk_byte_size = plan.settings.target_file_size
context.memory.write_concurrent_bytes = plan.settings.bytes_in_flight
context.memory.read_concurrent_bytes = plan.settings.bytes_in_flight

seconds = 0.0
with context:
    if phase == "write":
        ocp.save(run.path / "warm-up", {"small": np.zeros(8)})
    for number in plan.kept_of(plan.settings.checkpoints):
        path, tree = run.path / f"step-{number}", None
        gc.collect()
        if phase == "write":
            tree = [
                assemble(like[i].shape, like[i].sharding, {box: data.view(like[i].dtype)})
                for (i, box), data in state.make(layout, world.rank, number).items()
            ]
        else:
            for file in filter(lambda file: file.is_file(), path.rglob("*")):
                page_cache.evict(file)
        touch_and_free(2 * layout.rank_bytes)
        world.spinning_barrier()
        start = time.perf_counter()
        if phase == "write":
            ocp.save_async(path, tree).result()
        else:
            tree = jax.block_until_ready(ocp.load(path, like))
        seconds += world.comm.allreduce(time.perf_counter() - start, MPI.MAX)
if world.rank == 0:
    print("GiB/s", plan.settings.checkpoints * plan.bytes_per_checkpoint / 2**30 / seconds)
