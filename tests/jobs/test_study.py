"""Studies: on this machine, on Slurm, and on stand-ins for PBS."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from hpcckpt.records.study import Study
from tests.schedulers.test_pbs import POLARIS, await_jobs, home  # noqa: F401
from tests.support import (
    QUICK,
    collected,
    hpcckpt,
    on_call,
    python_with,
    records,
    severities,
    shell,
    start,
    until,
    with_own_mounts,
)
from tests.synthetic import START, add_records, make_run

FAILS_IN_THE_FIRST_RUN = """
if any("/01-" in word for word in sys.orig_argv) and not os.path.exists("../../mended"):
    os._exit(9)
"""


def run_dirs(study="study"):
    return sorted(Path(study).glob("0*"))


def assert_one_after_another(study="study"):
    launches = [record for run in run_dirs(study) for record in records(run)]
    spans = sorted((r["invocation_start_time"], r["invocation_end_time"]) for r in launches)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))


def synthetic(rate_of, line="--vary nodes=1,2,4,8", spread=0.01, **records):
    """A weak-scaling study in which `rate_of(nodes)` is the rate, in GiB/s."""
    hpcckpt(f"study --site slurm --size-per-node 8GiB --run-dir study --render-only {line}").expect(
        0
    )
    for _, run in Study.open("study").runs:
        mean = run.plan.bytes_per_checkpoint / 2**30 / rate_of(run.plan.write.nodes)
        add_records(
            run, seconds=lambda _, __, n, s=mean: s * (1 + spread) ** (n % 5 - 2), **records
        )
    return collected("study")


@pytest.mark.starts_jobs
def test_a_failed_run_does_not_stop_the_rest_and_submit_goes_on():
    line = "study --engine raw --checkpoints 1 --ranks-per-node 1 --vary size=1MiB,2MiB --hpc"
    python = python_with(FAILS_IN_THE_FIRST_RUN)
    outcome = hpcckpt(f"{line} --run-dir study --json --python", python)
    outcome.expect(1, "node-hours", "up to 1.998 MiB")
    assert [run["valid"] for run in outcome.json["runs"]] == [False, True]
    assert [run["varied"] for run in outcome.json["runs"]] == [{"size": n << 20} for n in (1, 2)]
    hpcckpt("status study").expect(1, "size=1MiB failed", "Next: hpcckpt submit")
    assert collected(run_dirs()[0])["next_command"].endswith("/study")
    Path("mended").touch()
    hpcckpt("submit study").expect(0, "PASS: a study of 2 runs")
    assert [len(records(run)) for run in run_dirs()] == [3, 2]
    assert_one_after_another()
    hpcckpt("clean study").expect(0, "size=1MiB: There is no")


@pytest.mark.starts_jobs
def test_a_study_that_is_killed_goes_on_from_where_it_stands():
    line = f"study {QUICK} --vary ranks_per_node=1,2 --keep --skip-checks --run-dir study"
    command = start("hpcckpt", *line.split())
    until(lambda: list(Path("study").glob("02-*/invocations/*/metadata.json")))
    command.kill()
    command.wait()
    until(lambda: "running" not in hpcckpt("status study").out)
    hpcckpt("submit study").expect(0)
    assert len(records(run_dirs()[0])) == 2


def test_a_study_that_the_disk_has_no_room_for_is_whole_or_absent():
    Path("small").mkdir()
    script = """
import os, subprocess
from click.testing import CliRunner
from hpcckpt.cli import cli
for pages in range(1, 40):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"nr_blocks={pages}", "tmpfs", "small"])
    result = CliRunner().invoke(cli, "study --vary size=1MiB,2MiB --render-only --run-dir small/s")
    if result.exit_code == 0:
        break
    assert "No space left" in result.stderr and "small/s" in result.stderr, result.stderr
    assert not (os.path.exists("small/s") and os.listdir("small/s")), pages
