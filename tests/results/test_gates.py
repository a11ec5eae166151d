"""A gate or a target passes, fails, or says that it cannot tell."""

import itertools
import shutil
from pathlib import Path

import pytest

from hpcckpt.records.study import Study
from tests.jobs.test_study import run_dirs, synthetic
from tests.results.test_trend import DAYS, nightly
from tests.support import QUICK, collected, edit_json, hpcckpt, rendered, with_own_mounts
from tests.synthetic import add_records, make_run

UNPROVEN = {"resident_bytes": None, "wrote": True}
_numbers = itertools.count()


def night(seconds=2.0, settings="", **records):
    name = f"runs/run-{next(_numbers)}"
    return make_run(name, settings, seconds=lambda _, __, n: seconds * (1 + n / 1000), **records)


def gate():
    return hpcckpt("history runs --threshold 10%")


@pytest.mark.parametrize(
    ("earlier", "newest", "code", "words"),
    [
        (DAYS, 3.0, 1, "REGRESSION"),
        (DAYS, 2.15, 0, "No regression"),
        ([2, 2.4, 1.7, 2.3, 1.8, 2.2], 2.5, 0, "the earlier runs vary as much"),
        ([2, 2.4, 1.7, 2.3, 1.8, 2.2], 3.7, 3, "Another run or two would settle it"),
        (DAYS[:2], 20.0, 3, "Needs 3 good earlier runs of this workload, and has 2"),
    ],
)
def test_the_newest_is_judged_against_the_day_to_day_spread(earlier, newest, code, words):
    nightly([0.1], "nodes=4")  # Another workload, which has no bearing.
    nightly([*earlier, newest])
    gate().expect(code, words)
    runs = hpcckpt("history runs --threshold 10% --json").json["runs"]
    assert [run["regression"] for run in runs] == [False] * (1 + len(earlier)) + [code == 1]


@pytest.mark.parametrize(
    ("earlier", "bad", "codes"),
    [
        (DAYS[:4], 4.0, [1] * 5),
        (DAYS[:2], 20.0, [3] * 4),
        ([2, 2.4, 1.7, 2.3, 1.8, 2.2], 3.7, [3, 1, 1, 1]),
    ],
)
def test_a_fall_that_lasts_never_becomes_the_usual(earlier, bad, codes):
    nightly(earlier)
    assert [nightly([bad]) and gate().code for _ in codes] == codes
    nightly([2.0] * 2)
    gate().expect(0)


def test_a_fast_first_night_that_keeps_all_others_from_counting_is_named():
    fluke = nightly([1.0])
    usual = nightly([2.0])
    nightly([2.0] * 3)
    gate().expect(3, f"far below {fluke}", "name a usual run with --baseline")
    hpcckpt("history runs --baseline", usual).expect(0)


def test_stalls_are_a_doubt_once_and_a_regression_when_they_recur():
    nightly(DAYS)
    for code, words in ((3, "Stalled checkpoints lower it"), (1, "REGRESSION")):
        make_run(f"runs/stalled-{code}", seconds=lambda _, __, number: 40.0 if number < 3 else 2.0)
        gate().expect(code, "79% below", words)


def test_copies_of_a_run_are_one_run():
    run = nightly(DAYS[:1])
    for name in "abc":
        shutil.copytree(run, f"runs/{name}")
    nightly(DAYS[:1])
    gate().expect(3, "and has 1")


def test_each_workload_of_a_night_is_judged():
    for seconds in [*DAYS[:4], 8.0]:
        night(seconds, "nodes=4")
        night()
    gate().expect(1, "REGRESSION", "No regression")
    night()  # The other is no longer run.
    gate().expect(0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("engine=orbax", "engine=raw"),
        ("stripe_count=1", "stripe_count=8"),
        ("checkpoint_folder=/scratch/a", "checkpoint_folder=/scratch/b"),
        ("checkpoint_folder=/scratch/{} nodes=4", "checkpoint_folder=/scratch/{}"),
    ],
)
def test_runs_of_a_night_that_differ_in_one_setting_are_each_held_to_their_own(first, second):
    codes = []
    for day, seconds in enumerate([*DAYS[:4], 8.0]):
        night(seconds, first.format(day))
        night(8.0, second.format(day))
        codes += [gate().code] if day >= 3 else []
    assert codes == [0, 1]


def test_a_single_experiment_is_not_a_part_of_the_night():
    nightly(DAYS[:4])
    night(8.0, "stripe_count=1")
    night()
    gate().expect(0)


