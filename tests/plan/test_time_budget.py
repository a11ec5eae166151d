"""What a time budget means for the count, the room, the walltime and the report."""

import pytest

from hpcckpt.errors import InputError
from hpcckpt.plan import estimates
from hpcckpt.plan.build import build_plan
from hpcckpt.plan.request import gather
from hpcckpt.records.launch import Ending
from hpcckpt.records.metadata import Checkpoint
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.status import RunStatus
from hpcckpt.results.judged.cures import too_noisy
from hpcckpt.results.measured.asked import asked_by
from hpcckpt.results.measured.records import measure
from hpcckpt.results.measured.run import MeasuredRun
from tests.support import collected, hpcckpt, plan_of, rendered
from tests.synthetic import make_run


def budgeted(words=""):
    return plan_of("site=slurm", "size=1GiB", "time_budget=1h", *words.split())


@pytest.mark.parametrize(
    ("words", "most", "read", "held"),
    [
        ("", 0, 10, 11),
        ("site=local", 0, 3, 4),  # Its profile has checkpoints = 3.
        ("checkpoints=4", 4, 4, 4),
        ("checkpoints=5000", 5000, 10, 11),
        ("checkpoints=50 keep_last=0", 50, 50, 50),
        ("keep_last=20", 0, 20, 21),
        ("steps=100 checkpoint_period=20", 0, 10, 11),
    ],
)
def test_only_the_users_count_is_a_limit_and_the_disk_holds_a_few(words, most, read, held):
    plan = budgeted(words)
    assert (plan.settings.checkpoints, plan.most_kept) == (most, read)
    assert estimates.disk(plan) == held * plan.write.padded_bytes
    assert not any("no effect" in note for note in plan.notes)


def test_the_walltime_holds_the_budget_and_the_read_and_does_not_double_the_budget():
    assert 3600 < budgeted().settings.walltime <= 3600 + 900
    assert budgeted("one_job=true").settings.walltime > budgeted().settings.walltime
    assert budgeted("per_step_interval=2h").settings.walltime > 3 * 3600
    like_its_read = plan_of("site=slurm", "size=1GiB", "checkpoints=5000")
    assert budgeted("keep_last=5000").settings.walltime == like_its_read.settings.walltime


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        ("keep_last=0", "--keep-last N"),
        ("walltime=1h", "--walltime"),
        ("division=closed checkpoints=10", "takes no --time-budget"),
        ("time_budget=30", "30m"),
    ],
)
def test_refusals(words, cure):
    with pytest.raises(InputError, match=cure):
        budgeted(words)


def test_outrunning_the_servers_cache_is_not_promised():
    line = "datasize --engine raw --size 16MiB --keep-last 9 --server-cache 64MiB"
    outcome = hpcckpt(f"{line} --time-budget 3s")
    outcome.expect(0, "outrun only if --time-budget lasts for 5 checkpoints")
    assert "Warning" not in outcome.text


def test_neither_tune_nor_a_repeat_brings_a_limit():
    hpcckpt("tune --time-budget 1m --sweep engine=raw,hdf5 --render-only --run-dir run").expect(0)
    repeat = build_plan(gather({}, config="run/settings.toml"))
    for settings in (RunDir.open("run").plan.settings, repeat.settings):
        assert (settings.time_budget, settings.checkpoints, settings.keep_last) == (60, 0, 3)


def test_a_higher_limit_is_no_cure_for_noise():
    asked = asked_by(budgeted(), MeasuredRun(run_dir="", variants=[]))
    assert too_noisy("tell", 40, asked).cures == []


@pytest.mark.parametrize(
    ("words", "is_unused"),
    [
        ("time_budget=1m", False),
        ("time_budget=1m checkpoints=12", True),
        ("time_budget=23s checkpoints=12", False),
    ],
)
def test_the_report_counts_from_the_records_and_tells_of_an_unused_budget(words, is_unused):
    report = collected(make_run("run", words, written=12))
    [result] = report["results"]
    assert (len(result["write"]["seconds"]), len(result["read"]["seconds"])) == (12, 10)
    assert report["valid"] and report["workload"].startswith("12 x")
    assert " -i 12 " in report["ior_command"]
    assert any("time budget" in each for each in report["caveats"]) == is_unused


def test_a_write_that_failed_before_its_first_save_is_still_a_write():
    run = RunDir.open(rendered("--time-budget 1m"))
    run.new_launch("write").close(Ending("failed", "no luck"))
    [launch] = measure(history := RunRecords.of(run), RunStatus.of(history)).launches
    assert (launch.writes, launch.is_write, launch.is_read) == (0, True, False)


def test_only_checkpoints_that_the_run_has_reached_are_its_own():
    folder = RunDir.open(rendered("--time-budget 1h --engine raw")).checkpoints
    folder.claim()
    saved, cut_short, users = (
        folder.checkpoint("001-write", Checkpoint(0, number)) for number in (20_000, 20_001, 99_999)
    )
    for path in (saved, cut_short, users):
        path.mkdir(parents=True)
        (path / "data").touch()
    folder.list_files(saved, ["data"])
    assert folder.remove_all() == [users] and (users / "data").exists()
