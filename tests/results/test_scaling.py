"""Which runs lie on a curve."""

from pathlib import Path

from hpcckpt.records.study import Study
from tests.jobs.test_study import synthetic
from tests.support import collected, hpcckpt
from tests.synthetic import add_records, make_run


def points(report):
    return {(c["name"], c["phase"]): [p["nodes"] for p in c["points"]] for c in report["scaling"]}


def test_ranks_that_all_ran_on_one_host_make_no_curve():
    study = synthetic(lambda nodes: 2.0, "--vary nodes=1,2,4", hosts=1)
    assert study["scaling"] == []
    seen = [(f["check"], f["figures"]["hosts"], f["figures"]["planned"]) for f in study["findings"]]
    assert sorted(set(seen)) == [("node_count", 1, 2), ("node_count", 1, 4)]
    hpcckpt("collect study").expect(0, "ran on 1 host")


def test_each_file_system_has_a_curve_of_its_own():
    sources = {1: "10.0.0.1@o2ib:/a", 2: "10.0.0.2@o2ib:/a"}
    runs = [make_run(f"r{n}", f"nodes={n}", source=sources[n % 2 + 1]) for n in (1, 2, 3, 4)]
    curves = points(hpcckpt("compare --json", *runs).json)
    assert curves[f"orbax on {sources[2]}", "write"] == [1, 3]
    assert curves[f"orbax on {sources[1]}", "write"] == [2, 4]


def test_a_warm_read_costs_only_its_own_point():
    line = "study --site slurm --engine orbax,raw --vary nodes=2,4,8 --run-dir study --render-only"
    hpcckpt(line).expect(0)
    for _, run in Study.open("study").runs:
        add_records(run, warm=[0] if run.plan.write.nodes == 2 else [])
    study = collected("study")
    assert not study["valid"] and points(study) == {
        ("orbax", "write"): [2, 4, 8],
        ("orbax", "read"): [4, 8],
        ("raw", "write"): [2, 4, 8],
        ("raw", "read"): [2, 4, 8],
    }


def test_a_plot_has_a_panel_only_for_a_phase_that_has_a_curve():
    hpcckpt("compare --plot p.svg", make_run("a"), make_run("b", "read_nodes=4")).expect(0)
    assert ">Read<" in Path("p.svg").read_text() and ">Write<" not in Path("p.svg").read_text()
