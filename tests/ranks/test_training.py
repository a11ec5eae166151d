"""The stand-in training loop, where the truth is known."""

import pytest

from hpcckpt.plan.request import gather
from tests.support import collected, hpcckpt, launch, python_with, records, rendered

# The loop and the driver are the real ones, under MPI. Time is a count that only work advances,
# so that the truth is exact however busy the machine is.
COUNTED_TIME = """
import sys, threading, time, types
from hpcckpt.engines.engine import Moved, PendingSave
from hpcckpt.engines.raw import run
from hpcckpt.ranks import clock, training

now, steps_left, committed = [0.0], [0], threading.Event()
def tick():
    now[0] += 1e-9
    return now[0]
clock.time = training.time = types.SimpleNamespace(perf_counter=tick, process_time=tick)

def work(units):
    now[0] += units * 0.0001 * (SLOWDOWN if steps_left[0] > 0 else 1)
    steps_left[0] -= 1
    if steps_left[0] == 0:
        committed.set()

real = run.Raw.begin_save
def begin_save(self, path, held):
    moved = real(self, path, held).wait()
    now[0] += STALL
    if not STEPS or path.name == "step-0":
        return PendingSave.finished(moved)
    committed.clear()
    steps_left[0] = STEPS
    return PendingSave(lambda: committed.wait() and moved, True)
run.Raw.begin_save, run.Raw.training_work = begin_save, property(lambda _: work)
"""


@pytest.mark.parametrize(
    ("stall", "steps", "slowdown", "lost"),
    [(0.2, 0, 1, 0.2), (0, 20, 1, 0), (0.05, 10, 1.5, 0.1)],
    ids=["synchronous", "does nothing", "stalls, then slows the steps"],
)
@pytest.mark.starts_jobs
def test_the_loss_is_the_stall_plus_the_slowdown(stall, steps, slowdown, lost):
    code = f"STALL, STEPS, SLOWDOWN = {stall}, {steps}, {slowdown}\n{COUNTED_TIME}"
    line = "--engine raw --size 1MiB --checkpoints 2 --train-step 10ms --python"
    launch(run := rendered(line, python_with(code)), "write").expect(0)
    write = collected(run)["results"][0]["write"]
    assert write["train_step_seconds"] == pytest.approx(0.01)
    assert write["training_lost_seconds"] == pytest.approx([lost] * 2, abs=1e-4)
    assert write["blocking_seconds"] == pytest.approx([stall] * 2, abs=1e-4)


@pytest.mark.starts_jobs
def test_real_steps_run_through_real_saves_with_orbaxs_transfer_options():
    options = "--no-pinned-transfer --copy-on-device --transfer-limit 1MiB --devices-per-rank 2"
    line = f"run --engine orbax,orbax-direct,raw --size 4MiB --checkpoints 1 {options}"
    line += " --weights-only --read-ranks-per-node 1"
    report = hpcckpt(f"{line} --train-step 20ms --run-dir run --json").expect(0).json
    *trained, raw = (result["write"] for result in report["results"])
    assert raw["training_lost_seconds"] == raw["seconds"] and not raw["step_trace"]
    for write in trained:
        ends = [end for end, _ in write["step_trace"]]
        assert ends == sorted(ends) and ends[0] < 0 < write["seconds"][0] < ends[-1]
        assert write["training_lost_seconds"][0] >= write["blocking_seconds"][0]
    assert "overstates" in " ".join(report["notes"])
    assert [step["training"] for step in records("run")[1]["steps"]] == [None] * 3
    for phase in ("write", "read"):  # Only the copy on the device needs a rehearsal on CPUs.
        rehearsed, *others = (result[phase]["rehearsal_seconds"] for result in report["results"])
        assert rehearsed > 0 and others == [None, None]


@pytest.mark.starts_jobs
def test_a_save_that_fails_in_the_background_ends_the_loop():
    fails_while_rank_0_waits = """
import time
from hpcckpt.engines.engine import PendingSave
from hpcckpt.engines.raw.run import Raw
def wait():
    time.sleep(600 if RANK == 0 else 0.1)
    raise OSError(28, "No space left on device")
real = Raw.begin_save
def begin_save(self, path, held):
    return PendingSave(wait, True) if path.name == "step-1" else real(self, path, held)
def work(units):
    time.sleep(units / 100)
Raw.begin_save, Raw.training_work = begin_save, property(lambda _: work)
"""
    line = "run --engine raw --size 1MiB --train-step 20ms --python"
    outcome = hpcckpt(line, python_with(fails_while_rank_0_waits))
    outcome.expect(1, "rank 1", "saving checkpoint 1", "No space left")


def test_a_step_without_its_unit_is_refused():
    hpcckpt("render --train-step 200").expect(2, "no unit means seconds", "200ms")
    assert hpcckpt("configview --json train_step=300ms").json["settings"]["train_step"] == 0.3


def test_a_local_gpu_run_needs_one_gpu():
    settings = gather({"platform": "gpu"}).settings
    assert settings.ranks_per_node * settings.devices_per_rank == 1
