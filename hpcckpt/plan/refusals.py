"""Plans that cannot work, refused before they cost a queue wait."""

import math
import os

from hpcckpt import text
from hpcckpt.config.engines import ENGINES
from hpcckpt.errors import InputError
from hpcckpt.plan import estimates
from hpcckpt.plan.division import breaches
from hpcckpt.plan.plan import Plan
from hpcckpt.workload.models import ITEM_SIZES


def check_plan(plan: Plan) -> None:
    for check in (_options, _placement, _memory, _gpus, _bytes_in_flight, _division):
        check(plan)


def check_memory(plan: Plan, available: int, holder: str) -> None:
    needed = estimates.node_memory(plan)
    if 0 < available < needed:
        raise InputError(
            f"the run needs about {text.size(needed)} of memory on each node, and {holder} "
            f"{text.size(available)}. Use more nodes or a smaller --size."
        )


def _options(plan: Plan) -> None:
    settings = plan.settings
    unable = sorted({v.engine for v in plan.variants if not ENGINES[v.engine].o_direct})
    if settings.o_direct and unable:
        able = " and ".join(name for name, traits in ENGINES.items() if traits.o_direct)
        raise InputError(f"--o-direct: {' and '.join(unable)} cannot honour it; {able} can.")
    broadcasts = any(v.options.get("single_replica_restore") for v in plan.variants)
    if broadcasts and settings.replicas == 1:
        raise InputError("a single-replica restore needs replicas. Add --replicas 2 or more.")
    if settings.avoid_writers and (plan.site.scheduler != "slurm" or settings.one_job):
        raise InputError("--avoid-writers needs Slurm and two jobs. Leave it out.")
    if settings.stripe_size % 2**16:
        raise InputError("--stripe-size: Lustre takes multiples of 64KiB.")
    if settings.require_cold and settings.expect_filesystem == "tmpfs":
        raise InputError("--require-cold cannot pass on tmpfs, which is memory.")
    if settings.per_step_interval * (settings.checkpoints - 1) >= settings.walltime:
        raise InputError("the pauses between saves alone outlast --walltime. Raise it.")


def _placement(plan: Plan) -> None:
    site = plan.site
    for layout in (plan.write, plan.read):
        if site.scheduler == "local" and layout.nodes > 1:
            raise InputError(
                f"site {site.name} is this one machine. Use --ranks-per-node, or another --site."
            )
        if 0 < site.node_cpus < layout.ranks_per_node:
            raise InputError(
                f"{layout.ranks_per_node} ranks do not fit the {site.node_cpus} CPUs of a node of "
                f"{site.name}. Lower --ranks-per-node."
            )


def _memory(plan: Plan) -> None:
    if plan.site.scheduler == "local" and not plan.site.node_memory:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        check_memory(plan, installed, "this machine has")
    check_memory(plan, plan.site.node_memory, f"a node of {plan.site.name} has")


def _gpus(plan: Plan) -> None:
    site = plan.site
    if plan.settings.platform != "gpu":
        return
    if site.gpu_backend == "none":
        raise InputError(f"site {site.name} has no GPUs that JAX can use. Use --platform cpu.")
    if not any(ENGINES[variant.engine].uses_jax for variant in plan.variants):
        raise InputError("--platform gpu needs an Orbax engine; the others use host memory.")
    for layout in (plan.write, plan.read):
        wanted = layout.ranks_per_node * layout.devices_per_rank
        if 0 < len(site.gpu_order) < wanted:
            raise InputError(
                f"{wanted} devices a node were asked for, and {site.name} has "
                f"{len(site.gpu_order)} GPUs. Lower --ranks-per-node or --devices-per-rank."
            )
        share = layout.rank_bytes // layout.devices_per_rank
        if 0 < site.gpu_memory * 0.9 < share:
            raise InputError(
                f"each GPU would hold {text.size(share)} of its {text.size(site.gpu_memory)}. "
                "Use more nodes or a smaller --size."
            )


def _bytes_in_flight(plan: Plan) -> None:
    """Orbax fails on a shard that reaches the limit; a read counts every chunk it touches."""
    limits = [limit for v in plan.variants if (limit := v.options.get("bytes_in_flight"))]
    if not limits:
        return
    for stored, wanted in zip(plan.write.leaves, plan.read.leaves, strict=True):
        chunks, shard = plan.write.shard_shape(stored), plan.read.shard_shape(wanted)
        touched = (
            min(whole, (length if length % chunk == 0 else (length // chunk + 2) * chunk))
            for whole, chunk, length in zip(stored.shape, chunks, shard, strict=True)
        )
        nbytes = math.prod(touched) * ITEM_SIZES[stored.dtype]
        if nbytes >= min(limits):
            raise InputError(
                f"--bytes-in-flight {text.size(min(limits))} must exceed the {text.size(nbytes)} "
                f"that one shard of {stored.name} takes. Raise it, or use more ranks."
            )


def _division(plan: Plan) -> None:
    if found := breaches(plan.division_entry()):
        reasons = "".join(f"\n  {check}: {message}" for check, message in found)
        raise InputError(f"the run cannot pass --division {plan.settings.division}:{reasons}")
