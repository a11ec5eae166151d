"""Every command gives one account of a run, whatever has happened to it."""

import json
import shutil
import threading
from pathlib import Path

import pytest

from hpcckpt.records.launch import Ending
from hpcckpt.records.metadata import Checkpoint
from hpcckpt.records.rundir import RunDir
from tests.support import (
    ONE_RANK,
    ROOT,
    checkpoint_folder,
    collected,
    executable,
    hpcckpt,
    in_second_step,
    launch,
    on_call,
    python_with,
    records,
    rendered,
    severities,
    start,
    steps_done,
    until,
)
from tests.synthetic import make_run


def exit_codes(run):
    return [hpcckpt(command, run).code for command in ("status", "submit", "collect")]


@pytest.mark.starts_jobs
def test_a_launch_that_is_refused_before_it_begins_leaves_a_good_run_good():
    run = rendered(f"{ONE_RANK} --keep")
    hpcckpt("submit --skip-checks", run).expect(0)
    (checkpoint_folder(run) / "hpcckpt-run-id").write_text("another run")
    for phase in ("write", "read"):
        launch(run, phase).expect(1)
        assert exit_codes(run) == [0, 0, 0]
    assert severities(collected(run)) == {"failed_phase": "warning"}
    assert len(records(run)) == 4


@pytest.mark.starts_jobs
def test_a_write_that_begins_and_fails_supersedes_a_good_run():
    run = rendered(
        f"{ONE_RANK} --hpc --python", in_second_step("write", "raise OSError(5, 'EIO')", rank=0)
    )
    (run / "mended").touch()
    hpcckpt("submit --skip-checks", run).expect(0)
    (run / "mended").unlink()
    launch(run, "write").expect(1)
    hpcckpt("status", run).expect(1, "EIO")
    assert hpcckpt("collect --json", run).expect(1).json["results"][0]["read"]["gib_per_s"] is None


def test_a_warm_read_is_invalid_to_every_command():
    run = make_run("run", filesystem="tmpfs")
    for command in ("status", "submit", "submit --wait", "collect"):
        outcome = hpcckpt(command, run).expect(1, "INVALID", "the read was warm")
        assert "Nothing is missing" not in outcome.text


def test_a_damaged_record_is_invalid_to_every_command():
    run = make_run("run")
    next(run.glob("invocations/002-read/nodes/*")).write_text("{}")
    assert exit_codes(run) == [1, 1, 1]


def test_a_launch_whose_first_record_is_not_yet_whole_is_no_damage():
    run = make_run("run")
    (run / "invocations/003-read").mkdir()
    (run / "invocations/003-read/.draft").touch()
    assert exit_codes(run) == [0, 0, 0]
    shutil.rmtree(run / "invocations/002-read")
    hpcckpt("status", run).expect(3)
    (run / "invocations/001-write/metadata.json").unlink()
    assert severities(hpcckpt("collect --json", run).expect(1).json)["damaged_record"] == "error"


@pytest.mark.starts_jobs
def test_a_cancelled_run_says_so_and_what_is_left_on_disk():
    run = rendered(f"{ONE_RANK} --python", in_second_step("write", "time.sleep(600)", rank=0))
    script = start("bash", run / "write.sh")
    until(lambda: steps_done(run, 0) and list(checkpoint_folder(run).glob("*/*/step-2*")))
    hpcckpt("cancel", run).expect(0)
    script.wait(60)
    outcome = hpcckpt("status", run).expect(1, "cancelled", "Left on disk: 2 checkpoints")
    assert "failed" not in outcome.text and str(checkpoint_folder(run)) in outcome.text
    hpcckpt("collect", run).expect(1, "001-write was cancelled")


@pytest.mark.parametrize(
    ("printed", "recorded"),
    [
        (r"\033[1;31mno such image\033[0m", "no such image"),
        (r"bad \xff byte,\a bell\tand \"\\é", 'bad  byte,  bell and "\\é'),
    ],
)
@pytest.mark.starts_jobs
def test_whatever_a_broken_interpreter_prints_is_recorded(printed, recorded):
    run = rendered(f"{ONE_RANK} --python", executable("broken", f"printf '{printed}'; exit 1"))
    assert start("bash", run / "write.sh").wait(60) == 1
    [record] = records(run)
    assert record["status"] == "failed" and record["error"].endswith(f"failed: {recorded}")
    assert hpcckpt("status --json", run).expect(1).json["jobs"][0]["state"] == "failed"


