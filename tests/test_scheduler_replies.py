"""What the odd answers of a scheduler come to. Shell scripts stand in for its commands."""

from pathlib import Path

import pytest

from hpcckpt.jobs.ledger import Ledger, Queued
from hpcckpt.records.launch import Ending
from hpcckpt.records.rundir import RunDir
from hpcckpt.schedulers.launchers import killed_task
from tests.support import QUICK, ROOT, hpcckpt, launch, records, rendered, stand_ins

TIMED_OUT = "echo 'slurm_load_jobs error: Socket timed out on send/recv operation' >&2; exit 1"
FORGOTTEN = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
SIGNALLED = "rank 0 on n1, saving in the write phase: received SIGTERM"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("hpcckpt.jobs.submit.sleep_until_records_change", lambda *_: None)
    monkeypatch.setattr("hpcckpt.jobs.submit._PAUSES_WHILE_ENDING", (0, 0))


def with_write_job_7(monkeypatch, site, error=None, started=False):
    """A run whose write was queued as job 7. Commands that change anything add to ./changes."""
    note = 'echo "${0##*/} $*" >>changes; echo 8'
    changing = dict.fromkeys(("sbatch", "scancel", "qsub", "qdel"), note)
    stand_ins(monkeypatch, qselect="true", sacct="true", **changing)
    run = RunDir.open(rendered(f"--site {site} --walltime 1h"))
    Ledger(jobs=[Queued("write", "7")]).save(run)
    if started or error:
        write = run.new_launch("write")
        record = write.load()
        record.job_id = "7"
        write.save(record)
        if error:
            write.close(Ending("failed", error))
    return run


def changes():
    return Path("changes").read_text().splitlines() if Path("changes").exists() else []


def squeue_says(monkeypatch, state, name):
    stand_ins(monkeypatch, squeue=f"[[ $* != *'-j 7'* ]] || echo '{state}|main|{name}'")


def qstat_of(reply, name):
    """A command that prints a recorded reply, as if the job had this name."""
    return f"sed -E '/Job_Name/s/\\w+\\.sh/{name}/' {ROOT}/tests/pbs/replies/{reply}.json"


@pytest.mark.parametrize(
    ("sacct", "words"),
    [
        ("echo 'CANCELLED by 1234'", "cancelled"),
        ("true", "no longer knows"),
        ("exit 1", "no longer knows"),
    ],
)
def test_waiting_ends_when_squeue_has_forgotten_the_job(monkeypatch, sacct, words):
    stand_ins(monkeypatch, sbatch="echo 'Welcome!'; echo 7", squeue=FORGOTTEN, sacct=sacct)
    hpcckpt("submit --site slurm --skip-checks --wait").expect(1, words)


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize(
    "sbatch",
    [
        "echo 'Batch job submission failed: Zero Bytes were transmitted or received' >&2; exit 1",
        "echo 'Your job is on its way!'",
        "kill -9 $$",
    ],
)
def test_a_job_that_may_have_been_queued_keeps_its_run_directory(monkeypatch, sbatch, is_listed):
    by_name = (
        '[[ $* =~ -n\\ (hpcckpt[^ ]*) && -e ${BASH_REMATCH[1]} ]] && echo "7|${BASH_REMATCH[1]}"'
    )
    lists = 'for word; do [[ $word != --job-name=* ]] || touch "${word#*=}"; done'
    stand_ins(
        monkeypatch, sbatch=f"{lists if is_listed else ':'}; {sbatch}", squeue=f"{by_name}; :"
    )
    outcome = hpcckpt("submit --site slurm --skip-checks --run-dir run")
    outcome.expect(*((0, "the write job: 7") if is_listed else (3, "not known whether")))
    assert Path("run/plan.json").exists()


def test_waiting_ends_when_slurm_never_answers(monkeypatch):
    stand_ins(monkeypatch, sbatch="echo 7", squeue="exit 1", sacct="true")
    hpcckpt("submit --site slurm --skip-checks --wait").expect(3, "does not answer")


