"""--restore-from reads what is there, says what it has checked, and changes nothing."""

import collections
import csv
import hashlib
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

from hpcckpt.direct import DirectCheckpointer
from hpcckpt.records.rundir import RunDir
from tests.support import (
    checkpoint_folder,
    collected,
    edit_json,
    files_below,
    flip_a_bit,
    hpcckpt,
    launch,
    records,
    rendered,
    severities,
    shell,
    truncate,
)
from tests.synthetic import add_records

Moments = collections.namedtuple("Moments", "mu nu")


@pytest.fixture(scope="module")
def _saved(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("saved"), np.random.default_rng(0)
    weights = jax.numpy.asarray(chance.normal(size=(1031, 1009)), "bfloat16")  # No mesh divides it.
    state = {
        "params": {"layer.0": weights},
        "opt": (Moments(jax.numpy.zeros((301, 257)), chance.random((40, 300), "f")), (), None, {}),
        "step": 3,
        "name": "x",
        "key": jax.random.key(0),
    }
    with ocp.CheckpointManager(folder / "maxtext/checkpoints") as manager:
        for step in (9, 10):
            items = {
                "items": ocp.args.PyTreeSave(state),
                "more": ocp.args.PyTreeSave({"w": weights}),
            }
            manager.save(step, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({})))
    v1.save(folder / "v1", state)
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(folder / "unpacked", state)
    with DirectCheckpointer() as checkpointer:
        checkpointer.save(folder / "direct", state)
    return folder


@pytest.fixture
def saved(_saved):
    return Path(shutil.copytree(_saved, "saved")).absolute()


