"""Faults in real jobs: a loud and bounded end, no valid verdict, and a rerun that works."""

import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import (
    QUICK,
    SMALL,
    checkpoint_folder,
    collected,
    each_engine,
    files_below,
    flip_a_bit,
    hpcckpt,
    in_second_step,
    launch,
    message_of,
    on_call,
    processes_of,
    python_with,
    ranks_of,
    records,
    rendered,
    severities,
    shell,
    start,
    steps_done,
    truncate,
    until,
    with_own_mounts,
)

pytestmark = pytest.mark.starts_jobs


def assert_failed(run, *words):
    until(lambda: not processes_of(run))
    hpcckpt("collect", run).expect(1, "INVALID", *words)


def assert_failed_then_reruns(run, *words):
    assert_failed(run, *words)
    before = records(run)
    (run / "mended").touch()
    report = hpcckpt("submit --json", run).expect(0).json
    assert severities(report)["failed_phase"] == "warning"
    assert records(run)[: len(before)] == before


@each_engine
def test_a_failed_save_on_one_rank_is_loud_and_blocks_the_read(engine):
    limit = "import resource; RANK == 1 and resource.setrlimit(resource.RLIMIT_FSIZE, (10**5,) * 2)"
    # MPI needs larger files than that to start.
    python = python_with(f"from mpi4py import MPI\n{limit}")
    line = f"run {SMALL} --engine {engine} --run-dir run --json --python"
    report = hpcckpt(line, python).expect(1).json
    [write] = records("run")
    assert write["status"] == "failed"
    assert "File too large" in write["error"] and "rank 1" in write["error"]
    assert "RuntimeError" not in write["error"]  # That of then closing the file.
    assert "Traceback" in Path("run/logs/001-write.log").read_text()
    assert report["results"][0]["write"]["gib_per_s"] is None
    committed = "step-1/.metadata" if engine == "torch-dcp" else "step-1"  # DCP renames no folder.
    assert not list(checkpoint_folder("run").glob(f"*/*/{committed}"))
    assert not processes_of(Path("run").absolute())


@pytest.mark.parametrize(
    ("phase", "action", "cause"),
    [
        ("write", "os.kill(os.getpid(), signal.SIGKILL)", "was killed"),
        ("write", "os.kill(os.getpid(), signal.SIGSTOP)", "not done after 4 s"),
        ("read", "os.kill(os.getpid(), signal.SIGKILL)", "was killed"),
        ("read", "os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", "received SIGTERM"),
        ("read", "raise OSError(5, 'Input/output error')", "Input/output error"),
    ],
    ids=["write killed", "write stopped", "read killed", "read terminated", "read error"],
)
def test_one_rank_ends_the_job_and_the_timings_so_far_stay(phase, action, cause):
    run = rendered(f"{QUICK} --hpc --timeout 4 --python", in_second_step(phase, action))
    hpcckpt("submit", run).expect(1)
    record = records(run)[-1]
    assert (record["phase"], record["status"], len(record["steps"])) == (phase, "failed", 1)
    if phase == "write":
        assert not list(checkpoint_folder(run).glob("*/*/step-2"))
    assert_failed_then_reruns(run, cause, f"{phase} phase")


@pytest.mark.parametrize(
    ("phase", "victim", "number"),
    [
        ("write", "hpcckpt", signal.SIGINT),
        ("read", "hpcckpt", signal.SIGTERM),
        ("write", "hpcckpt", signal.SIGKILL),
        ("read", "script", signal.SIGKILL),
        ("write", "launcher", signal.SIGKILL),
    ],
)
def test_killing_a_parent_leaves_no_process(phase, victim, number):
    hang = "pathlib.Path('hangs').touch(); time.sleep(600)"
    run = rendered(f"{QUICK} --hpc --python", in_second_step(phase, hang))
    command = start("hpcckpt", "submit", run)
    until((run / "hangs").exists)
    script = psutil.Process(int(records(run)[-1]["job_id"].partition("@")[0]))
    [launcher] = [child for child in script.children() if child.name().startswith("mpiexec")]
    {"hpcckpt": command, "script": script, "launcher": launcher}[victim].send_signal(number)
    assert command.wait(120) != 0
    assert_failed_then_reruns(run)


def test_a_script_that_is_killed_by_hand_takes_its_ranks_along():
    run = rendered(f"{QUICK} --hpc --python", in_second_step("write", "time.sleep(600)"))
    script = start("bash", run / "write.sh")
    until(lambda: steps_done(run, 0))
    script.kill()
    script.wait()
    assert_failed(run)