@pytest.mark.starts_jobs
def test_the_read_waits_for_a_last_record_that_shows_late():
    run = rendered(ONE_RANK)
    launch(run, "write").expect(0)
    path = run / "invocations/001-write/metadata.json"
    shutil.copy(path, "final")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "running"}))
    hpcckpt("status", run).expect(3)  # It must not close a record that it sees late.
    assert records(run)[0]["status"] == "running"
    late = threading.Timer(2, Path("final").absolute().replace, [path])
    late.start()
    launch(run, "read").expect(0, "verified")
    late.join()


@pytest.mark.starts_jobs
def test_a_mount_that_hangs_at_start_up_ends_the_job_and_is_named():
    hang = """
import pathlib, time
real = pathlib.Path.read_bytes
def read_bytes(path):
    if path.name == "hpcckpt-run-id":
        time.sleep(3600)
    return real(path)
pathlib.Path.read_bytes = read_bytes
import hpcckpt.ranks.folder_checks as checks
checks.NEW_FOLDER_LAG /= 10
"""
    run = rendered(f"{ONE_RANK} --timeout 1 --python", python_with(hang))
    launch(run, "write").expect(1, "rank 0 on", "checking the checkpoint folder", "not done after")


def local_site_with(line):
    Path("site.toml").write_text(f'extends = "local"\nsetup = ["{line}"]')
    return f"{ONE_RANK} --site site.toml"


@pytest.mark.starts_jobs
def test_a_set_up_line_that_exits_is_a_failure():
    launch(rendered(local_site_with("exit 0")), "write").expect(1, "set-up line failed: exit 0")


@pytest.mark.starts_jobs
def test_status_leaves_a_job_alone_that_has_changed_its_folder():
    Path("elsewhere").mkdir()
    python = in_second_step("write", "time.sleep(600)", rank=0)
    run = rendered(f"{local_site_with(f'cd {Path.cwd()}/elsewhere')} --python", python)
    script = start("bash", run / "write.sh")
    until(lambda: steps_done(run, 0))
    hpcckpt("status", run).expect(3, "running")
    hpcckpt("cancel", run).expect(0, "Cancelled")
    assert script.wait(60) == 1


@pytest.mark.starts_jobs
def test_a_hang_in_a_library_that_holds_the_gil_ends_the_job():
    hang = "import ctypes; ctypes.PyDLL(None).sleep(3600)"
    sooner = "import hpcckpt.ranks.watchdog as watchdog; watchdog._LAST_RESORT /= 3"
    python = python_with(sooner + on_call(2, "write", hang, rank=0))
    run = rendered(f"{ONE_RANK} --timeout 2 --python", python)
    launch(run, "write").expect(1, "a rank hung inside a library", "in faulty")


@pytest.mark.parametrize("phase", ["write", "read"])
@pytest.mark.starts_jobs
def test_without_hpc_the_advice_after_a_failure_ends_in_a_valid_run(phase):
    python = in_second_step(phase, "os.kill(os.getpid(), signal.SIGKILL)", rank=0)
    report = (
        hpcckpt(f"run {ONE_RANK} --run-dir run --skip-checks --json --python", python)
        .expect(1)
        .json
    )
    Path("run/mended").touch()
    hpcckpt(report["next_command"].removeprefix("hpcckpt ")).expect(0, "PASS")
    assert severities(collected("run")) == {"failed_phase": "warning"}


def test_a_real_checkpoint_that_cannot_be_read_is_not_simply_submitted_again():
    shutil.copytree(next(ROOT.glob("tests/format-1/checkpoints/*/*/0-orbax/step-1")), "step-1")
    run = RunDir.open(rendered("--restore-from step-1"))
    run.new_launch("read").close(Ending("failed", "it fails its checksum", Checkpoint(0, 1)))
    for command in ("status", "collect"):
        outcome = hpcckpt(command, "run").expect(1, "give --restore-from an earlier one")
        assert "Next:" not in outcome.text
