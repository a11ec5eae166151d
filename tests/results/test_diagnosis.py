"""What limited a rate. Each cause is made for real, and the rules' edges on synthetic records."""

import os
import sys
from pathlib import Path

import pytest

from tests.jobs.test_study import synthetic
from tests.support import (
    checkpoint_folder,
    collected,
    edit_json,
    executable,
    hpcckpt,
    message_of,
    python_with,
    throttled,
)
from tests.synthetic import make_run


def limits(report):
    return [(r["write"]["limited_by"], r["read"]["limited_by"]) for r in report["results"]]


@pytest.mark.starts_jobs
def test_compression_on_one_core():
    core = min(os.sched_getaffinity(0))
    python = executable("one-core", f'exec taskset --cpu-list {core} {sys.executable} "$@"')
    line = "run --size 192MiB --checkpoints 1 --ranks-per-node 1 --json --python"
    [result] = hpcckpt(line, python).expect(0).json["results"]
    assert (result["read"]["limited_by"], result["read"]["cores"]) == ("client-cpu", 1)
    assert (
        "of their 1 core" in result["read"]["why"] and "--no-compression" in result["read"]["why"]
    )


@pytest.mark.starts_jobs
def test_thousands_of_tiny_files():
    options = "--no-ocdbt --chunk-size 4KiB --weights-only --keep --run-dir run"
    report = hpcckpt(f"run --size 4MiB --checkpoints 1 --json {options}").expect(0).json
    write = report["results"][0]["write"]
    [checkpoint] = checkpoint_folder("run").glob("*/*/step-1")
    assert write["files"] == 1 + len(list(checkpoint.rglob("*"))) > 1000
    assert limits(report) == [("metadata", "metadata")] and write["changes"][0] == {"ocdbt": True}
    assert sum(write["stages"].values()) == pytest.approx(write["seconds"][0], abs=1e-4)
    assert write["stages"]["commit"] > 0
    assert "malformed" not in Path("run/logs/002-read.log").read_text()  # Orbax's false alarm.


@pytest.mark.starts_jobs
def test_a_throttled_disk():
    line = "run --engine raw,orbax-direct --size 16MiB --checkpoints 1 --json --python"
    report = hpcckpt(line, python_with(throttled(seconds_per_mib=0.25))).expect(0).json
    assert limits(report) == [("storage", "storage")] * 2
    assert report["results"][0]["write"]["changes"] == []  # This machine has no more nodes.


@pytest.mark.xdist_group("slurm")
@pytest.mark.starts_jobs
def test_one_throttled_node(cluster):
    python = python_with(throttled(seconds_per_mib=0.8, host="n2"))
    line = "--engine raw --size 3MiB --checkpoints 5 --nodes 3 --nodelist n[1-3] --wait --json"
    report = cluster.submit(f"{line} --python", python).expect(0).json
    assert limits(report) == [("slow-node", "slow-node")]
    assert report["results"][0]["write"]["changes"][0] == {"nodelist": "n1,n3", "exclude": "n2"}
    assert message_of(report, "slow_node").startswith("n2 took")


def diagnosed(seconds, cpu, busy=0.2, stages=None, engines="orbax,raw", striping=""):
    """The first engine's write, on 8 ranks with 64 cores. `cpu` is each engine's share of those."""

    def fields(_, variant):
        shares = (stages if variant == 0 else None) or {"transfer": 1}
        return {
            "stages": {name: share * seconds[variant] for name, share in shares.items()},
            "cores": 64,
            "cpu_seconds": 64 * cpu[variant] * seconds[variant],
            "busy_share": busy,
        }

    run = make_run("run", f"engine={engines}", seconds=lambda _, v, n: seconds[v], fields=fields)
    record = run / "invocations/001-write/metadata.json"
    edit_json(record, lambda fields: fields.update(striping=striping))
    return hpcckpt("collect --json", run).expect(0).json["results"][0]["write"]


