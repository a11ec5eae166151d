"""An option that asks for output gets it, or is told why not."""

from pathlib import Path

import pytest

from tests.made_up_slurm import MadeUpSlurm
from tests.support import hpcckpt, rendered, shell
from tests.synthetic import make_run


@pytest.mark.parametrize("command", ["tune", "study --vary size=1MiB,2MiB"])
def test_render_only_keeps_stdout_for_the_json(command):
    outcome = hpcckpt(f"{command} --render-only --json --run-dir run").expect(0, "To run it")
    assert outcome.json["run_dir"] == str(Path("run").absolute())


def test_a_wait_that_gives_up_prints_the_status_as_json(monkeypatch):
    slurm = MadeUpSlurm(monkeypatch)
    hpcckpt("submit --site slurm --size 1MiB --run-dir run --skip-checks").expect(0)
    slurm.live[0].reason = "JobHeldAdmin"
    jobs = hpcckpt("submit run --skip-checks --wait --json").expect(3, "is held").json["jobs"]
    assert [job["state"] for job in jobs] == ["held", "held"]


def test_a_plot_of_runs_without_rates_is_not_left_out_in_silence():
    runs = [rendered("", at=name) for name in "ab"]
    assert "no plot was written to rates.svg" in hpcckpt("compare --plot rates.svg", *runs).err


@pytest.mark.parametrize("line", ["compare runs/a runs/a", "history runs"])
def test_one_file_cannot_take_two_outputs(line):
    make_run("runs/a")
    hpcckpt(f"{line} --page out --csv ./out").expect(2, "the same file")
    hpcckpt(f"{line} --page /dev/null --csv /dev/null").expect(0)


def test_status_says_that_a_read_is_unproven():
    run = make_run("run", "require_cold=false", filesystem="unheard-of")
    hpcckpt("status", run).expect(0, "PASS (the read is unproven")


def test_doctor_says_that_it_was_given_a_study():
    hpcckpt("study --vary size=1MiB --render-only --run-dir study").expect(0)
    hpcckpt("doctor study").expect(2, "is a study")


@pytest.mark.slow
def test_two_exports_can_share_a_pipe():
    line = "hpcckpt collect run --junit /dev/stdout --prometheus /dev/stdout"
    make_run("run", "checkpoints=1")
    shell(*line.split()).expect(0, "<testsuite", "hpcckpt_run_outcome")
