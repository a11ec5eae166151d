"""cancel and clean, and the removal of the checkpoints after a good read."""

from collections.abc import Callable

from hpcckpt.errors import Failure
from hpcckpt.jobs import Say
from hpcckpt.jobs.clean import check_owns_checkpoints, remove_checkpoints
from hpcckpt.jobs.poll import Snapshot, poll_all
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.storage.locks import exclusively
from hpcckpt.workflows.folders import Folder
from hpcckpt.workflows.printing import echo


def for_each_run(folder: Folder, act: Callable[[Snapshot, Say], None]) -> int:
    """Cancels or cleans each run, and returns the exit code. A study goes on after an error."""
    snapshots = poll_all(folder.runs, even_if_complete=True)
    if not folder.study:
        act(snapshots[0], echo)
        return 0
    codes = []
    # The last run goes first, so that none starts when the one before it is cancelled.
    for name, snapshot in reversed(list(zip(folder.names, snapshots, strict=True))):
        lines: list[str] = []
        try:
            act(snapshot, lines.append)
        except Failure as error:
            lines.append(str(error))
            codes.append(error.exit_code)
        echo("\n".join(f"{name}: {line}" for line in lines))
    for problem in folder.lost:
        echo(problem)
    return max(codes, default=1 if folder.lost else 0)


def clean_after_read(run: RunDir) -> None:
    from hpcckpt.results.collect import read_is_final  # It is slow to import.

    check_owns_checkpoints(run)
    with exclusively(run.launch_lock) as is_free:
        if is_free and read_is_final(RunRecords.of(run)):
            echo(remove_checkpoints(run))
        else:
            echo(
                f"The checkpoints stay in {run.checkpoints.path}, so that the read can be repeated."
            )
