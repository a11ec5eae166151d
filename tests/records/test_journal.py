"""A launch's steps are on record as they end, however the launch does."""

import errno
import os

import pytest
from msgspec.structs import replace

from hpcckpt.records.close import close
from hpcckpt.records.launch import Ending
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.samples import NodeSample
from hpcckpt.records.stored import DamagedRecord
from tests.support import records
from tests.synthetic import make_run


class Running:
    def __init__(self):
        self.run = RunDir.open(make_run("run", "checkpoints=1"))
        self.step = RunRecords.of(self.run).write.record.steps[0]
        self.launch = self.run.new_launch("write")
        self.record, self.journal = self.launch.load(), self.launch.path / "steps.jsonl"
        self.add(1, 2)

    def add(self, *numbers):
        for number in numbers:
            step = replace(self.step, checkpoint=number)
            self.launch.add_step(self.record, step, [NodeSample(1, 1, 0)])

    @property
    def numbers(self):
        return [step.checkpoint for step in self.launch.load().steps]


@pytest.fixture
def running():
    return Running()


def test_a_step_is_on_record_though_metadata_json_is_not_rewritten(running):
    os.utime(running.launch.path / "metadata.json", (1, 1))
    running.add(3)
    assert (running.launch.path / "metadata.json").stat().st_mtime == 1
    assert running.numbers == [1, 2, 3]
    assert running.launch.changed_at == running.journal.stat().st_mtime


@pytest.mark.parametrize("tail", [b'{"kind":"sa', b"\0" * 40, b'{"kind"\0\0\0:1}\n'])
def test_a_half_written_step_is_no_damage(running, tail):
    running.journal.write_bytes(running.journal.read_bytes() + tail)
    assert running.numbers == [1, 2]


def test_a_whole_line_that_is_no_step_is_damage(running):
    running.journal.write_bytes(b"{}\n" + running.journal.read_bytes())
    with pytest.raises(DamagedRecord, match=r"steps\.jsonl is damaged"):
        running.launch.load()


def test_closing_a_record_fills_in_its_steps_and_loses_none_that_comes_later(running):
    running.launch.close(Ending("stopped", "a rank died"))
    assert [step["checkpoint"] for step in records("run")[-1]["steps"]] == [1, 2]
    running.add(3)
    assert (running.launch.load().status, running.numbers) == ("stopped", [1, 2, 3])


def test_a_step_voids_what_the_scheduler_has_said(running):
    launch, ending = running.launch, Ending("failed", "its job was killed")
    launch.note_job_ending(launch.load(), ending)
    assert launch.job_ending(launch.load()) == ending
    running.add(3)
    assert launch.job_ending(launch.load()) is None


def test_an_end_that_a_full_disk_cannot_take_is_one_line(running, monkeypatch, capsys):
    def full(path, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("hpcckpt.records.launch.write_atomically", full)
    assert close(running.launch, Ending("stopped", "a rank died"), True).status == "failed"
    assert capsys.readouterr().out.splitlines() == [
        "hpcckpt: could not record the end of 003-write: No space left on device.",
    ]
