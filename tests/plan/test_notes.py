"""No option is ignored in silence: it changes the plan, is refused, or gets a note."""

import functools
import itertools
import json
import shlex

import numpy as np
import pytest
from msgspec.structs import asdict, replace

from hpcckpt.config import sites
from hpcckpt.config.settings import ENGINE_KEYS, KEYS, Settings, flag
from hpcckpt.engines import ENGINES
from hpcckpt.errors import InputError
from hpcckpt.plan import build, space
from hpcckpt.plan.request import gather
from hpcckpt.plan.study import plan_study
from hpcckpt.storage.filesystems.room import Room
from hpcckpt.workload.train_state import Precision
from tests.support import hpcckpt, plan_of
from tests.workload.test_models import SMOL, write_safetensors

# A value of each setting that is not its default. A switch is turned over.
OTHER = {
    "site": "pbs",
    "run_dir": "other",
    "label": "mine",
    "checkpoint_folder": "other",
    "expect_filesystem": "lustre",
    "daos": "pool:container",
    "stripe_count": "4",
    "stripe_size": "4MiB",
    "ost_pool": "flash",
    "max_stall": "5s",
    "restore_from": "nowhere",
    "model": "maxtext:qwen3-0.6b",
    "size": "3MiB",
    "size_per_node": "3MiB",
    "checkpoints": "4",
    "time_budget": "7m",
    "engine": "raw,hdf5",
    "weight_dtype": "fp8",
    "optimizer": "sgd",
    "optimizer_dtype": "fp16",
    "mu_dtype": "fp16",
    "keep_last": "1",
    "nodes": "4",
    "ranks_per_node": "1",
    "read_nodes": "3",
    "read_ranks_per_node": "3",
    "account": "other",
    "queue": "other",
    "nodelist": "n1",
    "exclude": "n2",
    "reservation": "other",
    "walltime": "7h",
    "python": "other",
    "relaunches": "7",
    "timeout": "7s",
    "platform": "gpu",
    "devices_per_rank": "2",
    "replicas": "2",
    "tensor_parallel": "2",
    "per_step_interval": "1s",
    "train_step": "7ms",
    "evict": "none",
    "server_cache": "1TiB",
    "min_write": "1GiB/s",
    "min_read": "1GiB/s",
    "division": "open",
    "mtbf": "7h",
    "target_file_size": "7MiB",
    "chunk_size": "7MiB",
    "bytes_in_flight": "7GB",
    "io_threads": "7",
    "io_block": "7MiB",
    "transfer_limit": "7MiB",
    "writer_threads": "7",
} | {name: str(not usual) for name, usual in asdict(Settings()).items() if type(usual) is bool}
# Planning turns these into leaves, layouts, variants and other settings. No job reads them.
FOLDED = {
    *("model", "size", "size_per_node", "weights_only", "stacked", *Precision._fields),
    *("engine", *ENGINE_KEYS, "drop_page_cache_before_restore"),
}


def acted_on(plan):
    """All of a plan that its jobs and its reports act on."""
    settings = plan.settings
    unread = {
        "account": plan.site.is_local,
        "queue": plan.site.is_local,
        "relaunches": not settings.elastic,
        "keep_last": settings.keep_last >= settings.checkpoints > 0,
        "per_step_interval": settings.checkpoints == len(plan.variants) == 1,
    }
    read = {k: v for k, v in asdict(settings).items() if k not in FOLDED and not unread.get(k)}
    if unread["keep_last"] or not settings.keep_last:
        read["keep_last"] = 0
    variants = [(variant.engine, dict(variant.options)) for variant in plan.variants]
    for _, options in variants:
        if settings.platform == "cpu":
            options.pop("pinned_transfer", None)
        if settings.replicas == 1:
            options.pop("replica_parallel", None)
    return read, variants, plan.write, plan.read


def study(flags, name):
    """The setting is varied, where it may be."""
    if name in (None, "engine", "site", "run_dir"):
        name = "checkpoints"
    axis = f"{name}={flags.pop(name)}"
    whole, [plan] = plan_study(lambda more: gather(flags | more), [axis], wait=False)
    return replace(plan, settings=replace(plan.settings, run_dir=whole.folder))


