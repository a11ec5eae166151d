"""One tidy CSV for any runs: a row for each timed checkpoint, which says by itself what ran.

Every file has the same columns, so files can be joined. docs/formats.md describes them.
"""

import csv
import io
from collections.abc import Iterator, Sequence

from hpcckpt.config.settings import ENGINE_KEYS, KEYS
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.measured.run import LaunchSummary
from hpcckpt.text import GIB

Cells = dict[str, object]
# Programs may read the first fifteen by their position.
_MEASURED = [
    "run_id",
    "valid",
    "engine",
    "variant",
    "phase",
    "index",
    "bytes",
    "seconds",
    "blocking_seconds",
    "gib_per_s",
    "cache",
    "training_lost_seconds",
    "start_time",
    "label",
    "nodes",
    "ranks",
    "checkpoint",
    "verdict",
    "verified",
    "limited_by",
    "overlapped",
    "run_dir",
    "study_dir",
    "first_host",
    "filesystem",
    "mount_source",
    "mount_point",
    "striping",
    "versions",
    "outcome",
]
# Where a setting has the name of a measured column, its own column has another.
_RENAMED = {"nodes": "write_nodes", "engine": "engines"}
_COLUMNS = list(dict.fromkeys(_MEASURED + [_RENAMED.get(name, name) for name in KEYS]))


def as_csv(runs: Sequence[JudgedRun]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for run in runs:
        for variant in run.variants:
            for name, phase in variant.named_phases.items():
                writer.writerows(row.values() for row in _rows(run, variant, name, phase))
    return out.getvalue()


def without_rows(runs: Sequence[JudgedRun]) -> list[str]:
    return [run.run_dir for run in runs if not any(v.phases for v in run.variants)]


def _rows(run: JudgedRun, variant: JudgedVariant, name: str, phase: JudgedPhase) -> Iterator[Cells]:
    timings, loss = phase.timings, variant.measured.training
    launch = run.measured.read if name == "read" else run.measured.write
    about = _of_run(run, variant, launch) | {
        "phase": name,
        "bytes": timings.bytes_per_checkpoint,
        "cache": phase.cache,
        "limited_by": phase.cause.limit if phase.cause else "",
    }
    about = {column: cell(about.get(column)) for column in _COLUMNS}
    for index, seconds in enumerate(timings.seconds):
        own: Cells = {
            "index": index + 1,
            "seconds": seconds,
            "gib_per_s": timings.bytes_per_checkpoint / GIB / seconds
            if timings.is_complete
            else None,
            "training_lost_seconds": loss.seconds[index] if loss and name == "write" else None,
        }
        if timings.timed:
            step, _, hosts = timings.timed[index]
            own |= {
                "checkpoint": step.checkpoint,
                "start_time": step.start_time.isoformat(),
                "blocking_seconds": step.blocking_seconds,
                "verified": cell(step.verified),
                "nodes": len(hosts),
                "ranks": sum(node.ranks for node in hosts),
                "first_host": cell(hosts[0].host) if hosts else None,
            }
        yield about | own


def _of_run(run: JudgedRun, variant: JudgedVariant, launch: LaunchSummary | None) -> Cells:
    """MLPerf's results have only the launch's time and size. Ours replace them with each step's."""
    measured, machine = run.measured, run.measured.machine
    settings = {k: v for k, v in run.asked.shared_settings.items() if k not in ENGINE_KEYS}
    versions = launch.versions if launch and launch.versions else measured.versions
    return {
        "model": run.asked.entry.model,
        **{_RENAMED.get(name, name): value for name, value in settings.items()},
        **variant.measured.options,
        "run_id": measured.run_id,
        "valid": run.verdict.valid,
        "verdict": run.verdict.validity,
        "outcome": run.verdict.outcome,
        "overlapped": not run.was_alone,
        "engine": variant.engine,
        "variant": variant.name,
        "start_time": launch.start_time.isoformat() if launch and launch.start_time else None,
        "nodes": launch and launch.nodes,
        "ranks": launch and launch.ranks,
        "run_dir": measured.run_dir,
        "study_dir": measured.study_dir,
        "filesystem": measured.storage and measured.storage.type,
        "mount_source": machine and machine.mount_source,
        "mount_point": machine and machine.mount_point,
        "striping": machine and machine.striping,
        "versions": [f"{name}={version}" for name, version in versions.items()],
    }


def cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        value = ",".join(value)
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(tuple("=+-@"))  # A spreadsheet would run it.
    # Python 3.11 leaves a carriage return unquoted, and it would end the row.
    return "'" * is_formula + value.replace("\r", "\\r")
