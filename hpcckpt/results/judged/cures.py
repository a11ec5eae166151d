"""Changes of settings that several rules propose. `Statement.allowed_by` keeps those that plan."""

from collections.abc import Sequence

from hpcckpt.parsing import hosts as host_lists
from hpcckpt.results.judged.statements import Cure
from hpcckpt.results.measured.asked import Asked


def larger_size(asked: Asked) -> list[Cure]:
    """For a run whose state has been scaled down."""
    name = "size_per_node" if asked.settings.size_per_node else "size"
    size = getattr(asked.settings, name)
    return [Cure({name: size * 4})] if size else []


def without_nodes(hosts: Sequence[str], asked: Asked) -> list[Cure]:
    """Ways to keep the run off these nodes."""
    settings = asked.settings
    excluded = ",".join(filter(None, [settings.exclude, *hosts]))
    named = host_lists.expand(settings.nodelist)
    others = [host for host in named if host not in hosts]
    if len(others) in (0, len(named)):
        return [Cure({"exclude": excluded})]
    shorter = {"nodelist": ",".join(others)}
    return [Cure(shorter | {"exclude": excluded}), Cure(shorter | {"nodes": len(others)})]
