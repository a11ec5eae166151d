"""Picks a queue and a walltime that the scheduler will accept."""

import math

from hpcckpt import text
from hpcckpt.config.sites import Queue
from hpcckpt.errors import InputError, unknown
from hpcckpt.plan import estimates
from hpcckpt.plan.plan import Plan


def choose_queue(plan: Plan) -> tuple[Queue | None, int]:
    """The queue, if the site or the user names any, and each job's walltime."""
    settings, site = plan.settings, plan.site
    if 0 < settings.walltime < site.min_walltime and not site.is_local:
        raise InputError(f"--walltime: {site.name} takes no less than {site.min_walltime // 60}m.")
    needed = settings.walltime or max(estimates.job_seconds(plan), site.min_walltime)
    margin = 20 if site.is_local else 2  # Here a long limit costs nothing.
    wanted = settings.walltime or math.ceil(needed * margin / 300) * 300
    if not site.queues:
        return (Queue(name=settings.queue) if settings.queue else None), wanted

    sizes = [plan.write.nodes, plan.read.nodes]
    sizes = [max(sizes)] if settings.one_job else sorted(set(sizes))
    fitting = [queue for queue in site.queues if _fits(queue, sizes, needed)]
    if settings.queue:
        asked = [queue for queue in site.queues if settings.queue in (queue.name, queue.target)]
        if not asked:
            error = unknown("queue", settings.queue, {queue.target for queue in site.queues})
            raise InputError(f"{error} A profile of your own can add one.")
    else:
        asked = [queue for queue in site.queues if not (queue.preemptible or queue.only_if_named)]
    usable = [queue for queue in asked if queue in fitting] or _routed(asked, sizes, needed)
    if not usable:
        what = f"queue {settings.queue} does not take" if settings.queue else "no usual queue takes"
        estimated = "" if settings.walltime else " (estimated; --walltime overrides it)"
        offer = "Name one that does with --queue" if fitting else "Change the request to fit one"
        raise InputError(
            f"{what} {' and '.join(map(str, sizes))} node(s) for {text.clock(needed)}{estimated} "
            f"at {site.name}. {offer}:\n{queue_table(fitting or list(site.queues))}"
        )
    best = min(
        usable,
        key=lambda q: (not (q.takes_two or settings.one_job), not _fits(q, sizes, wanted, True)),
    )
    return best, min(wanted, best.max_walltime or wanted)


def _fits(queue: Queue, sizes: list[int], walltime: int, any_size: bool = False) -> bool:
    nodes_fit = all(queue.min_nodes <= nodes <= (queue.max_nodes or nodes) for nodes in sizes)
    return (nodes_fit or any_size) and walltime <= (queue.max_walltime or walltime)


def _routed(queues: list[Queue], sizes: list[int], walltime: int) -> list[Queue]:
    """Jobs of two sizes may reach two queues behind one name; the tighter one sets the limit."""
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
