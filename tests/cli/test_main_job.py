"""Write job, read job and collect, with real MPI and real Orbax."""

import json
import os
import socket
import sys
from datetime import datetime
from pathlib import Path

import pytest

from tests.support import (
    ONE_RANK,
    QUICK,
    checkpoint_folder,
    collected,
    files_below,
    hpcckpt,
    launch,
    python_with,
    records,
    rendered,
    severities,
    shell,
)

pytestmark = pytest.mark.xdist_group("main job")


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """Started elsewhere than its jobs, with a secret and a silent proxy in the environment."""
    folder = tmp_path_factory.mktemp("kept")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        proxy = f"http://127.0.0.1:{silent.getsockname()[1]}"
        extra = {"https_proxy": proxy, "http_proxy": proxy, "no_proxy": "", "A_TOKEN": "s3cr3t"}
        line = "hpcckpt run --size 16MiB --keep --run-dir run --checkpoint-folder ./ckpt --json"
        outcome = shell(*line.split(), cwd=folder, env=os.environ | extra)
    return folder / "run", outcome.expect(0)


@pytest.mark.starts_jobs
def test_the_json_holds_the_contract(kept):
    report = kept[1].json
    assert (report["format"], report["valid"], report["hpc"]) == (1, True, False)
    assert report["findings"] == []
    assert 0 <= report["gap_seconds"] <= 30
    [result] = report["results"]
    assert result["engine"] == "orbax"
    assert result["bytes_per_checkpoint"] == pytest.approx(16 * 2**20, rel=0.05)
    for phase in ("write", "read"):
        seconds = result[phase]["seconds"]
        assert len(seconds) == 3
        total = 3 * result["bytes_per_checkpoint"] / 2**30
        assert result[phase]["gib_per_s"] == pytest.approx(total / sum(seconds))
    assert (result["read"]["cache"], result["read"]["verified"]) == ("cold", True)
    assert json.loads((kept[0] / "report.json").read_text()) == report


@pytest.mark.starts_jobs
def test_progress_is_shown(kept):
    kept[1].expect(0, "save 1/3 orbax", "restore 3/3 orbax")


@pytest.mark.starts_jobs
def test_each_phase_stamps_its_arguments(kept):
    write, read = records(kept[0])
    for record, phase, counts in ((write, "write", (3, 0)), (read, "read", (0, 3))):
        args = record["args"]
        assert (record["phase"], record["status"], record["error"]) == (phase, "ok", None)
        assert (args["num_checkpoints_write"], args["num_checkpoints_read"]) == counts
        assert args["hpc"] is False
        assert datetime.fromisoformat(record["invocation_end_time"]).tzinfo
        assert {"jax", "orbax-checkpoint", "mpi"} <= record["versions"].keys()
    assert write["job_id"] != read["job_id"]


@pytest.mark.starts_jobs
def test_an_async_save_records_its_blocking_time(kept):
    steps = records(kept[0])[0]["steps"]
    assert all(step["blocking_seconds"] < step["seconds"] for step in steps)


@pytest.mark.starts_jobs
def test_records_hold_nothing_from_the_environment(kept):
    assert not [path for path in files_below(kept[0]) if b"s3cr3t" in path.read_bytes()]


@pytest.mark.starts_jobs
def test_plain_orbax_restores_a_kept_checkpoint(kept):
    [path] = checkpoint_folder(kept[0]).glob("*/*/step-3")
    assert path.is_relative_to(kept[0].parent / "ckpt")
    script = """
import collections, json, sys, jax, numpy
from orbax.checkpoint import v1 as ocp
shapes = ocp.metadata(sys.argv[1]).metadata
state = ocp.load(sys.argv[1], jax.tree.map(lambda s: numpy.empty(s.shape, s.dtype), shapes))
sizes = collections.Counter()
for leaf in jax.tree.leaves(state):
    assert 0.005 < leaf.astype("float32").std() < 0.05
    sizes[leaf.dtype.name] += leaf.nbytes
print(json.dumps(sizes))
"""
    sizes = shell(sys.executable, "-c", script, path).expect(0).json
    assert sizes["float32"] == 6 * sizes["bfloat16"]
    assert sum(sizes.values()) == kept[1].json["results"][0]["bytes_per_checkpoint"]


