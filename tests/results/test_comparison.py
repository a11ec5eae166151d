"""Which run `compare` holds against which, and how it names them."""

import pytest

from hpcckpt.records.study import Study
from tests.results.test_trend import DAYS, nightly
from tests.support import edit_json, hpcckpt
from tests.synthetic import START, add_records, make_run


def study(name, nodes="1,2,4", slow=()):
    """Its rate falls with more nodes, so a run held against the first would fail."""
    line = f"study --site slurm --size 8GiB --vary nodes={nodes} --render-only --run-dir {name}"
    hpcckpt(f"{line} --checkpoints 5").expect(0)
    for _, run in Study.open(name).runs:
        count = run.plan.write.nodes
        seconds = count * (2 if count in slow else 1)
        add_records(run, seconds=lambda _, __, n, s=seconds: s * (1 + n / 1000))
    return name


def test_the_runs_of_two_studies_are_paired_by_what_was_varied():
    line = f"compare --threshold 10% --json {study('before')}"
    comparison = hpcckpt(line, study("after", "4,1,2")).expect(0).json
    writes = [row for row in comparison["rows"] if row["phase"] == "write"]
    assert [(r["baseline"], r["ratio"]) for r in writes[3:]] == [(3, 1), (1, 1), (2, 1)]
    assert comparison["names"][3] == "after nodes=4"
    assert {curve["name"] for curve in comparison["scaling"]} == {"orbax before", "orbax after"}
    rows = hpcckpt(line, study("worse", slow=[2])).expect(1).json["rows"]
    assert {row["run"] for row in rows if row["regression"]} == {5}


@pytest.mark.parametrize(("before", "after"), [("1,2", "1"), ("1", "1,2")])
def test_a_gate_fails_a_run_that_has_no_partner(before, after):
    hpcckpt("compare", study("before", before), study("after", after)).expect(0)
    hpcckpt("compare before after --threshold 10%").expect(1, "the other study has no such run")


def test_nine_runs_are_named_by_what_differs_and_fit_the_terminal():
    folder = "checkpoint_folder=/lustre/orion/scratch/someone/checkpoints"
    runs = [
        make_run(f"a-long-name-of-a-run-{n}-{s}", f"nodes={n} stripe_count={s} {folder}/{n}/{s}")
        for n in (1, 2, 4)
        for s in (1, 4, 16)
    ]
    lines = hpcckpt("compare --threshold 10%", *runs).out.splitlines()
    assert max(map(len, lines)) <= 100
    assert hpcckpt("compare --json", *runs).json["names"][5] == "nodes=2 stripe_count=16"
    assert hpcckpt("compare --json", make_run("x/a"), make_run("y/a")).json["names"] == [
        "x/a",
        "y/a",
    ]


@pytest.mark.parametrize("name", ["a_long_label_" * 5, "/".join(["a-folder"] * 14)])
def test_long_names_wrap_within_the_terminal(name):
    label = name[:60].replace("/", "_")
    runs = [make_run(f"runs/{name}/{n}", f"checkpoints=2 label={label}{n}") for n in "ab"]
    for outcome in (hpcckpt("history runs"), hpcckpt("compare", *runs)):
        tables = [part for part in outcome.expect(0).out.split("\n\n") if "GiB/s" in part]
        assert max(len(line) for table in tables for line in table.splitlines()) <= 100


def test_a_run_that_is_given_twice_overlaps_others_once():
    runs = [make_run(name, "checkpoints=2", start=START) for name in "ab"]
    findings = hpcckpt("compare --json", runs[0], *runs).json["findings"]
    assert [each["figures"]["seconds"] for each in findings] == [8, 8, 8]


def test_a_slow_run_that_shared_the_file_system_is_no_regression_and_no_pass():
    base, late = nightly(DAYS), START.replace(year=2030)
    other = make_run("runs/other", "nodes=4", start=late, seconds=lambda *_: 8.0)
    slow = make_run("runs/slow", start=late.replace(second=1), seconds=lambda *_: 8.0)
    history = hpcckpt("history runs --threshold 10%").expect(3, "It shared the file system")
    assert "REGRESSION" not in history.text and other.exists()
    for pair in ((base, slow), (slow, base)):
        rows = hpcckpt("compare --threshold 10% --json", *pair).expect(3).json["rows"]
        assert [(row["regression"], row["is_in_doubt"]) for row in rows[2:]] == [(False, True)] * 2


def test_an_overlap_too_short_to_explain_a_fall_excuses_none():
    base, late = nightly(DAYS), START.replace(year=2030)
    make_run("runs/other", "nodes=4 checkpoints=1", start=late, seconds=lambda *_: 1.1)
    slow = make_run("runs/slow", start=late.replace(second=1), seconds=lambda *_: 80.0)
    hpcckpt("history runs --threshold 10%").expect(1, "REGRESSION", "shared the file system")
    hpcckpt("compare --threshold 10%", base, slow).expect(1)


def test_a_night_on_too_few_hosts_says_so():
    nightly(DAYS)
    make_run("runs/lone", hosts=1, seconds=lambda *_: 4.0)
    hpcckpt("history runs --threshold 10%").expect(1, "ran on 1 host")


def test_studies_that_vary_other_settings_are_paired_too():
    after = study("after", "1,2,4 --vary engine=orbax,raw", slow=[4])
    rows = hpcckpt("compare --threshold 10% --json", study("before"), after).expect(1).json["rows"]
    assert {(row["run"], row["baseline"]) for row in rows if row["regression"]} == {(8, 3)}


def test_the_interpreter_and_its_version_both_count_as_a_difference():
    runs = [make_run(name, f"python=/opt/{name}/python") for name in "ab"]
    for path in [path for run in runs for path in run.glob("invocations/*/metadata.json")]:
        edit_json(path, lambda record: record["versions"].update(python="3.11.7"))
    assert list(hpcckpt("compare --json", *runs).json["differences"]) == ["python"]


def test_a_plot_onto_a_full_disk_costs_neither_the_table_nor_the_verdict():
    outcome = hpcckpt("compare --threshold 10% --plot /dev/full", make_run("a"), make_run("b"))
    outcome.expect(0, "write GiB/s", "no plot was written to /dev/full: No space left")
