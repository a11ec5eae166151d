"""Adjusts --checkpoints and --keep-last to a --time-budget, whose count is not known ahead."""

from msgspec.structs import replace

from hpcckpt import text
from hpcckpt.errors import InputError
from hpcckpt.plan.division import CLOSED_CHECKPOINTS
from hpcckpt.plan.request import Request


def with_budget(request: Request) -> Request:
    """By default the disk holds as many checkpoints as a run with no budget would write.

    That bounds the space and the read job's time, however fast the storage is.
    """
    settings, notes = request.settings, request.notes
    if not settings.time_budget:
        return request
    if settings.division == "closed":
        raise InputError(
            f"--division closed needs exactly {CLOSED_CHECKPOINTS} checkpoints, so it takes no "
            "--time-budget. Leave one of them out."
        )
    most = settings.checkpoints if request.chosen("checkpoints") else 0
    kept, usual = settings.keep_last, request.site_defaults.checkpoints
    if not (kept or request.chosen("keep_last") or 0 < most <= usual):
        kept = usual
        notes += (
            f"Under --time-budget the disk holds only the newest {text.count(kept, 'checkpoint')}, "
            "for the read job. --keep-last changes that.",
        )
    if not (kept or most):
        raise InputError(
            "--keep-last 0 holds every checkpoint, and --time-budget does not limit their number, "
            "so the disk could fill. Give --keep-last N or --checkpoints N."
        )
    return request._replace(
        settings=replace(settings, checkpoints=most, keep_last=kept), notes=notes
    )
