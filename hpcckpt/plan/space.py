"""Whether a plan's checkpoints fit their folder. The login node and the write job both check."""

from collections.abc import Sequence

from hpcckpt import text
from hpcckpt.plan import estimates
from hpcckpt.plan.plan import Plan
from hpcckpt.storage.filesystems.room import Room


def shortage(plan: Plan, rooms: Sequence[Room], folder: object) -> str | None:
    """A message that says what does not fit and what to do. None if all fits."""
    nbytes, files = estimates.disk(plan), estimates.files(plan)
    for room in rooms:
        if room.bytes is not None and room.bytes < (needed := room.share * nbytes):
            return (
                f"the checkpoints need {text.size(needed)}, and {folder} has only "
                f"{text.size(room.bytes)} {room.limit}. Make room, or use another "
                f"--checkpoint-folder{_other_cures(plan, f'a smaller {plan.settings.size_flag}')}."
            )
        if room.files is not None and room.files < files:
            most = max(plan.variants, key=lambda v: v.spec.files_per_checkpoint(plan.write))
            return (
                f"the checkpoints need up to {text.count(files, 'file')}, and {folder} has only "
                f"{text.count(room.files, 'file')} {room.limit}. Remove some, or use another "
                f"--checkpoint-folder{_other_cures(plan, 'fewer ranks')}; "
                f"{most.name} makes the most."
            )
    return None


def file_sizes(plan: Plan) -> tuple[int, int]:
    """Low and high estimates of the mean size of a file."""
    most = max(spec.files_per_checkpoint(plan.write) for spec in plan.specs)
    is_shared = any(spec.shares_a_file for spec in plan.specs)
    largest = plan.write.padded_bytes if is_shared else plan.write.rank_bytes
    return max(1, plan.bytes_per_checkpoint // most), largest


def _other_cures(plan: Plan, last: str) -> str:
    if plan.settings.division:  # It fixes the model and the number of checkpoints.
        return ""
    # The checkpoint being written is held beside those that are kept.
    helps = plan.settings.keep_last != 1 and plan.settings.checkpoints not in (1, 2)
    return f", --keep-last 1 or {last}" if helps else f" or {last}"


def describe(plan: Plan, rooms: Sequence[Room]) -> str:
    """What the run needs, beside the tightest limits."""
    of_bytes = [
        (room.bytes, room.limit) for room in rooms if room.bytes is not None and room.share == 1
    ]
    of_files = [(room.files, room.limit) for room in rooms if room.files is not None]
    size = "the free space is unknown"
    if of_bytes:
        least, limit = min(of_bytes)
        size = f"{text.size(least)} {limit}"
    count = "no limit is known"
    if of_files:
        least, limit = min(of_files)
        count = f"{least:,} {limit}"
    files = text.count(estimates.files(plan), "file")
    return f"{text.size(estimates.disk(plan))} needed, {size}; up to {files}, {count}"
