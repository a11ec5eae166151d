"""PBS: against recorded replies, and the Polaris scripts under strict stand-ins."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from hpcckpt.records.rundir import RunDir
from hpcckpt.schedulers.base import Dependencies, SubmitError
from hpcckpt.schedulers.pbs_states import read_qstat
from hpcckpt.schedulers.states import JobId, JobState, Reason
from tests.support import (
    QUICK,
    ROOT,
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


# Asked for jobs 6 and 11, the recorded server gave only 6.
ONLY_THE_FIRST = (
    f"if [[ $5 == 11.* ]]; then {replay('finished-exit3', 0)}; else {replay('two-jobs', 0)}; fi"
)


def listed(monkeypatch, qstat, *numbers):
    """What PBS says of these jobs: the state of each that it lists, and that of any other."""
    stand_ins(monkeypatch, qstat=qstat, qselect="true")
    run = RunDir.open(rendered(POLARIS))
    listing = run.scheduler.list_jobs({JobId(each, "name"): run.path for each in numbers}, [])
    return [job.status for job in listing.jobs], listing.doubt


@pytest.mark.parametrize(
    ("name", "state", "reason", "detail"),
    [
        ("queued", "QUEUED", "ORDINARY", ""),
        ("queued-can-never-run", "QUEUED", "CANNOT_START", "Can Never Run"),
        ("held-dependency", "QUEUED", "DEPENDENCY", "waits for an earlier job"),
        ("running", "RUNNING", "ORDINARY", ""),
        ("finished-ok", "ENDED", "ORDINARY", "exit status 0"),
        ("finished-exit3", "ENDED", "ORDINARY", "exit status 3"),
        ("finished-walltime", "ENDED", "OUT_OF_TIME", "walltime exceeded"),
        ("deleted-while-running", "ENDED", "CANCELLED", "deleted"),
        ("deleted-while-queued", "ENDED", "CANCELLED", "removed before it ran"),
        ("dependent-of-failed", "ENDED", "ORDINARY", "removed before it ran"),
        ("invalid-json-nan", "QUEUED", "HELD", ""),
        ("invalid-json-utf8", "QUEUED", "HELD", ""),
    ],
)
def test_recorded_replies(name, state, reason, detail):
    [job] = read_qstat((REPLIES / f"{name}.json").read_text(errors="replace"))
    assert job.status[:2] == (JobState[state], Reason[reason]) and detail in job.status.detail
    assert job.id.number.endswith(".pbs1") and job.id.name


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"job_state": "M", "substate": 94}, JobState.QUEUED),
        ({"job_state": "M", "substate": 92}, JobState.ENDED),
        ({"job_state": "S"}, JobState.RUNNING),
        ({"job_state": "Z"}, JobState.UNKNOWN),
        ({}, JobState.UNKNOWN),
    ],
)
def test_rarer_states(fields, state):
    [job] = read_qstat(json.dumps({"Jobs": {"1.pbs1": fields}}))
    assert job.status.state is state


@pytest.mark.parametrize(
    ("qstat", "numbers", "count", "is_whole"),
    [
        (ONLY_THE_FIRST, "6.pbs1 11.pbs1", 2, True),
        (replay("known-and-unknown", 153), "6.pbs1 9999.pbs1", 1, True),
        (ONLY_THE_FIRST, "6.pbs1 11.pbs1 12.pbs1", 2, False),
        (replay("server-down", 255), "6.pbs1", 0, False),
        ("echo 'qstat: licence expired' >&2; exit 153", "6.pbs1", 0, False),
    ],
)
def test_a_job_is_absent_only_if_pbs_says_so(monkeypatch, qstat, numbers, count, is_whole):
    found, doubt = listed(monkeypatch, qstat, *numbers.split())
    assert (len(found), doubt is None) == (count, is_whole)


@pytest.mark.parametrize("number", ["4711[].pbs01", "4711[3].pbs01", "4711[]"])
def test_an_array_job_of_the_user_is_passed_over(monkeypatch, number):
    stand_ins(monkeypatch, qselect=f"echo '{number}'", qstat="exit 1")
    listing = RunDir.open(rendered(POLARIS)).scheduler.list_jobs({}, ["name"])
    assert (listing.jobs, listing.doubt) == ([], None)


@pytest.mark.parametrize(("job", "number", "code"), [("running", 1, 0), ("finished", 2, 153)])
def test_a_server_without_history(monkeypatch, job, number, code):
    with_x, without = replay(f"nohistory-{job}", 0), replay(f"nohistory-{job}-without-x", code)
    qstat = f"if [[ $1 == -x ]]; then {with_x}; else {without}; fi"
    found, doubt = listed(monkeypatch, qstat, f"{number}.pbs1")
    assert ([each.state for each in found], doubt) == ([] if code else [JobState.RUNNING], None)


@pytest.mark.parametrize("name", ["dependent-of-failed", "finished-ok"])
@pytest.mark.starts_jobs
def test_no_state_counts_as_success(monkeypatch, name):
    as_ours = r"""s/"[0-9]+\.pbs1":/"6.pbs1":/; /Job_Name/s/\w+\.sh/'"$(<name)"'/"""
    qsub = f'[[ -e name ]] || echo "$2" >name; {replay("qsub-reply", 0)}'
    qstat = f"sed -E '{as_ours}' {REPLIES}/{name}.json"
    stand_ins(monkeypatch, qsub=qsub, qstat=qstat, qselect="true")
    hpcckpt(f"submit {POLARIS} --run-dir run --skip-checks --wait").expect(1, "without starting")
    hpcckpt("status run").expect(1, "failed")


@pytest.mark.starts_jobs
def test_a_silent_server_causes_no_second_submission(monkeypatch):
    qsub = f"echo >>submitted; {replay('qsub-reply', 0)}"
    stand_ins(monkeypatch, qsub=qsub, qstat=replay("server-down", 255), qselect="exit 255")
    hpcckpt(f"submit {POLARIS} --nodes 10 --run-dir run --skip-checks").expect(0)
    hpcckpt("submit run --skip-checks").expect(3, "nothing was submitted")
    assert Path("submitted").read_text() == "\n\n"


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.starts_jobs
def test_a_qstat_that_answers_from_an_old_cache_loses_no_job(home, by_hand):
    for state in ("busy", "old-cache"):
        (home / state).touch()
    run = rendered(f"{POLARIS} {QUICK} --queue capacity")
    if by_hand:
        shell("qsub", run / "write.sh").expect(0)
    for _ in range(2):
        hpcckpt("submit run --skip-checks").expect(0)
    hpcckpt("status run").expect(3, "queued")
    assert len(os.listdir(home / "jobs")) == 2
    hpcckpt("cancel run").expect(0, "Cancelled job 2.", "Cancelled job 1.")
    hpcckpt("status run").expect(1, "cancelled")


def test_the_users_value_of_a_resource_wins():
    own = '["-l filesystems=home:grand,walltime=02:00:00", "-m ae"]'
    Path("mine.toml").write_text(f'extends = "alcf-polaris"\nextra_directives = {own}')
    script = (rendered("--site mine.toml --account X") / "write.sh").read_text()
    assert re.findall(r"(?:filesystems|walltime|place)=[\w:]+", script) == [
        "place=scatter",
        "filesystems=home:grand",
        "walltime=02:00:00",
    ]


@pytest.mark.parametrize(
    ("name", "words"), [("bad-queue", "Unknown queue"), ("bad-resource", "Unknown resource")]
)
@pytest.mark.starts_jobs
def test_a_refused_write_leaves_nothing(monkeypatch, name, words):
    stand_ins(monkeypatch, qsub=replay(f"qsub-{name}", 170))
    hpcckpt(f"submit {POLARIS} --run-dir run --skip-checks").expect(2, words)
    assert os.listdir() == ["bin"]


@pytest.fixture
def home(monkeypatch):
    """The user's home on a Polaris that is made of stand-ins."""
    home = Path("home").absolute()
    (home / "jobs").mkdir(parents=True)
    call = f"exec {sys.executable} -S {ROOT}/tests/pbs/stand_in.py {home}"
    names = ("qsub", "qstat", "qselect", "qdel", "mpiexec")
    stand_ins(monkeypatch, **{name: f'{call} {name} "$@"' for name in names})
    (home / ".bash_profile").write_text(
        f"PATH={Path('bin').absolute()}:$PATH\n"
        "set -u\n"
        'module() { : "$LMOD_UNSET"; [[ ! -e ~/broken-modules ]]; }\n'
    )
    monkeypatch.setenv("HOME", str(home))
    yield home
    (home / "shut-down").touch()
    await_jobs(home)