@pytest.mark.starts_jobs
def test_the_table_says_what_matters(kept):
    words = ("PASS", "write GiB/s", "read GiB/s", "cold", "yes")
    hpcckpt("collect", kept[0]).expect(0, *words, f"{kept[0]}/report.html")


@pytest.mark.starts_jobs
def test_a_good_read_removes_the_checkpoints_and_nothing_else():
    Path("scratch").mkdir()
    Path("scratch/mine").write_text("precious")
    hpcckpt(f"run {ONE_RANK} --run-dir run --checkpoint-folder scratch").expect(0)
    assert os.listdir("scratch") == ["mine"]
    launch(Path("run"), "read").expect(1, "A good read removes them", "Run write.sh again")


@pytest.mark.starts_jobs
def test_scripts_run_by_hand_from_anywhere_and_inspection_is_no_invocation():
    hpcckpt(f"datasize {QUICK} --run-dir run").expect(0)
    hpcckpt(f"configview {QUICK} --run-dir run").expect(0)
    assert os.listdir() == []
    run = rendered(ONE_RANK, at="a b/50%j x#y'$(touch pwned)")
    hpcckpt("collect", run).expect(3, "UNFINISHED")
    launch(run, "write", cwd="/").expect(0)
    hpcckpt("collect", run).expect(3, "Run the read job")
    hpcckpt("status", run).expect(3, "not submitted")
    launch(run, "read", cwd="/").expect(0)
    assert [record["phase"] for record in records(run)] == ["write", "read"]
    hpcckpt("status", run).expect(0)
    hpcckpt("collect", run).expect(0)
    assert not list(Path().rglob("pwned"))


@pytest.mark.starts_jobs
def test_the_read_says_in_one_sentence_that_the_write_did_not_finish():
    run = rendered(ONE_RANK)
    outcome = launch(run, "read").expect(1, "the write job did not finish")
    assert "Traceback" not in outcome.text


@pytest.mark.starts_jobs
def test_set_up_and_imports_are_not_part_of_the_gap():
    marked = "open(f'{PHASE}-imported', 'w').write(str(__import__('time').time()))"
    Path("slow.toml").write_text('extends = "local"\nsetup = ["date +%s.%N >set-up; sleep 0.2"]')
    run = rendered(f"{ONE_RANK} --site slow.toml --python", python_with(marked))
    hpcckpt("submit --skip-checks", run).expect(0)
    started = datetime.fromisoformat(records(run)[1]["invocation_start_time"]).timestamp()
    assert started < float((run / "set-up").read_text())
    assert started < float((run / "read-imported").read_text())


@pytest.mark.starts_jobs
def test_raw_and_hdf5_do_not_load_jax():
    python = python_with("sys.modules['jax'] = None")
    hpcckpt(f"run {ONE_RANK} --engine hdf5 --python", python).expect(0, "% of raw")


@pytest.mark.parametrize(("flag", "severity"), [("--hpc", "warning"), ("--no-hpc", "error")])
@pytest.mark.starts_jobs
def test_a_repeated_read_is_a_third_invocation(flag, severity):
    run = rendered(f"{ONE_RANK} --keep {flag}")
    for phase in ("write", "read", "read"):
        launch(run, phase).expect(0)
    report = collected(run)
    assert severities(report) == {"checkpoint_invocation_structure": severity}
    assert report["valid"] is report["hpc"] is (flag == "--hpc")
    assert report["results"][0]["read"]["seconds"] == [
        step["seconds"] for step in records(run)[2]["steps"]
    ]
