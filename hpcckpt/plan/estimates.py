"""What a plan will need: memory, disk and time."""

import math

from hpcckpt.config.sites import Site
from hpcckpt.errors import InputError
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.variants import Variant
from hpcckpt.text import GIB, MIB
from hpcckpt.workload.layout import Layout

# Slow on purpose: a walltime that is too long costs a little priority, one too short a queue wait.
_RANK_RATE = GIB / 4
_NODE_RATE = GIB
_SYSTEM_RATE = 50 * GIB
_MAKE_OR_VERIFY_RATE = GIB / 2
_STEP_OVERHEAD = 2
_START_UP = 300
_OWN_FILES = 3  # The run's folder, its mark, and the series' folder.
# The training loop runs undisturbed before each save, and after it for about as long as it took.
LEAST_BASELINE_STEPS = 5
LONGEST_BASELINE_SECONDS = 30
CALIBRATION_STEPS = 32
# JAX keeps arrays in a pool that is a share of each GPU's memory. Either variable sets that share.
_DEFAULT_GPU_POOL = 0.75
GPU_POOL_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_SMALL_GPU = 16 * GIB  # Assumed where the site does not say.


def rank_memory(plan: Plan, variant: Variant) -> int:
    return max(variant.spec.rank_memory(plan.write, job) for job in (plan.write, plan.read))


def node_memory(plan: Plan) -> int:
    return max(
        spec.rank_memory(plan.write, layout) * layout.ranks_per_node
        for layout in (plan.write, plan.read)
        for spec in plan.specs
    )


def gpu_pool(site: Site) -> float:
    for name in GPU_POOL_VARIABLES:
        if typed := site.environment.get(name):
            try:
                return float(typed)
            except ValueError:
                raise InputError(f"environment.{name}: write {typed!r} as in 0.9.") from None
    return _DEFAULT_GPU_POOL


def copies_that_fit_a_gpu(site: Site, layout: Layout) -> float:
    pool = (site.gpu_memory or _SMALL_GPU) * gpu_pool(site)
    return pool / (layout.rank_bytes / layout.devices_per_rank)


def disk(plan: Plan) -> int:
    """At its fullest, uncompressed."""
    return plan.write.padded_bytes * sum(_most_on_disk(plan, variant) for variant in plan.variants)


def files(plan: Plan) -> int:
    """At its fullest, with folders."""
    of_variants = (
        1 + _most_on_disk(plan, variant) * variant.spec.files_per_checkpoint(plan.write)
        for variant in plan.variants
    )
    return _OWN_FILES + sum(of_variants)


def _most_on_disk(plan: Plan, variant: Variant) -> int:
    """An old checkpoint goes only after its successor is safe."""
    held = min(plan.settings.checkpoints, len(plan.kept_checkpoints) + 1)
    return held + 1 if plan.rehearses(variant) else held


def job_seconds(plan: Plan) -> int:
    """The longer job, or both under --one-job."""
    settings, variants = plan.settings, len(plan.variants)
    passes = 2 if settings.restore_in_loop else 1
    rehearsals = any(map(plan.rehearses, plan.variants))
    write = _step(plan.write) * passes + settings.per_step_interval
    if settings.train_step:
        write += baseline_seconds(plan) + min(_step(plan.write), LONGEST_BASELINE_SECONDS)
    write *= settings.checkpoints + rehearsals
    write += CALIBRATION_STEPS * settings.train_step / variants
    read = _step(plan.read) * (len(plan.kept_checkpoints) + rehearsals)
    phases = [_START_UP + seconds * variants for seconds in (write, read)]
    return math.ceil(sum(phases) if settings.one_job else max(phases))


def baseline_seconds(plan: Plan) -> float:
    """Of the fewest training steps around one save."""
    return (2 * (LEAST_BASELINE_STEPS + 1) + 1) * plan.settings.train_step


def step_timeout(plan: Plan) -> int:
    """Long enough for storage that gives a node 50 MiB/s, or all of them 5 GiB/s."""
    node_bytes = max(each.rank_bytes * each.ranks_per_node for each in (plan.write, plan.read))
    return 120 + int(max(node_bytes / (50 * MIB), plan.write.padded_bytes / (5 * GIB)))


def _step(layout: Layout) -> float:
    transfer = max(
        layout.rank_bytes / _RANK_RATE,
        layout.rank_bytes * layout.ranks_per_node / _NODE_RATE,
        layout.padded_bytes / _SYSTEM_RATE,
    )
    return _STEP_OVERHEAD + transfer + layout.rank_bytes / _MAKE_OR_VERIFY_RATE