def await_jobs(home):
    until(lambda: all('"F"' in job.read_text() for job in (home / "jobs").iterdir()))


@pytest.mark.starts_jobs
def test_polaris_from_submit_to_report(home):
    report = hpcckpt(f"submit {POLARIS} {QUICK} --run-dir run --wait --json").expect(0).json
    assert report["hpc"] and report["results"][0]["read"]["verified"]
    assert [record["job_id"][:9] for record in records("run")] == ["1.polaris", "2.polaris"]


@pytest.mark.starts_jobs
def test_the_lines_that_render_prints(home):
    line = f"render {POLARIS} {QUICK} --nodes 1 --queue capacity --no-hpc --run-dir 'a b%#'"
    out = hpcckpt(line).out
    shell("bash", "-ec", "\n".join(line for line in out.splitlines() if line[:2] == "  ")).expect(0)
    await_jobs(home)
    report = collected("a b%#")
    assert report["valid"] and not report["hpc"]


@pytest.mark.starts_jobs
def test_no_read_job_is_sent_to_a_queue_that_takes_one_job(home):
    (home / "busy").touch()
    outcome = hpcckpt(f"submit {POLARIS} {QUICK} --queue debug --run-dir run --skip-checks")
    outcome.expect(3, "write job 1.polaris", "queue debug takes one")
    assert len(os.listdir(home / "jobs")) == 1


