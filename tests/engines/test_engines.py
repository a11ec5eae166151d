"""What holds for every engine in the registry. A new engine is tested here without being listed."""

import contextlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from hpcckpt.config.settings import KEYS, Settings
from hpcckpt.engines import ENGINES
from hpcckpt.parsing.keys import keys_of
from hpcckpt.records.rundir import RunDir
from tests.engines import NOTE_RANGES_WRITTEN, check_ranges_written
from tests.support import (
    ALL_ENGINES,
    INSTALLED,
    QUICK,
    ROOT,
    checkpoint_folder,
    each_engine,
    hpcckpt,
    python_with,
    records,
    severities,
    shell,
)

pytestmark = pytest.mark.xdist_group("engines")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Every engine, written by two ranks and read by one."""
    run = tmp_path_factory.mktemp("engines") / "run"
    line = f"run --size 4MiB --checkpoints 1 --read-ranks-per-node 1 --keep {ALL_ENGINES}"
    with contextlib.chdir(run.parent):
        hpcckpt(line, "--run-dir", run, "--python", python_with(NOTE_RANGES_WRITTEN)).expect(0)
    return run


def steps_of(run, engine):
    index = INSTALLED.index(engine)
    return [step for r in records(run) for step in r["steps"] if step["variant"] == index]


@each_engine
@pytest.mark.starts_jobs
def test_it_is_fsynced_cold_and_verified_on_another_rank_count(run, engine):
    report = json.loads((run / "report.json").read_text())
    [result] = [result for result in report["results"] if result["engine"] == engine]
    assert (result["read"]["cache"], result["read"]["verified"]) == ("cold", True)
    assert [launch["ranks"] for launch in report["launches"]] == [2, 1]
    assert [step["fsynced"] for step in steps_of(run, engine)] == [True, None]


@each_engine
@pytest.mark.starts_jobs
def test_its_stages_sum_to_the_step(run, engine):
    for step in steps_of(run, engine):
        assert step["stages"]["transfer"] > 0
        assert sum(step["stages"].values()) == pytest.approx(step["seconds"], abs=1e-4)


@each_engine
@pytest.mark.starts_jobs
def test_it_knows_what_each_rank_has_written(run, engine):
    check_ranges_written(run, INSTALLED.index(engine))


@each_engine
@pytest.mark.starts_jobs
def test_it_knows_how_many_files_it_makes(run, engine):
    plan = RunDir.open(run).plan
    [checkpoint] = checkpoint_folder(run).glob(f"*/{INSTALLED.index(engine)}-*/step-1")
    made = 1 + len(list(checkpoint.rglob("*")))
    [spec] = [spec for spec in plan.specs if spec.name == engine]
    assert made <= spec.files_per_checkpoint(plan.write) <= 5 * made


@each_engine
def test_an_option_that_it_shares_means_the_same_for_all(engine):
    spec = ENGINES[engine]
    for name, key in keys_of(spec).items():
        assert (key, getattr(spec(), name)) == (KEYS[name], getattr(Settings(), name))


def test_nothing_outside_the_engines_names_one_or_its_options():
    options = {name for spec in ENGINES.values() for name in keys_of(spec)}
    quoted = re.compile("[\"'](" + "|".join([*ENGINES, *options]) + ")[\"']")
    for path in (ROOT / "hpcckpt").rglob("*.py"):
        name_a_driver_of_tensorstore = {"orbax_checkpoints.py", "ocdbt.py"}
        if not {"engines", "direct", *name_a_driver_of_tensorstore} & {
            *path.relative_to(ROOT).parts
        }:
            assert not quoted.findall(path.read_text()), path


def test_the_login_node_loads_no_engine_code():
    heavy = "{'numpy', 'jax', 'h5py', 'mpi4py', 'torch'} & sys.modules.keys()"
    shell(sys.executable, "-c", f"import sys, hpcckpt.cli; assert not {heavy}").expect(0)


@pytest.mark.starts_jobs
def test_saves_that_were_not_fsynced_are_recorded_so():
    python = python_with("from hpcckpt.storage import durable; durable.fsync = lambda path: 0")
    report = hpcckpt(f"run {QUICK} --run-dir run --json --python", python).expect(1).json
    assert severities(report) == {"fsync": "error"}
    assert records("run")[0]["args"]["fsync"] is False


@pytest.mark.starts_jobs
def test_what_stock_orbax_has_freed_is_not_held_while_the_next_engine_restores():
    line = "--size 512MiB --checkpoints 1 --ranks-per-node 1 --no-stacked --engine orbax,raw"
    limits = "--no-compression --chunk-size 1MiB --bytes-in-flight 32MiB"
    hpcckpt(f"run {line} {limits} --run-dir run").expect(0)
    of_orbax, then_of_raw = (step["peak_rank_memory"] for step in records("run")[1]["steps"])
    assert then_of_raw < of_orbax + 128 * 2**20


@pytest.mark.starts_jobs
def test_the_manuals_recipe_adds_an_engine_with_one_folder():
    for folder in ("hpcckpt", "templates", "site_profiles"):
        shutil.copytree(ROOT / folder, Path("copy", folder))
    recipe = (ROOT / "CONTRIBUTING.md").read_text()
    for name, code in re.findall(r"```python\n# (hpcckpt/engines/\S+)\n(.*?)```", recipe, re.S):
        Path("copy", name).parent.mkdir(exist_ok=True)
        Path("copy", name).write_text(code)
    line = "run --size 4MiB --checkpoints 1 --engine npz --deflate --json"
    env = os.environ | {"PYTHONPATH": os.path.abspath("copy")}
    [result] = (
        shell(sys.executable, "-m", "hpcckpt", *line.split(), env=env).expect(0).json["results"]
    )
    assert (result["options"], result["read"]["cache"]) == ({"deflate": True}, "cold")
    assert result["stored_bytes"] < result["bytes_per_checkpoint"]
