"""The launcher on a made-up MaxText with the real one's names. `make maxtext` uses the real one."""

import sys
from types import SimpleNamespace

import orbax.checkpoint as ocp
import pytest

from hpcckpt.config.maxtext.command import TRAINER
from hpcckpt.direct.context import DirectPyTreeHandler
from hpcckpt.maxtext.__main__ import main

SFT = "maxtext.trainers.post_train.sft.train_sft"
MANAGER = "utils/train_utils"
TRAINS = """
import sys, maxtext
from maxtext.utils import train_utils
maxtext.run.manager = train_utils.create_checkpoint_manager(maxtext.run.config, "mesh", "init")
maxtext.run.argv = list(sys.argv)
"""
V0 = {
    "common/checkpointing": "from orbax.checkpoint import PyTreeCheckpointHandler",
    "common/checkpoint_context": "def build_context(): ...",
    MANAGER: """
from maxtext.common import checkpointing
def create_checkpoint_manager(config, mesh, init):
    return checkpointing.PyTreeCheckpointHandler(
        save_concurrent_gb=2, restore_concurrent_gb=3, use_ocdbt=True, use_zarr3=True
    )
""",
}
V1 = {
    "common/checkpointing": "",
    "common/checkpoint_context": """
from orbax.checkpoint import v1
def build_context(*, limit):
    context = v1.Context()
    context.memory.write_concurrent_bytes = limit
    context.pytree.loading.partial_load = True
    return context
""",
    MANAGER: """
from maxtext.common import checkpoint_context
def create_checkpoint_manager(config, mesh, init):
    return checkpoint_context.build_context(limit=2 * 10**9)
""",
}
CONFIG = {
    "checkpoint_dir": "/scratch/run",
    "enable_checkpointing": True,
    "enable_emergency_checkpoint": False,
    "enable_multi_tier_checkpointing": False,
    "enable_single_controller": False,
    "enable_single_replica_ckpt_restoring": False,
    "checkpoint_storage_use_ocdbt": True,
    "checkpoint_storage_use_zarr3": True,
    "load_parameters_path": "",
    "load_full_state_path": "",
    "lora": SimpleNamespace(lora_restore_path=""),
}


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    def run(files, module=TRAINER, release="0.2.7", **config):
        trainers = {name.partition(".")[2].replace(".", "/"): TRAINS for name in (TRAINER, SFT)}
        for name, source in (files | trainers | {"__init__": f"__version__ = {release!r}"}).items():
            file = tmp_path / "maxtext" / f"{name}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        seen = SimpleNamespace(config=SimpleNamespace(**CONFIG | config), manager=None, argv=None)
        __import__("maxtext").run = seen
        seen.code = main([module, "steps=3"])
        seen.said = capsys.readouterr().err
        return seen

    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setitem(sys.modules, "triton", None)
    yield run
    for name in [name for name in sys.modules if name.partition(".")[0] == "maxtext"]:
        del sys.modules[name]


def direct_trees(manager):
    """Our handler of trees in a v0 handler or a v1 Context, or None."""
    if isinstance(manager, ocp.PyTreeCheckpointHandler):
        return manager._handler_impl if hasattr(manager._handler_impl, "save_limit") else None
    with manager:
        handlers = (handler for handler, _ in manager.checkpointables.registry.get_all_entries())
        return next((h().trees for h in handlers if issubclass(h, DirectPyTreeHandler)), None)


@pytest.mark.parametrize("files", [V0, V1], ids=["v0", "v1"])
@pytest.mark.parametrize("platforms", ["cpu", "cuda,cpu"])
def test_maxtexts_options_reach_the_direct_path(launch, monkeypatch, tmp_path, files, platforms):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    run = launch(files)
    trees = direct_trees(run.manager)
    assert trees.save_limit == 2 * 10**9
    assert trees.options.replica_parallel == (platforms == "cpu")
    if files is V0:
        assert trees._restore_concurrent_bytes == 3 * 10**9
    else:
        assert run.manager.pytree.loading.partial_load
    assert run.argv == [str(tmp_path / "maxtext/trainers/pre_train/train.py"), "steps=3"]
    assert (run.code, run.said.count("\n")) == (0, 1)
    assert "is on" in run.said


@pytest.mark.parametrize(
    ("files", "how", "named"),
    [
        (V1, {"checkpoint_dir": "gs://bucket/run"}, "gs://bucket/run"),
        (V1, {"enable_emergency_checkpoint": True}, "enable_emergency_checkpoint=true"),
        (V1, {"checkpoint_storage_use_zarr3": False}, "checkpoint_storage_use_zarr3=false"),
        (V0, {"enable_single_replica_ckpt_restoring": True}, "single_replica"),
        (V1, {"module": SFT}, SFT),
    ],
)
def test_what_needs_stock_orbax_is_named_and_gets_it(launch, files, how, named):
    run = launch(files, **how)
    assert direct_trees(run.manager) is None
    assert "is off" in run.said and named in run.said and "is on" not in run.said


@pytest.mark.parametrize(
    ("files", "path", "is_named"), [(V0, "/a", True), (V1, "/a", False), (V1, "gs://a/b", True)]
)
def test_a_load_that_stock_orbax_makes_is_named(launch, files, path, is_named):
    run = launch(files, load_parameters_path=path)
    assert direct_trees(run.manager)
    assert ("load_parameters_path" in run.said) == is_named


def test_an_unknown_release_with_the_known_names_runs_after_a_warning(launch):
    run = launch(V1, release="9.0")
    assert direct_trees(run.manager)
    assert "does not know" in run.said.splitlines()[0]


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"common/checkpoint_context": ""}, "build_context"),
        ({MANAGER: ""}, "create_checkpoint_manager"),
        ({MANAGER: "def create_checkpoint_manager(*_): return 1"}, "without build_context"),
        ({MANAGER: "import a_missing_dependency"}, "a_missing_dependency"),
    ],
)
def test_a_maxtext_that_it_cannot_attach_to_does_not_train(launch, changed, named):
    run = launch(V1 | changed)
    assert (run.code, run.argv) == (2, None)
    assert named in run.said


@pytest.mark.parametrize("module", ["src/maxtext/train.py", "maxtext.trian", "--steps"])
def test_what_is_not_a_module_is_refused(launch, module):
    run = launch(V1, module=module)
    assert (run.code, run.argv) == (2, None)
    assert TRAINER in run.said


def test_a_missing_maxtext_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "maxtext", None)
    assert main([TRAINER]) == 2
    assert "no module 'maxtext'" in capsys.readouterr().err
