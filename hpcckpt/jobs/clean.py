"""Removes a run's checkpoints, when asked to or after a good read."""

import os
import shlex

from hpcckpt import text
from hpcckpt.errors import Failure, InputError
from hpcckpt.jobs.submit import Say
from hpcckpt.jobs.survey import survey
from hpcckpt.records.rundir import RunDir
from hpcckpt.storage.locks import exclusively


def clean(run: RunDir, say: Say) -> None:
    check_owns_checkpoints(run)
    with exclusively(run.launch_lock) as free:
        live = [f"the {s.phase} job is {s.progress}" for s in survey(run).standings if s.live]
        if live or not free:
            raise Failure(
                f"nothing was removed, since {' and '.join(live) or 'ranks are at work'}. "
                f"Wait, or first: hpcckpt cancel {shlex.quote(str(run.path))}"
            )
        say(remove_checkpoints(run))


def check_owns_checkpoints(run: RunDir) -> None:
    if not run.owns_checkpoints:
        raise InputError(
            f"nothing was removed: {run.path} may be a copy of the run that was rendered in "
            f"{run.plan.settings.run_dir}. Clean the original, wherever it is now. If this is all "
            f"that is left of it, move it back there, or delete {run.checkpoints.path} yourself."
        )


def remove_checkpoints(run: RunDir) -> str:
    """Says what it did. The caller holds the run's launch lock."""
    folder = run.checkpoints
    if not os.path.lexists(folder.path):
        mounted = " It is mounted only in jobs; mount it here first." if run.plan.site.mount else ""
        return f"There is no {folder.path}.{mounted}"
    if left := [str(path.relative_to(folder.path)) for path in folder.remove_all()]:
        return (
            f"Removed the run's checkpoints from {folder.path}. The folder stays, since the run "
            f"did not write {text.some(left)}."
        )
    return f"Removed {folder.path}"
