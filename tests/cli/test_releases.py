"""The wheel, and what an earlier release has stored."""

import itertools
import json
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from hpcckpt.cli import cli
from tests.support import (
    ONE_RANK,
    ROOT,
    checkpoint_folder,
    collected,
    hpcckpt,
    in_second_step,
    launch,
    records,
    rendered,
    shell,
)


@pytest.mark.starts_jobs
def test_the_wheel_runs_from_anywhere():
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
    ]
    shell(*pip, "--target", "installed", ROOT).expect(0)
    installed = Path("installed").absolute()
    assert {path.name for path in installed.iterdir() if "." not in path.name} == {"hpcckpt", "bin"}
    command, env = installed / "bin/hpcckpt", os.environ | {"PYTHONPATH": str(installed)}
    shell(command, "sites", "lumi", env=env).expect(0, f"{installed}/hpcckpt/site_profiles")
    shell(command, "run", *ONE_RANK.split(), "--skip-checks", env=env).expect(
        0, "PASS", "report.html"
    )


def test_the_lock_holds_every_dependency_within_its_bounds_and_names_no_host():
    lock = (ROOT / ".ci/constraints.txt").read_text()
    pins = [Requirement(line) for line in lock.splitlines() if not line.startswith("#")]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for line in itertools.chain(
        project["dependencies"], *project["optional-dependencies"].values()
    ):
        wanted = Requirement(line)
        locked = [each.version for pin in pins if pin.name == wanted.name for each in pin.specifier]
        assert locked and all(map(wanted.specifier.contains, locked)), f"{line}: run make lock"
    assert "://" not in lock


@pytest.fixture
def stored():
    return Path(shutil.copytree(ROOT / "tests/format-1", "stored")).absolute()


def test_a_run_of_format_one_collects(stored):
    report = collected(stored / "run")
    assert (report["valid"], report["findings"]) == (True, [])
    assert [result["engine"] for result in report["results"]] == [
        "orbax",
        "orbax-direct",
        "hdf5",
        "raw",
    ]
    assert {result["read"]["cache"] for result in report["results"]} == {"cold"}
    assert report["results"][0]["write"]["gib_per_s"] == pytest.approx(0.00018368773253192916)
    hpcckpt("status", stored / "run").expect(0)


def test_a_profile_of_format_one_loads(stored):
    line = "render --run-dir run --platform gpu --site"
    hpcckpt(line, stored / "site.toml").expect(0)
    script = Path("run/write.sh").read_text()
    for words in ("--qos=long", "--gpus-per-node=2", "module load a", "export A=1", "--label"):
        assert words in script


@pytest.fixture
def written(stored):
    """The stored run as its write job left it, with the scripts that were rendered for it."""
    run = stored / "run"
    shutil.rmtree(run / "invocations/002-read")
    shutil.copytree(stored / "scripts", run, dirs_exist_ok=True)
    for path in (run / "plan.json", *run.glob("*.sh")):
        path.write_text(path.read_text().replace("/home/user", str(stored)))
    return run


@pytest.mark.starts_jobs
def test_a_write_of_format_one_is_read_by_its_own_scripts(written):
    hpcckpt("status", written).expect(3, "not submitted")
    report = hpcckpt("submit --json", written).json
    assert [result["read"]["verified"] for result in report["results"]] == [True] * 4
    assert records(written)[1]["status"] == "ok"


@pytest.mark.starts_jobs
def test_scripts_of_format_one_still_learn_why_their_ranks_failed(written):
    shutil.rmtree(written.parent / "checkpoints")
    launch(written, "read").expect(1)
    assert "the checkpoints are not in" in records(written)[1]["error"]


@pytest.mark.starts_jobs
def test_a_template_that_was_copied_from_the_release_runs(stored):
    Path("mine.toml").write_text(f'extends = "local"\ntemplate = "{stored}/copied-template.sh.j2"')
    hpcckpt(f"run {ONE_RANK} --elastic --site mine.toml --skip-checks").expect(0, "PASS")