def test_sigterm_is_not_swallowed_by_jax():
    run = rendered(f"{SMALL} --weights-only --per-step-interval 10m --walltime 1h")
    script = start("bash", run / "write.sh")
    until(lambda: steps_done(run, 0))
    hpcckpt("clean", run).expect(1, "nothing was removed")
    hpcckpt("status", run).expect(3, "running", "1 step done")
    hpcckpt("collect", run).expect(3, "still running")
    ranks_of(run)[1].terminate()
    assert script.wait(120) == 1
    assert "received SIGTERM" in records(run)[0]["error"]


def test_the_same_script_twice_spoils_nothing():
    wait = "[time.sleep(0.1) for _ in iter(lambda: os.path.exists('go'), True)]"
    run = rendered(f"{QUICK} --hpc --python", in_second_step("write", wait))
    first = start("bash", run / "write.sh")
    until(lambda: steps_done(run, 0))
    launch(run, "write").expect(1, "another launch of this run is at work")
    hpcckpt("submit", run).expect(3, "still running")
    (run / "go").touch()
    assert first.wait(120) == 0
    launch(run, "read").expect(0)
    assert collected(run)["valid"]


def test_cancel_ends_a_local_run():
    run = rendered(f"{QUICK} --hpc --python", in_second_step("write", "time.sleep(600)"))
    command = start("hpcckpt", "submit", run)
    until(lambda: steps_done(run, 0))
    hpcckpt("cancel", run).expect(0, "Cancelled")
    assert command.wait(120) == 1
    assert_failed(run, "SIGTERM")


def test_two_runs_share_a_checkpoint_folder():
    line = f"hpcckpt run {QUICK} --checkpoint-folder shared --keep --run-dir".split()
    commands = [start(*line, name) for name in ("one", "two")]
    assert [command.wait(120) for command in commands] == [0, 0]
    hpcckpt("clean one").expect(0)
    assert os.listdir("shared") == [checkpoint_folder("two").name]


def test_the_wrong_world_size_is_an_error():
    run = rendered(QUICK)
    outcome = shell("mpiexec", "-n", 1, sys.executable, "-m", "hpcckpt.ranks", run, "write")
    outcome.expect(1, "MPI's world has 1 rank, and the plan has 2")


def test_a_failed_import_names_itself():
    run = rendered(f"{SMALL} --engine hdf5 --python", python_with("sys.modules['h5py'] = None"))
    launch(run, "write").expect(1)
    hpcckpt("status", run).expect(1, "h5py", "logs/001-write.log")
    assert (run / "logs/001-write.log").read_text().count("Traceback") == 1  # Both ranks failed.


