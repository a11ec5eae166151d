"""A study: the verdict on all its runs, and their scaling."""

from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt.plan.study import Member, describe
from hpcckpt.results.judged.causes import with_causes
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.scaling import Curve, curves
from hpcckpt.results.judged.statements import Statement
from hpcckpt.results.judged.verdict import Finding, Verdict

Members = Sequence[tuple[Member, JudgedRun]]


class JudgedStudy(NamedTuple):
    runs: Members
    verdict: Verdict
    scaling: list[Curve]


def verdict_on_study(runs: Members, lost: Sequence[str]) -> Verdict:
    """`lost` says why its other runs cannot be opened."""
    own = [Finding("damaged_record", "error", Statement("{why}", why=why)) for why in lost]
    return Verdict.on_all([(member.name, run.verdict) for member, run in runs], own)


def judge_study(runs: Members, lost: Sequence[str]) -> JudgedStudy:
    verdict = verdict_on_study(runs, lost)
    scaling = curves([(_all_but_nodes(member), run) for member, run in runs])
    return JudgedStudy([(m, _explained(run, scaling)) for m, run in runs], verdict, scaling)


def _explained(run: JudgedRun, scaling: Sequence[Curve]) -> JudgedRun:
    """A curve that has flattened is evidence that a run by itself does not have."""
    saturation = {
        (curve.variant, curve.phase): curve.saturation_nodes
        for curve in scaling
        for point in curve.points
        if point.run_dir == run.run_dir
        and curve.saturation_nodes
        and point.nodes >= curve.saturation_nodes
    }
    return with_causes(run, saturation) if saturation and run.verdict.is_sound else run


def _all_but_nodes(member: Member) -> str:
    return describe({k: v for k, v in member.varied.items() if k not in ("nodes", "read_nodes")})
