"""The JSON that the commands print. docs/formats.md explains the fields.

Programs read them, so none is ever renamed or taken out. The structs that appear here whole, such
as `Finding`, `Tuning` and `Curve`, are part of that promise.
"""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from hpcckpt.plan.plan import FORMAT
from hpcckpt.results.compared.comparison import Comparison
from hpcckpt.results.compared.history import History
from hpcckpt.results.compared.study import JudgedStudy
from hpcckpt.results.judged import notes
from hpcckpt.results.judged.cold_rules import MetadataVerdict
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, JudgedVariant, headline
from hpcckpt.results.judged.targets import targets_of
from hpcckpt.results.judged.verdict import Verdict
from hpcckpt.storage.filesystems.striping import describe, target_name

Fields = dict[str, Any]


def as_json(fields: Fields) -> str:
    # Not msgspec's encoder, which refuses a path that is not UTF-8.
    return json.dumps(msgspec.to_builtins(fields), indent=2, ensure_ascii=False) + "\n"


def of_run(run: JudgedRun) -> Fields:
    measured, asked = run.measured, run.asked
    return {
        **_verdict(run.verdict, [run]),
        "format": FORMAT,
        "hpc": measured.hpc,
        "gap_seconds": measured.gap_seconds,
        "total_seconds": measured.total_seconds,
        **_figures(run, with_timelines=True),
        "tuning": run.tuning,
        "notes": notes.all_notes(run),
        "caveats": notes.caveats(run),
        "run_id": measured.run_id,
        **_identity(run),
        "filesystem": run.location,
        "machine": measured.machine,
        "command": asked.command,
        "repeat_command": measured.repeat_command,
        "ior_command": asked.ior_command,
        "log_tail": measured.log_tail,
        "next_command": measured.next_command,
        "launches": measured.launches,
        "settings": asked.shared_settings,
        "versions": measured.versions,
    }


def of_validation(runs: Sequence[JudgedRun], folder: str) -> Fields:
    """With several runs it has the same fields, which then speak for all of them, and `runs`."""
    reports = list(map(of_run, runs))
    if len(reports) == 1:
        return reports[0] | {"run_dir": folder}

    def longest(field: str) -> float | None:
        return max((each[field] for each in reports if each[field] is not None), default=None)

    return {
        **reports[0],
        **_verdict(Verdict.on_all([(run.measured.run_id, run.verdict) for run in runs]), runs),
        "hpc": any(run.measured.hpc for run in runs),
        "gap_seconds": longest("gap_seconds"),
        "total_seconds": longest("total_seconds"),
        "results": [one | {"name": each["run_id"]} for each in reports for one in each["results"]],
        "notes": list(dict.fromkeys(note for each in reports for note in each["notes"])),
        "caveats": [],
        "run_id": "",
        "run_dir": folder,
        "start_time": None,
        "workload": f"{len(runs)} runs of MLPerf Storage",
        "launches": [launch for run in runs for launch in run.measured.launches],
        "versions": {},
        "runs": reports,
    }


def of_study(study: JudgedStudy, folder: str) -> Fields:
    runs = [
        {
            "run_dir": run.run_dir,
            "varied": member.varied,
            "outcome": run.verdict.outcome,
            "valid": run.verdict.valid,
            "finished": run.verdict.finished,
            **_figures(run),
        }
        for member, run in study.members
    ]
    own = {"format": FORMAT, "run_dir": folder, "runs": runs, "scaling": study.scaling}
    return _verdict(study.verdict, study.runs) | own


def of_comparison(comparison: Comparison) -> Fields:
    return {
        "format": FORMAT,
        "runs": [run.run_dir for run in comparison.runs],
        "names": comparison.names,
        "is_paired": comparison.is_paired,
        "verdicts": [run.verdict.validity for run in comparison.runs],
        "rows": comparison.rows,
        "differences": comparison.differences,
        "scaling": comparison.scaling,
        "findings": comparison.findings,
        "notes": comparison.notes,
        "problems": comparison.problems,
        "doubts": comparison.doubts,
        "exit_code": comparison.exit_code,
    }


def of_history(history: History, folder: str) -> Fields:
    runs = [
        {
            **_verdict(run.verdict, [run]),
            **_identity(run),
            "workload_number": history.workload_numbers.get(run.run_dir),
            **_figures(run),
            "changes": history.changes.get(run.run_dir, {}),
            "regression": history.has_regressed(run),
        }
        for run in history.runs
    ]
    return {
        "format": FORMAT,
        "folder": folder,
        "runs": runs,
        "workloads": history.workloads,
        "unreadable": [each.problem for each in history.unreadable],
        "judgement": history.reasons,
        "exit_code": history.exit_code,
    }


