"""Turns a request into a plan."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from hpcckpt import __version__
from hpcckpt.config.settings import Settings
from hpcckpt.engines import ENGINES
from hpcckpt.errors import InputError
from hpcckpt.plan import estimates
from hpcckpt.plan.division import MIN_PROCESSES_PER_HOST, PROCESSES, violations
from hpcckpt.plan.notes import (
    notes_on_engines_and_rules,
    notes_on_unused_options,
    without_precision,
)
from hpcckpt.plan.paths import with_paths
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.queues import choose_queue
from hpcckpt.plan.refusals import check_plan
from hpcckpt.plan.repeat import command_to_repeat, settings_to_repeat
from hpcckpt.plan.request import Request
from hpcckpt.plan.restore_from import (
    open_source,
    variants_of_source,
    without_a_write,
)
from hpcckpt.plan.state import plan_state
from hpcckpt.plan.time_budget import with_budget
from hpcckpt.plan.variants import Change, default_sweep, parse_sweep, variants_for
from hpcckpt.workload.model_files import find_model
from hpcckpt.workload.models import TensorModel


def build_plan(
    request: Request, sweep: Sequence[str] | None = None, wait: bool = False, strict: bool = True
) -> Plan:
    """A plan that can be run. `draft_plan` explains `sweep` and `strict`.

    Under `wait`, hpcckpt keeps running, and can queue the read job after the write.
    """
    draft = draft_plan(request, sweep, strict)
    # The division is checked first, since it forbids what the other refusals would advise.
    if found := violations(draft.division_entry()):
        reasons = "".join(f"\n  {check}: {message}" for check, message in found)
        if any(check in ("process_count", "processes_per_host") for check, _ in found):
            reasons += _advice_for_closed(request, draft)
        raise InputError(f"the run cannot pass --division {draft.settings.division}:{reasons}")
    return with_queue_and_walltime(draft, wait)


def queue_with_wait(plan: Plan, request: Request) -> str:
    """The queue that --wait would have led to, if it is another than the plan's."""
    asked = replace(plan.settings, queue=request.settings.queue, walltime=request.settings.walltime)
    queue, _ = choose_queue(replace(plan, settings=asked), wait=True)
    return queue.target if queue and queue.target != plan.settings.queue else ""


def with_queue_and_walltime(draft: Plan, wait: bool) -> Plan:
    """Raises InputError if the site cannot run it."""
    queue, walltime = choose_queue(draft, wait)
    settings = replace(draft.settings, queue=queue.target if queue else "", walltime=walltime)
    plan = replace(draft, queue=queue, settings=settings)
    check_plan(plan)
    return plan


def _advice_for_closed(request: Request, draft: Plan) -> str:
    """Names the nodes and ranks that suit both the closed division and the site, if any do."""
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
            with_queue_and_walltime(draft_plan(request._replace(settings=settings)), wait=False)
        except InputError as error:
            obstacles.append(f"\nThat would be {advice}, but {error}")
        else:
            return f"\nUse {advice}."
    return obstacles[0]


def draft_plan(request: Request, sweep: Sequence[str] | None = None, strict: bool = False) -> Plan:
    """The workload, with no regard yet to whether the site can run it.

    `sweep` holds the KEY=A,B lists of `tune`. An empty one means a repeated run's, or the default.
    Unless `strict`, it needs no account, and a folder may hold a variable that is not set here.
    """
    run_id = os.urandom(4).hex()
    request = without_a_write(request) if request.settings.restore_from else with_budget(request)
    if not sweep and request.sweep is not None:
        sweep = request.sweep
    settings, site = with_paths(request, run_id, strict)
    settings = _with_derived_defaults(replace(settings, site=request.profile.source))
    model, notes = None, tuple[str, ...]()
    if settings.restore_from:
        settings, state = open_source(request, settings, is_tuning=sweep is not None)
    else:
        model_name, (model, notes) = find_model(settings.model)
        if isinstance(model, TensorModel) and model.is_whole_state:
            request = without_precision(request)
        settings = replace(settings, model=model_name)
        state = plan_state(model, settings)

    if sweep is None:
        changes = [Change({})]
    elif sweep:
        changes = parse_sweep(sweep, request.site_defaults)
    else:
        copies = estimates.copies_that_fit_a_gpu(site, state.write)
        changes = default_sweep(settings, state.write, copies)
    if source := state.source:
        variants, numbers = variants_of_source(request, settings, changes, bool(sweep))
        source = replace(source, variants=numbers)
    else:
        variants = variants_for(settings, changes)
    plan = Plan(
        run_id=run_id,
        hpcckpt_version=__version__,
        command=command_to_repeat(request, settings, sweep),
        tuning=sweep is not None,
        notes=(
            *request.notes,
            *notes,
            *state.notes,
            *notes_on_unused_options(request, model, variants, swept=changes[0].options),
            *notes_on_engines_and_rules(request, variants, state),
        ),
        settings=settings,
        parameters=state.parameters,
        bytes_per_checkpoint=state.nbytes,
        variants=variants,
        site=site,
        queue=None,
        write=state.write,
        read=state.read,
        source=source,
        maxtext=None if sweep is None else request.maxtext,
        settings_toml=settings_to_repeat(request, settings, sweep),
    )
    timeout = settings.timeout or float(estimates.step_timeout(plan))
    return replace(plan, settings=replace(settings, timeout=timeout))


def _with_derived_defaults(settings: Settings) -> Settings:
    if settings.drop_page_cache_before_restore and settings.evict == "none":
        raise InputError("drop_page_cache_before_restore contradicts --evict none. Leave one out.")
    if not settings.engine:
        raise InputError(f"engine: the list is empty. Name one of {', '.join(ENGINES)}.")
    return replace(
        settings,
        size=settings.size_per_node * settings.nodes or settings.size,
        read_nodes=settings.read_nodes or settings.nodes,
        read_ranks_per_node=settings.read_ranks_per_node or settings.ranks_per_node,
        evict="drop-caches" if settings.drop_page_cache_before_restore else settings.evict,
    )
