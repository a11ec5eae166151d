"""What limited a rate. Each cause is made for real, and the rules' edges on synthetic records."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import (
    checkpoint_folder,
    collected,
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
    line = "run --engine raw --size 16MiB --checkpoints 1 --json --python"
    report = hpcckpt(line, python_with(throttled(seconds_per_mib=0.15))).expect(0).json
    assert limits(report) == [("storage", "storage")]


@pytest.mark.xdist_group("slurm")
@pytest.mark.starts_jobs
def test_one_throttled_node(cluster):
    python = python_with(throttled(seconds_per_mib=1.5, host="n2"))
    line = "--engine raw --size 3MiB --checkpoints 5 --nodes 3 --nodelist n[1-3] --wait --json"
    report = cluster.submit(f"{line} --python", python).expect(0).json
    assert limits(report) == [("slow-node", "slow-node")]
    assert report["results"][0]["write"]["changes"][0] == {"nodelist": "n1,n3", "exclude": "n2"}
    assert message_of(report, "slow_node").startswith("n2 took")


def diagnosed(seconds, cpu, busy=0.2, stages=None, engines="orbax,raw"):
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
    write = hpcckpt("collect --json", run).expect(0).json["results"][0]["write"]
    return f"{write['limited_by']}: {write['why']}"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"seconds": [60, 10], "cpu": [0.6, 0.01]}, "client-cpu: the ranks used 60% of their 64"),
        ({"seconds": [11, 10], "cpu": [0.02, 0.01]}, "storage"),
        ({"seconds": [60, 10], "cpu": [0.02, 0.01]}, "unclear"),  # The storage can do more.
        ({"seconds": [60], "cpu": [0.12], "engines": "orbax"}, "unclear"),  # One thread a rank.
        # Two ranks of the eight work, each with a thread at full speed.
        ({"seconds": [60], "cpu": [0.03], "engines": "orbax replicas=4"}, "unclear"),
        ({"seconds": [60], "cpu": [0.003], "engines": "orbax replicas=4"}, "storage"),
        ({"seconds": [0.5], "cpu": [0.01], "engines": "orbax"}, "unclear"),  # Fixed costs.
        ({"seconds": [9], "cpu": [0.2], "busy": 1, "engines": "raw"}, "unclear"),  # Crowded out.
        ({"seconds": [9, 9], "cpu": [0.02] * 2, "stages": {"copy": 0.6, "transfer": 0.4}}, "uncl"),
        (
            {"seconds": [9, 3], "cpu": [0.02] * 2, "stages": {"transfer": 0.4, "commit": 0.6}},
            "meta",
        ),
    ],
)
def test_it_names_a_cause_only_on_evidence(case, words):
    assert diagnosed(**case).startswith(words)


def test_a_run_without_the_records_is_unclear():
    assert limits(collected(make_run("run"))) == [("unclear", "unclear")]