def digest(folder):
    """Of every name, content and time of change."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.md5(path.read_bytes()).digest())
        for path in [folder, *folder.rglob("*")]
    }


def largest_file(folder):
    return max(files_below(folder), key=lambda path: path.stat().st_size)


def plan_in(run):
    return json.loads((run / "plan.json").read_text())


@pytest.mark.parametrize(
    ("given", "step", "trees"),
    [
        ("maxtext", "maxtext/checkpoints/10", ["items", "more"]),
        ("maxtext/checkpoints/9", "maxtext/checkpoints/9", ["items", "more"]),
        ("maxtext/checkpoints/9/items", "maxtext/checkpoints/9/items", ["."]),
        ("v1", "v1", ["state"]),
    ],
)
def test_which_step_is_restored(saved, given, step, trees):
    shutil.copytree(saved / "v1", saved / "maxtext/checkpoints/11.orbax-checkpoint-tmp")
    run = rendered(f"--site slurm --restore-from saved/{given}")
    source = plan_in(run)["source"]
    assert (source["path"], source["trees"]) == (str(saved / step), trees)
    assert {path.name for path in run.glob("*.sh")} == {"read.sh", "record.sh"}
    assert "clean" not in (run / "read.sh").read_text()
    again = rendered(f"--config {run}/settings.toml", at="again")
    assert plan_in(again)["source"] == source


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("render --restore-from nowhere", "nowhere: No such file"),
        ("render --restore-from saved/maxtext/checkpoints/9/notes", "has no _METADATA"),
        ("render --restore-from saved/v1 --engine raw", "raw cannot restore an Orbax checkpoint"),
        ("render --restore-from saved/v1 --min-write 1GiB/s", "needs a write"),
        ("render --restore-from saved/v1 --run-dir saved/v1/run", "must leave as it is"),
        ("render --restore-from saved/v1 --engine orbax-direct --o-direct", "is compressed"),
        ("tune --restore-from saved/v1 --sweep ocdbt=true,false", "has fixed that"),
        ("render --restore-from saved/v1 --site small.toml", "of memory on each node"),
    ],
)
def test_what_cannot_be_restored_is_refused_before_queueing(saved, line, words):
    Path("small.toml").write_text('extends = "slurm"\nnode_memory = "1125MiB"')
    before = digest(saved)
    hpcckpt(line).expect(2, words)
    assert digest(saved) == before


def test_datasize_gives_the_share_of_a_reading_rank_and_no_files(saved):
    one, three = (
        hpcckpt(f"datasize --restore-from saved/v1 --ranks-per-node {ranks} --json").expect(0).json
        for ranks in (1, 3)
    )
    assert three["bytes_per_rank"] < one["bytes_per_rank"] == one["bytes_per_checkpoint"]
    assert one["files_per_checkpoint"] == 0


def test_an_option_of_the_write_is_not_ignored_in_silence(saved):
    said = hpcckpt("render --restore-from saved/v1 --size 1GiB --no-compression").expect(0).text
    assert "--size, --compression have no effect" in said


def test_a_checkpoint_without_its_index_is_refused_by_that_files_name(saved):
    (saved / "v1/state/manifest.ocdbt").unlink()
    hpcckpt("render --restore-from saved/v1").expect(2, "state/manifest.ocdbt: No such file")


def test_a_node_that_is_new_to_the_run_may_still_have_read_the_files(saved):
    run = rendered("--site slurm --restore-from saved/v1")
    add_records(RunDir.open(run), filesystem="gpfs", resident_bytes=None)
    read = collected(run)["results"][0]["read"]
    assert (read["cache"], read["verified"]) == ("unproven", None) and read["gib_per_s"]


@pytest.mark.starts_jobs
def test_a_user_who_cannot_write_there_restores_on_another_mesh(saved):
    as_a_stranger = ["setpriv", "--bounding-set", "-dac_override,-fowner", "--inh-caps", "-all"]
    if shell("chown", "-R", "4321", saved).code or shell(*as_a_stranger, "true").code:
        pytest.skip("needs root")
    assert shell(*as_a_stranger, "touch", saved / "maxtext/x").code
    before = digest(saved)
    line = "run --restore-from saved/maxtext --engine orbax,orbax-direct --ranks-per-node 3"
    line += " --checkpoints 2 --run-dir run"
    command = [*as_a_stranger, sys.executable, "-m", "hpcckpt"]
    outcome = shell(*command, *line.split())
    outcome.expect(0, "PASS", "every chunk was there and decoded", "cannot be verified")
    for result in collected("run")["results"]:
        read = result["read"]
        assert (read["cache"], read["verified"], len(read["seconds"])) == ("cold", None, 2)
        assert result["bytes_per_checkpoint"] > 2 * 1031 * 1009 * 2
    hpcckpt("collect run --nodes-csv nodes.csv --junit junit.xml --prometheus run.prom").expect(0)
    with open("nodes.csv") as nodes:
        assert [row["phase"] for row in csv.DictReader(nodes)] == ["read", "read"]
    for verb in ("status", "cancel", "clean"):
        hpcckpt(verb, "run").expect(0)
    assert digest(saved) == before


@pytest.mark.starts_jobs
@pytest.mark.parametrize(
    ("name", "engine", "damage"),
    [("direct", "orbax", flip_a_bit), ("direct", "orbax-direct", truncate)],
)
def test_damage_fails_the_run_with_the_files_name(saved, name, engine, damage):
    run = rendered(f"--restore-from saved/{name} --engine {engine} --ranks-per-node 1")
    damage(file := largest_file(saved / name))
    before = digest(saved)
    launch(run, "read").expect(1)
    assert file.name in records(run)[0]["error"]
    report = collected(run)
    assert (report["outcome"], report["results"][0]["read"]["gib_per_s"]) == ("invalid", None)
    assert f"saved/{name}" in report["findings"][0]["figures"]["checkpoints"][0]
    hpcckpt("clean", run).expect(0, "leaves")
    assert digest(saved) == before


@pytest.mark.starts_jobs
def test_a_checkpoint_whose_missing_chunks_read_as_zeros_is_never_called_whole(saved):
    largest_file(saved / "unpacked").unlink()
    flag = "store_array_data_equal_to_fill_value"
    edit_json(saved / "unpacked/_METADATA", lambda metadata: metadata.pop(flag))
    line = "run --restore-from saved/unpacked --engine orbax,orbax-direct --checkpoints 1"
    outcome = hpcckpt(f"{line} --run-dir run")
    assert "every chunk was there" not in outcome.expect(3, "lacks 1 chunk").text
    assert severities(collected("run"))["absent_chunks"] == "error"


@pytest.mark.starts_jobs
def test_a_study_reads_a_kept_run_on_other_ranks_and_writes_nothing():
    hpcckpt(
        "run --size 4MiB --checkpoints 3 --keep-last 2 --engine raw,hdf5 --keep --run-dir first"
    )
    first = Path("first").absolute()
    before = digest(first)
    line = "study --restore-from first --vary read_ranks_per_node=1,3 --run-dir study --json"
    for run in hpcckpt(line).expect(0).json["runs"]:
        reads = {each["name"]: each["read"] for each in run["results"]}
        assert list(reads) == ["raw", "hdf5"]
        for read in reads.values():
            assert (read["verified"], read["cache"], len(read["seconds"])) == (True, "cold", 2)
    hpcckpt("clean study").expect(0)
    hpcckpt("compare study").expect(0, "read")
    hpcckpt("history study --threshold 10%").expect(3, "Needs 3")
    assert digest(first) == before and not list(Path("study").rglob("step-*"))

    hpcckpt("render --restore-from first --engine orbax").expect(2, "no checkpoints of orbax")
    hpcckpt("render --restore-from first --checkpoints 3").expect(2, "has kept 2 checkpoints")
    shutil.rmtree(checkpoint_folder(first) / "001-write/1-hdf5/step-2")  # It will not be read.
    flip_a_bit(largest_file(checkpoint_folder(first) / "001-write/1-hdf5/step-3"))
    line = "run --restore-from first --engine hdf5 --checkpoints 1"
    hpcckpt(line).expect(1, "wrong_bytes")
    hpcckpt("clean first").expect(0)
    hpcckpt(line).expect(2, "the checkpoints are not in")
