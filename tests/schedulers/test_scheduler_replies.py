"""What the odd answers of a scheduler come to. Slurm is made up here."""

import json
from pathlib import Path

import pytest

from hpcckpt.commands import Reply
from hpcckpt.jobs.jobs_file import JobsFile, SubmittedJob
from hpcckpt.records.metadata import Cause
from hpcckpt.records.rundir import RunDir
from hpcckpt.schedulers.base import Dependencies, SubmitError
from hpcckpt.schedulers.launchers import killed_task
from hpcckpt.schedulers.slurm_states import job_status, read_squeue
from hpcckpt.schedulers.slurm_variables import option_for
from hpcckpt.schedulers.states import JobState, Reason
from tests.made_up_slurm import FAULTS, HEADER, MadeUpSlurm
from tests.support import QUICK, hpcckpt, launch, records, rendered, stand_ins

SMALLEST = "--site slurm --size 1MiB --checkpoints 1 --walltime 1h --skip-checks"


@pytest.fixture
def slurm(monkeypatch):
    return MadeUpSlurm(monkeypatch)


def submitted(slurm, options="", started=False):
    hpcckpt(f"submit {SMALLEST} --run-dir run {options}").expect(0)
    write, read = slurm.live
    if started:
        slurm.start(write)
    return write, read


def states(code):
    return [job["state"] for job in hpcckpt("status run --json").expect(code).json["jobs"]]


@pytest.mark.parametrize(
    ("word", "why", "state", "reason"),
    [
        ("PENDING", "Resources", JobState.QUEUED, Reason.ORDINARY),
        ("PENDING", "QOSMaxJobsPerUserLimit", JobState.QUEUED, Reason.ORDINARY),
        ("PENDING", "ReqNodeNotAvail, Reserved for maintenance", JobState.QUEUED, Reason.ORDINARY),
        ("PENDING", "A reason of the future", JobState.QUEUED, Reason.ORDINARY),
        ("PENDING", "Dependency", JobState.QUEUED, Reason.DEPENDENCY),
        ("PENDING", "JobHeldAdmin", JobState.QUEUED, Reason.HELD),
        ("PENDING", "launch failed requeued held", JobState.QUEUED, Reason.HELD),
        ("SPECIAL_EXIT", "None", JobState.QUEUED, Reason.HELD),
        ("PENDING", "QOSMaxWallDurationPerJobLimit", JobState.QUEUED, Reason.CANNOT_START),
        ("PENDING", "Reservation r is invalid", JobState.QUEUED, Reason.CANNOT_START),
        (
            "PENDING",
            "Job's account not known, so it can't use this partition (a allows b)",
            JobState.QUEUED,
            Reason.CANNOT_START,
        ),
        ("PENDING", "DependencyNeverSatisfied", JobState.QUEUED, Reason.CANNOT_START),
        ("REQUEUED", "None", JobState.QUEUED, Reason.ORDINARY),
        ("SUSPENDED", "None", JobState.RUNNING, Reason.ORDINARY),
        ("COMPLETING", "None", JobState.ENDING, Reason.ORDINARY),
        ("TIMEOUT", "TimeLimit", JobState.ENDED, Reason.OUT_OF_TIME),
        ("CANCELLED", "by 1234", JobState.ENDED, Reason.CANCELLED),
        ("CANCELLED", "DependencyNeverSatisfied", JobState.ENDED, Reason.ORDINARY),
        ("REVOKED", "None", JobState.UNKNOWN, Reason.NO_ANSWER),
        ("HIBERNATING", "None", JobState.UNKNOWN, Reason.NO_ANSWER),
    ],
)
def test_slurms_states_and_reasons(word, why, state, reason):
    assert job_status(word, why)[:2] == (state, reason)


def test_the_last_directive_sets_an_option_and_else_the_users_variable(monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "mine")
    script = "#SBATCH --account=a\n#SBATCH -A b\n#SBATCH --account=a\n"
    assert [option_for(each, "SBATCH_ACCOUNT") for each in (script, "")] == ["a", "mine"]


