"""From records to judged runs. Every command comes through here, so all give one verdict."""

from collections.abc import Sequence
from pathlib import Path

from hpcckpt.masking import mask_commands
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.status import RunStatus
from hpcckpt.results.judged import cold
from hpcckpt.results.judged.judge import judge
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.measured.asked import asked_by
from hpcckpt.results.measured.mlperf.measure import measure_all
from hpcckpt.results.measured.overlap import find_overlaps
from hpcckpt.results.measured.records import measure


def collect(
    runs: Sequence[tuple[RunRecords, RunStatus]],
    look_beside: bool = False,
    mtbf: int = 0,
    has_no_jobs: bool = False,
) -> list[JudgedRun]:
    """With `look_beside`, other runs that lie next to these are checked for an overlap too."""
    overlaps = find_overlaps([records for records, _ in runs], look_beside)
    # Two runs whose --python differs only in a hidden value must not seem to be alike.
    pythons = mask_commands([records.run.plan.settings.python for records, _ in runs])
    judged = []
    for (records, status), shared, python in zip(runs, overlaps, pythons, strict=True):
        measured = measure(records, status, shared)
        asked = asked_by(records.run.plan, measured, mtbf, python)
        judged.append(judge(measured, asked, has_no_jobs))
    return judged


def collect_mlperf(folder: Path, require_cold: bool, assume_hpc: bool) -> list[JudgedRun]:
    return [judge(*each) for each in measure_all(folder, require_cold, assume_hpc)]


def read_is_final(records: RunRecords) -> bool:
    """Whether the read job may delete the checkpoints. It needs no more judging than this."""
    measured, settings = measure(records, RunStatus.of(records)), records.run.plan.settings
    return cold.read_is_final(measured, cold.judge_reads(measured), settings.require_cold)
