"""A study: the verdict on all its runs, and their scaling."""

from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt.plan.study import Member, describe
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.scaling import Curve, curves
from hpcckpt.results.judged.statements import Statement
from hpcckpt.results.judged.verdict import Finding, Verdict

Members = Sequence[tuple[Member, JudgedRun]]


class JudgedStudy(NamedTuple):
    runs: Members
    verdict: Verdict
    scaling: list[Curve]


def judge_study(runs: Members, lost: Sequence[str]) -> JudgedStudy:
    """`lost` says why its other runs cannot be opened."""
    own = [Finding("damaged_record", "error", Statement("{why}", why=why)) for why in lost]
    verdict = Verdict.on_all([(member.name, run.verdict) for member, run in runs], own)
    return JudgedStudy(runs, verdict, curves([(_all_but_nodes(m), run) for m, run in runs]))


def _all_but_nodes(member: Member) -> str:
    return describe({k: v for k, v in member.varied.items() if k not in ("nodes", "read_nodes")})
