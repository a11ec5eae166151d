"""Finds the checkpoints that a run has kept, for --restore-from RUN."""

from pathlib import Path

from hpcckpt.errors import InputError
from hpcckpt.plan.plan import Source
from hpcckpt.plan.request import KeptRun, Request
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.study import is_study


def with_kept_run(request: Request) -> Request:
    """Adds the run that --restore-from names to the request. For a checkpoint it does nothing."""
    path = Path(request.settings.restore_from).expanduser()
    if is_study(path):
        raise InputError(f"--restore-from: {path} is a study. Name one of its runs.")
    if not (path / "plan.json").exists():
        return request
    run = RunDir.open(path)
    if run.plan.source:
        raise InputError(
            f"--restore-from: {path} wrote nothing. It read {run.plan.settings.restore_from}."
        )
    records, folder = RunRecords.of(run), run.checkpoints
    write, series = records.complete("write"), records.series
    if not (write and series):
        raise InputError(
            f"--restore-from: {path} has no complete write. Wait for it, or repeat it."
        )
    numbers = run.plan.kept_of(series.last)
    if request.chosen("checkpoints"):  # Then only the newest are read.
        numbers = numbers[-request.settings.checkpoints :]
    problem = folder.read_problem(series.name, numbers)
    if problem and not run.plan.site.mount:
        hint = "" if run.plan.settings.keep else " A run keeps them only with --keep."
        raise InputError(f"--restore-from: {problem}.{hint}")
    source = Source(
        path=str(folder.path),
        last=series.last,
        series=series.name,
        run_dir=str(run.path),
        run_id=run.plan.run_id,
        striping=write.record.striping,
    )
    return request._replace(kept_run=KeptRun(run.plan, source))