def test_one_of_several_partitions_may_still_start_a_job():
    assert not job_status("PENDING", "PartitionTimeLimit", "short,long").is_stuck


@pytest.mark.parametrize(
    ("reply", "is_whole"),
    [
        (Reply(0, f"Welcome!\n{HEADER}\n", "warning: your quota is nearly full"), True),
        (Reply(0, f"CLUSTER: other\n{HEADER}\n", ""), True),
        (Reply(0, "", ""), False),
        (Reply(0, f"{HEADER}\n7 R main\n", ""), False),
        (Reply(0, f"{HEADER}\n", "squeue: error: cluster b does not answer"), False),
        *((reply, False) for reply in FAULTS.values()),
    ],
)
def test_only_a_reply_that_is_understood_shows_that_there_is_no_job(reply, is_whole):
    assert (read_squeue(reply)[1] is None) == is_whole


@pytest.mark.parametrize("fault", FAULTS)
def test_while_slurm_does_not_answer_nothing_is_done(slurm, fault):
    jobs = submitted(slurm, started=True)
    slurm.fault = FAULTS[fault]
    slurm.seconds_ahead += 10**4
    assert states(3) == ["unknown", "unknown"]
    hpcckpt("submit run").expect(3, "nothing was submitted")
    hpcckpt("cancel run").expect(3, "job 7 was not cancelled")
    hpcckpt("clean run").expect(1, "nothing was removed")
    assert slurm.live == list(jobs)


def test_waiting_submits_once_slurm_answers_again(slurm, monkeypatch):
    def recover_and_run_the_jobs(*_):
        slurm.fault = None
        slurm.run_all()

    rendered(SMALLEST.removesuffix("--skip-checks"))
    slurm.fault = FAULTS["times out"]
    monkeypatch.setattr("hpcckpt.jobs.waiting.sleep_until_records_change", recover_and_run_the_jobs)
    hpcckpt("submit run --skip-checks --wait").expect(0, "Socket timed out", "Queued the write job")


def test_waiting_ends_when_slurm_never_answers(slurm):
    submitted(slurm)
    slurm.fault = FAULTS["times out"]
    hpcckpt("submit run --skip-checks --wait").expect(3, "does not answer")


@pytest.mark.parametrize("fault", ["new words", "a banner"])
def test_a_job_that_may_have_been_queued_keeps_its_run_and_is_not_queued_again(slurm, fault):
    slurm.fault = FAULTS[fault]
    hpcckpt(f"submit {SMALLEST} --run-dir run").expect(3, "not known whether")
    slurm.fault, slurm.cache = None, ([], 0)
    hpcckpt("submit run --skip-checks").expect(3, "may have been queued")
    slurm.cache = None
    hpcckpt("submit run --skip-checks").expect(0, "the read job: 8, after 7")


@pytest.mark.parametrize(
    ("site", "words", "may_have_queued"),
    [
        ("slurm", "sbatch: No partition specified\nsbatch: error: Socket timed out", True),
        ("slurm", "sbatch: No partition specified\nsbatch: error: new words", True),
        ("slurm", "sbatch: error: Connection reset\nsbatch: error: Invalid account", True),
        ("slurm", "Welcome!\nsbatch: error: Invalid account\nSee the user guide.", False),
        ("slurm", "sbatch: unrecognized option '--x'\nTry sbatch --help", False),
        ("pbs", "A project is required from May.\nqsub: cannot connect to server", True),
        ("pbs", "A project is required from May.\nqsub: End of File", True),
        ("pbs", "qsub: invalid option\nusage: qsub [-a date_time]\n\t[-c interval]", False),
    ],
)
def test_only_the_last_error_can_be_a_refusal(monkeypatch, site, words, may_have_queued):
    run = RunDir.open(rendered(f"--site {site}"))
    monkeypatch.setattr(f"hpcckpt.schedulers.{site}.call", lambda *_, **__: Reply(1, "", words))
    with pytest.raises(SubmitError) as refusal:
        run.scheduler.submit(run.script("write"), "name", Dependencies(), ())
    assert refusal.value.may_have_queued == may_have_queued