@pytest.mark.starts_jobs
def test_a_refused_read_job_is_queued_later_and_only_once(home):
    for limit in ("busy", "one-job-limit"):
        (home / limit).touch()
    line = f"submit {POLARIS} {QUICK} --nodes 1 --queue capacity --run-dir run --skip-checks"
    hpcckpt(line).expect(3, "write job 1.polaris", f"hpcckpt submit {Path('run').absolute()}")
    hpcckpt("submit run --skip-checks").expect(3, "the scheduler refused it")
    hpcckpt("status run").expect(3, "queued", "not submitted")
    (home / "busy").unlink()
    hpcckpt("submit run --skip-checks --wait").expect(0)
    hpcckpt("submit run").expect(0, "Nothing is missing")
    assert len(os.listdir(home / "jobs")) == 2


@pytest.mark.starts_jobs
def test_a_job_that_was_queued_by_hand_is_not_queued_again(home):
    (home / "busy").touch()
    run = rendered(f"{POLARIS} {QUICK} --queue capacity")
    shell("qsub", run / "write.sh").expect(0)
    hpcckpt("submit run --skip-checks").expect(0, "the read job: 2.polaris", "after 1.polaris")


@pytest.mark.starts_jobs
def test_a_failed_module_stops_the_job_names_its_line_and_no_read_starts(home):
    (home / "broken-modules").touch()
    outcome = hpcckpt(f"submit {POLARIS} {QUICK} --queue capacity --run-dir run --wait")
    outcome.expect(1, "this set-up line failed: module use /soft/modulefiles")
    assert [record["phase"] for record in records("run")] == ["write"]


@pytest.mark.starts_jobs
def test_a_failed_daos_mount_does_not_benchmark_tmp(home, monkeypatch):
    Path("aurora.toml").write_text(
        'extends = "alcf-aurora"\nnode_cpus = 32\n[with_daos]\n'
        f'mount = ["true {{pool}}"]\ncheckpoint_folder = "{Path.cwd()}/{{pool}}/{{container}}"\n'
        'expect_filesystem = "daos"'
    )
    line = f"submit --site aurora.toml --account X {QUICK} --ranks-per-node 2 --nodes 1 --wait"
    hpcckpt(f"{line} --one-job --daos pool:cont").expect(1, "not on daos", "Did a mount fail?")


def test_json_is_never_shown_as_a_complaint(monkeypatch):
    _, doubt = listed(monkeypatch, replay("two-jobs", 0), "12.pbs1")
    assert doubt.detail == "qstat: its answer lacks 12.pbs1"


def test_a_job_that_ends_between_qselect_and_qstat_is_not_called_queued(monkeypatch):
    run = RunDir.open(rendered(POLARIS))
    qstat = f"touch ended; {replay('nohistory-finished-without-x', 153)}"
    stand_ins(monkeypatch, qselect="[[ -e ended ]] || echo 2.pbs1", qstat=qstat)
    listing = run.scheduler.list_jobs({JobId("2.pbs1", "name"): run.path}, ["name"])
    assert (listing.jobs, listing.doubt) == ([], None)


@pytest.mark.parametrize(
    ("letter", "substate", "holds"),
    [("H", 20, "u"), ("H", 22, "us"), ("H", 22, "s"), ("Q", 10, "n")],
)
def test_the_comment_of_a_hold_is_shown_only_while_it_lasts(letter, substate, holds):
    fields = {"job_state": letter, "substate": substate, "Hold_Types": holds}
    [job] = read_qstat(json.dumps({"1.pbs1": fields | {"comment": "Job held by me on Monday"}}))
    assert ("held by" in job.status.detail) == ("u" in holds)


