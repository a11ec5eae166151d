"""Picks a queue and a walltime that the scheduler will accept."""

import contextlib
import math
from collections.abc import Iterable

from msgspec.structs import replace

from hpcckpt import text
from hpcckpt.config.sites import Queue
from hpcckpt.errors import InputError, unknown
from hpcckpt.plan import estimates
from hpcckpt.plan.plan import Plan

# Another queue is preferred if a queue's time limit is below this many times the estimate.
_LEAST_MARGIN = 1.5


def choose_queue(plan: Plan, wait: bool = False) -> tuple[Queue | None, int]:
    """The queue, if the site or the user names any, and each job's walltime.

    Under `wait`, hpcckpt can queue the read job later, so a queue that takes one job will do.
    """
    settings, site = plan.settings, plan.site
    if 0 < settings.walltime < site.min_walltime and not site.is_local:
        raise InputError(f"--walltime: {site.name} takes no less than {site.min_walltime // 60}m.")

    def with_margin(margin: float) -> int:
        least = math.ceil(margin * site.min_walltime)
        return settings.walltime or max(estimates.job_seconds(plan, margin), least)

    margin = 20 if site.is_local else 2  # Here a long limit costs nothing.
    wanted = settings.walltime or math.ceil(with_margin(margin) / 300) * 300
    if settings.reservation and site.traits.reservation_is_a_queue:
        # The site's queues and their limits play no part. The queue of R12.server is R12.
        return Queue(name=settings.reservation.partition(".")[0]), wanted
    if not site.queues:
        return (Queue(name=settings.queue) if settings.queue else None), wanted

    usable = _usable(plan, with_margin(1))
    if "," in settings.queue:
        best = _any_of(settings.queue, usable)
    else:
        one_is_enough = wait or settings.one_job
        comfortable = with_margin(_LEAST_MARGIN)
        best = min(
            usable,
            key=lambda q: (not (q.takes_two or one_is_enough), 0 < q.max_walltime < comfortable),
        )
    return best, min(wanted, best.max_walltime or wanted)


def more_time_than(limit: int, plan: Plan) -> tuple[str, int] | None:
    """A queue and a walltime of twice the limit, or else the longest that any queue allows."""
    caps = {q.max_walltime for q in plan.site.queues if limit < q.max_walltime < 2 * limit}
    for walltime in (2 * limit, *sorted(caps, reverse=True)):
        for name in (plan.settings.queue, ""):
            settings = replace(plan.settings, queue=name, walltime=walltime)
            with contextlib.suppress(InputError):
                queue, _ = choose_queue(replace(plan, settings=settings))
                return name or (queue.target if queue else ""), walltime
    return None


def _candidates(plan: Plan) -> list[Queue]:
    """The site's queues that the user has named, or else its usual ones."""
    queues = plan.site.queues
    if not plan.settings.queue:
        return [queue for queue in queues if not (queue.preemptible or queue.only_if_named)]
    names, asked = plan.settings.queue.split(","), []
    for name in names:
        named = [queue for queue in queues if name in (queue.name, queue.target)]
        if not named:
            error = unknown("queue", name, {queue.target for queue in queues})
            raise InputError(f"{error} A profile of your own can add one.")
        if len(names) > 1 and named[0].directive:
            raise InputError(
                f"queue {name} is asked for with {named[0].directive}, so it cannot be in a list. "
                "Name it alone, or leave it out."
            )
        asked += named
    return asked


def _usable(plan: Plan, needed: int) -> list[Queue]:
    """The queues that were asked for and can take the run's jobs. Raises if there is none."""
    settings, site, asked = plan.settings, plan.site, _candidates(plan)
    sizes = [each.nodes for each in plan.job_layouts]
    sizes = [max(sizes)] if settings.one_job else sorted(set(sizes))
    fitting = [queue for queue in site.queues if _fits(queue, sizes, needed)]
    if usable := [queue for queue in asked if queue in fitting] or _routed(asked, sizes, needed):
        return usable
    what = f"queue {settings.queue} does not take" if settings.queue else "no usual queue takes"
    estimated = "" if settings.walltime else " (estimated; --walltime overrides it)"
    offer = "Name one that does with --queue" if fitting else "Change the request to fit one"
    raise InputError(
        f"{what} {' and '.join(map(str, sizes))} node(s) for {text.clock(needed)}{estimated} "
        f"at {site.name}. {offer}:\n{queue_table(fitting or list(site.queues))}"
    )


def _any_of(names: str, usable: list[Queue]) -> Queue:
    """One queue that stands for a list. It has their tightest limits, so any can run the jobs."""

    def tightest(limits: Iterable[int]) -> int:
        return min(filter(None, limits), default=0)

    targets = {queue.name: queue.target for queue in usable}
    return Queue(
        name=",".join(dict.fromkeys(targets.get(name, name) for name in names.split(","))),
        max_walltime=tightest(queue.max_walltime for queue in usable),
        max_queued=tightest(queue.max_queued for queue in usable),
        max_jobs=tightest(queue.max_jobs for queue in usable),
    )


def _fits(queue: Queue, sizes: list[int], walltime: int) -> bool:
    nodes_fit = all(queue.min_nodes <= nodes <= (queue.max_nodes or nodes) for nodes in sizes)
    return nodes_fit and walltime <= (queue.max_walltime or walltime)


def _routed(queues: list[Queue], sizes: list[int], walltime: int) -> list[Queue]:
    """A routing queue may send jobs of two sizes to two queues. The tighter one sets the limit."""
    routed = []
    for target in dict.fromkeys(queue.target for queue in queues):
        behind = [queue for queue in queues if queue.target == target]
        reached = [[queue for queue in behind if _fits(queue, [n], walltime)] for n in sizes]
        if all(reached):
            routed.append(min((r[0] for r in reached), key=lambda q: q.max_walltime or math.inf))
    return routed


def queue_table(queues: list[Queue]) -> str:
    rows = [["  queue", "nodes", "walltime", ""]]
    for queue in queues:
        remarks = {
            "one job at a time": not queue.takes_two,
            "preemptible": queue.preemptible,
            "only if named": queue.only_if_named,
        }
        rows.append(
            [
                f"  {queue.target}",
                f"{queue.min_nodes}-{queue.max_nodes or 'any'}",
                text.clock(queue.max_walltime) if queue.max_walltime else "any",
                ", ".join(remark for remark, holds in remarks.items() if holds),
            ]
        )
    return text.table(rows)