def test_gpus_never_fall_back_to_the_cpu():
    python = python_with("""
import jax
real = jax.local_devices
def local_devices():
    print(os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"], file=open("limit", "w"))
    return real()
jax.local_devices = local_devices
""")
    run = rendered(f"{SMALL} --platform gpu --ranks-per-node 1 --python", python)
    outcome = launch(run, "write", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    outcome.expect(1, "--platform gpu, but JAX has no cuda device")
    assert int((run / "limit").read_text()) > 64  # It was raised before the backend started.


def test_a_folder_without_locks_is_refused_before_timing():
    code = "import fcntl\ndef no(*_): raise OSError(38, 'Function not implemented')\n"
    run = rendered(f"{SMALL} --python", python_with(code + "fcntl.fcntl = fcntl.flock = no"))
    launch(run, "write").expect(1, f"file locking fails in {checkpoint_folder(run)}")
    assert not records(run)[0]["steps"]


def test_a_missing_checkpoint_or_a_failed_listing_fails_before_timing():
    code = """
import pathlib
real = pathlib.Path.iterdir
def iterdir(path):
    if str(path).endswith("0-raw") and os.path.exists("broken"):
        raise OSError(5, "Input/output error", str(path))
    return real(path)
pathlib.Path.iterdir = iterdir
"""
    line = "--size 1MiB --engine raw --checkpoints 10 --ranks-per-node 1 --python"
    run = rendered(line, python_with(code))
    launch(run, "write").expect(0)
    (run / "broken").touch()
    launch(run, "read").expect(1, "Input/output error")
    (run / "broken").unlink()
    next(checkpoint_folder(run).glob("*/*/step-4")).rename(run / "elsewhere")
    launch(run, "read").expect(1, "only 9 of 10 checkpoints", "step-4")
    assert [record["steps"] for record in records(run)[1:]] == [[], []]


def test_a_damaged_checkpoint_gets_no_read_rate():
    run = rendered("--size 8MiB --checkpoints 1 --ranks-per-node 1 --hpc --engine raw")
    launch(run, "write").expect(0)
    path = max(files_below(checkpoint_folder(run)), key=lambda file: file.stat().st_size)
    original = path.read_bytes()
    for damage in (truncate, flip_a_bit):  # The first is an error, and the second wrong bytes.
        damage(path)
        launch(run, "read").expect(1)
        report = collected(run)
        read = report["results"][0]["read"]
        assert (report["valid"], read["verified"], read["gib_per_s"]) == (False, False, None)
        path.write_bytes(original)
    assert "checkpoint 1" in message_of(report, "wrong_bytes")


@pytest.mark.parametrize("full", ["checkpoints", "results"])
def test_a_disk_that_fills_up(full):
    Path("small").mkdir()
    run, folder = ("run", "small") if full == "checkpoints" else ("small/run", "scratch")
    fill = f"os.system('cat /dev/zero >{Path('small').absolute()}/filler')"
    python = python_with(on_call(2, "write", fill))
    script = f"""
mount -t tmpfs -o size=32m tmpfs small
hpcckpt run {QUICK} --hpc --run-dir {run} --checkpoint-folder {folder} --python {python}
echo "run: $?"; hpcckpt collect {run} >/dev/null; echo "collect: $?"
rm small/filler; touch {run}/mended; hpcckpt submit {run} --json >rerun.json
"""
    outcome = with_own_mounts("-c", script)
    assert "run: 1" in outcome.text and "No space left on device" in outcome.text
    assert "collect: 1" in outcome.text and "Traceback" not in outcome.text
    assert '"verified": true' in Path("rerun.json").read_text()


def test_elastic_resumes_after_the_last_committed_checkpoint():
    once = "pathlib.Path('mended').touch(); raise OSError(5, 'Input/output error')"
    line = "run --size 4MiB --engine raw --elastic --hpc --run-dir run --json --python"
    report = hpcckpt(line, in_second_step("write", once)).expect(0).json
    seen = [(r["status"], [step["checkpoint"] for step in r["steps"]]) for r in records("run")]
    assert seen == [("stopped", [1]), ("ok", [2, 3]), ("ok", [1, 2, 3])]
    assert len(report["results"][0]["write"]["seconds"]) == 3
    assert severities(report)["failed_phase"] == "warning"


def test_a_stopped_write_starts_afresh_when_its_checkpoints_are_gone():
    run = rendered(f"{QUICK} --elastic --hpc --python", in_second_step("write", "time.sleep(60)"))
    script = start("bash", run / "write.sh")
    until(lambda: steps_done(run, 0))
    hpcckpt("cancel", run).expect(0)
    script.wait(60)
    (run / "mended").touch()
    assert [(r["status"], len(r["steps"])) for r in records(run)] == [("stopped", 1)]
    hpcckpt("clean", run).expect(0, "Removed")
    hpcckpt("submit", run).expect(0)
    assert [step["checkpoint"] for step in records(run)[1]["steps"]] == [1, 2]


def test_no_read_is_submitted_for_checkpoints_that_are_gone():
    run = rendered(QUICK)
    launch(run, "write").expect(0)
    shutil.rmtree(checkpoint_folder(run) / "001-write")
    hpcckpt("submit", run).expect(2, "only 0 of 2 checkpoints", "write.sh")
    hpcckpt("clean", run).expect(0)
    hpcckpt("submit", run).expect(2, "the checkpoints are not in")
    assert len(records(run)) == 1


def test_a_rerun_that_is_refused_for_space_deletes_nothing():
    Path("small").mkdir()
    line = "--size 16MiB --checkpoints 2 --keep-last 1 --engine raw --ranks-per-node 1"
    rendered(f"{line} --checkpoint-folder small")
    script = """mount -t tmpfs -o size=44m tmpfs small
run/write.sh; run/write.sh; fallocate -l 20M small/filler
run/write.sh || run/read.sh"""
    with_own_mounts("-ec", script).expect(0, "has only", "verified")
    assert [record["status"] for record in records("run")] == ["ok", "ok", "failed", "ok"]


def test_elastic_gives_up_and_is_inactive_under_a_bare_launcher():
    python = python_with(on_call(2, "write", "raise OSError(5, 'Input/output error')"))
    run = rendered(f"{QUICK} --elastic --relaunches 2 --python", python)
    launch(run, "write").expect(1)
    assert [record["status"] for record in records(run)] == ["stopped", "stopped", "failed"]
    shell("mpiexec", "-n", 2, python, "-m", "hpcckpt.ranks", run, "write").expect(1, "Traceback")
    assert records(run)[3]["status"] == "failed"


def test_a_killed_job_leaves_no_shared_memory_for_a_later_one_to_trip_over():
    kill = "os.kill(os.getpid(), signal.SIGKILL)"
    run = rendered(f"{QUICK} --python", in_second_step("write", kill))
    submit = f"{sys.executable} -m hpcckpt submit {run}"
    listed = with_own_mounts("-c", f"mount -t tmpfs own /dev/shm; {submit} >&2; ls /dev/shm")
    assert "was killed" in records(run)[0]["error"]
    assert "mpich" not in listed.out
