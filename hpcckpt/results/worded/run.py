"""The report on one run."""

import shlex
import statistics
from collections.abc import Sequence
from typing import Any

import msgspec

from hpcckpt import text
from hpcckpt.config.settings_file import SETTINGS_FILE
from hpcckpt.results.judged.metadata_cache import MetadataVerdict
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.judged.statements import Statement
from hpcckpt.results.judged.targets import targets_of
from hpcckpt.results.judged.timeline import timeline_of
from hpcckpt.results.judged.verdict import Answer, Finding, Verdict
from hpcckpt.results.worded import schema
from hpcckpt.results.worded.sentences import outcome_word, verdict_word, words
from hpcckpt.storage.filesystems.striping import describe, target_name


def report_of(run: JudgedRun) -> schema.Report:
    measured, asked, caveats = run.measured, run.asked, list(map(words, run.caveats))
    repeat = shlex.join(["hpcckpt", "submit", "--config", f"{run.run_dir}/{SETTINGS_FILE}"])
    return schema.Report(
        **verdict_fields(run.verdict, [run]),
        hpc=measured.hpc,
        gap_seconds=measured.gap_seconds,
        total_seconds=measured.total_seconds,
        results=results_of(run, with_timelines=True),
        targets=targets_beside_figures(run),
        featured_name=run.featured.name if run.featured else "",
        tuning=run.tuning,
        notes=[*asked.notes, *caveats, *map(words, run.background)],
        caveats=caveats,
        run_id=measured.run_id,
        run_dir=measured.run_dir,
        label=asked.settings.label,
        start_time=measured.start_time,
        reread_time=measured.reread_time,
        workload=asked.description,
        filesystem=_filesystem(run),
        machine=measured.machine,
        command=asked.command,
        repeat_command=repeat if measured.has_settings_file else "",
        ior_command=asked.ior_command,
        log_tail=measured.log_tail,
        next_command=measured.next_command,
        launches=measured.launches,
        settings=asked.shared_settings,
        versions=measured.versions,
    )


def verdict_fields(verdict: Verdict, runs: Sequence[JudgedRun]) -> dict[str, Any]:
    return {
        "outcome": verdict.outcome,
        "valid": verdict.valid,
        "finished": verdict.finished,
        "findings": list(map(finding_of, verdict.findings)),
        "verdict": verdict_word(verdict),
        "headline": _headline(verdict, runs),
        "uses_hpc_exemption": verdict.uses_hpc_exemption,
        "is_sound": verdict.is_sound,
        "exit_code": verdict.exit_code,
    }


def finding_of(finding: Finding) -> schema.Finding:
    figures = finding.statement.figures
    return schema.Finding(
        check=finding.check,
        severity=finding.severity,
        message=": ".join(filter(None, [finding.whose, words(finding.statement)])),
        figures={name: each for name, each in figures.items() if not isinstance(each, Statement)},
        changes=_changes(finding.statement),
    )


def results_of(run: JudgedRun, with_timelines: bool = False) -> list[schema.Result]:
    return [_result(variant, run, with_timelines) for variant in run.variants]


def targets_beside_figures(run: JudgedRun) -> list[schema.Target]:
    """A run that is not sound neither meets a target nor misses it."""
    answers = {Answer.PASS: True, Answer.FAIL: False} if run.verdict.is_sound else {}
    return [
        schema.Target(
            setting=each.setting,
            variant=each.variant,
            limit=each.limit,
            measured=each.measured,
            unit=each.unit,
            is_met=answers.get(each.answer),
        )
        for each in targets_of(run)
    ]


def _headline(verdict: Verdict, runs: Sequence[JudgedRun]) -> str:
    is_mlperfs = any(run.measured.mlperf for run in runs)
    headline = verdict_word(verdict) if is_mlperfs else outcome_word(verdict.outcome)
    if verdict.valid and verdict.uses_hpc_exemption:
        headline += " under the HPC exemption"
    if verdict.is_sound and any(run.reads("unproven") for run in runs):
        headline += " (the read is unproven, so its rate is an upper bound)"
    return headline


def _can_verify(run: JudgedRun) -> bool:
    source = run.measured.source
    if source and source.trees:
        nbytes = run.variants[0].read.timings.bytes_per_checkpoint
        return source.checksummed_bytes == nbytes and not run.verdict.has("absent_chunks")
    return not run.measured.mlperf


