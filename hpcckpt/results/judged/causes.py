"""Names what limited a rate. A cause is one function here, and the first that holds decides.

Each needs evidence that could have come out otherwise.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.engines import CEILING
from hpcckpt.engines.spec import Limit
from hpcckpt.plan.plan import Phase
from hpcckpt.results.judged.cures import (
    Cure,
    better_striping,
    larger_size,
    with_cures,
    without_nodes,
)
from hpcckpt.results.judged.run import Cause, JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.measured.timings import Timings
from hpcckpt.storage.filesystems.striping import target_name
from hpcckpt.storage.stages import Stage

_STALLS_SHARE = 0.05  # Of a phase. Less leaves its rate to be explained by something else.
_SLOW_NODES_SHARE = 0.3  # Of a step. It holds for targets too.
_MANY_FILES, _TINY_FILE = 1000, 256 * 2**10
_NEAR = 0.8  # Of two rates, the lower is at least this share of the higher.
_ABOVE_THE_CEILING = 1.05  # An engine that is faster than this shows that there was no limit.
# An engine's fixed costs include idle waits of some tenths of a second, which look like I/O.
_LONG_ENOUGH, _LONG_ENOUGH_FOR_THE_CEILING = 1.0, 0.1


class Case(NamedTuple):
    """One variant's write or read."""

    run: JudgedRun
    variant: JudgedVariant
    phase: Phase
    saturated_by: int | None = None  # In a study, more nodes than this were shown to add nothing.

    def cause(self, limit: Limit, evidence: str, *cures: Cure) -> Cause:
        """The engine's own cures for that limit come before the given ones."""
        of_engine = [Cure(changes) for changes in self.variant.measured.spec.cures_for(limit)]
        return Cause(limit, with_cures(evidence, [*of_engine, *cures], self.run.asked))

    @property
    def judged(self) -> JudgedPhase:
        return self.variant.phase(self.phase)

    @property
    def timings(self) -> Timings:
        return self.judged.timings

    @property
    def step(self) -> str:
        return "save" if self.phase == "write" else "restore"

    @property
    def cpu_use(self) -> str:
        cores = text.count(round(self.timings.cores or 0), "core")
        return f"the ranks used {self.timings.cpu_share:.0%} of their {cores}"

    @property
    def seconds(self) -> float:
        return statistics.fmean(self.timings.seconds)

    @property
    def rate(self) -> float:
        return self.timings.gib_per_s or 0

    @property
    def peers(self) -> list["Case"]:
        """All the variants, in this phase."""
        return [Case(self.run, variant, self.phase) for variant in self.run.variants]

    @property
    def fastest(self) -> "Case":
        return max(self.peers, key=lambda case: case.rate)

    def share_of(self, *stages: Stage) -> float:
        return sum(self.timings.stages.get(stage, 0) for stage in stages) / self.seconds

    @property
    def ranks(self) -> int:
        return self.run.asked.layouts[self.phase].ranks

    @property
    def working_ranks(self) -> int:
        """Those that move bytes. The ranks of the other replicas only wait."""
        layout, spec = self.run.asked.layouts[self.phase], self.variant.measured.spec
        is_write = self.phase == "write"
        is_shared = spec.replicas_share_writing if is_write else not spec.restores_by_broadcast
        is_shared = is_shared or layout.all_replicas_write
        return self.ranks if is_shared else math.ceil(layout.shards / layout.devices_per_rank)


Saturation = Mapping[tuple[str, Phase], int]  # `Case.saturated_by`, by variant and phase.
_RULES: list[Callable[[Case], Cause | None]] = []


def with_causes(run: JudgedRun, saturation: Saturation | None = None) -> JudgedRun:
    """The run with a cause for each of its rates. It must be sound."""

    def explained(variant: JudgedVariant, phase: Phase) -> JudgedPhase:
        if phase not in run.measured.phases:
            return variant.phase(phase)
        case = Case(run, variant, phase, (saturation or {}).get((variant.name, phase)))
        cause = next(found for rule in _RULES if (found := rule(case)))
        return replace(variant.phase(phase), cause=cause)

    variants = [
        replace(v, write=explained(v, "write"), read=explained(v, "read")) for v in run.variants
    ]
    return replace(run, variants=variants)