def _verdict(verdict: Verdict, runs: Sequence[JudgedRun]) -> Fields:
    """files.py knows a report of hpcckpt's by the first two of these fields."""
    return {
        "valid": verdict.valid,
        "finished": verdict.finished,
        "outcome": verdict.outcome,
        "findings": verdict.findings,
        "verdict": verdict.validity,
        "headline": headline(verdict, runs),
        "uses_hpc_exemption": verdict.uses_hpc_exemption,
        "is_sound": verdict.is_sound,
        "exit_code": verdict.exit_code,
    }


def _identity(run: JudgedRun) -> Fields:
    return {
        "run_dir": run.run_dir,
        "label": run.asked.settings.label,
        "start_time": run.measured.start_time,
        "reread_time": run.measured.reread_time,
        "workload": run.asked.description,
    }


def _figures(run: JudgedRun, with_timelines: bool = False) -> Fields:
    fields = ("setting", "variant", "limit", "measured", "unit", "is_met")
    return {
        "results": [_result(variant, run, with_timelines) for variant in run.variants],
        "targets": [{name: getattr(each, name) for name in fields} for each in targets_of(run)],
    }


def _result(variant: JudgedVariant, run: JudgedRun, with_timelines: bool) -> Fields:
    measured, loss = variant.measured, variant.measured.training

    def restores(phase: JudgedPhase) -> Fields:
        metadata = phase.cold.metadata if phase.cold else MetadataVerdict()
        return {
            **_rates(phase, run, with_timelines),
            "cache": phase.cache,
            "evidence": phase.cold.evidence if phase.cold else "",
            "metadata_cache": metadata.cache,
            "metadata_evidence": metadata.reason,
            "cure": str(phase.cold_cure),
            "verified": run.verified(phase),
            "checked": run.what_was_checked(phase),
            "amplification": measured.amplification(phase.timings),
            "reread_bytes": phase.cold.reread_bytes if phase.cold else 0,
        }

    return {
        "engine": measured.engine,
        "name": measured.name,
        "options": measured.options,
        "is_ceiling": run.measured.can_be_ceiling(measured),
        "bytes_per_checkpoint": measured.write.bytes_per_checkpoint,
        "padding_bytes": measured.padding_bytes,
        "stored_bytes": measured.stored_bytes,
        "write": {
            **_rates(variant.write, run, with_timelines),
            "files": measured.files,
            "layout": describe(measured.layout),
            "targets": measured.targets,
            "training_lost_seconds": loss.seconds if loss else [],
            "training_lost_error_seconds": loss.error_seconds if loss else [],
            "train_step_seconds": loss.step_seconds if loss else None,
            "step_trace": loss.trace if loss else [],
        },
        "read": restores(variant.read),
        "restore_in_loop": restores(variant.in_loop) if variant.in_loop else None,
        "intervals": variant.intervals,
    }


def _rates(phase: JudgedPhase, run: JudgedRun, with_timeline: bool) -> Fields:
    timings, nodes, cause = phase.timings, phase.nodes, phase.cause
    doubt = "" if nodes.slow else f"too noisy; needs {nodes.checkpoints_needed:,} checkpoints"
    slowness = [nodes.slowest, nodes.ratio, nodes.cost_seconds, doubt]
    fields: Fields = {
        "gib_per_s": timings.gib_per_s,
        "seconds": timings.seconds,
        "rehearsal_seconds": timings.rehearsal_seconds,
        "bytes_over_time_gib_per_s": timings.bytes_over_time,
        "mean_of_rates_gib_per_s": timings.mean_of_rates,
        "median_gib_per_s": timings.median_rate,
        "min_gib_per_s": min(timings.rates, default=None),
        "max_gib_per_s": max(timings.rates, default=None),
        "is_upper_bound": phase.is_upper_bound,
        "is_sound": run.is_sound(phase),
        "share_of_raw": phase.share_of_raw,
        "blocking_seconds": [step.blocking_seconds for step in timings.steps],
        "cpu_seconds_per_gib": timings.cpu_seconds_per_gib,
        "cores": timings.cores,
        "cpu_share": timings.cpu_share,
        "busy_share": timings.busy_share,
        "stages": timings.stages,
        "limited_by": cause.limit if cause else "unclear",
        "why": str(cause.why) if cause else "",
        "changes": cause.why.changes if cause else [],
        "o_direct": timings.o_direct,
        "node_seconds": nodes.means,
        "slow_nodes": nodes.slow,
        "slowness": slowness if nodes.slowest else None,
        "slow_targets": list(map(target_name, phase.targets.slow)),
        "stalls": phase.waits.stalls if phase.waits.are_known else None,
    }
    if with_timeline:
        has_progress = all(step.progress for step in timings.steps)
        fields["timeline"] = phase.timeline if has_progress else None
    return fields