def _what_was_checked(run: JudgedRun) -> str:
    source = run.measured.source
    if not (source and source.trees):
        return "" if run.measured.mlperf else "every byte is what was written."
    has_all = not run.verdict.has("absent_chunks")
    chunks = "every chunk was there and decoded" if has_all else "the chunks that are there decoded"
    share = source.checksummed_bytes / run.variants[0].read.timings.bytes_per_checkpoint
    if share == 1:
        return (
            f"{chunks}, and passed its checksum."
            if has_all
            else f"{chunks}, and passed their checksums."
        )
    if share:
        return (
            f"{chunks}. Checksums cover {text.percent(share)}; the other values cannot be verified."
        )
    return f"{chunks}. The checkpoint has no checksums, so its values cannot be verified."


def _filesystem(run: JudgedRun) -> str:
    storage, machine = run.measured.storage, run.measured.machine
    layout = run.measured.filesystem.layout_in(machine.striping) if machine else ()
    striping = f" ({describe(layout)})" if layout else ""
    return f"{storage.type} at {run.asked.settings.checkpoint_folder}{striping}" if storage else ""


def _changes(statement: Statement | None) -> schema.Changes:
    return [cure.changes for cure in statement.cures] if statement else []


def _result(variant: JudgedVariant, run: JudgedRun, with_timelines: bool) -> schema.Result:
    measured, loss = variant.measured, variant.measured.training

    def read_rates(phase: JudgedPhase) -> schema.ReadRates:
        cold = phase.cold
        metadata = cold.metadata if cold else MetadataVerdict()
        return schema.ReadRates(
            **_rates(phase, run, with_timelines),
            cache=phase.cache,
            cache_reasons=[rule.reason for rule in cold.rules] if cold else [],
            evidence=words(cold.evidence if cold else None),
            metadata_cache=metadata.cache,
            metadata_evidence=metadata.reason,
            cure=words(phase.cold_cure),
            verified=phase.timings.is_whole if _can_verify(run) else None,
            checked=_what_was_checked(run) if phase.timings.is_whole else "",
            amplification=measured.amplification(phase.timings),
            reread_bytes=cold.reread_bytes if cold else 0,
        )

    return schema.Result(
        engine=measured.engine,
        name=measured.name,
        options=measured.options,
        is_ceiling=run.measured.can_be_ceiling(measured),
        is_for_training=not measured.is_ceiling,
        bytes_per_checkpoint=measured.write.bytes_per_checkpoint,
        padding_bytes=measured.padding_bytes,
        stored_bytes=measured.stored_bytes,
        write=schema.WriteRates(
            **_rates(variant.write, run, with_timelines),
            files=measured.files,
            layout=describe(measured.layout),
            targets=measured.targets,
            training_lost_seconds=loss.seconds if loss else [],
            training_lost_error_seconds=loss.error_seconds if loss else [],
            train_step_seconds=loss.step_seconds if loss else None,
            step_trace=loss.trace if loss else [],
        ),
        read=read_rates(variant.read),
        restore_in_loop=read_rates(variant.in_loop) if variant.in_loop else None,
        intervals=variant.intervals,
    )


def _rates(phase: JudgedPhase, run: JudgedRun, with_timeline: bool) -> dict[str, Any]:
    timings, nodes, cause = phase.timings, phase.nodes, phase.cause
    doubt = "" if nodes.slow else f"too noisy; needs {nodes.checkpoints_needed:,} checkpoints"
    slowness = schema.Slowness(nodes.slowest, nodes.ratio, nodes.cost_seconds, doubt)
    return {
        "gib_per_s": timings.headline,
        "seconds": timings.seconds,
        "rehearsal_seconds": timings.rehearsal_seconds,
        "bytes_over_time_gib_per_s": timings.bytes_over_time,
        "mean_of_rates_gib_per_s": timings.mean_of_rates,
        "median_gib_per_s": statistics.median(timings.rates) if timings.rates else None,
        "min_gib_per_s": min(timings.rates, default=None),
        "max_gib_per_s": max(timings.rates, default=None),
        "is_upper_bound": phase.is_upper_bound,
        "is_sound": run.holds(phase),
        "share_of_raw": phase.share_of_raw,
        "blocking_seconds": [step.blocking_seconds for step in timings.steps],
        "cpu_seconds_per_gib": timings.cpu_seconds_per_gib,
        "cores": timings.cores,
        "cpu_share": timings.cpu_share,
        "busy_share": timings.busy_share,
        "stages": timings.stages,
        "limited_by": cause.limit if cause else "unclear",
        "why": words(cause.evidence if cause else None),
        "changes": _changes(cause.evidence if cause else None),
        "o_direct": timings.o_direct,
        "node_seconds": nodes.means,
        "slow_nodes": nodes.slow,
        "slowness": slowness if nodes.slowest else None,
        "slow_targets": list(map(target_name, phase.targets.slow)),
        "stalls": [schema.Stall(*each) for each in phase.stalls] if phase.has_timeline else None,
        "timeline": timeline_of(timings.steps, phase.stalls) if with_timeline else msgspec.UNSET,
    }
