"""Names what limited a rate, from its stages, its files and its CPU use. It does not guess."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.engines.spec import EngineSpec, Limit
from hpcckpt.plan.plan import PHASES, Phase, Plan
from hpcckpt.results.report import Rates, Result
from hpcckpt.storage.stages import Stage

_SLOW_NODES_SHARE = 0.3  # Of a step.
_MANY_FILES, _TINY_FILE = 1000, 256 * 2**10
_NEAR_THE_CEILING = 0.8
# An engine's fixed costs include idle waits of some tenths of a second, which look like I/O.
_LONG_ENOUGH, _LONG_ENOUGH_FOR_THE_CEILING = 1.0, 0.1


class _Case(NamedTuple):
    """One variant's write or read."""

    phase: Phase
    rates: Rates
    result: Result
    spec: EngineSpec
    plan: Plan
    fastest: Result  # Of all the variants, in this phase.
    is_on_lustre: bool

    @property
    def seconds(self) -> float:
        return statistics.fmean(self.rates.seconds)

    @property
    def noun(self) -> str:
        return "save" if self.phase == "write" else "restore"

    @property
    def share_of_fastest(self) -> float:
        best: Rates = getattr(self.fastest, self.phase)
        return (self.rates.gib_per_s or 0) / (best.gib_per_s or 1)

    def share_of(self, *stages: Stage) -> float:
        return sum(self.rates.stages.get(stage, 0) for stage in stages) / self.seconds

    @property
    def ranks(self) -> int:
        return self.plan.layout(self.phase).ranks

    @property
    def working_ranks(self) -> int:
        """Those that move bytes. The ranks of the other replicas only wait."""
        layout = self.plan.layout(self.phase)
        if self.phase == "write":
            is_shared = self.spec.replicas_share_writing
        else:
            is_shared = not self.spec.restores_by_broadcast
        return self.ranks if is_shared else math.ceil(layout.shards / layout.devices_per_rank)

    @property
    def cpu_use(self) -> str:
        cores = text.count(round(self.rates.cores or 0), "core")
        return f"the ranks used {self.rates.cpu_share or 0:.0%} of their {cores}"


class _Diagnosis(NamedTuple):
    limit: Limit
    evidence: str
    cure: str  # What to try, unless the engine knows better.


def diagnose(results: list[Result], plan: Plan, is_on_lustre: bool) -> None:
    """Sets `limited_by` and `why` of each rate."""
    for phase in PHASES:
        fastest = max(results, key=lambda result: getattr(result, phase).gib_per_s or 0)
        for result, spec in zip(results, plan.specs, strict=True):
            rates = getattr(result, phase)
            case = _Case(phase, rates, result, spec, plan, fastest, is_on_lustre)
            limit, evidence, cure = next(found for rule in _RULES if (found := rule(case)))
            cure = spec.cure_for(limit) or cure
            rates.limited_by, rates.why = limit, evidence + (f"; try {cure}." if cure else ".")


def _slow_node(case: _Case) -> _Diagnosis | None:
    slowness, slow = case.rates.slowness, text.some(case.rates.slow_nodes)
    if not (slowness and slow) or slowness.cost_seconds < _SLOW_NODES_SHARE * case.seconds:
        return None
    share = slowness.cost_seconds / case.seconds
    evidence = f"the other nodes waited for {slow} during {share:.0%} of each {case.noun}"
    can_exclude = case.plan.site.traits.can_exclude_nodes
    cure = f"--exclude {slowness.host}" if can_exclude else "other nodes, with --nodelist"
    return _Diagnosis("slow-node", evidence, cure)


def _tiny_files(case: _Case) -> _Diagnosis | None:
    files, stored = case.result.write.files or 0, case.result.stored_bytes or 0
    kept_up = case.fastest is not case.result and case.share_of_fastest >= _NEAR_THE_CEILING
    if files < _MANY_FILES or stored / files > _TINY_FILE or kept_up:
        return None
    evidence = (
        f"a checkpoint is {files:,} files of {text.size(stored / files)} on average, at "
        f"{text.figure(files / case.seconds)} a second"
    )
    return _Diagnosis("metadata", evidence, "a larger --size, or fewer ranks")