def _rule(function: Callable[[Case], Cause | None]) -> Callable[[Case], Cause | None]:
    _RULES.append(function)
    return function


def _more_nodes(case: Case, purpose: str) -> list[Cure]:
    if case.run.verdict.has("node_count"):  # It has not used those that it had.
        return []
    name = "nodes" if case.phase == "write" else "read_nodes"
    return [Cure({name: 2 * case.run.asked.layouts[case.phase].nodes}, purpose)]


@_rule
def _stall(case: Case) -> Cause | None:
    timed = [each.timed_seconds for each in case.judged.waits.stalls if each.timed_seconds]
    if (share := sum(timed) / sum(case.timings.seconds)) < _STALLS_SHARE:
        return None
    took = f"{text.count(len(timed), 'stall')} took {text.duration(sum(timed))}"
    return case.cause("stall", f"{took}, {share:.0%} of the time of all {case.step}s.")


@_rule
def _slow_target(case: Case) -> Cause | None:
    targets = case.judged.targets
    if not targets.slow or (share := targets.cost_seconds / case.seconds) < _SLOW_NODES_SHARE:
        return None
    names = text.some(list(map(target_name, targets.slow)))
    why = f"the ranks waited for {names} during about {share:.0%} of each {case.step}."
    return case.cause("slow-target", why)


@_rule
def _slow_node(case: Case) -> Cause | None:
    nodes = case.judged.nodes
    if not nodes.slow or (share := nodes.cost_seconds / case.seconds) < _SLOW_NODES_SHARE:
        return None
    names = text.some(nodes.slow)
    why = f"the other nodes waited for {names} during {share:.0%} of each {case.step}."
    return case.cause("slow-node", why, *without_nodes(nodes.slow, case.run.asked))


@_rule
def _too_short(case: Case) -> Cause | None:
    if case.seconds >= _LONG_ENOUGH_FOR_THE_CEILING:
        return None
    why = f"a {case.step} is too short to tell."
    return case.cause("unclear", why, *larger_size(case.run.asked))


@_rule
def _tiny_files(case: Case) -> Cause | None:
    files, stored = case.variant.measured.files or 0, case.variant.measured.stored_bytes
    kept_up = case.fastest.variant is not case.variant and case.rate >= _NEAR * case.fastest.rate
    if files < _MANY_FILES or not stored or stored / files > _TINY_FILE or kept_up:
        return None
    size, rate = text.size(stored / files), text.figure(files / case.seconds)
    why = f"a checkpoint is {files:,} files of {size} on average, at {rate} a second."
    return case.cause("metadata", why, *larger_size(case.run.asked))


@_rule
def _creating_and_committing(case: Case) -> Cause | None:
    share = case.share_of(Stage.CREATE, Stage.COMMIT)
    if share < 0.5 or share * case.seconds < _LONG_ENOUGH:
        return None
    why = f"creating and committing the files took {share:.0%} of each save."
    return case.cause("metadata", why, *larger_size(case.run.asked))


@_rule
def _unrecorded(case: Case) -> Cause | None:
    if case.timings.cpu_share is not None and case.timings.stages:
        return None
    return case.cause("unclear", "its stages or its cores are unknown.")


@_rule
def _client_cpu(case: Case) -> Cause | None:
    own, by_anyone = case.timings.cpu_share or 0, case.timings.busy_share or 0
    # A faster variant shows that the storage can do more, unless a cache may have served it.
    proven = [each for each in case.peers if not each.judged.is_upper_bound]
    fastest = max([case, *proven], key=lambda each: each.rate)
    left_behind = case.rate < 0.6 * fastest.rate
    if not (own >= 0.75 or (own >= 0.5 and left_behind) or (own >= 0.35 and by_anyone >= 0.85)):
        return None
    why = case.cpu_use
    if by_anyone - own >= 0.2:
        why += f", and other work {by_anyone - own:.0%}"
    if left_behind:
        why += f", for {case.rate / fastest.rate:.0%} of {fastest.variant.name}'s rate"
    return case.cause("client-cpu", f"{why}.", *_more_nodes(case, "for more cores"))


