"""RUN/settings.toml repeats the run."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import pytest

from hpcckpt.config.settings import KEYS
from hpcckpt.config.sites import load_profile, shipped_sites
from hpcckpt.jobs.render import discard, render
from hpcckpt.plan.build import build_plan
from hpcckpt.plan.request import gather
from hpcckpt.storage.permissions import no_more_open_than
from tests.support import hpcckpt, rendered

PROFILE = """
extends = "slurm"
checkpoint_folder = "$SCRATCH/{user}"
size = "64MiB"
hpc = "null"
extra_setup = ["export TOKEN='a \\"b\\"'"]
environment = { PATH = "$HOME/bin:$PATH" }
queues = { short = { max_nodes = 2, max_walltime = "90m" }, any = {} }
with_gpus = { size = "null", size_per_node = "1GiB", extra_directives = ["--constraint=gpu"] }
"""


@pytest.fixture(autouse=True)
def first_user(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    monkeypatch.setenv("LOGNAME", "ann")
    monkeypatch.setenv("XDG_CONFIG_HOME", os.path.abspath("config"))
    Path("my.toml").write_text(PROFILE)


def plan_in(run):
    """With neither its id nor its folder."""
    content = (run / "plan.json").read_text().replace(str(run), "RUN")
    return json.loads(content) | {"run_id": "", "run_dir_inode": 0}


def repeated(run, line=""):
    return plan_in(rendered(line, "--config", run / "settings.toml", at="again"))


def kinds_of_run(site):
    profile = load_profile(site).table
    yield ""
    if profile.get("gpu_backend") != "none":
        yield "--platform gpu"
    if "with_daos" in profile:
        yield "--daos pool:container"


@pytest.mark.parametrize(
    ("site", "kind"), [(site, kind) for site in shipped_sites() for kind in kinds_of_run(site)]
)
def test_a_run_on_any_site_is_planned_again_as_it_was(site, kind):
    where = "" if site == "local" else f"--site {site} --account p1"
    run = rendered(f"{where} {kind} --size 256MiB")
    assert repeated(run) == plan_in(run)
    assert Path("again/settings.toml").read_text() == (run / "settings.toml").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "--label ' null # \"1.10\" ' --evict none --bytes-in-flight 0 --engine raw,orbax --no-hpc",
        "--per-step-interval 0.00001 --train-step 150ms --min-write 1.5GB/s --mtbf 100m",
        "--nodes 3 --nodelist 'n[01-03]' --size-per-node 100000001 --stripe-count -1 --queue ''",
        "--platform gpu",
        "--model llama3-8b --division closed --nodes 1 --ranks-per-node 8",
    ],
)
def test_a_run_outlives_its_folder_and_its_profile(line):
    first = plan_in(rendered(f"--site my.toml {line}"))
    Path("my.toml").unlink()
    assert repeated(Path(shutil.move("run", "moved"))) == first


def test_a_run_from_maxtexts_keys_is_repeated():
    run = rendered("--site slurm --nodes 8 model_name=llama3-8b ici_data_parallelism=2 steps=3")
    assert repeated(run) | {"notes": []} == plan_in(run) | {"notes": []}


def test_the_defaults_are_those_that_the_run_had():
    saved = tomllib.loads((rendered("") / "settings.toml").read_text())
    assert saved["profile"]["bytes_in_flight"] == "96GB" and not saved.keys() & KEYS.keys()


def test_another_user_keeps_only_their_account_and_their_folders(monkeypatch):
    run = rendered("--site my.toml --account p1")
    Path("config/hpcckpt").mkdir(parents=True)
    Path("config/hpcckpt/config.toml").write_text('site = "gone.toml"\nengine = "raw"')
    theirs = {"LOGNAME": "bob", "SCRATCH": "/work", "HPCCKPT_ACCOUNT": "p2", "HPCCKPT_NODES": "7"}
    for name, value in theirs.items():
        monkeypatch.setenv(name, value)
    again, changed = repeated(run), {"account": "p2", "checkpoint_folder": "/work/bob"}
    assert again["settings"] == plan_in(run)["settings"] | changed
    [note] = again["notes"]
    assert all(name in note for name in ("site", "engine", "$HPCCKPT_NODES"))


def test_relative_paths_mean_the_same_from_another_folder(monkeypatch):
    Path("model").mkdir()
    header = json.dumps({"w": {"dtype": "F32", "shape": [8, 8], "data_offsets": [0, 256]}}).encode()
    Path("model/m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(256))
    run = rendered("--site slurm --model model --checkpoint-folder 'c/{user}' --python bin/python")
    monkeypatch.chdir("model")
    assert repeated(run) == plan_in(run)


def test_options_beside_the_file_override_it(monkeypatch):
    run = rendered("--site my.toml --account p1 --nodes 2")
    monkeypatch.setenv("HPCCKPT_ACCOUNT", "p2")
    settings = repeated(run, "--exclude n3 --account p3 nodes=4")["settings"]
    names = ("exclude", "account", "nodes", "queue")
    assert [settings[name] for name in names] == ["n3", "p3", 4, "any"]


def test_another_site_takes_the_place_of_the_saved_profile():
    again = repeated(rendered("--site my.toml --nodes 3"), "--site pbs")
    assert (again["site"]["scheduler"], again["settings"]["nodes"]) == ("pbs", 3)
    assert len(again["notes"]) == 1


def test_a_clusters_run_is_not_run_here():
    hpcckpt("run --config", rendered("--site slurm") / "settings.toml").expect(2, "submit")


@pytest.mark.parametrize("sweep", ["", "--sweep chunk_size=1MiB,null --sweep ocdbt=true,false"])
@pytest.mark.parametrize("command", ["render", "tune --render-only"])
def test_a_sweep_is_repeated(sweep, command):
    hpcckpt(f"tune --site my.toml --render-only --run-dir run {sweep}").expect(0)
    hpcckpt(f"{command} --config run/settings.toml --run-dir again").expect(0)
    assert plan_in(Path("again").absolute()) == plan_in(Path("run").absolute())


def test_a_sweep_beside_the_file_replaces_its_own():
    hpcckpt("tune --render-only --run-dir run --sweep ocdbt=true,false").expect(0)
    plan = build_plan(gather({}, config="run/settings.toml"), ["zarr3=true,false"])
    assert [variant.name for variant in plan.variants] == ["orbax", "orbax zarr3=false"]


def test_each_run_of_a_study_is_repeated_on_its_own_nodes():
    Path("my.toml").write_text(f'nodelist = "n[1-4]"{PROFILE}')
    hpcckpt("study --site my.toml --vary nodes=1,4 --render-only --run-dir study").expect(0)
    for run in (Path("study/01-nodes-1").absolute(), Path("study/02-nodes-4").absolute()):
        assert repeated(run) == plan_in(run)
        shutil.rmtree("again")


def test_it_is_as_private_as_the_plan_and_goes_with_it():
    with no_more_open_than(0o077):
        run = render(build_plan(gather({"site": "my.toml"})))
    assert (run.path / "settings.toml").stat().st_mode == (run.path / "plan.json").stat().st_mode
    assert "settings_toml" not in plan_in(run.path)
    discard(run)
    assert not run.path.exists()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ('profile = "slurm"', "table"),
        ('[profile]\nscheduler = "slurm"', "copied_from"),
        ('[profile]\ncopied_from = "a"', "scheduler"),
        ('[profile]\ncopied_from = "a"\nextends = "slurm"', "extends"),
        ('[profile]\ncopied_from = "a"\nscheduler = "pbs"\nnodez = 2', "nodez"),
        ('sweep = true\n[profile]\ncopied_from = "a"\nscheduler = "pbs"', "sweep"),
    ],
)
def test_a_damaged_file_is_refused_by_name(content, named):
    Path("settings.toml").write_text(content)
    hpcckpt("render --config settings.toml").expect(2, "settings.toml", named)