def test_a_job_whose_id_was_lost_is_found_by_its_name(slurm, monkeypatch):
    queue, lost = slurm._sbatch, Reply(1, "", "error: Zero Bytes were transmitted or received")
    monkeypatch.setattr(slurm, "_sbatch", lambda *words: queue(*words) and lost)
    hpcckpt(f"submit {SMALLEST} --run-dir run").expect(0, "write job: 7", "read job: 8, after 7")


def test_a_job_on_another_cluster_is_asked_about_there(slurm):
    Path("far.toml").write_text('extends = "slurm"\nextra_directives = ["--clusters=other"]')
    write, _ = submitted(slurm, "--site far.toml", started=True)
    slurm.let_pass(10**4)
    assert states(3) == ["running", "held"]
    assert "FAIL limits" not in hpcckpt("doctor --site far.toml --queue far --engine raw").text
    hpcckpt("cancel run").expect(0)
    assert write.state == "CANCELLED"


def test_a_job_that_was_sent_to_another_cluster_by_hand_is_found_by_its_record(slurm):
    run = RunDir.open(rendered(SMALLEST.removesuffix("--skip-checks")))
    job = slurm.add(run.job_name("write"), run.script("write"))
    job.cluster = "other"
    slurm.start(job)
    slurm.seconds_ahead += 10**4
    assert states(3)[0] == "running"


def test_a_job_that_is_not_listed_is_dead_only_after_a_silence_and_is_never_harmed(slurm):
    write, _ = submitted(slurm, "--timeout 10m", started=True)
    slurm.cache = ([], 0)
    for seconds, code, state in ((60, 3, "unknown"), (300, 3, "unknown"), (600, 1, "failed")):
        slurm.seconds_ahead += seconds
        assert states(code)[0] == state
    assert records("run")[0]["status"] == "running" and not write.launch.is_ending()
    slurm.cache = None
    assert states(3)[0] == "running"
    slurm.run_all()
    assert states(0) == ["ok", "ok"]


def test_the_accounts_tell_at_once_how_a_forgotten_job_ended(slurm):
    write, _ = submitted(slurm, started=True)
    write.state, slurm.accounts, slurm.jobs = "NODE_FAIL", [write], []
    hpcckpt("status run").expect(1, "NODE_FAIL")


def test_a_forgotten_job_that_the_accounts_call_running_comes_to_an_end(slurm):
    write, _ = submitted(slurm, started=True)
    slurm.accounts, slurm.jobs = [write], []
    hpcckpt("submit run --wait").expect(1, "no longer knows")
    slurm.let_pass(300)
    hpcckpt("clean run").expect(0, "Removed")
    hpcckpt("submit run").expect(0, "Queued the write job")


@pytest.mark.parametrize("started", [False, True])
def test_another_job_with_our_id_is_left_alone(slurm, started):
    submitted(slurm, started=started)
    slurm.jobs, slurm.next_id = [], 7
    thesis = slurm.add("thesis")
    hpcckpt("cancel run").expect(3, "job 7 was not cancelled")
    slurm.let_pass(300)
    hpcckpt("status run").expect(1, "another job has its id")
    hpcckpt("submit run --skip-checks").expect(0, "Queued the write job: 8", "after 8")
    assert thesis.state == "PENDING"


@pytest.mark.parametrize("started", [False, True])
def test_a_job_under_another_name_is_neither_queued_again_nor_cancelled(slurm, started):
    run = rendered(SMALLEST.removesuffix("--skip-checks"))
    job = slurm.add("mine", run / "write.sh")
    if started:
        slurm.start(job)
        job.script = "bash"  # As in an interactive job.
    hpcckpt("submit run --skip-checks").expect(0, "the read job: 8, after 7")
    hpcckpt("cancel run").expect(3, "'mine'", "by hand")
    assert slurm.live == [job]


