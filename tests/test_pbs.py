"""PBS: against recorded replies, and the Polaris scripts under strict stand-ins."""

import os
import sys
from pathlib import Path

import pytest

from hpcckpt.records.rundir import RunDir
from tests.support import (
    QUICK,
    ROOT,
    SMALL,
    collected,
    hpcckpt,
    records,
    rendered,
    shell,
    stand_ins,
    until,
)

REPLIES = ROOT / "tests/pbs/replies"
POLARIS = "--site alcf-polaris --account X --checkpoint-folder eagle --ranks-per-node 1"


def replay(name, code):
    files = REPLIES.glob(f"{name}.*")
    return "".join(f"cat {f} >&{1 + (f.suffix == '.stderr')}; " for f in files) + f"exit {code}"


def pbs():
    return RunDir.open(rendered(POLARIS)).scheduler


@pytest.mark.parametrize(
    ("name", "code", "state", "detail"),
    [
        ("queued", 0, "queued", ""),
        ("queued-can-never-run", 0, "queued", "Can Never Run"),
        ("held-dependency", 0, "held", "waits for an earlier job"),
        ("running", 0, "running", ""),
        ("finished-ok", 0, "ended", "exit status 0"),
        ("finished-exit3", 0, "ended", "exit status 3"),
        ("finished-walltime", 0, "ended", "walltime exceeded"),
        ("deleted-while-running", 0, "ended", "deleted"),
        ("deleted-while-queued", 0, "ended", "removed before it ran"),
        ("dependent-of-failed", 0, "ended", "removed before it ran"),
        ("unknown-id", 153, "ended", "no longer knows"),
        ("server-down", 255, "unknown", "cannot connect"),
        ("invalid-json-nan", 0, "held", ""),
        ("invalid-json-utf8", 0, "held", ""),
    ],
)
def test_recorded_replies(monkeypatch, name, code, state, detail):
    stand_ins(monkeypatch, qstat=replay(name, code))
    found = pbs().query("1.pbs1")
    assert found.state == state and detail in found.detail


@pytest.mark.parametrize(
    ("job", "code", "state"), [("running", 0, "running"), ("finished", 153, "ended")]
)
def test_a_server_without_history(monkeypatch, job, code, state):
    with_x, without = replay(f"nohistory-{job}", 0), replay(f"nohistory-{job}-without-x", code)
    stand_ins(monkeypatch, qstat=f"if [[ $1 == -x ]]; then {with_x}; else {without}; fi")
    assert pbs().query("1.pbs1").state == state


@pytest.mark.parametrize(
    "qstat",
    [
        replay("unknown-id", 153),
        replay("dependent-of-failed", 0),
        replay("finished-ok", 0),
        """echo '{"Jobs": {"6.pbs1": {"foo":005, "job_state": "F"}}}'""",
    ],
)
def test_no_state_counts_as_success(monkeypatch, qstat):
    stand_ins(monkeypatch, qsub=replay("qsub-reply", 0), qstat=qstat)
    hpcckpt(f"submit {POLARIS} --run-dir run --skip-checks --wait").expect(1, "without starting")
    hpcckpt("status run").expect(1, "failed")


def test_a_silent_server_causes_no_second_submission(monkeypatch):
    qsub = f"echo >>submitted; {replay('qsub-reply', 0)}"
    stand_ins(monkeypatch, qsub=qsub, qstat=replay("server-down", 255))
    hpcckpt(f"submit {POLARIS} --nodes 10 --run-dir run --skip-checks").expect(0)
    hpcckpt("submit run --skip-checks").expect(3, "nothing was submitted")
    assert Path("submitted").read_text() == "\n\n"


@pytest.mark.parametrize(
    ("name", "words"), [("bad-queue", "Unknown queue"), ("bad-resource", "Unknown resource")]
)
def test_a_refused_write_leaves_nothing(monkeypatch, name, words):
    stand_ins(monkeypatch, qsub=replay(f"qsub-{name}", 170))
    hpcckpt(f"submit {POLARIS} --run-dir run --skip-checks").expect(2, words)
    assert os.listdir() == ["bin"]