@pytest.mark.parametrize("scheduler", ["slurm", "pbs"])
def test_a_template_keeps_the_released_variables_and_includes(scheduler):
    Path("mine.toml").write_text(f'extends = "{scheduler}"\ntemplate = "mine.j2"')
    Path("mine.j2").write_text(
        '{% include "job.sh.j2" %}\n'
        "echo {{ scheduler }} {{ site.scheduler }} {{ job }} {{ nodes }} {{ ranks_per_node }} "
        "{{ settings.compression }} {{ launches[0].phase }} {{ queue.name }}"
    )
    script = (rendered("--site mine.toml --queue long") / "read.sh").read_text()
    assert script.endswith(f"echo {scheduler} {scheduler} read 2 4 True read long")


INTERFACE = json.loads((ROOT / "tests/format-1/interface.json").read_text())


@pytest.mark.parametrize("name", INTERFACE["flags"])
def test_released_commands_keep_their_flags(name):
    flags = {flag for each in cli.commands[name].params for flag in each.opts + each.secondary_opts}
    assert set(INTERFACE["flags"][name].split()) - flags == set()


def field_names(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from field_names(item, prefix)
    if isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from field_names(item, f"{prefix}{key}.")


@pytest.mark.parametrize("line", INTERFACE["json_fields"])
def test_released_json_keeps_its_fields(line, stored, monkeypatch):
    monkeypatch.chdir(stored)
    asked = ["--mtbf", "1d"] * line.startswith("collect")  # Or it would have no intervals.
    fields = set(field_names(hpcckpt(line, "--json", *asked).expect(0).json))
    assert set(INTERFACE["json_fields"][line].split()) - fields == set()


def test_a_training_script_of_the_release_restores_a_checkpoint_of_the_release(stored):
    [path] = stored.glob("checkpoints/*/*/1-orbax-direct/step-1")
    script = """
import pathlib, sys, jax, numpy
from orbax.checkpoint import v1
from hpcckpt.direct import DirectCheckpointer, pytree_handler
device = jax.numpy.zeros(()).sharding
like = jax.tree.map(
    lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=device),
    v1.metadata(sys.argv[1]).metadata,
)
bits = lambda tree: [numpy.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]
options, transfers = {"replica_parallel": True, "insist_on_direct": True}, []
pytree_handler(**options)
checkpointer = DirectCheckpointer(timeout_seconds=60, on_transfer=transfers.append, **options)
state = checkpointer.restore(path=sys.argv[1], abstract_state=like, pad=False)
assert transfers[0].direct_bytes == transfers[0].bytes >= sum(map(len, bits(state)))
checkpointer.save(path="again", tree=state)
checkpointer.wait()
assert bits(checkpointer.restore("again", like)) == bits(v1.load(sys.argv[1], like))
"""
    shell(sys.executable, "-c", script, path).expect(0)


@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.starts_jobs
def test_scripts_that_the_second_release_queued_finish(cluster, fails):
    run = Path(shutil.copytree(ROOT / "tests/release-0.2/queued", "run")).absolute()
    python = in_second_step("write", "os.kill(os.getpid(), 9)") if fails else sys.executable
    places = {
        "/home/user": run.parent,
        "/env/bin/python": python,
        "/scratch": cluster.folder / "client",
    }
    for path in run.iterdir():
        path.write_text(
            re.sub("|".join(places), lambda found: str(places[found[0]]), path.read_text())
        )
    (run / "logs").mkdir()
    write = cluster.sh("sbatch --parsable run/write.sh").out.strip()
    read = cluster.sh(f"sbatch --parsable --dependency afterok:{write} run/read.sh").out.strip()
    ledger = {"format": 1, "jobs": [["write", write], ["read", read]], "cancelled": []}
    (run / "jobs.json").write_text(json.dumps(ledger))
    outcome = cluster.sh("hpcckpt submit run --skip-checks --wait")
    cluster.drain()
    if fails:
        outcome.expect(1, "a rank was killed")
        cluster.sh("hpcckpt clean run").expect(0, "Removed")
    else:
        writers, readers = ({host for host, *_ in record["hosts"]} for record in records(run))
        assert outcome.expect(0, "PASS") and not writers & readers
    assert not cluster.on_server(checkpoint_folder(run)).exists()