def test_a_job_that_is_requeued_after_a_cancel_is_as_slurm_lists_it(slurm):
    write, _ = submitted(slurm)
    hpcckpt("cancel run").expect(0)
    write.state, write.reason = "PENDING", "JobHeldUser"
    hpcckpt("status run").expect(3, "still ending")  # The answer may be older than the cancel.
    slurm.let_pass(300)
    hpcckpt("status run").expect(3, "write job 7 is held")


def test_clean_does_not_advise_to_cancel_a_job_that_is_ending(slurm):
    write, _ = submitted(slurm, started=True)
    hpcckpt("cancel run").expect(0)
    write.state = "COMPLETING"
    assert "cancel" not in hpcckpt("clean run").expect(1, "is ending. Try again").text


def test_a_cancelled_read_of_an_earlier_write_does_not_make_it_write_for_ever(slurm):
    Path("site.toml").write_text('extends = "slurm"\nqueues.debug.max_jobs = 1')
    hpcckpt(f"submit {SMALLEST} --site site.toml --no-hpc --run-dir run").expect(3)
    slurm.run_all()
    hpcckpt("submit run").expect(0, "Queued the read job")
    hpcckpt("cancel run").expect(0)
    hpcckpt("submit run").expect(3, "both run again")
    slurm.run_all()
    hpcckpt("submit run").expect(0, "Queued the read job")
    slurm.run_all()
    assert states(0) == ["ok", "ok"]


def test_a_limit_that_was_raised_by_hand_counts(slurm):
    write, _ = submitted(slurm, started=True)
    path, write.limit = write.launch.path / "metadata.json", "3:00:00"
    path.write_text(
        json.dumps(records("run")[0] | {"invocation_start_time": "2020-01-01T00:00:00Z"})
    )
    assert states(3)[0] == "running"
    slurm.end(write, "TIMEOUT", Cause.SIGNAL)
    hpcckpt("status run").expect(1, "walltime exceeded (03:00:00)", "--walltime 6h")


@pytest.mark.parametrize("source", ["squeue", "sacct", "log"])
def test_a_job_that_ran_out_of_time_says_so_for_good(slurm, source):
    write, _ = submitted(slurm, started=True)
    slurm.end(write, "TIMEOUT", Cause.SIGNAL)
    line = "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT ***"
    Path("run/logs/write.out").write_text(line if source == "log" else "")
    slurm.accounts = [write] if source == "sacct" else []
    if source != "squeue":
        slurm.forget()
    for _ in range(2):
        told = hpcckpt("status run").expect(1, "walltime exceeded (01:00:00)").text
        assert told.endswith("--walltime 2h") and "signal" not in told
        slurm.jobs, slurm.accounts = [], []
        Path("run/logs/write.out").write_text("")


@pytest.mark.parametrize(
    ("longest", "advice"),
    [("9h", "--queue long --walltime 2h"), ("90m", "--queue long --walltime 90m"), ("1h", "")],
)
def test_the_advice_after_a_timeout_fits_a_queue(slurm, longest, advice):
    queues = f'queues.debug.max_walltime = "1h"\nqueues.long.max_walltime = "{longest}"'
    Path("site.toml").write_text(f'extends = "slurm"\n{queues}')
    write, _ = submitted(slurm, "--site site.toml --queue debug", started=True)
    slurm.end(write, "TIMEOUT", Cause.SIGNAL)
    command = hpcckpt("status run").expect(1).text.partition("Next: hpcckpt ")[2]
    assert command.endswith(advice) and bool(command) == bool(advice)
    if command:
        hpcckpt(command, "--skip-checks").expect(0)


def test_a_run_with_a_damaged_record_is_not_advised_to_go_on(slurm):
    write, _ = submitted(slurm, started=True)
    record = write.launch.path / "metadata.json"
    slurm.end(write, "NODE_FAIL", None)
    record.write_text("")
    hpcckpt("status run").expect(1, "Next: hpcckpt submit --site slurm")


