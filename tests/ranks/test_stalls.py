"""Real freezes of storage are found, with their start and length, and healthy waits are not."""

import os
import signal
import threading
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from hpcckpt.ranks.progress import Trace, node_progress, waits_of
from hpcckpt.ranks.sampler import TICK, Counters, Sample, Sampler
from hpcckpt.storage.blocked_calls import BlockedCalls
from tests.support import collected, python_with, rendered, until, with_own_mounts

ENGINES = "raw,orbax,orbax-direct"
FROZEN_SECONDS = 3.5


def freezing(kind, freeze, thaw):
    """Code for `python_with`: storage freezes as each variant's second step of this kind begins."""
    script = f"{freeze}; date +%s.%N; sleep {FROZEN_SECONDS}; {thaw}; date +%s.%N"
    return f"""
if RANK == 0:
    import subprocess
    from hpcckpt.ranks.driver import Driver
    real = Driver._doing
    def doing(self, verb, checkpoint, **more):
        real(self, verb, checkpoint, **more)
        if (verb, checkpoint.number) == ({kind!r}, 2):
            note = "{Path.cwd()}/frozen-" + self.plan.variants[checkpoint.variant].name
            command = ["bash", "-c", "(%s) | tee %s" % ({script!r}, note)]
            self.freezer = subprocess.Popen(command, stdout=subprocess.PIPE)
            self.freezer.stdout.readline()
    Driver._doing = doing
"""


def check_freezes(report, phase):
    assert [each["name"] for each in report["results"]] == ENGINES.split(",")
    for result in report["results"]:
        frozen, thawed = map(float, Path(f"frozen-{result['name']}").read_text().split())
        rates = result[phase]
        stall = max(rates["stalls"], key=lambda each: each["seconds"])
        assert datetime.fromisoformat(stall["start_time"]).timestamp() == pytest.approx(
            frozen, abs=1
        )
        assert stall["seconds"] == pytest.approx(thawed - frozen, abs=1)
        assert (stall["checkpoint"], rates["limited_by"]) == (2, "stall")
        assert rates["timeline"]["source"] == "engine"


@pytest.mark.starts_jobs
def test_a_frozen_file_system_fails_the_target():
    disk = Path("disk").absolute()
    disk.mkdir()
    python = python_with(freezing("saving", f"fsfreeze -f {disk}", f"fsfreeze -u {disk}"))
    options = f"--engine {ENGINES} --size 8MiB --checkpoints 2 --ranks-per-node 1 --max-stall 2s"
    run = rendered(f"{options} --checkpoint-folder {disk} --python", python)
    script = f"""truncate -s 256M image; mkfs.ext4 -q image; mount -o loop image disk
{run}/write.sh; {run}/read.sh"""
    with_own_mounts("-ec", script).expect(0)
    report = collected(run)
    check_freezes(report, "write")
    assert (report["outcome"], report["exit_code"]) == ("below-target", 1)


def test_only_a_call_on_the_folders_files_counts_as_blocked():
    Path("folder").mkdir()
    pipe, elsewhere = Path("folder/pipe").absolute(), BlockedCalls([Path("other").absolute()])
    os.mkfifo(pipe)
    calls = BlockedCalls([pipe.parent])
    reader = threading.Thread(target=pipe.read_bytes, daemon=True)
    reader.start()
    [opening] = until(calls.now)  # By its path.
    with pipe.open("wb"):
        [reading] = until(lambda: calls.now() - {opening})  # By its descriptor.
        assert opening[2] == reading[2] == bytes(pipe) and not elsewhere.now()
    reader.join()
    assert not calls.now()


def test_waits_are_unknown_where_the_job_was_suspended_or_the_sampler_has_died():
    sampler = Sampler([Path()], is_node_leader=False)
    sampler.start()
    signal.raise_signal(signal.SIGCONT)
    assert [sampler.could_see_waits() for _ in range(2)] == [False, True]
    sampler.stop()
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    assert not sampler.could_see_waits()


def waits(counters_at, held=(0, 0), seconds=10, kind="save", is_direct=True):
    """Of a step that starts at 100 s, in which `counters_at(time)` gives the counters."""

    def counters(time):
        return Counters(0, 0, 0, 0, 0, 0)._replace(**counters_at(min(max(time, 0), seconds)))

    samples = [
        Sample(100.01 + t, counters(t), 100.01 + t - TICK if held[0] < t <= held[1] else None)
        for t in np.arange(-25, seconds / TICK + 1) * TICK
    ]
    trace = Trace(samples, counters(0))
    found = waits_of(node_progress([trace], 100, seconds, kind, is_direct), seconds)
    return [(round(each.start), round(each.seconds)) for each in found]


def with_a_pause(time):
    return {"by_engine": 2**30 * (time - min(max(time - 2, 0), 5))}


def test_a_pause_is_a_wait_only_if_storage_holds_a_rank():
    assert waits(with_a_pause, held=(2, 7)) == [(2, 5)]
    assert waits(with_a_pause) == []
    assert waits(with_a_pause, held=(-4, -1)) == [(-4, 3)]


@pytest.mark.parametrize(("drained_a_second", "found"), [(2**27, []), (0, [(0, 10)])])
def test_a_long_fsync_is_no_wait_while_the_page_cache_drains(drained_a_second, found):
    def counters(time):
        handed_over = 10 * 2**27 * min(time, 1)
        return {
            "written": handed_over,
            "dirtied": handed_over,
            "written_back": drained_a_second * time,
        }

    assert waits(counters, held=(0, 10), is_direct=False) == found


def test_the_samplers_own_reading_does_not_hide_a_wait():
    def counters(time):
        return {"read": 2**25 * (min(time, 1) + max(time - 121, 0)) + 6000 * time / TICK}

    found = waits(counters, held=(1, 121), seconds=122, kind="restore", is_direct=False)
    assert found == [(1, 120)]


def test_a_log_that_the_node_flushes_does_not_split_a_wait():
    def counters(time):
        handed_over = 2**26 * min(time, 1)
        flushed = 2**16 * (time // 30)
        return {"by_engine": handed_over, "dirtied": handed_over, "written_back": flushed}

    assert waits(counters, held=(1, 111), seconds=112, is_direct=False) == [(1, 110)]


def test_a_long_read_is_no_wait_while_the_page_cache_fills():
    def counters(time):
        return {"read": 10 * 2**27 * (time == 10), "fetched": 2**27 * time}

    assert waits(counters, held=(0, 10), kind="restore", is_direct=False) == []