assert pages > 8 and CliRunner().invoke(cli, "status small/s").exit_code == 3
"""
    with_own_mounts("-c", '"$@"', "-", sys.executable, "-c", script).expect(0)


@pytest.mark.starts_jobs
def test_a_disk_that_fills_up_fails_a_run_and_the_study_goes_on_once_there_is_room():
    Path("small").mkdir()
    fill = f"'/01-' in os.getcwd() and os.system('cat /dev/zero >{Path.cwd()}/small/filler')"
    python = python_with(on_call(2, "write", fill, rank=0))
    script = f"""
mount -t tmpfs -o size=32m tmpfs small
hpcckpt study {QUICK} --hpc --vary ranks_per_node=1,2 --skip-checks --run-dir study \\
    --checkpoint-folder small --python {python}
echo "study: $?"
rm small/filler; touch study/01-ranks-per-node-1/mended; hpcckpt submit study --json >rerun.json
"""
    with_own_mounts("-c", script).expect(1, "study: 1", "No space left on device")
    runs = json.loads(Path("rerun.json").read_text())["runs"]
    assert [run["results"][0]["read"]["verified"] for run in runs] == [True, True]


@pytest.mark.xdist_group("slurm")
@pytest.mark.starts_jobs
def test_on_slurm_no_two_runs_overlap_though_nodes_are_free(cluster):
    python = python_with(FAILS_IN_THE_FIRST_RUN)
    line = f"hpcckpt study {cluster.options} --engine raw --checkpoints 2 --size-per-node 1MiB"
    cluster.sh(f"{line} --vary nodes=1,2 --keep --run-dir study --python {python}").expect(0)
    cluster.drain()
    cluster.sh("hpcckpt status study").expect(1, "nodes=2 ok ok PASS")
    assert [len(records(run)) for run in run_dirs()] == [1, 2]
    Path("mended").touch()
    report = cluster.sh("hpcckpt submit study --wait --json").expect(0).json
    assert [point["nodes"] for point in report["scaling"][0]["points"]] == [1, 2]
    assert_one_after_another()


@pytest.mark.xdist_group("slurm")
@pytest.mark.starts_jobs
def test_on_slurm_by_hand_and_cancelled(cluster):
    line = f"hpcckpt study {cluster.options} --engine raw --checkpoints 1 --nodes 1 --keep"
    line += " --vary size=1MiB,2MiB --render-only --run-dir"
    cluster.sh(f"{line} 'a study' && cd / && bash '{os.getcwd()}/a study/queue.sh'").expect(0)
    cluster.drain()
    assert collected("a study")["valid"]
    assert_one_after_another("a study")
    cluster.sh("sbatch --nodes 4 --exclusive --output /dev/null --wrap 'sleep 600'").expect(0)
    submit = "hpcckpt submit --skip-checks"
    outcome = cluster.sh(f"{line} other && {submit} other/01-* && {submit} other/02-*")
    outcome.expect(2, "would overlap size=1MiB of its study")
    cluster.sh(f"{submit} other && {submit} other").expect(0)  # It queues nothing twice.
    assert len(cluster.sh("squeue -h").out.splitlines()) == 1 + 4
    cluster.sh("hpcckpt cancel other").expect(0)
    assert cluster.sh("squeue -h -o %j").out == "wrap\n"


@pytest.mark.parametrize("how", ["submit study", "by hand", "a one-job queue"])
@pytest.mark.starts_jobs
def test_on_pbs_a_failed_write_takes_no_later_run_along(home, how):  # noqa: F811
    queue = "debug" if how == "a one-job queue" else "capacity"
    line = f"study {POLARIS} --engine raw --checkpoints 1 --nodes 1 --queue {queue} --render-only"
    python = python_with(FAILS_IN_THE_FIRST_RUN)
    hpcckpt(f"{line} --keep --vary size=1MiB,2MiB --run-dir study --python", python).expect(0)
    if how == "by hand":
        shell("bash", "study/queue.sh").expect(0)
    elif how == "a one-job queue":
        hpcckpt("submit study --skip-checks --wait").expect(1)
    else:
        hpcckpt("submit study --skip-checks").expect(0)
    await_jobs(home)
    assert [run["valid"] for run in collected("study")["runs"]] == [False, True]
    assert_one_after_another()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--vary nodes=1,2", "nodes=2: site local is this one machine"),
        ("--vary nodes", "write KEY=A,B"),
        ("--vary ndoes=1,2", "Did you mean 'nodes'"),
        ("--vary size=1GiB,2", "size=2: --size 2 is below"),
        ("--vary size=1GiB --size 2GiB", "both varied and set"),
        ("--vary size=1GiB --size-per-node 2GiB", "both set the size"),
        ("--vary site=slurm,pbs", "have one --site"),
        ("--vary size=1MiB --vary size=2MiB", "varied twice"),
        (f"--vary checkpoints={','.join(map(str, range(1, 300)))}", "the limit is 256"),
        ("--vary checkpoint_folder=.,/dev/null/a", "checkpoint_folder=/dev/null/a: "),
    ],
)
def test_all_are_checked_before_any_is_queued(line, words):
    hpcckpt(f"study --engine raw {line}").expect(2, words)
    assert not os.listdir()


def test_every_combination_with_weak_scaling_and_one_nodelist():
    line = "--vary nodes=1,2,2 --vary 'Ranks-Per-Node=2, 4' --nodelist n[1-2] --size-per-node 1GiB"
    hpcckpt(f"study --site slurm --render-only --run-dir study {line}").expect(0, "of 4 runs")
    settings = [run.plan.settings for _, run in Study.open("study").runs]
    assert [(s.nodes, s.ranks_per_node, s.size >> 30, s.nodelist) for s in settings] == [
        (1, 2, 1, "n1"),
        (1, 4, 1, "n1"),
        (2, 2, 2, "n1,n2"),
        (2, 4, 2, "n1,n2"),
    ]


def test_the_point_of_saturation():
    [write, _] = synthetic(lambda nodes: min(nodes, 4.2))["scaling"]
    assert write["saturation_nodes"] == 4 and "saturated by 4 nodes, at 4.00" in write["conclusion"]
    assert [round(point["efficiency"], 2) for point in write["points"]] == [1, 1, 1, 0.52]


@pytest.mark.parametrize(
    ("rate_of", "spread", "words"),
    [
        (lambda n: n**0.8, 0.01, "no saturation was reached"),
        (lambda n: n**0.32, 0.2, "Too noisy to show saturation. Try --checkpoints 177"),
    ],
)
def test_where_there_is_none_or_it_cannot_be_told(rate_of, spread, words):
    [write, _] = synthetic(rate_of, "--vary nodes=4,8", spread)["scaling"]
    assert write["saturation_nodes"] is None and words in write["conclusion"]


def test_runs_that_overlapped_get_a_finding_and_bend_no_curve():
    report = synthetic(lambda nodes: nodes, "--vary nodes=1,2", start=START)
    assert severities(report) == {"overlapping_run": "warning"} and report["scaling"] == []
    first, second = run_dirs()
    assert second.name in collected(first)["findings"][0]["message"]
    hpcckpt("compare", first, second).expect(0, "overlapping_run: run 1: for", "1 more like it")
    hpcckpt("history study").expect(0, "overlapped")
    shutil.rmtree(second)
    shutil.copytree(first, "study/a copy")
    assert collected(first)["findings"] == []


def test_a_lost_run_or_a_damaged_study_is_named():
    synthetic(lambda nodes: nodes, "--vary nodes=1,2,4")
    (run_dirs()[1] / "plan.json").write_text("{")
    hpcckpt("collect study").expect(1, "nodes=2: ", "is damaged", "4.00 times as fast on 4")
    plan = json.loads(Path("study/study.json").read_text())
    plan["runs"][0]["folder"] = "../elsewhere"
    Path("study/study.json").write_text(json.dumps(plan))
    hpcckpt("clean study").expect(1, "study.json is damaged")


def test_an_overlap_is_seen_across_the_edge_of_a_study():
    line = "study --site slurm --vary nodes=1 --render-only --run-dir"
    for name in ("first", "second"):
        hpcckpt(line, name).expect(0)
        add_records(Study.open(name).runs[0][1], start=START)
    assert "second/01-" in collected("first")["findings"][0]["message"]
    shutil.rmtree("second")
    run = make_run("run", start=START)
    assert str(run) in collected("first")["findings"][0]["message"]
    assert "first/01-" in collected(run)["findings"][0]["message"]