@pytest.mark.parametrize(
    ("cause", "may_have_queued"),
    [("Connection refused", False), ("Connection timed out", True), ("Connection reset", True)],
)
@pytest.mark.starts_jobs
def test_only_a_refused_connection_has_certainly_queued_nothing(
    monkeypatch, cause, may_have_queued
):
    words = f"{cause}\nqsub: cannot connect to server pbs1 (errno=15010)"
    stand_ins(monkeypatch, qsub=f"echo '{words}' >&2; exit 162")
    run = RunDir.open(rendered(POLARIS))
    with pytest.raises(SubmitError) as refusal:
        run.scheduler.submit(run.script("write"), "name", Dependencies(), ())
    assert refusal.value.may_have_queued == may_have_queued


def test_doctor_fails_while_the_server_is_down(monkeypatch):
    down = replay("server-down", 255)
    stand_ins(monkeypatch, qsub=down, qstat=down, qselect=down)
    hpcckpt(f"doctor --site pbs {QUICK}").expect(1, "PBS does not answer")


@pytest.mark.starts_jobs
def test_no_job_waits_for_one_that_pbs_has_forgotten(home):
    for state in ("busy", "no-history"):
        (home / state).touch()
    run = RunDir.open(rendered(f"{POLARIS} {QUICK} --queue capacity"))
    gone, live = (shell("qsub", run.script("write")).out.strip() for _ in range(2))
    shell("qdel", gone).expect(0)
    job = run.scheduler.submit(run.script("read"), "name", Dependencies(None, (gone, live)), ())
    fields = json.loads((home / "jobs" / job.number).read_text())
    for number in (job.number, live):
        shell("qdel", number)
    assert (fields["job_state"], fields["depend"]) == ("Q", f"afterany:{live}")


def queued_study(home, sizes="1MiB,2MiB", *words):
    """Returns the ids of its jobs, none of which has started."""
    (home / "busy").touch()
    line = f"study {POLARIS} --engine raw --checkpoints 1 --nodes 1 --queue capacity --render-only"
    hpcckpt(f"{line} --keep --vary size={sizes} --run-dir study", *words).expect(0)
    hpcckpt("submit study --skip-checks").expect(0)
    return sorted(os.listdir(home / "jobs"))


@pytest.mark.parametrize("history", ["history", "no-history"])
@pytest.mark.starts_jobs
def test_a_study_replaces_the_jobs_that_wait_for_a_deleted_one(home, history):
    (home / history).touch()
    first, *_ = queued_study(home, "1MiB,2MiB", "--one-job")
    hpcckpt("cancel", next(Path("study").glob("01-*"))).expect(0, first, "size=2MiB", "submit")
    hpcckpt("status", next(Path("study").glob("02-*"))).expect(3, "will never start it")
    hpcckpt("submit study --skip-checks").expect(0, "Cancelled job 2.")
    jobs = [json.loads(path.read_text()) for path in sorted((home / "jobs").iterdir())]
    assert [job["job_state"] for job in jobs] == ["F", "F", "Q", "Q"]
    assert [job["depend"][:11] for job in jobs[2:]] == ["", "afterany:3."]


@pytest.mark.starts_jobs
def test_cancel_names_the_runs_that_pbs_removes_too(home):
    queued_study(home, "1MiB,2MiB,3MiB")
    outcome = hpcckpt("cancel", next(Path("study").glob("02-*"))).expect(0, "this one: size=3MiB.")
    assert "size=1MiB" not in outcome.out
    hpcckpt("submit study --skip-checks").expect(0, "size=2MiB: Queued", "size=3MiB: Queued")
    assert "will not start" not in hpcckpt("cancel study").expect(0).out


@pytest.mark.starts_jobs
def test_a_second_try_leaves_the_read_that_later_runs_wait_for(home):
    write, read, *_ = queued_study(home)
    failed = json.loads((home / "jobs" / write).read_text()) | {"job_state": "F", "Exit_status": 1}
    (home / "draft").write_text(json.dumps(failed))
    (home / "draft").replace(home / "jobs" / write)
    outcome = hpcckpt("submit study --skip-checks").expect(0, "size=1MiB: Queued the write")
    assert read not in outcome.out
    (home / "busy").unlink()
    hpcckpt("submit study --skip-checks --wait").expect(0)
    assert len(os.listdir(home / "jobs")) == 6


def test_a_job_that_is_released_while_pbs_is_asked_is_no_orphan(monkeypatch):
    held, ended = replay("held-dependency", 0), "echo 'qstat: Unknown Job Id 7.pbs1' >&2; exit 153"
    released = """echo '"9.pbs1": {"job_state": "Q"}'; exit 0"""
    qstat = f"if [[ $5 == 7.* ]]; then touch over; {ended}; fi; [[ -e over ]] && {{ {released}; }}"
    [state], _ = listed(monkeypatch, f"{qstat}; {held}", "9.pbs1")
    assert not state.is_stuck
