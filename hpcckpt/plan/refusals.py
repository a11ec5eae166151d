"""Refuses a plan that cannot work, before it costs a wait in the queue."""

import math
import os
from pathlib import Path

from hpcckpt import text
from hpcckpt.config.settings import SHORTEST_STALL
from hpcckpt.engines import ENGINES
from hpcckpt.engines.jax_common import pinned
from hpcckpt.errors import InputError
from hpcckpt.parsing import hosts
from hpcckpt.plan import estimates
from hpcckpt.plan.plan import Plan
from hpcckpt.storage.filesystems.base import FileSystem
from hpcckpt.storage.filesystems.kinds import FILE_SYSTEMS, kind_of, kinds_named
from hpcckpt.storage.filesystems.mounts import mount_of
from hpcckpt.storage.locks import lock_error

_SHORTEST_STEP, _LONGEST_STEP = 0.005, 120


def check_plan(plan: Plan) -> None:
    _engine_options(plan)
    _file_system(plan)
    _times(plan)
    _scheduler_options(plan)
    _nodelist(plan)
    _placement(plan)
    _gpus(plan)
    _memory(plan)
    _engines(plan)


def lock_problem(plan: Plan, folder: Path) -> str | None:
    """Why the run's engines cannot save in this folder, if it lacks locks that they need."""
    needing = sorted(
        {spec.name for spec in plan.specs if spec.needs_file_locks and not plan.source}
    )
    error = lock_error(folder) if needing else None
    if error is None:
        return None
    others = [name for name, spec in ENGINES.items() if not spec.needs_file_locks]
    return (
        f"file locking fails in {folder} ({error}), and {' and '.join(needing)} needs it. "
        f"Use {kind_of(mount_of(folder)).mount_for_locks}, or --engine {' or '.join(others)}."
    )


def check_cold_is_provable(plan: Plan, filesystem: FileSystem) -> None:
    if not plan.settings.require_cold or filesystem.can_prove_cold:
        return
    why = "is held in memory"
    if not filesystem.in_memory:
        why = f"is on {filesystem.name}, where no probe can prove a read cold"
    raise InputError(
        f"--require-cold cannot pass: {plan.settings.checkpoint_folder} {why}. Use a "
        "--checkpoint-folder on another file system, or leave --require-cold out."
    )


def check_memory(plan: Plan, available: int, holder: str) -> None:
    needed = estimates.node_memory(plan)
    if 0 < available < needed:
        pools = " with XLA's pinned pools" if plan.settings.platform == "gpu" else ""
        raise InputError(
            f"the run needs about {text.size(needed)} of memory on each node{pools}, and {holder} "
            f"{text.size(available)}. {_how_to_shrink(plan)}."
        )


def _how_to_shrink(plan: Plan) -> str:
    """No division allows --size, and the closed one fixes the number of ranks."""
    settings = plan.settings
    if settings.division == "closed":
        return "Spread the same ranks over more nodes"
    if settings.division or plan.source:
        return "Use more nodes" + " of a cluster (--site)" * plan.site.is_local
    if plan.site.is_local or settings.size_per_node:  # More nodes cannot be had, or cannot help.
        return f"Use a smaller {settings.size_flag}"
    return "Use more nodes or a smaller --size"


def _engine_options(plan: Plan) -> None:
    settings = plan.settings
    for spec in plan.specs:
        spec.check_options()
    unable = sorted({v.name for v in plan.variants if not v.spec.uses_o_direct})
    if settings.o_direct and unable:
        able = " and ".join(name for name, spec in ENGINES.items() if spec().uses_o_direct)
        raise InputError(
            f"--o-direct: {' and '.join(unable)} cannot use O_DIRECT. {able} can, without "
            "--buffered."
        )


def _file_system(plan: Plan) -> None:
    settings = plan.settings
    for filesystem in kinds_named(settings.expect_filesystem) or FILE_SYSTEMS:
        filesystem.check_striping(settings.striping)
    for filesystem in kinds_named(settings.expect_filesystem):
        check_cold_is_provable(plan, filesystem)


def _times(plan: Plan) -> None:
    settings = plan.settings
    if settings.train_step and not _SHORTEST_STEP <= settings.train_step <= _LONGEST_STEP:
        raise InputError(
            f"--train-step {text.duration(settings.train_step)} is not from 5 ms to 2 min. A "
            "number with no unit means seconds. Write 200ms, for instance."
        )
    if 0 < settings.max_stall < SHORTEST_STALL:
        raise InputError(
            f"--max-stall {text.duration(settings.max_stall)}: a stall under {SHORTEST_STALL:g} s "
            f"looks like any slow call. Give {SHORTEST_STALL:g}s or more."
        )
    if settings.time_budget:
        least = settings.time_budget + settings.per_step_interval * len(plan.variants)
        if least >= settings.walltime:
            raise InputError(
                f"the write takes over {text.duration(least)} under its --time-budget, and "
                f"--walltime is {text.duration(settings.walltime)}. Raise that, or leave it out."
            )
    elif settings.per_step_interval * (settings.checkpoints - 1) >= settings.walltime:
        raise InputError("the pauses between saves alone outlast --walltime. Raise it.")