@pytest.mark.parametrize("line", ["--verbose submit", "submit --verbose"])
def test_verbose_shows_each_outside_command_and_its_reply(monkeypatch, line):
    stand_ins(monkeypatch, sbatch="echo 'Welcome!' >&2; echo 7", squeue="true")
    outcome = hpcckpt(f"{line} --site slurm --skip-checks").expect(0)
    assert "+ sbatch --parsable --dependency=afterok:7 " in outcome.err
    assert "  7\n  Welcome!\n  [exit status 0]\n" in outcome.err
    assert "+ sbatch" not in hpcckpt("submit --site slurm --skip-checks").text


def test_while_squeue_times_out_an_older_job_in_sacct_decides_nothing(monkeypatch):
    with_write_job_7(monkeypatch, "slurm")
    stand_ins(monkeypatch, squeue=TIMED_OUT, sacct="echo 'FAILED|older'")
    assert hpcckpt("status run --json").expect(3).json["jobs"][0]["state"] == "unknown"
    hpcckpt("submit run --skip-checks").expect(3, "nothing was submitted")
    hpcckpt("cancel run").expect(3, "job 7 was not cancelled", "Socket timed out")
    assert changes() == []


def test_no_read_is_queued_while_squeue_cannot_say_whether_one_was_by_hand(monkeypatch):
    name = with_write_job_7(monkeypatch, "slurm").job_name("write")
    only_by_id = f"if [[ $* == *'-j 7'* ]]; then echo 'RUNNING|None|main|{name}'; exit; fi"
    stand_ins(monkeypatch, squeue=f"{only_by_id}; {TIMED_OUT}")
    hpcckpt("submit run --skip-checks").expect(3, "nothing was submitted", "timed out")
    hpcckpt("cancel run").expect(3, "Cancelled job 7", "whether there is a read job")
    assert changes() == ["scancel 7"]


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("site", ["slurm", "pbs"])
def test_another_job_with_our_id_is_left_alone(monkeypatch, site, started):
    with_write_job_7(monkeypatch, site, started=started)
    squeue_says(monkeypatch, "RUNNING|None", "thesis")
    stand_ins(monkeypatch, qstat=qstat_of("running", "thesis"))
    hpcckpt("cancel run").expect(0, "No job of this run")
    hpcckpt("status run").expect(1, "another job has its id")
    assert changes() == []
    hpcckpt("submit run --skip-checks").expect(0, "Queued the write job: 8", "after 8")


def test_how_an_older_job_of_our_id_ended_is_not_told_of_ours(monkeypatch):
    with_write_job_7(monkeypatch, "slurm", SIGNALLED)
    stand_ins(monkeypatch, squeue=FORGOTTEN, sacct="echo 'TIMEOUT|older'")
    assert "walltime" not in hpcckpt("status run").expect(1, "SIGTERM").text


def test_a_job_that_was_renamed_by_hand_is_neither_declared_dead_nor_cancelled(monkeypatch):
    run = with_write_job_7(monkeypatch, "slurm", started=True)
    (run.launches()[0].path / "job-name").write_text("interactive\n")
    squeue_says(monkeypatch, "RUNNING|None", "interactive")
    hpcckpt("status run").expect(3, "running")
    hpcckpt("cancel run").expect(3, "'interactive'", "by hand")
    assert changes() == [] and records("run")[0]["status"] == "running"


@pytest.mark.parametrize("source", ["qstat", "pbs log", "squeue", "sacct", "slurm log"])
def test_a_job_that_ran_out_of_time_says_so_for_good(monkeypatch, source):
    run = with_write_job_7(
        monkeypatch, "pbs" if source in ("qstat", "pbs log") else "slurm", SIGNALLED
    )
    name, forgetting = (
        run.job_name("write"),
        {"qstat": "exit 153", "squeue": FORGOTTEN, "sacct": "true"},
    )
    replies = {
        "qstat": qstat_of("finished-walltime", name),
        "squeue": f"echo 'TIMEOUT|TimeLimit|main|{name}'",
        "sacct": f"echo 'TIMEOUT|{name}'",
    }
    logs = {
        "pbs log": "=>> PBS: job killed: walltime 37 exceeded limit 5",
        "slurm log": "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT ***",
    }
    stand_ins(monkeypatch, **forgetting | {k: v for k, v in replies.items() if k == source})
    run.scheduler_log("write").write_text(logs.get(source, ""))
    words = ("walltime exceeded (01:00:00)", "longer --walltime")
    told = hpcckpt("status run").expect(1, *words).text
    assert "SIGTERM" not in told
    assert told.endswith(f"Next: hpcckpt submit --site {run.plan.site.name} --walltime 2h")
    stand_ins(monkeypatch, **forgetting)
    run.scheduler_log("write").unlink()
    hpcckpt("status run").expect(1, *words)