COMMANDS = {
    "run": lambda flags, _: build.build_plan(gather(flags | {"site": "local"}, here=True)),
    "submit": lambda flags, _: build.build_plan(gather(flags)),  # And render, doctor, configview.
    "tune": lambda flags, _: build.build_plan(gather(flags), sweep=()),
    "study": study,
    "datasize": lambda flags, _: build.draft_plan(gather(flags)),
}
MODELS = ["llama", "transformers", "safetensors", "quantized", "orbax", "maxtext"]
# Each engine, model and command comes at least once. Only `tune` treats each engine differently.
COMBINATIONS = [
    *zip(itertools.cycle(ENGINES), MODELS, itertools.cycle(["run", "submit", "study", "datasize"])),
    *zip(ENGINES, reversed(MODELS), itertools.repeat("tune")),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A tiny model of each kind, as --model takes it."""
    from orbax.checkpoint import v1

    folder = tmp_path_factory.mktemp("models")
    lengths = {"hidden_size": 72, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 64}
    (folder / "llama").write_text(json.dumps(SMOL | lengths))
    for name, dtype in (("safetensors", "BF16"), ("quantized", "I8")):
        (folder / name).mkdir()
        tensors = {f"layers.{n}.w": (dtype, [256, 256]) for n in range(2)}
        write_safetensors(folder / name / "model.safetensors", tensors)
    v1.save(folder / "orbax", {"w": np.zeros((256, 256), "f4")})
    paths = {name: str(folder / name) for name in MODELS}
    keys = "base_num_decoder_layers=2,base_emb_dim=64,base_mlp_dim=64,head_dim=4,vocab_size=64"
    return paths | {"maxtext": f"maxtext:llama3-8b,{keys}"}


@pytest.fixture
def quick_plans(models, monkeypatch):
    """Files are read once. A model that transformers builds is one whose layers may stack."""
    find = functools.cache(build.find_model)

    def find_model(name):
        if name != models["transformers"]:
            return find(name)
        _, found = find(models["safetensors"])
        return name, found._replace(model=found.model._replace(may_stack=True))

    monkeypatch.setattr(build, "find_model", find_model)
    monkeypatch.setattr(sites, "read_toml", functools.cache(sites.read_toml))


def faults(plan_with, flags):
    """The settings that are ignored in silence, and those wrongly said to have no effect."""
    flags = {
        "site": "slurm",
        "run_dir": "run",
        "checkpoint_folder": "a",
        "checkpoints": "3",
    } | flags
    usual = plan_with(dict(flags), None)
    found, refused = [], []
    for name in KEYS:
        typed = OTHER[name]
        if type(getattr(usual.settings, name)) is bool:
            typed = str(not getattr(usual.settings, name))
        if flags.get(name) == typed or (name, usual.site.name) == ("site", "local"):
            continue
        try:
            plan = plan_with(flags | {name: typed}, name)
        except InputError:
            refused.append(name)
            continue
        is_noted = any(note.startswith(f"{flag(name)} has no effect") for note in plan.notes)
        if (acted_on(plan) == acted_on(usual)) != is_noted:
            found.append(name)
    assert len(refused) < len(KEYS) / 4, refused
    return found


def test_every_setting_has_a_value_to_try():
    assert OTHER.keys() == KEYS.keys()


@pytest.mark.usefixtures("quick_plans")
@pytest.mark.parametrize(("engine", "model", "command"), COMBINATIONS)
def test_each_setting_with_each_engine_model_and_command(engine, model, command, models):
    assert faults(COMMANDS[command], {"model": models[model], "engine": engine}) == []


@pytest.mark.usefixtures("quick_plans")
@pytest.mark.parametrize(
    "others",
    [
        "weights_only=true",
        "optimizer=sgd",
        "weight_dtype=float32 master_weights=false",
        "checkpoints=1",
        "elastic=true",
        "platform=gpu",
        "replicas=2",
        "site=pbs reservation=R1",
    ],
)
def test_each_setting_beside_those_that_could_override_it(others, models):
    flags = dict(word.split("=") for word in others.split())
    assert faults(COMMANDS["submit"], {"model": models["llama"], **flags}) == []


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("--sweep io_threads=1,2", "--sweep io_threads has no effect: no engine of this run"),
        ("--sweep pinned_transfer=on,off", "--sweep pinned_transfer has no effect"),
        ("--io-threads 4 --sweep engine=raw --sweep io_threads=1,2", "--io-threads has no effect"),
        ("--engine raw --sweep engine=hdf5,orbax", "--engine has no effect"),
        ("--evict fadvise --drop-page-cache-before-restore", "--evict has no effect"),
        ("--no-ocdbt --chunk-size 1MiB --target-file-size 4MiB", "--target-file-size has no"),
        ("--engine orbax-direct --bytes-in-flight 96", "96 is raised to 1 MiB"),
    ],
)
def test_an_option_that_another_overrides(line, note):
    hpcckpt(f"tune --render-only {line}").expect(0, note)


def test_a_sweep_also_runs_the_users_own_settings():
    plan = plan_of("engine=raw", sweep=["io_threads=1,2"])
    assert [variant.options["io_threads"] for variant in plan.variants] == [1, 2, 8]


@pytest.mark.parametrize("option", ["--weights-only", "--weight-dtype bf16", "opt_type=sgd"])
def test_a_precision_is_refused_for_an_orbax_checkpoint(option, models):
    hpcckpt(f"datasize {option} --model", models["orbax"]).expect(2, "cannot apply to an Orbax")


def test_maxtexts_own_precision_gives_way_to_an_orbax_checkpoint(models):
    plan = plan_of("run_name=a", f"model={models['orbax']}")
    assert "The precision from MaxText has no effect on an Orbax checkpoint." in plan.notes
    again = hpcckpt("datasize --json", *shlex.split(plan.command)[2:]).expect(0).json
    assert again["bytes_per_checkpoint"] == plan.bytes_per_checkpoint == 256 * 256 * 4


@pytest.mark.parametrize("division", ["closed", "open"])
def test_a_division_has_no_hpc_exemption(division):
    line = f"render --site slurm --checkpoint-folder /scratch --division {division}"
    hpcckpt(line).expect(0, f"{division} division has no HPC exemption", "from site profile")
    assert "exemption" not in hpcckpt(f"{line} --no-hpc --one-job").expect(0).text


def test_a_refusal_names_the_size_that_was_typed():
    line = "datasize --site slurm --size-per-node"
    hpcckpt(line, "64").expect(2, "--size-per-node 64 on 2 nodes is below 64 KiB")
    write_safetensors("a.safetensors", {f"w{n}": ("F32", [1]) for n in range(5000)})
    outcome = hpcckpt(line, "32KiB", "--model", "a.safetensors")
    outcome.expect(2, "--size-per-node 32KiB on 2 nodes does not suit")
    outcome = hpcckpt("render --site alcf-polaris --account A --size-per-node 1TiB")
    outcome.expect(2, "has", ". Use a smaller --size-per-node.")


@pytest.mark.parametrize(
    ("tensors", "option", "cure"),
    [
        (101, "--weights-only", "whose layers stack."),
        (101, "", "whose layers stack."),
        (26, "", "whose layers stack, or use --weights-only."),
    ],
)
def test_too_many_leaves_get_advice_that_would_help(tensors, option, cure, monkeypatch):
    monkeypatch.setattr("hpcckpt.workload.train_state.MAX_LEAVES", 100)
    write_safetensors("a.safetensors", {f"w{n}": ("BF16", [1]) for n in range(tensors)})
    assert hpcckpt(f"datasize --model a.safetensors {option}").expect(2).text.endswith(cure)


@pytest.mark.parametrize(
    ("word", "cure"),
    [
        ("keep_last=2", "--checkpoint-folder, --keep-last 1 or a smaller --size."),
        ("keep_last=1", "--checkpoint-folder or a smaller --size."),
        ("size_per_node=1GiB", "or a smaller --size-per-node."),
    ],
)
def test_a_full_folder_gets_advice_that_would_help(word, cure):
    assert space.shortage(plan_of(word), [Room(limit="free", bytes=1, files=None)], "x").endswith(
        cure
    )
