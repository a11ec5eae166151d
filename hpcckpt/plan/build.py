"""Turns a request into a plan."""

import secrets
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from hpcckpt import __version__, text
from hpcckpt.config.settings import KEYS, Settings, typed_flag, typed_form
from hpcckpt.engines import ENGINES
from hpcckpt.errors import InputError
from hpcckpt.plan import estimates
from hpcckpt.plan.division import MIN_PROCESSES_PER_HOST, PROCESSES, violations
from hpcckpt.plan.notes import notes_on_idle_options, without_precision
from hpcckpt.plan.paths import with_paths
from hpcckpt.plan.plan import Plan, Source
from hpcckpt.plan.queues import choose_queue
from hpcckpt.plan.refusals import check_plan
from hpcckpt.plan.repeat import settings_to_repeat
from hpcckpt.plan.request import Request
from hpcckpt.plan.restore_from import (
    open_source,
    reading_layout,
    variants_of_source,
    without_a_write,
)
from hpcckpt.plan.time_budget import with_budget
from hpcckpt.plan.variants import Change, Variant, default_sweep, parse_sweep, variants_for
from hpcckpt.workload.layout import Layout, lay_out
from hpcckpt.workload.maxtext import state as maxtext_state
from hpcckpt.workload.maxtext.models import MaxTextModel
from hpcckpt.workload.model_files import find_model
from hpcckpt.workload.models import Model, TensorModel
from hpcckpt.workload.scaling import UnfitSize
from hpcckpt.workload.tensors import Tensor
from hpcckpt.workload.train_state import state_of


def build_plan(request: Request, sweep: Sequence[str] | None = None, wait: bool = False) -> Plan:
    """A plan that can be run. An empty `sweep` asks for the request's, or the default one.

    `wait` says that hpcckpt stays to queue the read job later, as it does under --wait.
    """
    return finish_plan(request, draft_plan(request, sweep, strict=True), wait)


def finish_plan(request: Request, draft: Plan, wait: bool = False) -> Plan:
    """Gives the draft a queue and a walltime, or refuses it."""
    # The division goes first, since it forbids the usual cures for the other refusals.
    if found := violations(draft.division_entry()):
        reasons = "".join(f"\n  {check}: {message}" for check, message in found)
        if any(check in ("process_count", "processes_per_host") for check, _ in found):
            reasons += _advice_for_closed(request, draft)
        raise InputError(f"the run cannot pass --division {draft.settings.division}:{reasons}")
    return fitted_to_site(draft, wait)


def queue_with_wait(plan: Plan, request: Request) -> str:
    """The queue that --wait would have led to, if it is another than the plan's."""
    asked = replace(plan.settings, queue=request.settings.queue, walltime=request.settings.walltime)
    queue, _ = choose_queue(replace(plan, settings=asked), wait=True)
    return queue.target if queue and queue.target != plan.settings.queue else ""


def fitted_to_site(draft: Plan, wait: bool) -> Plan:
    queue, walltime = choose_queue(draft, wait)
    settings = replace(draft.settings, queue=queue.target if queue else "", walltime=walltime)
    plan = replace(draft, queue=queue, settings=settings)
    check_plan(plan)
    return plan


def _advice_for_closed(request: Request, draft: Plan) -> str:
    """A line with nodes and ranks that both the closed division and the site take, if any do."""
    if draft.settings.division != "closed":
        return ""
    processes, _ = PROCESSES[draft.settings.model]
    divisors = [n for n in range(MIN_PROCESSES_PER_HOST, processes + 1) if processes % n == 0]
    obstacles = []
    for ranks in sorted(divisors, key=lambda n: abs(n - draft.settings.ranks_per_node)):
        nodes = processes // ranks
        advice = f"--nodes {nodes} --ranks-per-node {ranks}"
        if request.settings.read_nodes or request.settings.read_ranks_per_node:
            advice += f" --read-nodes {nodes} --read-ranks-per-node {ranks}"
        settings = replace(
            request.settings, nodes=nodes, ranks_per_node=ranks, read_nodes=0, read_ranks_per_node=0
        )
        try:
            fitted_to_site(draft_plan(request._replace(settings=settings)), wait=False)
        except InputError as error:
            obstacles.append(f"\nThat would be {advice}, but {error}")
        else:
            return f"\nUse {advice}."
    return obstacles[0]


