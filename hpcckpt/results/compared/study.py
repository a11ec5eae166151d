"""A study: the verdict on all its runs, and their scaling."""

from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt.plan.study import Member, describe
from hpcckpt.results.compared.scaling import Curve, curves
from hpcckpt.results.judged.causes import with_causes
from hpcckpt.results.judged.findings import Finding
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.verdict import Verdict

Members = Sequence[tuple[Member, JudgedRun]]


class JudgedStudy(NamedTuple):
    members: Members
    lost: Sequence[str]  # Why its other runs cannot be opened.
    verdict: Verdict
    scaling: list[Curve]

    @property
    def runs(self) -> list[JudgedRun]:
        return [run for _, run in self.members]


def verdict_on_study(members: Members, lost: Sequence[str]) -> Verdict:
    own = [Finding("damaged_record", "error", why) for why in lost]
    return Verdict.on_all([(member.name, run.verdict) for member, run in members], own)


def judge_study(members: Members, lost: Sequence[str]) -> JudgedStudy:
    scaling = curves([(_all_but_nodes(member), run) for member, run in members])
    explained = [(member, _with_saturation(run, scaling)) for member, run in members]
    return JudgedStudy(explained, lost, verdict_on_study(members, lost), scaling)


def _with_saturation(run: JudgedRun, scaling: Sequence[Curve]) -> JudgedRun:
    """Finds a run's causes anew, since a flat curve is evidence that it lacks by itself."""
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
