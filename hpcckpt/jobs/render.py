"""Writes the folder of a run or a study. On bad input or a full disk it leaves nothing behind."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from hpcckpt.config.settings_file import SETTINGS_FILE
from hpcckpt.errors import InputError
from hpcckpt.jobs.jobs_file import JOBS_FILE
from hpcckpt.jobs.scripts import scripts
from hpcckpt.parsing.keys import located
from hpcckpt.plan.plan import SCRIPTS, Plan
from hpcckpt.plan.study import StudyPlan
from hpcckpt.records.rundir import SUBMIT_LOCK, RunDir
from hpcckpt.records.stored import encode
from hpcckpt.records.study import BY_HAND_SCRIPT, STUDY_FILE, Study
from hpcckpt.storage.durable import write_atomically


def render(plan: Plan) -> RunDir:
    """Writes a run directory: the plan, the settings and the job scripts."""
    run = RunDir.planned(plan)
    files = {name: script.encode() for name, script in scripts(run).items()}
    if plan.settings_toml is not UNSET:
        files[SETTINGS_FILE] = plan.settings_toml.encode()
    _check_is_new(run.path)
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        (run.path / "logs").mkdir()  # Fails for the second of two runs that chose this folder.
    except FileExistsError:
        raise InputError(f"another run has just taken {run.path}. Give a new --run-dir.") from None
    except OSError as error:
        raise InputError(f"cannot make {run.path}: {error.strerror}. Give a --run-dir.") from None
    try:
        inode = run.path.stat().st_ino
        run = run._replace(plan=replace(plan, run_dir_inode=inode, settings_toml=UNSET))
        for name, content in ({"plan.json": encode(run.plan)} | files).items():
            (run.path / name).write_bytes(content)
            if content.startswith(b"#!"):
                (run.path / name).chmod((run.path / name).stat().st_mode | 0o100)
    except OSError as error:
        discard(run)
        raise OSError(error.errno, error.strerror, str(run.path)) from None
    return run


def render_study(study: StudyPlan, plans: Sequence[Plan]) -> Study:
    """Writes a study's folder: its runs, study.json, and a script that queues them by hand."""
    folder = Path(study.folder)
    _check_is_new(folder)
    runs: list[RunDir] = []
    try:
        for member, plan in zip(study.runs, plans, strict=True):
            with located(member.name):
                runs.append(render(plan))
        head = ["#!/usr/bin/env bash", "# Starts the study's runs, one after another."]
        lines = runs[0].scheduler.lines_to_queue_study([run.quoted_scripts() for run in runs])
        write_atomically(folder / BY_HAND_SCRIPT, "\n".join([*head, *lines, ""]).encode())
        write_atomically(folder / STUDY_FILE, encode(study))
    except BaseException:
        for run in runs:
            discard(run)
        if runs:
            (folder / BY_HAND_SCRIPT).unlink(missing_ok=True)
            folder.rmdir()
        raise
    return Study.open(folder)


def discard(run: RunDir) -> None:
    """Undoes `render`, for a run of which nothing was queued. It deletes only its own files."""
    for name in ("plan.json", "record.sh", SETTINGS_FILE, JOBS_FILE, SUBMIT_LOCK):
        (run.path / name).unlink(missing_ok=True)
    for script in SCRIPTS:
        run.script(script).unlink(missing_ok=True)
    (run.path / "logs").rmdir()
    if not any(run.path.iterdir()):
        run.path.rmdir()


def _check_is_new(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(
            f"{folder} exists already. Give a new --run-dir; to go on with a rendered run, "
            "use hpcckpt submit RUN."
        )
