"""How much a run must write so that its reads cannot come from the storage servers' cache.

The user states the cache's size. The servers are assumed to drop the least recently used data. A
checkpoint is read in about the order in which it was written, so its own bytes help to push it out.
"""

import math

import msgspec

from hpcckpt import text
from hpcckpt.config.settings import MAX_CHECKPOINTS, Settings, typed_flag
from hpcckpt.plan import changes
from hpcckpt.plan.plan import Plan
from hpcckpt.workload.tensors import ITEM_SIZES

# The smallest share of our values that zstd leaves. Values of other dtypes do not compress.
COMPRESSED_SHARES = {"float32": 0.91, "bfloat16": 0.77, "float16": 0.91, "float8_e4m3fn": 0.55}
_MARGIN = 1.05  # Stored sizes vary a little, and scaling meets a size only roughly.

Changes = dict[str, object]


class Needs(msgspec.Struct, frozen=True):
    """What a plan's read needs to outrun the cache. `datasize --json` prints it."""

    bytes: int  # The size of the cache.
    passing_bytes: int  # What goes through the cache between a save and its restore.
    is_outrun: bool
    checkpoints: int  # How many checkpoints of the plan's size would outrun it.
    checkpoint_bytes: int  # What size would, with the plan's number of checkpoints.


def _least_stored(plan: Plan) -> list[int]:
    """For each variant, the fewest bytes that one checkpoint takes on disk."""
    compressed = sum(
        math.prod(leaf.shape) * ITEM_SIZES[leaf.dtype] * COMPRESSED_SHARES.get(leaf.dtype, 1)
        for leaf in plan.write.leaves
    )
    return [int(compressed) if spec.compresses else plan.write.padded_bytes for spec in plan.specs]


def needs(plan: Plan) -> Needs:
    """Between a save and its read, every kept checkpoint is saved or read, and no deleted one."""
    cache, kept = plan.settings.server_cache, plan.most_kept
    passing = sum(_least_stored(plan)) * kept
    size = scaled_to_outrun(plan.bytes_per_checkpoint, passing, cache)
    return Needs(cache, passing, passing > cache, scaled_to_outrun(kept, passing, cache), size)


def scaled_to_outrun(amount: int, passing: int, cache: int) -> int:
    """Scales a count or a size by as much as the `passing` bytes must grow to exceed the cache."""
    return math.ceil(amount * _MARGIN * cache / passing)


def more_checkpoints(settings: Settings, kept: int) -> list[Changes]:
    """The settings that leave so many checkpoints for the read job, if the limit allows."""
    more: Changes = {"checkpoints": kept} if 0 < settings.checkpoints < kept else {}
    more |= {"keep_last": kept} if 0 < settings.keep_last < kept else {}
    return [more] if more and kept <= MAX_CHECKPOINTS else []


def larger_checkpoints(settings: Settings, passing: int) -> list[Changes]:
    """The size that outruns the cache. None is advised for a model at its own size."""
    name = "size_per_node" if settings.size_per_node else "size"
    size = scaled_to_outrun(getattr(settings, name), passing, settings.server_cache)
    unit = text.GIB if size > 16 * text.GIB else text.MIB
    return [{name: math.ceil(size / unit) * unit}] if size else []


def cautions_on_server_cache(plan: Plan) -> list[str]:
    settings, cache = plan.settings, plan.settings.server_cache
    if not cache:
        return []

    def caution(what: str, passing: int, cures: list[Changes]) -> str:
        allowed = [cure for cure in cures if changes.allows(plan, cure)]
        typed = [" ".join(w for i in cure.items() for w in typed_flag(*i)) for cure in allowed]
        return (
            f"{what} may come from the servers' cache of {text.size(cache)} (--server-cache): as "
            f"little as {text.size(passing)} passes through it from a save to its restore. "
            + (f"Try {', or '.join(typed)}." if typed else "It takes more than the cache holds.")
        )

    found = []
    if not (read := needs(plan)).is_outrun:
        passing, kept = read.passing_bytes, read.checkpoints
        cures = more_checkpoints(settings, kept) + larger_checkpoints(settings, passing)
        found.append(caution("The read", passing, cures))
    if settings.restore_in_loop and (passing := min(_least_stored(plan))) <= cache:
        cures = [*larger_checkpoints(settings, passing), {"restore_in_loop": False}]
        found.append(caution("The restores in the loop", passing, cures))
    return found