@pytest.fixture
def home(monkeypatch):
    """The user's home on a Polaris that is made of stand-ins."""
    home = Path("home").absolute()
    (home / "jobs").mkdir(parents=True)
    call = f"exec {sys.executable} {ROOT}/tests/pbs/stand_in.py {home}"
    names = ("qsub", "qstat", "qselect", "mpiexec")
    stand_ins(monkeypatch, **{name: f'{call} {name} "$@"' for name in names})
    (home / ".bash_profile").write_text(
        f"PATH={Path('bin').absolute()}:$PATH\n"
        "set -u\n"
        'module() { : "$LMOD_UNSET"; [[ ! -e ~/broken-modules ]]; }\n'
    )
    monkeypatch.setenv("HOME", str(home))
    yield home
    (home / "busy").unlink(missing_ok=True)
    until(lambda: all('"F"' in job.read_text() for job in (home / "jobs").iterdir()))


def test_polaris_from_submit_to_report(home):
    report = hpcckpt(f"submit {POLARIS} {SMALL} --run-dir run --wait --json").expect(0).json
    assert report["hpc"] and report["results"][0]["read"]["verified"]
    assert [record["job_id"][:9] for record in records("run")] == ["1.polaris", "2.polaris"]


def test_the_lines_that_render_prints(home):
    out = hpcckpt(f"render {POLARIS} {QUICK} --queue capacity --no-hpc --run-dir 'a b%#'").out
    shell("bash", "-ec", "\n".join(line for line in out.splitlines() if line[:2] == "  ")).expect(0)
    until(lambda: hpcckpt("status 'a b%#'").code != 3)
    report = collected("a b%#")
    assert report["valid"] and not report["hpc"]


@pytest.mark.parametrize("queue", ["debug", "capacity"])
def test_a_refused_read_job_is_queued_later_and_only_once(home, queue):
    for limit in ("busy", "one-job-limit"):
        (home / limit).touch()
    outcome = hpcckpt(f"submit {POLARIS} {QUICK} --queue {queue} --run-dir run")
    outcome.expect(3, "write job 1.polaris", f"hpcckpt submit {Path('run').absolute()}")
    hpcckpt("submit run").expect(3)
    hpcckpt("status run").expect(3, "queued", "not submitted")
    (home / "busy").unlink()
    hpcckpt("submit run --wait").expect(0)
    hpcckpt("submit run").expect(0, "Nothing is missing")
    assert len(os.listdir(home / "jobs")) == 2


def test_a_job_that_was_queued_by_hand_is_not_queued_again(home):
    (home / "busy").touch()
    run = rendered(f"{POLARIS} {QUICK} --queue capacity")
    shell("qsub", run / "write.sh").expect(0)
    hpcckpt("submit run").expect(0, "the read job: 2.polaris", "after 1.polaris")


def test_a_failed_module_stops_the_job_names_its_line_and_no_read_starts(home):
    (home / "broken-modules").touch()
    outcome = hpcckpt(f"submit {POLARIS} {QUICK} --queue capacity --run-dir run --wait")
    outcome.expect(1, "this set-up line failed: module use /soft/modulefiles")
    assert [record["phase"] for record in records("run")] == ["write"]


def test_a_failed_daos_mount_does_not_benchmark_tmp(home, monkeypatch):
    Path("aurora.toml").write_text(
        'extends = "alcf-aurora"\nnode_cpus = 32\n[with_daos]\nextra_launcher_args = []\n'
        f'mount = ["true {{pool}}"]\ncheckpoint_folder = "{Path.cwd()}/{{pool}}/{{container}}"\n'
        'expect_filesystem = "daos"'
    )
    line = f"submit --site aurora.toml --account X {QUICK} --ranks-per-node 2 --nodes 1 --wait"
    hpcckpt(f"{line} --one-job --daos pool:cont").expect(1, "not on daos", "Did a mount fail?")
