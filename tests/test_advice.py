"""tune, compare and the checkpoint interval."""

import json
import sys
from pathlib import Path

import pytest

from hpcckpt.results.advice import interval
from tests.support import collected, edit_json, hpcckpt, shell
from tests.synthetic import make_run


def test_young_and_dalys_interval():
    advice = interval.optimum(blocking=10, commit=10, restore=0, mtbf=28.8 * 3600)
    assert advice.seconds == 24 * 60
    assert advice.lost_share == pytest.approx(0.014, abs=5e-4)
    assert interval.optimum(blocking=0.01, commit=600, restore=0, mtbf=3600).seconds == 600


def test_the_interval_uses_blocking_time_and_says_what_flatters():
    run = make_run("run", seconds=lambda *_: 20.0)
    hpcckpt("collect --mtbf 28.8h", run).expect(0, "every 24 min", "1.4%", "device-to-host")
    hpcckpt("collect", run).expect(0, "arXiv:2410.21680")
    hpcckpt("collect", make_run("tiny", seconds=lambda *_: 0.1)).expect(0, "measures overhead")


def test_an_invalid_run_gets_no_advice():
    assert collected(make_run("run", filesystem="tmpfs"))["results"][0]["intervals"] == []


def tuned(name, means, sweep):
    def seconds(_, variant, number):
        return means[variant] + number / 10

    return collected(make_run(name, "checkpoints=3", seconds=seconds, sweep=sweep))["tuning"]


def test_a_ranking_knows_overlapping_spreads():
    tuning = tuned("run", [9, 4.1, 4], ["chunk_size=0,64MiB,16MiB"])
    remarks = [(rank["name"], rank["remark"]) for rank in tuning["ranking"]]
    assert remarks == [
        ("orbax chunk_size=16MiB", "fastest"),
        ("orbax chunk_size=64MiB", "no real difference"),
        ("orbax", "2.19 times as long"),
    ]
    settings = [line.partition("  #")[0] for line in tuning["maxtext_settings"].splitlines()]
    assert hpcckpt("configview --json", *settings).json["settings"]["chunk_size"] == 2**24


def test_the_winners_code_runs_and_has_its_effect():
    stock = tuned("a", [9, 4], ["compression=true,false"])["orbax_code"]
    direct = tuned("b", [9, 4], ["engine=orbax,orbax-direct"])["orbax_code"]
    script = """
import pathlib, sys, jax
state = abstract_state = {"w": jax.numpy.ones(2**18)}
for index, code in enumerate(sys.argv[1:]):
    path, restored = pathlib.Path(f"step{index}").absolute(), None
    exec(code)
    assert (restored["w"] == 1).all()
    assert sum(file.stat().st_size for file in path.rglob("*")) > 2**20, "it was compressed"
"""
    shell(sys.executable, "-c", script, stock, direct).expect(0)
    assert "DirectCheckpointer" in direct


def test_the_default_sweep_runs_in_one_pair_of_jobs():
    outcome = hpcckpt("tune --size 2MiB --weights-only --checkpoints 1 --run-dir run")
    outcome.expect(0, "7 variants", "Needs up to", "a job", "too few checkpoints", "# MaxText")
    report = json.loads(Path("run/report.json").read_text())
    assert len(report["launches"]) == 2 and len(report["tuning"]["ranking"]) == 7
    assert {(r["read"]["cache"], r["read"]["verified"]) for r in report["results"]} == {
        ("cold", True)
    }


def test_compare_gives_ratios_and_differences_and_plots_scaling():
    make_run("two", seconds=lambda _, __, number: 4.0 + number % 2)
    make_run("four", "nodes=4", seconds=lambda _, __, number: 2.0 + number % 2 / 2)
    edit_json(
        Path("four/invocations/002-read/metadata.json"), lambda r: r["versions"].update(jax="2")
    )
    comparison = hpcckpt("compare two four --json").expect(0).json
    assert comparison["differences"] == {"nodes": [2, 4], "read_nodes": [2, 4], "jax": ["1", "2"]}
    row = comparison["rows"][2]
    assert row["ratio"] == 2
    assert row["uncertainty"] == pytest.approx(2 * 2 * 2**0.5 * (0.5 / 3) / 4.5)
    assert ">nodes<" in Path("hpcckpt-scaling.svg").read_text()
    hpcckpt("compare two two").expect(0, "no real difference", "are the same")


def test_a_threshold_catches_regressions_and_invalid_runs():
    make_run("base")
    make_run("slow", seconds=lambda phase, *_: 2.5 if phase == "read" else 2.0)
    make_run("warm", filesystem="tmpfs", seconds=lambda *_: 0.1)
    hpcckpt("compare base slow").expect(0, "0.80")
    hpcckpt("compare base slow --threshold 25%").expect(0)
    hpcckpt("compare base slow --threshold 10%").expect(1, "run 2 regressed: orbax, read")
    assert "20.00" not in hpcckpt("compare base warm").expect(1, "run 2 is invalid").text
    hpcckpt("compare base").expect(2, "two or more")


def test_a_report_says_when_raw_was_not_the_ceiling():
    def run(name, of_raw):
        return make_run(
            name, "engine=raw,orbax", seconds=lambda _, v, n: (2.0 if v else of_raw) + n % 2
        )

    hpcckpt("collect", run("beaten", 7.0)).expect(
        0, "raw was not the ceiling", "orbax wrote at 300%"
    )
    assert "not the ceiling" not in hpcckpt("collect", run("tied", 2.1)).text


def test_tune_sweeps_the_io_options_but_not_against_o_direct():
    line = "tune --engine raw --render-only"
    hpcckpt(line).expect(0, "raw buffered=true", "raw io_threads=32", "raw io_block=1MiB")
    assert "buffered" not in hpcckpt(f"{line} --o-direct").expect(0).text
