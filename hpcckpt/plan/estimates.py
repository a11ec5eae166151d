"""What a plan will need: memory, disk and time."""

import math

from hpcckpt.config.sites import Site
from hpcckpt.engines.jax_common import pinned
from hpcckpt.engines.spec import EngineSpec
from hpcckpt.errors import InputError
from hpcckpt.plan.plan import Phase, Plan
from hpcckpt.plan.variants import Variant
from hpcckpt.text import GIB, MIB
from hpcckpt.workload.layout import Layout

# These rates are low on purpose. A walltime that is too long costs a little priority, but one that
# is too short costs another wait in the queue.
_RANK_RATE = GIB / 4
_NODE_RATE = GIB
_SYSTEM_RATE = 50 * GIB
_MAKE_OR_VERIFY_RATE = GIB / 2
_STEP_OVERHEAD = 2
_START_UP = 300
_OWN_FILES = 3  # The run's folder, its marker file, and the series' folder.
# The training loop runs undisturbed before each save, and after it for about as long as it took.
LEAST_BASELINE_STEPS = 5
LONGEST_BASELINE_SECONDS = 30
CALIBRATION_STEPS = 32
# JAX keeps arrays in a pool that is a share of each GPU's memory. Either variable sets that share.
_DEFAULT_GPU_POOL = 0.75
GPU_POOL_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_SMALL_GPU = 16 * GIB  # Assumed where the site does not say.
_JAX_ITSELF = 280 * MIB


def rank_memory(plan: Plan, variant: Variant) -> int:
    return max(_rank_memory(plan, [variant.spec], phase) for phase in plan.phases)


def node_memory(plan: Plan) -> int:
    return max(
        _rank_memory(plan, plan.specs, phase) * plan.layout(phase).ranks_per_node
        for phase in plan.phases
    )


def _rank_memory(plan: Plan, specs: list[EngineSpec], phase: Phase) -> int:
    """The peak of a rank in which these variants take turns. XLA's pools are never freed."""
    held, peaks = plan.layout(phase), []
    for spec in specs:
        peak = spec.rank_memory(plan.write, held)
        if plan.is_on_gpus(spec) and (phase == "read" or spec.most_pinned_bytes):
            # The state is in ordinary memory while it is made or verified, and not while it moves.
            peak = max(held.rank_bytes + _JAX_ITSELF, peak - held.rank_bytes)
        peaks.append(peak)
    on_gpus = list(filter(plan.is_on_gpus, specs))
    return max(peaks) + (_pinned_pools(plan, on_gpus, phase) if on_gpus else 0)


def _pinned_pools(plan: Plan, specs: list[EngineSpec], phase: Phase) -> int:
    held, limit = plan.layout(phase), pinned.limit_of(plan.site.environment)
    if pinned.preallocates(plan.site.environment):
        return limit * (held.devices_per_rank + 1)
    staging = pinned.pool_staging(max(map(held.shard_bytes, held.leaves)), held.devices_per_rank)
    saving = 0
    if phase == "write":
        saving = max(pinned.pool_holding(pinned_copies(spec, held)) for spec in specs)
    return min(staging, limit) + held.devices_per_rank * min(saving, limit)


def pinned_copies(spec: EngineSpec, written: Layout) -> list[int]:
    """The sizes of the pinned copies that one GPU's save holds at once, in JAX's order."""
    room = min(spec.most_pinned_bytes, written.rank_bytes) // written.devices_per_rank
    writers, copies = written.replicas if spec.replicas_share_writing else 1, []
    for leaf in sorted(written.leaves, key=lambda leaf: leaf.name.split("/")):
        share = written.shard_bytes(leaf) // (1 if leaf.spans_replicas else writers)
        if nbytes := int(min(share, room)):
            copies.append(nbytes)
            room -= nbytes
    return copies


def gpu_memory(plan: Plan, phase: Phase) -> int:
    """What the state takes of each GPU."""
    held = plan.layout(phase)
    copies = max(spec.copies_on_gpu for spec in plan.specs) if phase == "write" else 1
    return copies * held.rank_bytes // held.devices_per_rank


def gpu_pool(site: Site) -> float:
    """The share of each GPU's memory that JAX takes."""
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
    """The most bytes on disk at any time, if nothing is compressed."""
    return plan.write.padded_bytes * sum(_most_on_disk(plan, variant) for variant in plan.variants)


def files(plan: Plan) -> int:
    """The most files and folders on disk at any time."""
    of_variants = (
        1 + _most_on_disk(plan, variant) * variant.spec.files_per_checkpoint(plan.write)
        for variant in plan.variants
    )
    return _OWN_FILES + sum(of_variants)


def _most_on_disk(plan: Plan, variant: Variant) -> int:
    """Counts one more than is kept, since an old checkpoint is deleted only after a new save."""
    if plan.source:
        return 0
    held = plan.most_kept + (plan.most_kept != plan.settings.checkpoints)
    return held + 1 if plan.rehearses(variant) else held


def job_seconds(plan: Plan, margin: float = 1) -> int:
    """The time of the longer job, or of both under --one-job. A time budget gets no `margin`."""
    settings, variants = plan.settings, len(plan.variants)
    passes = 2 if settings.restore_in_loop else 1
    rehearsals = any(map(plan.rehearses, plan.variants))
    write = _step(plan.write) * passes + settings.per_step_interval
    if settings.train_step:
        write += baseline_seconds(plan) + min(_step(plan.write), LONGEST_BASELINE_SECONDS)
    # The last round may begin just before a budget ends.
    write *= (1 if settings.time_budget else settings.checkpoints) + rehearsals
    write += CALIBRATION_STEPS * settings.train_step / variants
    read = _step(plan.read) * (plan.most_kept + rehearsals)
    write, read = (margin * (_START_UP + seconds * variants) for seconds in (write, read))
    write = 0 if plan.source else write + settings.time_budget
    return math.ceil(write + read if settings.one_job else max(write, read))


def baseline_seconds(plan: Plan) -> float:
    """The least time that the training loop runs undisturbed around one save."""
    return (2 * (LEAST_BASELINE_STEPS + 1) + 1) * plan.settings.train_step


def step_timeout(plan: Plan) -> int:
    """Long enough for storage that gives a node 50 MiB/s, or all of them 5 GiB/s."""
    node_bytes = max(each.rank_bytes * each.ranks_per_node for each in plan.job_layouts)
    return 120 + int(max(node_bytes / (50 * MIB), plan.write.padded_bytes / (5 * GIB)))


def _step(layout: Layout) -> float:
    """The seconds of one save or restore, with making or verifying the state."""
    transfer = max(
        layout.rank_bytes / _RANK_RATE,
        layout.rank_bytes * layout.ranks_per_node / _NODE_RATE,
        layout.padded_bytes / _SYSTEM_RATE,
    )
    return _STEP_OVERHEAD + transfer + layout.rank_bytes / _MAKE_OR_VERIFY_RATE