def nightly_study(name, first_seconds, vary):
    hpcckpt(f"study --site slurm --vary {vary} --run-dir runs/{name} --render-only").expect(0)
    for (_, run), each in zip(Study.open(f"runs/{name}").runs, (first_seconds, 2.0), strict=True):
        add_records(run, seconds=lambda _, __, n, s=each: s * (1 + n / 1000))
    return Path("runs", name, "study.json")


@pytest.mark.parametrize("vary", ["engine=orbax,raw --checkpoints 3", "label=a,b --checkpoints 3"])
def test_every_run_of_the_newest_study_is_judged(vary):
    studies = [
        nightly_study(day, seconds, vary) for day, seconds in zip("abcd", DAYS, strict=False)
    ]
    studies[-2].write_text("")
    gate().expect(0, "study.json is damaged")
    studies[-1].write_text("")
    gate().expect(1, "cannot be judged")
    nightly_study("e", 8.0, vary)
    gate().expect(1, "REGRESSION")


def test_a_nights_first_run_counts_if_it_is_damaged_or_has_not_started():
    for seconds in DAYS[:4]:
        first = night(seconds, "nodes=4")
        night()
    (first / "plan.json").write_text("")
    gate().expect(1, f"{first} may be the newest run")
    rendered("--site slurm --nodes 4 --no-hpc", at="runs/tonight")
    night()
    gate().expect(3, "tonight, is unfinished")
    night(2.0, "nodes=4")
    night()
    gate().expect(0)


def test_an_invalid_newest_run_fails_the_gate():
    nightly(DAYS[:1])
    make_run("runs/warm", filesystem="tmpfs")
    hpcckpt("history runs").expect(0)
    gate().expect(1, "is invalid")


def test_a_newest_run_that_has_not_started_is_not_passed_over():
    rendered("--site slurm", at="runs/abandoned")
    run = nightly(DAYS[:4])
    gate().expect(0, f"The newest run is {run}")
    rendered("--site slurm", at="runs/tonight")
    gate().expect(3, "tonight, is unfinished")


@pytest.mark.parametrize("damage", [lambda path: path.write_text(""), Path.unlink])
def test_a_run_that_cannot_be_read_fails_the_gate_unless_it_is_older(damage):
    old, newest = nightly(DAYS[:1]), nightly(DAYS[:4])
    damage(old / "plan.json")
    gate().expect(0, old.name)
    damage(newest / "plan.json")
    gate().expect(1, f"{newest} may be the newest run")


def test_the_same_folder_on_another_file_system_fails_until_it_is_back():
    settings = "checkpoint_folder=/scratch/me"
    first, *_ = [night(seconds, settings) for seconds in DAYS[:3]]
    for _ in range(2):
        unmounted = night(1.0, settings, filesystem="ext4", fetched_bytes=None)
        gate().expect(1, "/scratch/me is on another file system: ext4")
    hpcckpt("compare --threshold 10%", first, unmounted).expect(1, "another file system")
    night(2.0, settings)
    gate().expect(0)


def test_a_lost_mount_fails_though_each_night_has_a_folder_of_its_own():
    def night_on(kind, point, folder):
        seen = {"fetched_bytes": None} if kind == "ext4" else {}
        run = night(2.0, f"checkpoint_folder={folder}", filesystem=kind, **seen)
        for path in run.glob("invocations/*/metadata.json"):
            edit_json(path, lambda record: record["filesystem"].update(point=point))

    for day in range(3):
        night_on("lustre", "/scratch", f"/scratch/me/{day}")
    for day in range(3, 5):
        night_on("ext4", "/", f"/scratch/me/{day}")
        gate().expect(1, "is on another file system: ext4 at /,", "Is it mounted?")
    night_on("lustre", "/scratch", "/scratch/me/8")
    gate().expect(0)
    night_on("ext4", "/scratch/fast", "/scratch/fast/9")
    gate().expect(3, "Needs 3 good earlier runs")


