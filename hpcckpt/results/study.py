"""A study's report: its runs side by side, and their scaling."""

from collections.abc import Sequence

import msgspec

from hpcckpt.plan.plan import FORMAT
from hpcckpt.plan.study import Member, describe
from hpcckpt.records.study import Study
from hpcckpt.results.advice.scaling import Curve, curves
from hpcckpt.results.report import Finding, Report, Result, Verdict


class StudyRun(msgspec.Struct, kw_only=True):
    run_dir: str
    varied: dict[str, object]
    valid: bool
    finished: bool
    results: list[Result]


class StudyReport(Verdict, kw_only=True):
    format: int = FORMAT
    run_dir: str
    runs: list[StudyRun]
    scaling: list[Curve]


def study_report(study: Study, reports: Sequence[Report]) -> StudyReport:
    """Given the report of each of its runs."""
    members = [member for member, _ in study.runs]
    pairs = list(zip(members, reports, strict=True))
    findings = [Finding("damaged_record", "error", problem) for problem in study.lost]
    findings += [
        msgspec.structs.replace(finding, message=f"{member.name}: {finding.message}")
        for member, report in pairs
        for finding in report.findings
    ]
    return StudyReport(
        valid=not study.lost and all(report.valid for report in reports),
        finished=all(report.finished for report in reports),
        findings=sorted(findings, key=lambda finding: finding.severity != "error"),
        run_dir=str(study.path),
        runs=[
            StudyRun(
                run_dir=report.run_dir,
                varied=member.varied,
                valid=report.valid,
                finished=report.finished,
                results=report.results,
            )
            for member, report in pairs
        ],
        scaling=curves([(_all_but_nodes(member), report) for member, report in pairs]),
    )


def _all_but_nodes(member: Member) -> str:
    return describe({k: v for k, v in member.varied.items() if k not in ("nodes", "read_nodes")})
