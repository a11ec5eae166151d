"""Whether a stored plan would still be accepted with some of its settings changed.

Reports use it to advise only what can be run. It needs neither the model's files nor the profile.
"""

import math
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from hpcckpt.errors import InputError
from hpcckpt.plan import restore_from
from hpcckpt.plan.build import with_queue_and_walltime
from hpcckpt.plan.division import violations
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.state import layouts_for
from hpcckpt.plan.variants import Change, variants_for
from hpcckpt.workload.layout import Leaf
from hpcckpt.workload.tensors import Tensor

_CHANGE_THE_LAYOUT = {"nodes", "read_nodes", "size", "size_per_node"}
_answers: dict[int, bool] = {}  # `history` asks about the same plan for each of its runs.


def allows(plan: Plan, changes: Mapping[str, object]) -> bool:
    if all(getattr(plan.settings, name) == value for name, value in changes.items()):
        return False  # It would be no change.
    if "checkpoints" in changes and not plan.settings.checkpoints:
        return False  # Under a time budget it would only set a limit.
    if plan.source and not restore_from.can_change(plan, changes):
        return False
    anonymous = replace(plan.settings, run_dir="", checkpoint_folder="", label="")
    key = hash(msgspec.json.encode((anonymous, plan.site, plan.variants, plan.write, changes)))
    if key not in _answers:
        # A plan does not record whether its queue or walltime was given or derived. Try both.
        _answers[key] = all(_is_accepted(plan, changes, again) for again in (False, True))
    return _answers[key]


def _is_accepted(plan: Plan, changes: Mapping[str, object], derives_again: bool) -> bool:
    try:
        draft = _changed(plan, changes, derives_again)
        with_queue_and_walltime(draft, wait=False)
    except (InputError, ZeroDivisionError):  # Orbax's estimates cannot take an empty leaf.
        return False
    return not violations(draft.division_entry())


def _changed(plan: Plan, changes: Mapping[str, object], derives_again: bool) -> Plan:
    before, settings = plan.settings, replace(plan.settings, **changes)
    settings = replace(settings, size=settings.size_per_node * settings.nodes or settings.size)
    if derives_again:
        settings = replace(settings, walltime=0, queue="")
        if before.read_nodes == before.nodes and "read_nodes" not in changes:
            settings = replace(settings, read_nodes=settings.nodes)
    variants = variants_for(settings, [Change({})]) + (plan.variants if plan.tuning else ())
    draft = replace(plan, settings=settings, variants=tuple({v.name: v for v in variants}.values()))
    if _CHANGE_THE_LAYOUT.isdisjoint(changes):
        return draft
    if plan.source:
        return replace(draft, read=restore_from.reading_layout(settings, plan.write))
    factor = settings.size / before.size if before.size else 1
    write, read = layouts_for(settings, [_scaled(leaf, factor) for leaf in plan.write.leaves])
    nbytes = round(plan.bytes_per_checkpoint * factor)
    return replace(draft, write=write, read=read, bytes_per_checkpoint=nbytes)


def _scaled(leaf: Leaf, factor: float) -> Tensor:
    """Scales only the longest axis, since the estimates hardly depend on the shape."""
    shape = list(leaf.shape)
    if shape:
        shape[shape.index(max(shape))] = math.ceil(max(shape) * factor)
    return leaf.as_tensor()._replace(shape=tuple(shape))