def test_a_write_that_gets_the_id_of_an_earlier_read_is_not_taken_for_it(slurm):
    submitted(slurm)
    hpcckpt("cancel run").expect(0)
    slurm.jobs, slurm.next_id, run = [], 8, RunDir.open("run")
    write = slurm.add(run.job_name("write"), run.script("write"))
    slurm.let_pass(300)
    hpcckpt("submit run --skip-checks").expect(0, "the read job: 9, after 8")
    assert write in slurm.live


def test_how_an_older_job_of_our_id_ended_is_not_told_of_ours(slurm):
    write, _ = submitted(slurm, started=True)
    slurm.end(write, "TIMEOUT", Cause.SIGNAL)
    write.name, slurm.accounts, slurm.jobs = "older", [write], []
    slurm.let_pass(300)
    assert "walltime" not in hpcckpt("status run").expect(1, "it got signal").text


def test_a_cause_that_lands_while_the_scheduler_is_asked_is_kept(slurm, monkeypatch):
    write, _ = submitted(slurm, started=True)

    def forget_it(*_):
        slurm.end(write, "FAILED", Cause.ERROR)
        return Reply(0, HEADER, "")

    monkeypatch.setattr(slurm, "_squeue", forget_it)
    hpcckpt("status run").expect(1, "it got error")


@pytest.mark.starts_jobs
def test_a_local_job_that_runs_out_of_time_says_so():
    Path("slow.toml").write_text('extends = "local"\nextra_setup = ["sleep 60 & wait"]')
    outcome = hpcckpt(f"run {QUICK} --site slow.toml --walltime 2s --skip-checks")
    outcome.expect(1, "walltime exceeded (00:00:02)", "longer --walltime")


@pytest.mark.parametrize(("state", "cause"), [("COMPLETING", None), ("RUNNING", Cause.ERROR)])
def test_no_read_is_queued_behind_a_write_that_is_on_its_way_out(slurm, state, cause):
    write, _ = submitted(slurm, started=True)
    slurm.end(write, state, cause)
    slurm.calls.clear()
    hpcckpt("submit run").expect(3, "write job 7 is still ending")
    assert "sbatch" not in slurm.calls


@pytest.mark.parametrize(
    ("reason", "words"), [("JobHeldAdmin", "is held"), ("PartitionTimeLimit", "cannot start")]
)
def test_waiting_ends_for_a_job_that_will_not_start_and_leaves_it_queued(slurm, reason, words):
    write, read = submitted(slurm)
    write.reason = reason
    for line in ("submit run --wait --skip-checks", "status run"):
        hpcckpt(line).expect(3, words, reason, "stays queued", "hpcckpt cancel")
    assert slurm.live == [write, read]


@pytest.mark.parametrize("words", ["does not answer", "is held"])
def test_waiting_for_a_study_looks_past_a_run_that_is_complete(slurm, words):
    hpcckpt(f"study {SMALLEST} --vary nodes=1,2 --run-dir study").expect(0)
    write, read, next_write, _ = slurm.live
    for job in (write, read):
        slurm.start(job)
        slurm.finish(job)
    read.state, next_write.reason = "COMPLETING", "JobHeldAdmin"
    slurm.fault = FAULTS["times out"] if words == "does not answer" else None
    hpcckpt("submit study --wait --skip-checks").expect(3, words)


def test_a_study_that_waits_shows_the_jobs_that_it_has_just_queued(slurm, monkeypatch):
    monkeypatch.setattr(
        "hpcckpt.jobs.waiting.sleep_until_records_change", lambda *_: slurm.run_all()
    )
    outcome = hpcckpt(f"study {SMALLEST} --vary nodes=1,2 --wait").expect(
        0, "nodes=1: write queued"
    )
    assert "not submitted" not in outcome.text


