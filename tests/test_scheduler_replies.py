"""What the odd answers of a scheduler come to. Shell scripts stand in for its commands."""

import pytest

from tests.support import hpcckpt, stand_ins


@pytest.mark.parametrize(
    ("sacct", "words"),
    [
        ("echo 'CANCELLED by 1234'", "cancelled"),
        ("true", "no longer knows"),
        ("exit 1", "no longer knows"),
    ],
)
def test_waiting_ends_when_squeue_has_forgotten_the_job(monkeypatch, sacct, words):
    squeue = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
    stand_ins(monkeypatch, sbatch="echo 'Welcome!'; echo 7", squeue=squeue, sacct=sacct)
    hpcckpt("submit --site slurm --skip-checks --wait").expect(1, words)


def test_waiting_ends_when_slurm_never_answers(monkeypatch):
    stand_ins(monkeypatch, sbatch="echo 7", squeue="exit 1", sacct="true")
    monkeypatch.setattr("hpcckpt.jobs.submit._sleep_until_records_change", lambda *_: None)
    hpcckpt("submit --site slurm --skip-checks --wait").expect(3, "does not answer")


@pytest.mark.parametrize("line", ["--verbose submit", "submit --verbose"])
def test_verbose_shows_each_outside_command_and_its_reply(monkeypatch, line):
    stand_ins(monkeypatch, sbatch="echo 'Welcome!' >&2; echo 7", squeue="true")
    outcome = hpcckpt(f"{line} --site slurm --skip-checks").expect(0)
    assert "+ sbatch --parsable --dependency=afterok:7 " in outcome.err
    assert "  7\n  Welcome!\n  [exit status 0]\n" in outcome.err
    assert "+ sbatch" not in hpcckpt("submit --site slurm --skip-checks").text