def _scheduler_options(plan: Plan) -> None:
    settings, traits = plan.settings, plan.site.traits
    if settings.nodelist and not traits.can_name_nodes:
        raise InputError(f"--nodelist: {traits.title} has no nodes to choose from. Leave it out.")
    if settings.exclude and not traits.can_exclude_nodes:
        cure = "Name those to use with --nodelist" if traits.can_name_nodes else "Leave it out"
        raise InputError(f"--exclude: {traits.title} cannot exclude nodes. {cure}.")
    if settings.reservation and not traits.has_reservations:
        raise InputError(f"--reservation: {traits.title} has no reservations. Leave it out.")
    if settings.avoid_writers and not traits.can_exclude_nodes:
        raise InputError("--avoid-writers needs Slurm. Leave it out.")
    if settings.avoid_writers and settings.one_job:
        raise InputError("--avoid-writers needs two jobs. Leave it out, or --one-job.")
    for option, names in (("--queue", settings.queue), ("--reservation", settings.reservation)):
        if "," in names and not (traits.takes_several_queues or traits.is_local):
            raise InputError(f"{option}: {traits.title} takes one name, not {names}. Choose one.")


def _nodelist(plan: Plan) -> None:
    settings = plan.settings
    if not (named := hosts.expand(settings.nodelist)):
        return
    if both := sorted(set(named) & set(hosts.expand(settings.exclude))):
        raise InputError(f"{both[0]} is in both --nodelist and --exclude. Take it out of one.")
    names = f"--nodelist names {text.count(len(named), 'node')}"
    writers, readers = plan.job_layouts[0].nodes, plan.read.nodes
    if settings.avoid_writers and len(named) != writers + readers:
        raise InputError(
            f"{names}, and with --avoid-writers it needs {writers + readers}: {writers} to write, "
            f"then {readers} to read. Change the list, --nodes or --read-nodes."
        )
    if not settings.avoid_writers and len(named) > max(writers, readers):
        raise InputError(
            f"{names}, and no job has more than {max(writers, readers)}. "
            f"Give --nodes {len(named)}, or name fewer."
        )


def _placement(plan: Plan) -> None:
    site = plan.site
    for layout in plan.job_layouts:
        if site.is_local and layout.nodes > 1:
            raise InputError(
                f"site {site.name} is this one machine. Use --ranks-per-node, or another --site."
            )
        if 0 < site.node_cpus < layout.ranks_per_node:
            raise InputError(
                f"{layout.ranks_per_node} ranks do not fit the {site.node_cpus} CPUs of a node of "
                f"{site.name}. Lower --ranks-per-node."
            )


def _memory(plan: Plan) -> None:
    if plan.site.is_local and not plan.site.node_memory:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        check_memory(plan, total, "this machine has")
    check_memory(plan, plan.site.node_memory, f"a node of {plan.site.name} has")


def _gpus(plan: Plan) -> None:
    site = plan.site
    if plan.settings.platform != "gpu":
        return
    if site.gpu_backend == "none":
        raise InputError(f"site {site.name} has no GPUs that JAX can use. Use --platform cpu.")
    if not any(spec.can_use_gpus for spec in plan.specs):
        able = " or ".join(name for name, spec in ENGINES.items() if spec.can_use_gpus)
        raise InputError(f"--platform gpu needs engine {able}; the others use host memory.")
    for phase in plan.phases:
        layout = plan.layout(phase)
        wanted = layout.ranks_per_node * layout.devices_per_rank
        if 0 < len(site.gpu_order) < wanted:
            raise InputError(
                f"{wanted} devices a node were asked for, and {site.name} has "
                f"{len(site.gpu_order)} GPUs. Lower --ranks-per-node or --devices-per-rank."
            )
        share, fraction = estimates.gpu_memory(plan, phase), estimates.gpu_pool(site)
        if 0 < site.gpu_memory * fraction < share:
            least = math.ceil(layout.nodes * share / (site.gpu_memory * fraction))
            cure = _how_to_shrink(plan)
            if not plan.settings.size_per_node:
                cure += f" (this size needs {least} nodes or more)"
            if plan.settings.division == "closed":  # More nodes would bring no more GPUs.
                cure = "Use --platform cpu"
            if fraction < (enough := math.ceil(100 * share / site.gpu_memory + 2) / 100) <= 0.95:
                variable = estimates.GPU_POOL_VARIABLES[0]
                cure += f", or set environment.{variable} = {enough} in a profile"
            raise InputError(
                f"each GPU would hold {text.size(share)}, and JAX's pool is {fraction:.0%} of its "
                f"{text.size(site.gpu_memory)}. {cure}."
            )
    copied = max(sum(estimates.pinned_copies(spec, plan.write)) for spec in plan.specs)
    if copied > (limit := pinned.limit_of(site.environment)):
        raise InputError(
            f"a save pins {text.size(copied)} of host memory for each GPU, and the profile's "
            f"environment allows {text.size(limit)}. Set a higher {pinned.LIMIT} there."
        )


def _engines(plan: Plan) -> None:
    unable = sorted({spec.name for spec in plan.specs if not spec.reads_any_orbax})
    if plan.reads_foreign_checkpoint and unable:
        able = " or ".join(name for name, spec in ENGINES.items() if spec.reads_any_orbax)
        raise InputError(f"{unable[0]} cannot restore an Orbax checkpoint. Use --engine {able}.")
    if plan.settings.o_direct and plan.source and plan.source.is_compressed:
        raise InputError("--o-direct: the checkpoint is compressed, and so is read buffered.")
    for spec in plan.specs:
        spec.check(plan.write, plan.read)
