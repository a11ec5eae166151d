"""The options that say where jobs run: which of them a scheduler has, and whether they agree."""

from hpcckpt import text
from hpcckpt.errors import InputError
from hpcckpt.parsing import hosts
from hpcckpt.plan.plan import Plan


def check_job_options(plan: Plan) -> None:
    _check_scheduler_has_them(plan)
    if plan.settings.nodelist:
        _check_nodelist(plan)


def _check_scheduler_has_them(plan: Plan) -> None:
    settings, traits = plan.settings, plan.site.traits
    if settings.nodelist and not traits.can_name_nodes:
        raise InputError(f"--nodelist: {traits.title} has no nodes to choose from. Leave it out.")
    if settings.exclude and not traits.can_exclude_nodes:
        cure = "Name those to use with --nodelist" if traits.can_name_nodes else "Leave it out"
        raise InputError(f"--exclude: {traits.title} cannot exclude nodes. {cure}.")
    if settings.reservation and not traits.has_reservations:
        raise InputError(f"--reservation: {traits.title} has no reservations. Leave it out.")
    for option, names in (("--queue", settings.queue), ("--reservation", settings.reservation)):
        if "," in names and not (traits.takes_several_queues or traits.is_local):
            raise InputError(f"{option}: {traits.title} takes one name, not {names}. Choose one.")


def _check_nodelist(plan: Plan) -> None:
    settings = plan.settings
    named = hosts.expand(settings.nodelist)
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