def test_one_call_serves_all_the_jobs_of_a_study(slurm):
    hpcckpt(f"study {SMALLEST} --vary nodes=1,2,3,4 --run-dir study").expect(0)
    assert slurm.calls == ["squeue", *["sbatch"] * 8]
    for command in ("status", "collect", "submit --skip-checks", "clean", "cancel"):
        slurm.calls.clear()
        hpcckpt(command, "study")
        assert [call for call in slurm.calls if call != "scancel"] == ["squeue"]
    assert not slurm.live


def test_a_ledger_of_an_earlier_release_is_read(slurm):
    write, _ = submitted(slurm)
    Path("run/jobs.json").write_text('{"format": 1, "jobs": [["write", "7"], ["read", "8;home"]]}')
    assert JobsFile.load(RunDir.open("run")).jobs[0] == SubmittedJob("write", "7")
    write.state = "FAILED"
    assert states(1) == ["failed", "held"]


def test_with_a_damaged_ledger_jobs_are_found_by_name_and_not_queued_twice(slurm):
    jobs = submitted(slurm)
    Path("run/jobs.json").write_text("")
    slurm.cache = ([], 0)
    hpcckpt("submit run --skip-checks").expect(3, "may have been queued")
    slurm.cache = None
    assert states(3) == ["queued", "held"] and slurm.live == list(jobs)
    hpcckpt("cancel run").expect(0, "Cancelled job 8", "Cancelled job 7")
    slurm.let_pass(300)
    hpcckpt("submit run --skip-checks").expect(0)
    slurm.run_all()
    assert states(0) == ["ok", "ok"]


@pytest.mark.parametrize(
    "reply",
    [
        Reply(None, "", "squeue: No such file or directory", was_started=False),
        Reply(1, "", "squeue: fatal: Could not establish a configuration source"),
    ],
)
def test_on_a_machine_without_the_scheduler_the_records_decide(slurm, reply):
    write, _ = submitted(slurm, started=True)
    slurm.end(write, "FAILED", Cause.ERROR)
    slurm.fault = reply
    hpcckpt("collect run").expect(1, "it got error")


def test_without_the_scheduler_a_read_that_was_queued_by_hand_keeps_its_checkpoints(slurm):
    run = RunDir.open(rendered(SMALLEST.removesuffix("--skip-checks")))
    write, read = (slurm.add(run.job_name(each), run.script(each)) for each in ("write", "read"))
    slurm.start(write)
    slurm.finish(write)
    slurm.fault = Reply(None, "", "squeue: No such file or directory", was_started=False)
    hpcckpt("clean run").expect(1, "nothing was removed", "on a login node")
    hpcckpt("cancel run").expect(3, "nothing was cancelled", "squeue: No such file")
    slurm.start(read)
    slurm.finish(read)
    hpcckpt("clean run").expect(0, "Removed")


@pytest.mark.parametrize("line", ["--verbose submit", "submit --verbose"])
def test_verbose_shows_each_outside_command_and_its_reply(monkeypatch, line):
    stand_ins(monkeypatch, sbatch="echo 'Welcome!' >&2; echo 7", squeue="true")
    outcome = hpcckpt(f"{line} --site slurm --skip-checks").expect(0)
    assert "+ sbatch --parsable --dependency=afterok:7 " in outcome.err
    assert "  7\n  Welcome!\n  [exit status 0]\n" in outcome.err
    assert "+ sbatch" not in hpcckpt("submit --site slurm --skip-checks").text


@pytest.mark.starts_jobs
def test_a_launch_notes_the_name_of_its_job(monkeypatch):
    monkeypatch.setenv("PBS_JOBNAME", "renamed")
    run = rendered(f"{QUICK} --python false")
    launch(run, "write").expect(1)
    assert (run / "invocations/001-write/job-name").read_text() == "renamed\n"


def test_pals_names_a_killed_rank_and_not_one_that_it_ended():
    line = "x4117c3s3b0n0.hsn.cm.aurora.alcf.anl.gov: rank 23 died from signal"
    assert killed_task(f"{line} 15\n{line} 9\n") == f"{line} 9"
    assert killed_task(f"{line} 15\n") is None
