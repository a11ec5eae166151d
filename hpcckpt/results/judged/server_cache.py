"""Whether a run has outrun the servers' cache. plan/server_cache.py says what that takes."""

import math
from collections.abc import Iterator, Sequence

from hpcckpt.plan.server_cache import (
    COMPRESSED_SHARES,
    larger_checkpoints,
    more_checkpoints,
    scaled_to_outrun,
)
from hpcckpt.records.metadata import Checkpoint, Step
from hpcckpt.results.judged.cures import Cure
from hpcckpt.results.judged.findings import Problem, warning
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.measured.run import Variant


def bytes_passing(steps: Sequence[Step], stored: dict[Checkpoint, int]) -> list[int]:
    """For each step, the distinct bytes that passed since its checkpoint was last used.

    They include the checkpoint's own. Restores count too, since they also fill the servers' cache.
    """
    import numpy as np  # It is slow to import, and most runs state no cache.

    used = np.zeros(len(steps), np.int64)  # Each checkpoint's bytes, at its latest step.
    latest: dict[Checkpoint, int] = {}
    passing = []
    for index, step in enumerate(steps):
        before = latest.get(step.subject, index)
        used[before], used[index], latest[step.subject] = 0, stored[step.subject], index
        passing.append(int(used[before : index + 1].sum()))
    return passing


def server_cache_problems(run: JudgedRun) -> Iterator[Problem]:
    settings, variants = run.asked.settings, run.measured.variants
    cache = settings.server_cache
    if not cache or not all(each.write.is_complete for each in variants):
        return
    stored = {s.subject: _stored_bytes(s, v) for v in variants for s in v.write.steps}
    saves = [step for each in variants for step in each.write.steps]
    in_loop = [step for each in variants if each.in_loop for step in each.in_loop.steps]
    reads = [step for each in variants if each.read.is_complete for step in each.read.steps]
    written = _in_order(saves + in_loop)
    passing = bytes_passing(written + _in_order(reads), stored)  # The jobs' clocks may disagree.

    def found(where: str, amounts: list[int], cures: Sequence[dict[str, object]]) -> Problem:
        return warning(
            "{cached:,} of {restores:count restore} in the " + where + " may have come from the "
            "servers' cache of {cache:size}: only {passed:size} went through it from a save to its "
            "restore. For this number of checkpoints to outrun it, each must be {size:size}.",
            cures=list(map(Cure, cures)),
            cached=sum(amount <= cache for amount in amounts),
            restores=len(amounts),
            cache=cache,
            passed=min(amounts),
            size=scaled_to_outrun(variants[0].write.bytes_per_checkpoint, min(amounts), cache),
        )

    of_reads = passing[len(written) :]
    if of_reads and (least := min(of_reads)) <= cache:
        kept = scaled_to_outrun(len({step.checkpoint for step in reads}), least, cache)
        cures = more_checkpoints(settings, kept) + larger_checkpoints(settings, least)
        total, written_count = sum(stored.values()), len(variants[0].write.steps)
        if settings.time_budget and written_count != settings.checkpoints and total <= cache:
            # The budget ended the write, so larger checkpoints would only mean fewer of them.
            used = max(settings.time_budget, math.ceil(run.measured.write_loop_seconds))
            longer: dict[str, object] = {"time_budget": scaled_to_outrun(used, total, cache)}
            cures = [longer | each for each in more_checkpoints(settings, kept) or [{}]]
        yield found("read", of_reads, cures)
    of_loop = [n for step, n in zip(written, passing, strict=False) if step.kind == "restore"]
    if of_loop and (least := min(of_loop)) <= cache:
        cures = [*larger_checkpoints(settings, least), {"restore_in_loop": False}]
        yield found("write loop", of_loop, cures)


def _in_order(steps: list[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: step.start_time)


def _stored_bytes(save: Step, variant: Variant) -> int:
    """Where the engine could not count them, the fewest that they can be."""
    share = min(COMPRESSED_SHARES.values()) if variant.spec.compresses else 1
    return save.moved_bytes or int(share * save.logical_bytes)
