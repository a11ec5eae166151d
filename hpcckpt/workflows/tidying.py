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


def for_each_run(folder: Folder, act: Callable[[Snapshot, Say], None], say: Say) -> int:
    """Returns the exit code. One run of a study that fails does not stop the others.

    The last goes first, so that none starts when the one before it is cancelled.
    """
    codes, snapshots = [], poll_all(folder.runs, even_if_complete=True)
    if not folder.study:
        act(snapshots[0], say)
        return 0
    for name, seen in reversed(list(zip(folder.names, snapshots, strict=True))):
        lines: list[str] = []
        try:
            act(seen, lines.append)
        except Failure as error:
            lines.append(str(error))
            codes.append(error.exit_code)
        say("\n".join(f"{name}: {line}" for line in lines))
    for problem in folder.lost:
        say(problem)
    return max(codes, default=1 if folder.lost else 0)


def clean_after_read(run: RunDir) -> str:
    from hpcckpt.results.collect import read_is_final

    check_owns_checkpoints(run)
    with exclusively(run.launch_lock) as free:
        if free and read_is_final(RunRecords.of(run)):
            return remove_checkpoints(run)
    return f"The checkpoints stay in {run.checkpoints.path}, so that the read can be repeated."