def test_an_unproven_read_is_marked_and_passes_no_gate():
    base = nightly(DAYS)
    fast = night(0.2, **UNPROVEN)
    gate().expect(3, "read: at most 521 GiB/s", "A cold read would settle it")
    hpcckpt("compare", base, fast).expect(0, "at most 521")
    hpcckpt("compare --threshold 10%", base, fast).expect(3, "its read is unproven")
    slow = night(8.0, **UNPROVEN)
    gate().expect(1)
    rows = hpcckpt("compare --threshold 10% --json", base, slow).expect(1).json["rows"]
    assert [row["regression"] for row in rows] == [False, False, True, True]
    rows = hpcckpt("compare --threshold 10% --json", fast, base).expect(1).json["rows"]
    assert [row["regression"] for row in rows] == [False, False, True, False]


@pytest.mark.parametrize(
    ("target", "code", "word"),
    [("", 0, "PASS"), ("min_read=50GiB/s", 3, "INVALID"), ("min_read=60GiB/s", 1, "FAIL")],
)
def test_an_unproven_read_can_miss_a_target_and_never_meets_one(target, code, word):
    run = make_run("run", target, **UNPROVEN)
    headline = f"{word} (the read is unproven, so its rate is an upper bound)"
    assert hpcckpt("collect run").expect(code, "at most 52.4").out.startswith(headline)
    hpcckpt("status run").expect(code)
    for page in ("report.html", "report.md"):
        assert headline in (run / page).read_text() and "at most 52.4" in (run / page).read_text()
    assert (collected(run)["valid"], collected(run)["finished"]) == (code == 0, True)


@pytest.mark.parametrize(
    ("settings", "records", "outcome", "code", "met"),
    [
        ("min_write=50GiB/s min_read=50GiB/s", {}, "pass", 0, [True, True]),
        ("min_write=60GiB/s min_read=50GiB/s", {}, "below-target", 1, [False, True]),
        ("min_write=60GiB/s", {"warm": [0]}, "invalid", 1, [None]),
        ("min_write=60GiB/s min_read=50GiB/s", UNPROVEN, "below-target", 1, [False, None]),
    ],
)
def test_a_missed_target_is_no_invalid_measurement(settings, records, outcome, code, met):
    report = collected(make_run("nights/run", settings, **records))
    assert (report["outcome"], report["exit_code"], report["valid"]) == (outcome, code, not code)
    assert [each["is_met"] for each in report["targets"]] == met
    assert hpcckpt("history nights --json").json["runs"][0]["outcome"] == outcome
    word = outcome.upper().replace("BELOW-TARGET", "FAIL")
    assert hpcckpt("collect nights/run").expect(code, "write at least").out.startswith(word)
    hpcckpt("status nights/run").expect(code, word)


@pytest.mark.starts_jobs
def test_an_overlay_on_memory_meets_no_target():
    Path("small").mkdir()
    script = f"""mount -t tmpfs tmpfs small; cd small; mkdir lower upper work merged
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged
hpcckpt run {QUICK} --checkpoint-folder merged --min-read 1MiB/s"""
    with_own_mounts("-ec", script).expect(3, "cannot tell", "unproven_target")


def test_unproven_reads_show_no_saturation():
    [write, read] = synthetic(lambda nodes: 2.0, "--vary nodes=1,2,4", **UNPROVEN)["scaling"]
    assert (write["saturation_nodes"], read["saturation_nodes"]) == (1, None)
    assert all(point["is_upper_bound"] for point in read["points"])


@pytest.mark.parametrize("command", ["history runs", "compare runs/a runs/a"])
def test_an_empty_threshold_is_refused(command):
    make_run("runs/a")
    hpcckpt(command, "--threshold", "").expect(2, "--threshold", "is not a share")


@pytest.mark.parametrize("lost", [1, 2])
def test_a_study_that_has_lost_a_run_fails_a_comparison(lost):
    synthetic(lambda nodes: 2.0, "--vary nodes=1,2,4")
    for run in run_dirs()[1 : 1 + lost]:
        shutil.rmtree(run)
    hpcckpt("compare study --threshold 10%").expect(1, "nodes=2: ", "no plan.json")
    hpcckpt("history study --threshold 10%").expect(1, "nodes=2: ")


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_study_takes_no_other_run_for_its_own(has_ids):
    synthetic(lambda nodes: nodes, "--vary nodes=1,2")
    first, second = run_dirs()
    shutil.rmtree(second)
    if has_ids:
        make_run(second)
    else:
        shutil.copytree(first, second)
        edit_json(Path("study/study.json"), lambda s: [run.pop("run_id") for run in s["runs"]])
    hpcckpt("collect study").expect(1, "nodes=2: ", "is not this study's run")
    Path("study").rename("moved")
    assert len(Study.open("moved").runs) == 1
