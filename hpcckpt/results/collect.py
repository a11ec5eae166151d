"""From records to judged runs. Every command comes through here, so all give one verdict."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpcckpt.masking import mask_commands
from hpcckpt.records.history import History
from hpcckpt.records.standing import Standings
from hpcckpt.results.judged import cold, final_read
from hpcckpt.results.judged.judge import judge
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.measured.asked import asked_by
from hpcckpt.results.measured.ior import ior_command
from hpcckpt.results.measured.mlperf.measure import measure_all
from hpcckpt.results.measured.overlap import find_overlaps
from hpcckpt.results.measured.records import measure


def collect(
    runs: Sequence[tuple[History, Standings]],
    look_beside: bool = False,
    mtbf: int = 0,
    has_no_jobs: bool = False,
) -> list[JudgedRun]:
    """With `look_beside`, other runs that lie next to these are checked for an overlap too."""
    overlaps = find_overlaps([history for history, _ in runs], look_beside)
    # Two runs whose --python differs only in a hidden value must not seem to be alike.
    pythons = mask_commands([history.run.plan.settings.python for history, _ in runs])
    judged = []
    for (history, standings), shared, python in zip(runs, overlaps, pythons, strict=True):
        measured = measure(history, standings, shared)
        plan, written = history.run.plan, measured.write.writes if measured.write else 0
        asked = replace(
            asked_by(plan, measured.node_memory_bytes, mtbf, python),
            description=plan.description(written),
            ior_command="" if plan.source else ior_command(plan, measured),
        )
        judged.append(judge(measured, asked, has_no_jobs))
    return judged


def collect_mlperf(folder: Path, require_cold: bool, assume_hpc: bool) -> list[JudgedRun]:
    return [judge(*each) for each in measure_all(folder, require_cold, assume_hpc)]


def read_is_final(history: History) -> bool:
    """For the read job, which needs no more of the judging than this."""
    measured, settings = measure(history, Standings.of(history)), history.run.plan.settings
    return final_read.read_is_final(measured, cold.judge_reads(measured), settings.require_cold)