def _could_be_storage(case: Case) -> bool:
    """Its time went to moving bytes, with CPU to spare, and no variant was much faster.

    That alone is no evidence: an engine that waits for each small read in turn looks the same.
    """
    if case.rate < _NEAR * case.fastest.rate or case.timings.cpu_share is None:
        return False
    if case.judged.is_upper_bound:  # It may have met a cache's limit.
        return False
    # Idle ranks must not hide how busy the others are.
    own = (case.timings.cpu_share or 0) * case.ranks / case.working_ranks
    cores_of_a_rank = own * (case.timings.cores or 0) / case.ranks
    # One thread at full speed can hold up an engine, but the ceiling has many.
    has_cpu_to_spare = own < 0.5 and (case.variant.measured.is_ceiling or cores_of_a_rank < 0.5)
    was_crowded_out = (case.timings.busy_share or 0) >= 0.85 and own >= 0.1
    # Ranks that are done wait for those that are not, so that counts as I/O too.
    share = case.share_of(Stage.TRANSFER, Stage.FSYNC, Stage.WAIT)
    return has_cpu_to_spare and share >= 0.7 and not was_crowded_out


def _striping(case: Case) -> list[Cure]:
    return better_striping(case.run.measured, case.run.asked, case.variant.measured)


@_rule
def _as_fast_as_the_ceiling(case: Case) -> Cause | None:
    """Two engines that work quite differently have met the same limit."""
    is_ceiling = case.variant.measured.is_ceiling
    others = [each for each in case.peers if each.variant.measured.is_ceiling != is_ceiling]
    other = next(filter(_could_be_storage, others), None)
    if not (other and _could_be_storage(case)):
        return None
    engine, ceiling = (other, case) if is_ceiling else (case, other)
    if not case.run.measured.can_be_ceiling(ceiling.variant.measured):
        return None
    if engine.seconds < _LONG_ENOUGH or engine.rate > _ABOVE_THE_CEILING * ceiling.rate:
        return None
    why = (
        f"{engine.variant.name} reached {engine.rate / ceiling.rate:.0%} of "
        f"{ceiling.variant.name}'s rate, and both had CPU to spare."
    )
    more_nodes = _more_nodes(case, "to see whether it is the servers or the nodes' links")
    return case.cause("storage", why, *_striping(case), *more_nodes)


@_rule
def _more_nodes_added_nothing(case: Case) -> Cause | None:
    is_long_enough = case.seconds >= _LONG_ENOUGH or case.variant.measured.is_ceiling
    if not (case.saturated_by and is_long_enough and _could_be_storage(case)):
        return None
    why = f"more than {text.count(case.saturated_by, 'node')} added little, and {case.cpu_use}."
    return case.cause("storage", why, *_striping(case))


@_rule
def _nothing_stands_out(case: Case) -> Cause:
    stage, seconds = max(case.timings.stages.items(), key=lambda each: each[1])
    why = f"{stage} took {seconds / case.seconds:.0%} of each {case.step}, and {case.cpu_use}"
    cures = larger_size(case.run.asked) if case.seconds < _LONG_ENOUGH else []
    if case.working_ranks < case.ranks:
        why += f", though only {case.working_ranks:,} of the {case.ranks:,} moved bytes"
        if case.phase == "write":
            cures += map(Cure, case.variant.measured.spec.cures_for_idle_writers())
    if not any(each.measured.is_ceiling for each in case.run.variants):
        engines = (*case.run.asked.settings.engine, CEILING)
        cures.append(Cure({"engine": engines}, "to see what the storage can do"))
    if _could_be_storage(case):
        cures += [*_striping(case), *_more_nodes(case, "to see if the rate grows")]
    return case.cause("unclear", f"{why}.", *cures)