def test_a_local_job_that_runs_out_of_time_says_so():
    Path("slow.toml").write_text('extends = "local"\nextra_setup = ["sleep 60 & wait"]')
    outcome = hpcckpt(f"run {QUICK} --site slow.toml --walltime 2s --skip-checks")
    outcome.expect(1, "walltime exceeded (00:00:02)", "longer --walltime")


def test_submit_after_cancel_waits_for_the_job_to_end_and_queues_both(monkeypatch):
    name = with_write_job_7(monkeypatch, "pbs", started=True).job_name("write")
    running, deleted = qstat_of("running", name), qstat_of("deleted-while-running", name)
    stand_ins(monkeypatch, qstat=running)
    hpcckpt("cancel run").expect(0, "Cancelled job 7")
    hpcckpt("status run").expect(3, "cancelled, and still ending")
    hpcckpt("submit run --wait").expect(3, "nothing was submitted", "still ending")
    assert changes() == ["qdel 7"]
    stand_ins(monkeypatch, qstat=f"if [[ -e asked ]]; then {deleted}; else {running}; fi; >asked")
    hpcckpt("submit run").expect(0, "Waiting for it", "the write job: 8", "after 8")


@pytest.mark.parametrize(("state", "error"), [("COMPLETING", None), ("RUNNING", "disk full")])
def test_no_read_is_queued_behind_a_write_that_is_on_its_way_out(monkeypatch, state, error):
    run = with_write_job_7(monkeypatch, "slurm", error, started=True)
    squeue_says(monkeypatch, f"{state}|None", run.job_name("write"))
    hpcckpt("submit run").expect(3, "write job 7 is still ending")
    assert changes() == []


@pytest.mark.parametrize(
    ("site", "reason"),
    [("pbs", "Can Never Run: Insufficient"), ("slurm", "QOSMaxWallDurationPerJobLimit")],
)
def test_waiting_ends_for_a_job_that_cannot_start_and_leaves_it_queued(monkeypatch, site, reason):
    name = with_write_job_7(monkeypatch, site).job_name("write")
    squeue_says(monkeypatch, f"PENDING|{reason}", name)
    stand_ins(monkeypatch, qstat=qstat_of("queued-can-never-run", name))
    hpcckpt("submit run --wait --skip-checks").expect(3, "cannot start", reason, "stays queued")
    assert [line.split()[0] for line in changes()] in (["qsub"], ["sbatch"])  # The read job.


@pytest.mark.parametrize(
    "row", ["Resources|main", "QOSMaxJobsPerUserLimit|main", "PartitionTimeLimit|short,long"]
)
def test_a_job_that_only_has_to_wait_is_waited_for(monkeypatch, row):
    stand_ins(monkeypatch, squeue=f"echo 'PENDING|{row}|name'")
    state = RunDir.open(rendered("--site slurm")).scheduler.query("7")
    assert state.state == "queued" and not state.cannot_start


def test_a_launch_notes_the_name_of_its_job(monkeypatch):
    monkeypatch.setenv("PBS_JOBNAME", "renamed")
    run = rendered(f"{QUICK} --python false")
    launch(run, "write").expect(1)
    assert (run / "invocations/001-write/job-name").read_text() == "renamed\n"


def test_pals_names_a_killed_rank_and_not_one_that_it_ended():
    line = "x4117c3s3b0n0.hsn.cm.aurora.alcf.anl.gov: rank 23 died from signal"
    assert killed_task(f"{line} 15\n{line} 9\n") == f"{line} 9"
    assert killed_task(f"{line} 15\n") is None