@pytest.mark.parametrize(
    ("case", "limit"),
    [
        ({"seconds": [60, 10], "cpu": [0.6, 0.01]}, "client-cpu"),
        ({"seconds": [11, 10], "cpu": [0.02, 0.01]}, "storage"),
        ({"seconds": [10, 11], "cpu": [0.01, 0.02], "engines": "raw,orbax"}, "storage"),
        ({"seconds": [60, 10], "cpu": [0.02, 0.01]}, "unclear"),  # The storage can do more.
        ({"seconds": [10, 60], "cpu": [0.02, 0.01]}, "unclear"),  # raw was no ceiling.
        ({"seconds": [10, 12], "cpu": [0.02, 0.01]}, "unclear"),
        ({"seconds": [0.13, 0.12], "cpu": [0.02, 0.01]}, "unclear"),  # Fixed costs.
        ({"seconds": [11, 10], "cpu": [0.02, 0.9]}, "unclear"),  # raw was short of CPU.
        ({"seconds": [11, 10], "cpu": [0.12, 0.01]}, "unclear"),  # One thread a rank.
        # Idle cores alone are no evidence.
        ({"seconds": [60], "cpu": [0.003], "engines": "orbax"}, "unclear"),
        ({"seconds": [60], "cpu": [0.003], "engines": "raw"}, "unclear"),
        # Two ranks of the eight work, each with a thread at full speed.
        ({"seconds": [9, 9], "cpu": [0.03, 0.003], "engines": "orbax,raw replicas=4"}, "unclear"),
        ({"seconds": [9, 9], "cpu": [0.003] * 2, "engines": "orbax,raw replicas=4"}, "storage"),
        ({"seconds": [9, 9], "cpu": [0.11, 0.2], "busy": 1}, "unclear"),  # Crowded out.
        (
            {"seconds": [9, 9], "cpu": [0.02] * 2, "stages": {"copy": 0.6, "transfer": 0.4}},
            "unclear",
        ),
        (
            {"seconds": [9, 3], "cpu": [0.02] * 2, "stages": {"transfer": 0.4, "commit": 0.6}},
            "metadata",
        ),
    ],
)
def test_it_names_a_cause_only_on_evidence(case, limit):
    assert diagnosed(**case)["limited_by"] == limit


@pytest.mark.parametrize(
    ("nodes", "striping", "advised"),
    [
        (2, "stripe_count: 1 stripe_size: 1048576 pattern: raid0 stripe_offset: -1", [2]),
        (2, "stripe_count: -1 stripe_size: 1048576 pattern: raid0 stripe_offset: -1", []),
        (64, "stripe_count: 1 stripe_size: 1048576 pattern: raid0 stripe_offset: -1", []),
        (64, "stripe_count: -1 stripe_size: 1048576 pattern: raid0 stripe_offset: -1", [1]),
        (2, "lcm_entry_count: 2 stripe_count: 1 stripe_size: 1048576 stripe_count: 8", []),
        (2, "", []),
    ],
)
def test_striping_advice_suits_a_file_for_each_rank(nodes, striping, advised):
    write = diagnosed([11, 10], [0.02, 0.01], engines=f"orbax,raw nodes={nodes}", striping=striping)
    assert [each["stripe_count"] for each in write["changes"] if "stripe_count" in each] == advised


def test_in_a_study_a_flat_curve_is_evidence_of_storage():
    def fields(*_):
        return {"stages": {"transfer": 1000}, "cores": 64, "cpu_seconds": 1}

    study = synthetic(lambda nodes: min(nodes, 2), "--vary nodes=1,2,4 --engine raw", fields=fields)
    assert [limits(run)[0][0] for run in study["runs"]] == ["unclear", "storage", "storage"]
    assert ",storage," in Path("study/report.csv").read_text()


def test_reads_that_a_cache_may_have_served_say_nothing_of_storage():
    step = {"stages": {"transfer": 2}, "cores": 64, "cpu_seconds": 1}
    run = make_run("run", "engine=orbax,raw", filesystem="fuse.other", fields=lambda *_: step)
    assert limits(collected(run)) == [("storage", "unclear")] * 2


def test_a_faster_read_that_a_cache_may_have_served_blames_no_cpu():
    def fields(_, variant):
        return {"stages": {"transfer": 1}, "cores": 10, "cpu_seconds": (60, 1)[variant]}

    records = {"seconds": lambda _, v, n: (10, 1)[v], "fields": fields, "filesystem": "fuse.other"}
    run = make_run("run", "engine=orbax,hdf5 checkpoints=2", **records)
    assert limits(collected(run))[0] == ("client-cpu", "unclear")


def test_a_read_that_is_short_of_cores_is_given_more_readers():
    step = {"stages": {"transfer": 2}, "cores": 4, "cpu_seconds": 8}
    [result] = collected(make_run("run", "read_nodes=1", fields=lambda *_: step))["results"]
    assert {"read_nodes": 2} in result["read"]["changes"]


def test_a_second_node_that_is_very_slow_is_named_too():
    run = make_run("run", "nodes=8", node_share=lambda node, _: {1: 1, 2: 0.4}.get(node, 0.1))
    assert collected(run)["results"][0]["write"]["slow_nodes"] == ["x1", "x2"]


def test_only_the_nodes_that_held_the_others_up_are_blamed():
    def share(node, number):
        return [0.11, 0.13, 1, 0.2][node] * (1 - (node + number) % 3 / 50)

    report = collected(make_run("run", "nodes=4", seconds=lambda *_: 9, node_share=share))
    assert report["results"][0]["write"]["slow_nodes"] == ["x2"]


def test_a_run_without_the_records_is_unclear():
    assert limits(collected(make_run("run"))) == [("unclear", "unclear")]
