"""Plans a run or a study, checks it, writes its folder, and says what it will need."""

import shlex
from collections.abc import Callable, Sequence

from hpcckpt import text
from hpcckpt.jobs import render
from hpcckpt.parsing.keys import Table
from hpcckpt.plan import estimates
from hpcckpt.plan.build import build_plan, queue_with_wait
from hpcckpt.plan.cautions import cautions_for
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.request import Request
from hpcckpt.plan.study import plan_study
from hpcckpt.records.study import BY_HAND_SCRIPT
from hpcckpt.workflows.folders import Folder
from hpcckpt.workflows.printing import say


def render_run(request: Request, sweep: Sequence[str] | None, check: bool, wait: bool) -> Folder:
    plan = build_plan(request, sweep, wait=wait)
    if check:
        _check([("", plan)])
    rendered = render.render(plan)
    say(f"Run {plan.run_id}: {plan.description()}")
    if len(plan.variants) > 1:
        say(f"{len(plan.variants)} variants: {'; '.join(v.name for v in plan.variants)}")
    say(_needs_of_run(plan))
    if preferred := queue_with_wait(plan, request):
        say(f"Note: with --wait it would go to queue {preferred}, which takes one job at a time.")
    _say_notes([plan])
    return Folder.of(rendered)


def render_study(
    request_with: Callable[[Table], Request], vary: Sequence[str], check: bool, wait: bool
) -> Folder:
    study, plans = plan_study(request_with, vary, wait=wait)
    named = [(member.name, plan) for member, plan in zip(study.runs, plans, strict=True)]
    if check:
        _check(named)
    rendered = render.render_study(study, plans)
    say(f"A study of {text.count(len(plans), 'run')}, in {rendered.path}:")
    say(text.table([[f"  {name}", plan.description()] for name, plan in named]))
    say(_needs_of_study(plans))
    _say_notes(plans)
    return Folder.of(rendered)


def check_rendered(folder: Folder, check: bool) -> None:
    """The checks before a folder that was rendered earlier is submitted."""
    from hpcckpt.jobs.study_queue import check_may_go_alone

    if not folder.study:
        check_may_go_alone(folder.runs[0])
    named = zip(folder.names, folder.runs, strict=True)
    if check and (not_started := [(name, run.plan) for name, run in named if not run.launches()]):
        _check(not_started)
    _say_cautions([run.plan for run in folder.runs])


def how_to_submit(folder: Folder) -> str:
    if folder.study:
        by_hand = [f"bash {shlex.quote(str(folder.path / BY_HAND_SCRIPT))}"]
        instead = "by hand, submit each script once the last has ended."
    else:
        by_hand = folder.runs[0].lines_to_queue()
        instead = "submit read.sh once the write has ended, with no dependency."
    lines = [f"Rendered {folder.path}. To run it, type {folder.command('submit')}, or:"]
    lines += [f"  {line}" for line in by_hand]
    for plan in (run.plan for run in folder.runs):
        if plan.queue and plan.has_two_jobs and not plan.queue.takes_two:
            lines.append(f"Queue {plan.queue.target} refuses a second job: {instead}")
            break
    return "\n".join([*lines, f"Then: {folder.command('collect')}"])


def _needs_of_run(plan: Plan) -> str:
    settings = plan.settings
    verb = "Only reads" if plan.source else f"Needs up to {text.size(estimates.disk(plan))} in"
    needs = f"{verb} {settings.checkpoint_folder}"
    if not plan.site.is_local:
        needs += f"; walltime {text.clock(settings.walltime)}"
        needs += f" in queue {settings.queue}" if settings.queue else ""
    elif plan.tuning:
        needs += f", and at worst {text.duration(estimates.job_seconds(plan))} a job"
    return needs


def _needs_of_study(plans: Sequence[Plan]) -> str:
    estimated = sum(estimates.job_seconds(plan) * _nodes_held(plan) for plan in plans) / 3600
    allowed = sum(plan.settings.walltime * _nodes_held(plan) for plan in plans) / 3600
    hours = f"{text.figure(estimated)} node-hours on slow storage"
    if not plans[0].site.is_local:
        hours += f" (the walltimes allow {text.figure(allowed)})"
    if all(plan.source for plan in plans):
        return f"Needs about {hours}, and writes no checkpoints"
    kept = sum(estimates.disk(plan) for plan in plans if plan.settings.keep)
    passing = max((estimates.disk(plan) for plan in plans if not plan.settings.keep), default=0)
    folders = {plan.settings.checkpoint_folder.replace(plan.settings.run_dir, "") for plan in plans}
    where = "the study's folder" if "/checkpoints" in folders else text.some(sorted(folders))
    return f"Needs about {hours}, and up to {text.size(kept + passing)} in {where}"


def _nodes_held(plan: Plan) -> int:
    """The nodes of all the run's jobs together."""
    nodes = [each.nodes for each in plan.job_layouts]
    return max(nodes) if plan.settings.one_job else sum(nodes)


def _check(named: Sequence[tuple[str, Plan]]) -> None:
    from hpcckpt.jobs.preflight import check_before_submitting  # `render` starts faster without.

    for warning in check_before_submitting(named):
        say(f"Warning: {warning}")


def _say_notes(plans: Sequence[Plan]) -> None:
    for note in dict.fromkeys(note for plan in plans for note in plan.notes):
        say(f"Note: {note}")
    _say_cautions(plans)


def _say_cautions(plans: Sequence[Plan]) -> None:
    for caution in dict.fromkeys(caution for plan in plans for caution in cautions_for(plan)):
        say(f"Warning: {caution}")
