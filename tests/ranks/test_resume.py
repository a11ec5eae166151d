"""An elastic write resumes where it stood, and forgives no checkpoint that it cannot read."""

import pytest

from tests.support import collected, hpcckpt, launch, python_with, records, severities

pytestmark = pytest.mark.starts_jobs

ELASTIC = "--elastic --keep-last 1 --hpc --run-dir run"
LOOP = f"run --engine raw --size 4MiB --checkpoints 4 {ELASTIC}"


def after_commit(number, action):
    """An interpreter whose rank 0 does `action` once, when that checkpoint's save is on record."""
    return python_with(f"""
import pathlib, shutil, signal, time
from hpcckpt.records import journal
real_append = journal.append
def append(path, step):
    real_append(path, step)
    found = list(pathlib.Path("checkpoints").glob("*/*/*/step-{number}"))
    if found and not os.path.exists("mended"):
        pathlib.Path("mended").touch()
        [checkpoint] = found
        {action}
journal.append = append
""")


@pytest.mark.parametrize(
    "damage", ["os.truncate(checkpoint / 'rank-1.bin', 4096)", "shutil.rmtree(checkpoint)"]
)
def test_a_checkpoint_that_cannot_be_read_back_is_never_forgiven(damage, tmp_path):
    outcome = hpcckpt(f"{LOOP} --restore-in-loop --json --python", after_commit(2, damage))
    assert severities(outcome.expect(1).json)["unreadable_checkpoint"] == "error"
    loop = outcome.json["results"][0]["restore_in_loop"]
    assert (loop["verified"], loop["gib_per_s"]) == (False, None)

    if "truncate" in damage:  # From here on, the two go the same way.
        for phase in ("write", "read"):
            launch(tmp_path / "run", phase).expect(0)
        assert severities(collected("run"))["unreadable_checkpoint"] == "error"


def test_a_restore_that_a_killed_rank_missed_is_made_up():
    python = after_commit(2, "os.kill(os.getpid(), signal.SIGKILL)")
    report = hpcckpt(f"{LOOP} --restore-in-loop --json --python", python).expect(0).json
    first, second, _ = ([(s["kind"], s["checkpoint"]) for s in r["steps"]] for r in records("run"))
    assert (first[-1], second[0]) == (("save", 2), ("restore", 2))
    loop = report["results"][0]["restore_in_loop"]
    assert (len(loop["seconds"]), loop["verified"]) == (4, True)


def test_a_write_that_keeps_one_checkpoint_resumes_after_sigterm():
    python = after_commit(15, "os.kill(os.getpid(), signal.SIGTERM)")
    hpcckpt(f"{LOOP} --size 64KiB --checkpoints 30 --python", python).expect(0)
    first, second, _ = ([step["checkpoint"] for step in r["steps"]] for r in records("run"))
    assert first + second == list(range(1, 31)) and len(first) >= 15


def test_a_relaunch_finishes_the_round_and_gets_only_what_is_left_of_the_budget():
    # The first launch is killed in round 2, when the budget has no room for a third pause.
    python = after_commit(2, "os.kill(os.getpid(), signal.SIGKILL)")
    line = "run --engine raw,hdf5 --size 64KiB --time-budget 4.5s --per-step-interval 1.5s"
    report = hpcckpt(f"{line} {ELASTIC} --ranks-per-node 1 --json --python", python).expect(0).json
    steps = [[(s["checkpoint"], s["variant"]) for s in r["steps"]] for r in records("run")]
    assert steps == [[(1, 0), (1, 1), (2, 1)], [(2, 0)], [(2, 1), (2, 0)]]
    assert [(each["writes"], each["reads"]) for each in report["launches"][1:]] == [(2, 0), (0, 1)]
