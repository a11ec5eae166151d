"""Whether a stored plan would still be accepted with some of its settings changed.

It needs neither the model's files nor the profile, so it gives the same answer on any machine.
"""

import math
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from hpcckpt.errors import InputError
from hpcckpt.plan import restore_from
from hpcckpt.plan.build import fitted_to_site, layouts_for
from hpcckpt.plan.division import violations
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.variants import Change, variants_for
from hpcckpt.workload.layout import Leaf
from hpcckpt.workload.tensors import Tensor

_SHAPING = {"nodes", "read_nodes", "size", "size_per_node"}
_answers: dict[int, bool] = {}  # A history has the same plan a thousand times.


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
        # A plan does not say whether its queue, say, was typed or derived. So both must work.
        _answers[key] = all(_plans(plan, changes, again) for again in (False, True))
    return _answers[key]


def _plans(plan: Plan, changes: Mapping[str, object], derives_again: bool) -> bool:
    try:
        draft = _changed(plan, changes, derives_again)
        return not violations(draft.division_entry()) and bool(fitted_to_site(draft, False))
    except (InputError, ZeroDivisionError):  # Orbax's estimates cannot take an empty leaf.
        return False


def _changed(plan: Plan, changes: Mapping[str, object], derives_again: bool) -> Plan:
    before, settings = plan.settings, replace(plan.settings, **changes)
    settings = replace(settings, size=settings.size_per_node * settings.nodes or settings.size)
    if derives_again:
        settings = replace(settings, walltime=0, queue="")
        if before.read_nodes == before.nodes and "read_nodes" not in changes:
            settings = replace(settings, read_nodes=settings.nodes)
    variants = variants_for(settings, [Change({})]) + (plan.variants if plan.tuning else ())
    draft = replace(plan, settings=settings, variants=tuple({v.name: v for v in variants}.values()))
    if _SHAPING.isdisjoint(changes):
        return draft
    if plan.source:
        return replace(draft, read=restore_from.reading_layout(settings, plan.write))
    factor = settings.size / before.size if before.size else 1
    write, read = layouts_for(settings, [_scaled(leaf, factor) for leaf in plan.write.leaves])
    nbytes = round(plan.bytes_per_checkpoint * factor)
    return replace(draft, write=write, read=read, bytes_per_checkpoint=nbytes)


def _scaled(leaf: Leaf, factor: float) -> Tensor:
    """Along its longest axis alone. The estimates depend on its bytes, and hardly on its shape."""
    shape = list(leaf.shape)
    if shape:
        shape[shape.index(max(shape))] = math.ceil(max(shape) * factor)
    return leaf.as_tensor()._replace(shape=tuple(shape))
