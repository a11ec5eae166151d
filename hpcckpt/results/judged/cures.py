"""Cures: the changes of settings that a report tells the user to try."""

import itertools
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hpcckpt.config.settings import typed_flag
from hpcckpt.parsing import hosts as host_lists
from hpcckpt.results.measured.asked import Asked
from hpcckpt.results.measured.run import MeasuredRun, Variant
from hpcckpt.storage.filesystems.striping import FEW_TARGETS

_MOST_CURES = 3
_MANY_FILES = 256


class Cure(NamedTuple):
    changes: Mapping[str, object]  # The settings to change together.
    purpose: str = ""

    def __str__(self) -> str:
        flags = shlex.join(word for change in self.changes.items() for word in typed_flag(*change))
        return f"{flags} ({self.purpose})" if self.purpose else flags


class Advice(NamedTuple):
    """What was found, and what to try about it."""

    sentence: str = ""
    cures: Sequence[Cure] = ()

    @property
    def changes(self) -> list[Mapping[str, object]]:
        return [cure.changes for cure in self.cures]

    def __str__(self) -> str:
        ending = f" Try {', or '.join(map(str, self.cures))}." if self.cures else ""
        return (self.sentence + ending).strip()


def with_cures(sentence: str, cures: Iterable[Cure], asked: Asked, otherwise: str = "") -> Advice:
    """Keeps the first few cures that the planner accepts. If there is none, it adds `otherwise`."""
    allowed = (cure for cure in cures if asked.allows(cure.changes))
    first = list(itertools.islice(allowed, _MOST_CURES))
    return Advice(f"{sentence.strip()} {'' if first else otherwise}".strip(), first)


def too_noisy(question: str, needed: int, asked: Asked) -> Advice:
    """`question` completes "Too noisy to ...", and about `needed` checkpoints would settle it."""
    cures = [] if asked.settings.time_budget else [Cure({"checkpoints": needed})]
    otherwise = f"That takes about {needed:,} checkpoints."
    return with_cures(f"Too noisy to {question}.", cures, asked, otherwise)


def larger_size(asked: Asked) -> list[Cure]:
    """For a run whose state has been scaled down."""
    name = "size_per_node" if asked.settings.size_per_node else "size"
    size = getattr(asked.settings, name)
    return [Cure({name: size * 4})] if size else []


def better_striping(run: MeasuredRun, asked: Asked, variant: Variant) -> list[Cure]:
    """Another stripe count, where the folder's plain layout does not suit the variant's files.

    The fewest stripes that suffice are best, since more cost locks. A few files need several each
    to reach enough targets. Many files reach them all with one, and a shared file needs them all.
    """
    if variant.spec.shares_a_file:
        is_narrow = run.shares_a_narrow_file(variant)
        return [Cure({"stripe_count": -1}, "which suits a shared file")] if is_narrow else []
    layout = run.folder_layout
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
