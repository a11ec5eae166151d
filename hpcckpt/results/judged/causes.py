"""Names what limited a rate. A cause is one function here, and the first that holds decides.

Each needs evidence that could have come out otherwise.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from hpcckpt.engines import CEILING
from hpcckpt.engines.spec import Limit
from hpcckpt.plan.plan import Phase
from hpcckpt.results.judged.cures import better_striping, larger_size, without_nodes
from hpcckpt.results.judged.run import Cause, JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.judged.statements import Cure, Statement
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
_CPU_USE = "the ranks used {cpu_share:.0%} of their {cores:count core}"


class Case(NamedTuple):
    """One variant's write or read."""

    run: JudgedRun
    variant: JudgedVariant
    phase: Phase
    saturated_by: int | None = None  # In a study, more nodes than this were shown to add nothing.

    def cause(self, limit: Limit, words: str, *cures: Cure, **figures: object) -> Cause:
        """The engine's own cures come first. A template may name the step and the CPU's use."""
        of_engine = [Cure(changes) for changes in self.variant.measured.spec.cures_for(limit)]
        figures |= {"step": "save" if self.phase == "write" else "restore"}
        figures |= {"cpu_share": self.timings.cpu_share, "cores": round(self.timings.cores or 0)}
        evidence = Statement(words, [*of_engine, *cures], "", **figures)
        return Cause(limit, evidence.allowed_by(self.run.asked))

    @property
    def timings(self) -> Timings:
        return self.variant.phase(self.phase).timings

    @property
    def seconds(self) -> float:
        return statistics.fmean(self.timings.seconds)

    @property
    def rate(self) -> float:
        return self.timings.headline or 0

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
    """For a sound run."""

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
    stalls = [each for each in case.variant.phase(case.phase).stalls if each.timed_seconds]
    seconds = sum(each.timed_seconds for each in stalls)
    share = seconds / sum(case.timings.seconds)
    if share < _STALLS_SHARE:
        return None
    words = "{stalls:count stall} took {seconds:duration}, {share:.0%} of the time of all {step}s."
    return case.cause("stall", words, stalls=len(stalls), seconds=seconds, share=share)


@_rule
def _slow_target(case: Case) -> Cause | None:
    targets = case.variant.phase(case.phase).targets
    share = targets.cost_seconds / case.seconds
    if not targets.slow or share < _SLOW_NODES_SHARE:
        return None
    words = "the ranks waited for {targets:some} during about {share:.0%} of each {step}."
    return case.cause(
        "slow-target", words, targets=list(map(target_name, targets.slow)), share=share
    )


@_rule
def _slow_node(case: Case) -> Cause | None:
    nodes = case.variant.phase(case.phase).nodes
    share = nodes.cost_seconds / case.seconds
    if not nodes.slow or share < _SLOW_NODES_SHARE:
        return None
    words = "the other nodes waited for {hosts:some} during {share:.0%} of each {step}."
    cures = without_nodes(nodes.slow, case.run.asked)
    return case.cause("slow-node", words, *cures, hosts=nodes.slow, share=share)


@_rule
def _too_short(case: Case) -> Cause | None:
    if case.seconds >= _LONG_ENOUGH_FOR_THE_CEILING:
        return None
    return case.cause("unclear", "a {step} is too short to tell.", *larger_size(case.run.asked))


@_rule
def _tiny_files(case: Case) -> Cause | None:
    files, stored = case.variant.measured.files or 0, case.variant.measured.stored_bytes
    kept_up = case.fastest.variant is not case.variant and case.rate >= _NEAR * case.fastest.rate
    if files < _MANY_FILES or not stored or stored / files > _TINY_FILE or kept_up:
        return None
    words = "a checkpoint is {files:,} files of {size:size} on average, at {rate:figure} a second."
    figures = {"files": files, "size": stored / files, "rate": files / case.seconds}
    return case.cause("metadata", words, *larger_size(case.run.asked), **figures)


@_rule
def _creating_and_committing(case: Case) -> Cause | None:
    share = case.share_of(Stage.CREATE, Stage.COMMIT)
    if share < 0.5 or share * case.seconds < _LONG_ENOUGH:
        return None
    words = "creating and committing the files took {share:.0%} of each save."
    return case.cause("metadata", words, *larger_size(case.run.asked), share=share)


@_rule
def _unrecorded(case: Case) -> Cause | None:
    if case.timings.cpu_share is not None and case.timings.stages:
        return None
    return case.cause("unclear", "its stages or its cores are unknown.")


@_rule
def _client_cpu(case: Case) -> Cause | None:
    own, by_anyone = case.timings.cpu_share or 0, case.timings.busy_share or 0
    share = case.rate / case.fastest.rate
    left_behind = share < 0.6  # So the storage can do more.
    if not (own >= 0.75 or (own >= 0.5 and left_behind) or (own >= 0.35 and by_anyone >= 0.85)):
        return None
    words = _CPU_USE
    words += ", and other work {others:.0%}" if by_anyone - own >= 0.2 else ""
    words += ", for {share:.0%} of {fastest}'s rate." if left_behind else "."
    figures = {"others": by_anyone - own, "share": share, "fastest": case.fastest.variant.name}
    return case.cause("client-cpu", words, *_more_nodes(case, "for more cores"), **figures)


def _could_be_storage(case: Case) -> bool:
    """Its time went to moving bytes, with CPU to spare, and no variant was much faster.

    That alone is no evidence: an engine that waits for each small read in turn looks the same.
    """
    if case.rate < _NEAR * case.fastest.rate or case.timings.cpu_share is None:
        return False
    if case.variant.phase(case.phase).is_upper_bound:  # It may have met a cache's limit.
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
    return case.cause(
        "storage",
        "{engine} reached {share:.0%} of {ceiling}'s rate, and both had CPU to spare.",
        *_striping(case),
        *_more_nodes(case, "to tell the servers from the nodes' links"),
        engine=engine.variant.name,
        ceiling=ceiling.variant.name,
        share=engine.rate / ceiling.rate,
    )


@_rule
def _more_nodes_added_nothing(case: Case) -> Cause | None:
    is_telling = case.seconds >= _LONG_ENOUGH or case.variant.measured.is_ceiling
    if not (case.saturated_by and is_telling and _could_be_storage(case)):
        return None
    words = "more than {nodes:count node} added little, and " + _CPU_USE + "."
    return case.cause("storage", words, *_striping(case), nodes=case.saturated_by)


@_rule
def _nothing_stands_out(case: Case) -> Cause:
    stages, settings = case.timings.stages, case.run.asked.settings
    longest = max(stages, key=stages.__getitem__)
    words, cures = "{stage} took {share:.0%} of each {step}, and " + _CPU_USE, []
    if case.seconds < _LONG_ENOUGH:
        cures += larger_size(case.run.asked)
    if case.working_ranks < case.ranks:
        words += ", though only {working:,} of the {ranks:,} moved bytes"
        if case.phase == "write":
            cures += map(Cure, case.variant.measured.spec.cures_for_idle_writers())
    if not any(each.measured.is_ceiling for each in case.run.variants):
        cures.append(
            Cure({"engine": (*settings.engine, CEILING)}, "to see what the storage can do")
        )
    if _could_be_storage(case):
        cures += [*_striping(case), *_more_nodes(case, "to see if the rate grows")]
    figures = {"stage": longest, "share": stages[longest] / case.seconds}
    return case.cause(
        "unclear", words + ".", *cures, working=case.working_ranks, ranks=case.ranks, **figures
    )
