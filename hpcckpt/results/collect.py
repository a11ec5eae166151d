"""Builds a run's report, and writes it in every form."""

from collections.abc import Sequence
from pathlib import Path

from hpcckpt.engines import ENGINES
from hpcckpt.masking import mask_commands
from hpcckpt.plan.plan import Plan
from hpcckpt.records.history import History
from hpcckpt.records.next_step import next_step
from hpcckpt.records.standing import Standings
from hpcckpt.records.stored import encode
from hpcckpt.results import context
from hpcckpt.results.advice import interval, tuning
from hpcckpt.results.advice.diagnosis import diagnose
from hpcckpt.results.checks.rules import run_checks
from hpcckpt.results.document.markdown import as_markdown
from hpcckpt.results.exports.csv import as_csv
from hpcckpt.results.merge import facts_of
from hpcckpt.results.notes import notes_on
from hpcckpt.results.pages.run import page
from hpcckpt.results.report import Report, Result
from hpcckpt.storage.filesystems.kinds import kind_of


def collect(history: History, standings: Standings | None = None, mtbf: int = 0) -> Report:
    """`standings` adds what the scheduler says to what the records do."""
    run, plan = history.run, history.run.plan
    standings = standings or Standings.of(history)
    facts = facts_of(history, standings)
    findings = run_checks(facts)
    is_spoiled = bool(facts.damaged or facts.foreign) and not history.running
    finished = standings.finished or is_spoiled

    records = [each.record for each in history.launches if each.record.versions]
    latest = records[-1] if records else None
    filesystem = f"{latest.filesystem.type} at {plan.settings.checkpoint_folder}" if latest else ""
    next_command = "" if standings.read.done else next_step(history, standings).command
    report = facts.report(
        findings,
        finished,
        run_id=plan.run_id,
        run_dir=str(run.path),
        label=plan.settings.label,
        workload=plan.workload,
        machine=context.machine_of(history),
        ior_command=_ior_command(plan),
        log_tail=context.failed_log_tail(standings, plan.mask),
        next_command=context.shared_command(next_command),
        filesystem=filesystem + (f" ({latest.striping})" if latest and latest.striping else ""),
        command=context.shared_command(plan.command),
        settings=plan.shared_settings,
        versions=(latest.versions | {"device": latest.platform}) if latest else {},
    )
    _add_shares_of_raw(report.results)
    if report.is_sound:
        diagnose(report.results, plan, latest is not None and kind_of(latest.filesystem).has_lfs)
        mtbfs = interval.mtbfs(mtbf or plan.settings.mtbf, plan.write.nodes)
        for result in report.results:
            result.intervals = [interval.advise(result, each) for each in mtbfs]
        report.tuning = tuning.rank(report.results, plan, mtbfs[0]) if plan.tuning else None
    report.notes = [*plan.notes, *notes_on(report, plan, mtbf or plan.settings.mtbf)]
    return report


def tell_interpreters_apart(runs: Sequence[tuple[Report, History]]) -> None:
    """Two runs whose --python differs only in a hidden value must not seem to be alike."""
    masked = mask_commands([history.run.plan.settings.python for _, history in runs])
    for (report, _), python in zip(runs, masked, strict=True):
        report.settings["python"] = python


def read_is_final(history: History) -> bool:
    """Whether the read has verified everything, and a repeat of it could add nothing."""
    report = collect(history)
    was_warm = any(finding.check == "cold_read" for finding in report.errors)
    return not was_warm and all(result.read.verified for result in report.results)


def report_files(report: Report) -> dict[Path, bytes]:
    from hpcckpt.results.document.html import as_html  # Matplotlib is slow to import.

    folder, document = Path(report.run_dir), page(report)
    return {
        folder / "report.json": encode(report),
        folder / "report.csv": as_csv(report).encode(),
        folder / "report.md": as_markdown(document).encode(),
        folder / "report.html": as_html(document).encode(),
    }


def _ior_command(plan: Plan) -> str:
    """Of the run's own ceiling, or else of the one that it could have had."""
    settings = plan.settings
    for spec in [*plan.specs, *(kind() for kind in ENGINES.values())]:
        if found := spec.ior_command(plan.write, settings.checkpoints, settings.checkpoint_folder):
            return found
    return ""


def _add_shares_of_raw(results: list[Result]) -> None:
    for raw in [result for result in results if result.is_ceiling][:1]:
        for result in results:
            for own, ceiling in ((result.write, raw.write), (result.read, raw.read)):
                if own.gib_per_s and ceiling.gib_per_s:
                    own.share_of_raw = own.gib_per_s / ceiling.gib_per_s