def _creating_and_committing(case: _Case) -> _Diagnosis | None:
    share = case.share_of(Stage.CREATE, Stage.COMMIT)
    if share < 0.5 or share * case.seconds < _LONG_ENOUGH:
        return None
    evidence = f"creating and committing the files took {share:.0%} of each save"
    return _Diagnosis("metadata", evidence, "a larger --size, or fewer ranks")


def _too_short(case: _Case) -> _Diagnosis | None:
    if case.seconds >= _LONG_ENOUGH_FOR_THE_CEILING:
        return None
    return _Diagnosis("unclear", f"a {case.noun} is too short to tell", "a larger --size")


def _unrecorded(case: _Case) -> _Diagnosis | None:
    if case.rates.cpu_share is not None and case.rates.stages:
        return None
    return _Diagnosis("unclear", "the run has no record of its stages and cores", "")


def _client_cpu(case: _Case) -> _Diagnosis | None:
    own, by_anyone = case.rates.cpu_share or 0, case.rates.busy_share or 0
    left_behind = case.share_of_fastest < 0.6  # So the storage can do more.
    if not (own >= 0.75 or (own >= 0.5 and left_behind) or (own >= 0.35 and by_anyone >= 0.85)):
        return None
    evidence = case.cpu_use
    if by_anyone - own >= 0.2:
        evidence += f", and other work {by_anyone - own:.0%}"
    if left_behind:
        evidence += f", for {case.share_of_fastest:.0%} of {case.fastest.name}'s rate"
    return _Diagnosis("client-cpu", evidence, "more cores for each rank")


def _storage(case: _Case) -> _Diagnosis | None:
    # Idle ranks must not hide how busy the others are.
    own = (case.rates.cpu_share or 0) * case.ranks / case.working_ranks
    by_anyone = case.rates.busy_share or 0
    cores_of_a_rank = own * (case.rates.cores or 0) / case.ranks
    # One thread at full speed can hold up an engine, but the ceiling has many.
    has_cpu_to_spare = own < 0.5 and (case.result.is_ceiling or cores_of_a_rank < 0.5)
    was_crowded_out = by_anyone >= 0.85 and own >= 0.1
    # Ranks that are done wait for those that are not, so that counts as I/O too.
    share = case.share_of(Stage.TRANSFER, Stage.FSYNC, Stage.WAIT)
    is_telling = case.seconds >= _LONG_ENOUGH or case.result.is_ceiling or case.fastest.is_ceiling
    if was_crowded_out or case.share_of_fastest < _NEAR_THE_CEILING:
        return None
    if not (has_cpu_to_spare and share >= 0.7 and is_telling):
        return None
    evidence = f"{share:.0%} of each {case.noun} went to moving bytes, and {case.cpu_use}"
    cure = "more nodes, with hpcckpt study, to see if it is the servers or a node's link"
    if case.is_on_lustre and not case.plan.settings.stripe_count:
        cure = "--stripe-count -1, or more nodes"
    elif case.plan.site.is_local:
        cure = "another --checkpoint-folder"
    return _Diagnosis("storage", evidence, cure)


def _nothing_stands_out(case: _Case) -> _Diagnosis:
    longest = max(case.rates.stages, key=case.rates.stages.__getitem__)
    share = case.rates.stages[longest] / case.seconds
    evidence = f"{longest} took {share:.0%} of each {case.noun}, and {case.cpu_use}"
    cure, has_idle_ranks = "", case.working_ranks < case.ranks
    if has_idle_ranks:
        evidence += f", though only {case.working_ranks:,} of the {case.ranks:,} moved bytes"
    if case.seconds < _LONG_ENOUGH:
        cure = "a larger --size"
    elif has_idle_ranks and case.phase == "write":
        cure = "--replica-parallel"
    elif len(case.plan.variants) == 1 and not case.result.is_ceiling:
        cure = f"--engine {case.result.engine},raw, to see what the storage can do"
    return _Diagnosis("unclear", evidence, cure)


# The first that holds decides.
_RULES: list[Callable[[_Case], _Diagnosis | None]] = [
    _slow_node,
    _too_short,
    _tiny_files,
    _creating_and_committing,
    _unrecorded,
    _client_cpu,
    _storage,
    _nothing_stands_out,
]
