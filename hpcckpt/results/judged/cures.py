"""Changes of settings that several rules propose. `Statement.allowed_by` keeps those that plan."""

from collections.abc import Sequence

from hpcckpt.parsing import hosts as host_lists
from hpcckpt.results.judged.statements import Cure
from hpcckpt.results.measured.asked import Asked
from hpcckpt.results.measured.run import MeasuredRun, Variant
from hpcckpt.storage.filesystems.striping import FEW_TARGETS

_MANY_FILES = 256


def larger_size(asked: Asked) -> list[Cure]:
    """For a run whose state has been scaled down."""
    name = "size_per_node" if asked.settings.size_per_node else "size"
    size = getattr(asked.settings, name)
    return [Cure({name: size * 4})] if size else []


def better_striping(run: MeasuredRun, asked: Asked, variant: Variant) -> list[Cure]:
    """Where the folder has a plain layout that does not suit the variant's large files.

    The fewest stripes that suffice are best, since more cost locks. A few files need several each
    to reach enough targets, and many files reach them all with one. A shared file has only its own.
    """
    if variant.spec.shares_a_file:
        is_narrow = run.shares_a_narrow_file(variant)
        return [Cure({"stripe_count": -1}, "which suits a shared file")] if is_narrow else []
    layout = run.filesystem.layout_in(run.machine.striping) if run.machine else ()
    count, files = layout[0].count if len(layout) == 1 else 0, asked.layouts["write"].ranks
    purpose = "which suits a file for each rank"
    if 0 < count * files < FEW_TARGETS:
        return [Cure({"stripe_count": -(-FEW_TARGETS // files)}, purpose)]
    is_too_wide = count not in (0, 1) and files >= _MANY_FILES
    return [Cure({"stripe_count": 1}, purpose)] if is_too_wide else []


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