def draft_plan(request: Request, sweep: Sequence[str] | None = None, strict: bool = False) -> Plan:
    """The workload, with no regard yet to whether the site can take it."""
    run_id = secrets.token_hex(4)
    request = without_a_write(request) if request.settings.restore_from else with_budget(request)
    if not sweep and request.sweep is not None:
        sweep = request.sweep
    settings, site = with_paths(request, run_id, strict)
    if settings.drop_page_cache_before_restore and settings.evict == "none":
        raise InputError("drop_page_cache_before_restore contradicts --evict none. Keep one.")
    if not settings.engine:
        raise InputError(f"engine: the list is empty. Name one of {', '.join(ENGINES)}.")
    settings = replace(
        settings,
        site=request.profile.source,
        size=settings.size_per_node * settings.nodes or settings.size,
        read_nodes=settings.read_nodes or settings.nodes,
        read_ranks_per_node=settings.read_ranks_per_node or settings.ranks_per_node,
        evict="drop-caches" if settings.drop_page_cache_before_restore else settings.evict,
    )
    model, source = None, None
    if settings.restore_from:
        settings, stored = open_source(request, settings, is_tuning=sweep is not None)
        source, write, parameters, nbytes, notes_on_state = stored
        read = reading_layout(settings, write)
    else:
        model_name, (model, notes_on_state) = find_model(settings.model)
        if isinstance(model, TensorModel) and model.whole_state:
            request = without_precision(request)
        settings = replace(settings, model=model_name)
        parameters, tensors, more_notes = _state(model, settings)
        notes_on_state += more_notes
        nbytes = sum(tensor.nbytes for tensor in tensors)
        write, read = layouts_for(settings, tensors)

    changes = [Change({})]
    if sweep is not None:
        copies = estimates.copies_that_fit_a_gpu(site, write)
        changes = (
            parse_sweep(sweep, request.site_defaults)
            if sweep
            else default_sweep(settings, write, copies)
        )
    variants = variants_for(settings, changes)
    if source:
        variants, numbers = variants_of_source(request, settings, changes, bool(sweep))
        source = replace(source, variants=numbers)
    swept = [name for change in changes[:1] for name in change.options]
    plan = Plan(
        run_id=run_id,
        hpcckpt_version=__version__,
        command=_command(request, settings, sweep),
        tuning=sweep is not None,
        notes=(
            *request.notes,
            *notes_on_state,
            *notes_on_idle_options(request, model, variants, swept),
            *_notes(request, variants, write, read, source),
        ),
        settings=settings,
        parameters=parameters,
        bytes_per_checkpoint=nbytes,
        variants=variants,
        site=site,
        queue=None,
        write=write,
        read=read,
        source=source,
        maxtext=None if sweep is None else request.maxtext,
        settings_toml=settings_to_repeat(request, settings, sweep),
    )
    timeout = settings.timeout or float(estimates.step_timeout(plan))
    return replace(plan, settings=replace(settings, timeout=timeout))


def _state(model: Model, settings: Settings) -> tuple[int, list[Tensor], tuple[str, ...]]:
    """The parameter count, the leaves, and notes on them."""
    how = (settings.size, settings.stacked, settings.precision)
    try:
        if isinstance(model, MaxTextModel):
            return maxtext_state.state_of(model, *how, settings.weights_only, settings.python)
        return *state_of(model, *how), ()
    except UnfitSize as error:
        typed = typed_form("size", settings.size_per_node or settings.size)
        nodes = f" on {text.count(settings.nodes, 'node')}" if settings.size_per_node else ""
        raise InputError(f"{settings.size_flag} {typed}{nodes} {error}") from None


def layouts_for(settings: Settings, tensors: list[Tensor]) -> tuple[Layout, Layout]:
    mesh = (settings.devices_per_rank, settings.replicas, settings.tensor_parallel)
    write = lay_out(tensors, settings.nodes, settings.ranks_per_node, *mesh)
    if settings.read_nodes * settings.read_ranks_per_node == write.ranks:
        shape = {"nodes": settings.read_nodes, "ranks_per_node": settings.read_ranks_per_node}
        return write, replace(write, **shape)
    # The read job pads what was stored, so that it reads and verifies all of that.
    stored = [t._replace(shape=leaf.shape) for t, leaf in zip(tensors, write.leaves, strict=True)]
    return write, lay_out(stored, settings.read_nodes, settings.read_ranks_per_node, *mesh)


def _command(request: Request, settings: Settings, sweep: Sequence[str] | None) -> str:
    verb = "run" if request.site.is_local else "submit"
    words = ["hpcckpt", verb if sweep is None else "tune"]
    for name in filter(request.chosen, KEYS):
        value = getattr(settings, name)
        if name != "run_dir" and (value != "" or value != getattr(Settings(), name)):
            words += typed_flag(name, value)
    return shlex.join(words + [word for axis in sweep or () for word in ("--sweep", axis)])


def _notes(
    request: Request,
    variants: tuple[Variant, ...],
    write: Layout,
    read: Layout,
    source: Source | None,
) -> tuple[str, ...]:
    notes = [note for variant in variants for note in variant.spec.notes(write, read)]
    direct = sorted({variant.engine for variant in variants if variant.spec.uses_o_direct})
    if source and source.trees and direct and not source.is_bare:
        notes.append(f"The checkpoint is compressed, so {direct[0]} leaves it to stock Orbax.")
    if request.settings.division and request.settings.hpc:
        notes.append(
            f"MLPerf's {request.settings.division} division has no HPC exemption, and this run "
            f"has one (hpc, from {request.origins['hpc']}). To be held to the 30 s gap, add "
            "--no-hpc --one-job."
        )
    on_host = sorted({variant.engine for variant in variants if not variant.spec.can_use_gpus})
    if on_host and request.settings.platform == "gpu":
        notes.append(f"The state is in host memory, not on the GPUs, for {' and '.join(on_host)}.")
    return tuple(dict.fromkeys(notes))
