"""collect's exports, each through a real reader of its format."""

import csv
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from junitparser import JUnitXml
from prometheus_client.parser import text_string_to_metric_families

from hpcckpt.results.exports.junit import as_junit
from hpcckpt.results.exports.prometheus import as_prometheus
from hpcckpt.results.judged.stalls import Waits
from hpcckpt.text import GIB
from tests.jobs.test_study import run_dirs, synthetic
from tests.results.test_gates import UNPROVEN
from tests.results.test_stall_gate import frozen, steady, with_phase
from tests.support import edit_json, hpcckpt, rendered, shell
from tests.synthetic import make_run

ALL = "--junit a.xml --prometheus a.prom --nodes-csv a.csv"
SMALL = "size=2GiB checkpoints=3"  # 1 GiB/s.


def suites():
    return list(JUnitXml.fromfile("a.xml"))


def results(suite):
    return [type(case.result[0]).__name__ if case.result else "Pass" for case in suite]


def properties(suite):
    return {each.name: each.value for each in suite.properties()}


def gauge(name, by):
    families = text_string_to_metric_families(Path("a.prom").read_bytes().decode())
    samples = [each for family in families for each in family.samples]
    return {each.labels[by]: each.value for each in samples if each.name == f"hpcckpt_{name}"}


def rows():
    with open("a.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("least", "records", "code", "outcome", "cases", "met", "rates", "bounds"),
    [
        ("500MiB/s", {}, 0, "pass", ["Pass", "Pass"], [1], ["write", "read"], []),
        ("2GiB/s", {}, 1, "below-target", ["Pass", "Failure"], [0], ["write", "read"], []),
        ("500MiB/s", UNPROVEN, 3, "invalid", ["Pass", "Error"], [], ["write"], ["read"]),
        ("2GiB/s", {"warm": [0]}, 1, "invalid", ["Error", "Skipped"], [], ["write"], []),
        ("2GiB/s", {"gap": 100}, 1, "invalid", ["Error", "Skipped"], [], [], []),
        ("2GiB/s", None, 3, "unfinished", ["Error", "Skipped"], [], [], []),
    ],
)
def test_each_outcome(least, records, code, outcome, cases, met, rates, bounds):
    if records is None:
        rendered(f"--site slurm --min-read {least}")
    else:
        make_run("run", f"{SMALL} min_read={least}", **records)
    hpcckpt(f"collect run {ALL}").expect(code)
    [suite] = suites()
    assert results(suite) == cases
    assert (suite.tests, suite.failures, suite.errors) == (
        2,
        *map(cases.count, ["Failure", "Error"]),
    )
    assert [name for name, on in gauge("run_outcome", "outcome").items() if on] == [outcome]
    assert list(gauge("target_met", "target").values()) == met
    in_junit = {k: float(v) for k, v in properties(suite).items() if k.endswith("gib_per_s")}
    for name, phases in (("", rates), ("upper_bound_", bounds)):
        found = gauge(f"rate_{name}bytes_per_second", "phase")
        assert found == pytest.approx(dict.fromkeys(phases, GIB), rel=0.01)
        assert all(in_junit.pop(f"orbax.{p}.{name}gib_per_s") * GIB == found[p] for p in phases)
    assert not in_junit
    assert {row["phase"] for row in rows() if row["gib_per_s"]} == {*rates, *bounds}


def test_every_node_has_its_row():
    asked = "engine=raw nodes=128 ranks_per_node=1 size=128GiB checkpoints=3"
    make_run("run", asked, node_share=lambda node, _: 1 if node == 77 else 0.25)
    hpcckpt("collect run --nodes-csv a.csv").expect(0)
    assert [row["host"] for row in rows()] == [f"x{n}" for n in range(128)] * 2
    slow = [row for row in rows() if row["is_slow"] == "true"]
    assert [(row["host"], row["seconds"]) for row in slow] == [("x77", "6.0")] * 2
    rates = [float(row["gib_per_s"]) for row in rows()[76:78]]
    assert rates == pytest.approx([2, 0.5], rel=0.05)


def test_a_study_has_each_run_and_misses_a_lost_one():
    synthetic(lambda nodes: nodes, "--vary nodes=1,2,4 --checkpoints 2 --min-write 1.5GiB/s")
    shutil.rmtree(run_dirs()[2])
    hpcckpt(f"collect study {ALL}").expect(1)
    assert {suite.name: results(suite) for suite in suites()} == {
        "hpcckpt nodes=1": ["Pass", "Failure"],
        "hpcckpt nodes=2": ["Pass", "Pass"],
        "hpcckpt study": ["Error"],
    }
    assert gauge("target_met", "varied") == {"nodes=1": 0, "nodes=2": 1}
    assert gauge("study_outcome", "outcome")["invalid"] == 1
    assert [row["host"] for row in rows() if row["phase"] == "read"] == ["x0", "x0", "x1"]


def test_the_users_text_stays_text():
    label = '=1+1,"a\\n" <b>&é\n} 1\r\x1b[0m'
    run = make_run("run", SMALL)
    edit_json(run / "plan.json", lambda plan: plan["settings"].update(label=label))
    run = run.rename("a\rb")
    hpcckpt(f"collect {ALL}", run).expect(0)
    assert properties(suites()[0])["label"] == label.replace("\x1b", "\\x1b")
    assert list(gauge("run_info", "label")) == [label]
    cells = {(row["label"], Path(row["run_dir"]).name) for row in rows()}
    assert cells == {("'" + label.replace("\r", "\\r"), "a\\rb")}


def test_a_path_that_is_not_utf8_is_escaped():
    run = steady()
    run = replace(run, measured=replace(run.measured, run_dir="caf\udce9"))
    export(run)
    assert (
        [properties(suites()[0])["run_dir"]] == list(gauge("run_info", "run_dir")) == ["caf\\udce9"]
    )


def export(run):
    Path("a.xml").write_text(as_junit([("", run)]))
    Path("a.prom").write_text(as_prometheus([("", run)]))


def test_stalls_are_counted_only_where_there_is_a_timeline():
    export(frozen(15.0))
    assert gauge("stalls", "phase") == {"write": 1}
    assert gauge("longest_stall_seconds", "phase") == {"write": 15}
    assert {k: v for k, v in properties(suites()[0]).items() if "stall" in k} == {
        "orbax.write.stalls": "1",
        "orbax.write.longest_stall_seconds": "15.0",
    }
    export(with_phase(steady(), "read", waits=Waits(are_known=True)))
    assert gauge("stalls", "phase") == {"read": 0}


def test_a_file_that_cannot_be_written_is_an_error_and_costs_no_other():
    run = make_run("run", SMALL)
    Path("a.prom").write_text("old")
    with open("a.prom") as held:  # A reader that has begun keeps the whole of the old file.
        outcome = hpcckpt("collect run --junit none/a.xml --prometheus a.prom")
        assert held.read() == "old"
    outcome.expect(1, "none/a.xml was not written: No such file or directory", "Name a file")
    assert gauge("run_outcome", "outcome")["pass"] == 1 and (run / "report.json").exists()
    hpcckpt("collect run --junit a --nodes-csv ./a").expect(2, "the same file")
    hpcckpt("collect run --junit run").expect(2, "is a directory")


def test_help_and_status_load_no_library_of_the_exports():
    script = "import sys, hpcckpt.cli, hpcckpt.workflows.status; print(*sys.modules)"
    loaded = shell(sys.executable, "-c", script).expect(0).out.split()
    assert "click" in loaded and not {"prometheus_client", "xml.etree"} & set(loaded)
