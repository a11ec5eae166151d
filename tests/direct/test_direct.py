"""The direct handler against stock Orbax, on eight devices in this process."""

import itertools
import os
import shutil
import signal
import threading
import traceback
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1

from hpcckpt.direct import (
    DirectCheckpointer,
    direct_context,
    pytree_handler,
    standard_handler,
)
from hpcckpt.direct.tree_handler import DirectTreeHandler
from tests.direct_support import DTYPES, VALUES, bits, described, saved, sharding, shardings
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")


@st.composite
def leaves(draw):
    """An array of arbitrary bits, and another way to shard it."""
    shape = tuple(draw(st.lists(st.sampled_from([8, 1, 3, 4, 12, 52]), max_size=3)))
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    nbytes, most = int(np.prod(shape)) * dtype.itemsize, draw(st.sampled_from([256, 256, 1]))
    bits = np.random.default_rng(nbytes).integers(
        0, 2 if dtype == "bool" else most, nbytes, np.uint8
    )
    data = bits.view(dtype).reshape(shape)
    array = jax.make_array_from_callback(shape, draw(shardings(shape)), lambda index: data[index])
    return array, jax.ShapeDtypeStruct(shape, dtype, sharding=draw(shardings(shape)))


@settings(max_examples=25)
@given(st.lists(leaves(), min_size=1, max_size=5), st.booleans(), st.booleans(), st.booleans())
@pytest.mark.slow
def test_both_handlers_restore_every_bit_onto_another_mesh(
    monkeypatch, pairs, replica_parallel, checksums, as_on_gpus
):
    monkeypatch.setattr("hpcckpt.direct.devices.has_own_memory", lambda _: as_on_gpus)
    monkeypatch.setattr("hpcckpt.direct.devices.MOST_PART_BYTES", 2**16)
    monkeypatch.setattr("hpcckpt.direct.save_plan._kept", [])
    monkeypatch.setattr("hpcckpt.storage.checksums.block_bytes", lambda _: 256)
    tree, like = ({"layers": list(column)} for column in zip(*pairs, strict=True))
    moved = []
    path = saved(
        tree, replica_parallel=replica_parallel, checksums=checksums, on_transfer=moved.append
    )
    assert moved[0].bytes == sum(array.nbytes for array in tree["layers"])
    ours = DirectCheckpointer(on_transfer=moved.append).restore(path, like)
    assert bits(ours) == bits(v1.load(path, like)) == bits(tree)
    assert [a.sharding for a in ours["layers"]] == [a.sharding for a in like["layers"]]
    assert moved[1].bytes >= moved[0].bytes


@pytest.fixture
def tree():
    return {"w": jax.device_put(np.arange(4096.0).reshape(64, 64), sharding("b"))}


def test_a_train_state_with_keys_scalars_and_no_target(tree):
    key = jax.device_put(jax.random.key(7), sharding())
    small = jax.device_put(np.arange(8).astype("int4"), sharding())
    state = tree | {"rng": key, "int4": small, "step": 3, "host": np.ones(3)}
    path = saved(state)
    for restored in (
        DirectCheckpointer().restore(path, state),
        DirectCheckpointer().restore(path),
        ocp.PyTreeCheckpointer().restore(path),
    ):
        assert restored["step"] == 3 and restored["rng"] == key
        assert restored["w"].sharding == tree["w"].sharding
        for name in ("w", "int4", "host"):
            assert np.array_equal(restored[name], state[name])


def test_a_numpy_scalar_stays_one(tree):
    state = tree | {"rate": np.float32(0.5)}
    restored = DirectCheckpointer().restore(saved(state), state)["rate"]
    assert (type(restored), restored) == (np.float32, 0.5)


def test_the_index_has_one_entry_for_each_leaf_and_shard():
    path = saved({"w": jax.device_put(np.zeros((2**11, 2**11)), sharding("a"))})
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{path}/"}).result()
    assert sorted(store.list().result()) == [b"w/c.0.0", b"w/c.1.0", b"w/zarr.json"]


def test_the_layout_that_wrote_reads_many_leaves_into_one_buffer(monkeypatch):
    numbers = np.arange(2**15, dtype="float32")
    many = {str(n): jax.device_put(numbers + n, sharding()) for n in range(100)}
    path, calls, real = saved(many), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: calls.append(len(args[1])) or real(*args))
    assert bits(DirectCheckpointer().restore(path, many)) == bits(many)
    assert calls == [1]


def test_a_resharding_reader_needs_no_merged_index(tree):
    path, like = saved(tree), {"w": jax.device_put(tree["w"], sharding(None, "a"))}
    shutil.rmtree(path / "d")
    assert bits(DirectCheckpointer().restore(path, like)) == bits(tree)


@pytest.mark.parametrize("spec", [("a",), (None, "b")], ids=["as saved", "resharded"])
def test_a_packed_checkpoint_of_the_second_release_restores_and_is_verified(spec):
    path, moved = Path(shutil.copytree(ROOT / "tests/release-0.2/packed", "step")), []
    state = {
        "w": jax.device_put(np.arange(1024, dtype="float32").reshape(32, 32), sharding(*spec)),
        "count": jax.device_put(np.arange(8, dtype="uint32"), sharding("b")),
        "key": jax.device_put(jax.random.key(7), sharding()),
    } | {"step": 3, "name": "run", "host": np.ones(3)}
    checkpointer = DirectCheckpointer(on_transfer=moved.append)
    assert described(checkpointer.restore(path, state)) == described(state)
    assert moved[0].bytes >= state["w"].nbytes
    content = (path / VALUES).read_bytes()
    (path / VALUES).write_bytes(content.replace(np.float32(1000).tobytes(), bytes(4)))
    with pytest.raises(OSError, match="fails its checksum"):
        checkpointer.restore(path, state)


def test_it_falls_back_for_checkpoints_that_it_did_not_write(tree):
    old, new = Path("v0").absolute(), Path("v1").absolute()
    ocp.PyTreeCheckpointer().save(old, tree)
    v1.save(new, tree)
    for path in (old, new):
        assert bits(DirectCheckpointer().restore(path, tree)) == bits(tree)


def test_it_casts_as_stock_orbax_does(tree):
    like = {"w": jax.ShapeDtypeStruct((64, 64), "float32", sharding=sharding("a"))}
    path = saved(tree)
    assert bits(DirectCheckpointer().restore(path, like)) == bits(v1.load(path, like))


@pytest.mark.parametrize("rows", [3 * 2**7, 6 * 2**10], ids=["1.5 MiB shards", "24 MiB shards"])
def test_a_resharded_read_takes_little_more_than_it_needs(rows):
    array = jax.device_put(np.zeros((rows, 2**11), "float32"), sharding("a"))
    path, moved = saved({"w": array}), []
    thirds = NamedSharding(Mesh(np.array(jax.devices()[:3]), ("c",)), PartitionSpec("c"))
    like = {"w": jax.ShapeDtypeStruct(array.shape, "float32", sharding=thirds)}
    DirectCheckpointer(on_transfer=moved.append).restore(path, like)
    assert moved[0].bytes <= 1.35 * array.nbytes


def test_a_thousand_leaves_make_and_open_as_few_files_as_one(tree, monkeypatch):
    def files(path):
        return len(list(path.rglob("*")))

    many = dict.fromkeys(map(str, range(1000)), jax.device_put(np.arange(8.0), sharding()))
    path, opened, real = saved(many), [], os.open
    assert files(path) == files(saved(tree))
    monkeypatch.setattr(os, "open", lambda *args: opened.append(args[0]) or real(*args))
    assert bits(DirectCheckpointer().restore(path, many)) == bits(many)
    assert opened == [path / VALUES]


@pytest.mark.parametrize(("ocdbt", "zarr3"), list(itertools.product([True, False], repeat=2)))
def test_uncompressed_stock_checkpoints_take_the_fast_path(tree, ocdbt, zarr3):
    state = tree | {name: tree["w"].astype(name) for name in ("bfloat16", "int8", "bool")}
    state |= {"tiny": jax.device_put(np.arange(8.0), sharding("a")), "step": 3}
    context, path, moved = v1.Context(), Path("stock").absolute(), []
    saving = context.array.saving
    saving.use_compression, saving.use_ocdbt, saving.use_zarr3 = False, ocdbt, zarr3
    saving.use_replica_parallel = False  # Its slices would be so small that the index holds them.
    with context:
        v1.save(path, state)
    restored = DirectCheckpointer(on_transfer=moved.append).restore(path, state)
    assert restored.pop("step") == state.pop("step") and bits(restored) == bits(state)
    assert moved[0].direct_bytes >= state["w"].nbytes + state["bfloat16"].nbytes


@pytest.mark.parametrize(
    "names", [["net/~/linear", "net"], ["x/y", "x//y"], ["../up"], ["/absolute"]]
)
def test_any_name_restores_and_stays_inside(tree, names, tmp_path):
    names = [name.replace("/absolute", f"{tmp_path}/outside") for name in names]
    state = {name: {"w": tree["w"] + number} for number, name in enumerate(names)}
    path = saved(state)
    assert bits(DirectCheckpointer().restore(path, state)) == bits(state)
    assert bits(v1.load(path, state)) == bits(state)
    assert (os.listdir(), os.listdir(path.parent)) == ([path.parent.name], ["step"])


def test_leaves_that_would_share_a_name_are_refused(tree):
    for state in ({"a.b": tree["w"], "a": {"b": np.zeros(3)}}, {"t": tree["w"], "t/": tree["w"]}):
        with pytest.raises(ValueError, match="would both be stored as"):
            DirectCheckpointer().save("step", state)
    assert not os.listdir()
    with pytest.raises(ValueError, match="would both be stored as"):
        ocp.Checkpointer(pytree_handler()).save(Path("step").absolute(), state)


@pytest.mark.parametrize("url", ["gs://bucket/run/1", Path("s3://bucket/run/1")])
def test_a_url_is_not_taken_for_a_folder(tree, url):
    for call in (DirectCheckpointer().save, DirectCheckpointer().restore):
        with pytest.raises(ValueError, match="is a URL"):
            call(url, tree)
    assert not os.listdir()


def test_a_with_block_commits_its_last_save(tree):
    with DirectCheckpointer() as checkpointer:
        checkpointer.save("step", tree)
    assert Path("step/_METADATA").exists()
    assert bits(checkpointer.restore("step", abstract_state=tree)) == bits(tree)


def test_a_failed_save_raises_and_commits_nothing(tree, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "pwritev", full)
    with pytest.raises(OSError, match="No space left"):
        saved(tree)
    assert not list(Path().glob("*/step"))


def test_training_may_donate_its_arrays_while_a_save_is_under_way(tree, monkeypatch):
    go, real = threading.Event(), os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *args: go.wait() and real(*args))
    step = jax.jit(lambda state: jax.tree.map(lambda a: a + 1, state), donate_argnums=0)
    state, checkpointer = step(tree), DirectCheckpointer()
    checkpointer.save("step", state)
    state = jax.block_until_ready(step(state))
    assert not Path("step").exists()
    go.set()
    assert np.array_equal(checkpointer.restore("step", state)["w"], np.asarray(state["w"]) - 1)


def test_a_checkpoint_manager_takes_the_handler(tree):
    folder = Path("steps").absolute()
    with ocp.CheckpointManager(folder, item_handlers=pytree_handler()) as manager:
        manager.save(1, args=ocp.args.PyTreeSave(tree))
        manager.wait_until_finished()
        assert bits(manager.restore(1)) == bits(tree)
    assert (folder / "1/default" / VALUES).read_bytes().startswith(np.arange(1024.0).tobytes())


def test_one_line_switches_it_on_for_the_v1_api(tree):
    path, state, moved = Path("step").absolute(), tree | {"step": 3, "name": "run"}, []
    with direct_context(on_transfer=moved.append):
        v1.save_async(path, state).result()
        assert (path / "state" / VALUES).exists()
        for restored in (v1.load(path, state), v1.load(path)):
            assert bits(restored["w"]) == bits(tree["w"]) and restored["step"] == 3
    assert [transfer.bytes for transfer in moved] == [tree["w"].nbytes] * 3
    assert bits(v1.load(path, state)["w"]) == bits(tree["w"])
    assert len(moved) == 3


def test_retention_the_latest_step_and_partial_restores_stay_orbaxs(tree):
    folder, moved = Path("steps").absolute(), []
    keep = v1.training.preservation_policies.LatestN(2)
    context = direct_context(on_transfer=moved.append)
    context.pytree.loading.partial_load = True
    with context, v1.training.Checkpointer(folder, preservation_policy=keep) as checkpointer:
        for step in range(4):
            checkpointer.save(step, {"w": tree["w"] + step, "optimizer": tree})
        assert checkpointer.latest.step == 3
        assert bits(checkpointer.load(abstract_state=tree)) == bits({"w": tree["w"] + 3})
    assert sorted(os.listdir(folder)) == ["2", "3"]
    assert [transfer.bytes // tree["w"].nbytes for transfer in moved] == [2, 2, 2, 2, 1]


def test_a_manager_takes_standard_save_and_stock_orbax_restores_it(tree):
    folder, moved = Path("steps").absolute(), []
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    handler = standard_handler(bytes_in_flight=2**20, on_transfer=moved.append)
    with ocp.CheckpointManager(folder, options=options, item_handlers=handler) as manager:
        for step in range(3):
            manager.save(step, args=ocp.args.StandardSave({"w": tree["w"] + 2 - step}))
        manager.wait_until_finished()
        restored = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(tree))
    assert bits(restored) == bits(tree) and len(moved) == 4
    assert sorted(os.listdir(folder)) == ["1", "2"]
    with ocp.CheckpointManager(folder) as stock:
        assert bits(stock.restore(2)) == bits(tree)


@pytest.mark.parametrize(
    ("change", "options", "problem"),
    [
        (None, {}, "process 1 has written none of its arrays"),
        (lambda w: {"v": w}, {}, "saved different arrays"),
        (lambda w: {"w": w.astype("int64")}, {}, "saved different arrays"),
        (lambda w: {"w": w, "key": jax.random.key(0)}, {}, "saved different arrays"),
        (lambda w: {"w": w}, {"checksums": False}, "saved different arrays"),
    ],
)
def test_nothing_is_committed_unless_every_writer_saved_this_tree(
    tree, change, options, problem, monkeypatch
):
    other = change and saved(change(tree["w"]), **options) / "ocdbt.process_direct0"

    def as_a_second_process(_):
        [folder] = Path().glob("step.*")
        other and other.rename(folder / "ocdbt.process_direct1")

    monkeypatch.setattr("hpcckpt.direct.save_plan._kept", [])
    monkeypatch.setattr("hpcckpt.direct.chunking.writers", lambda *_: (0, 0, 1, 1))
    checkpointer = DirectCheckpointer(on_transfer=as_a_second_process)
    checkpointer.save("step", tree)
    with pytest.raises(ValueError, match=problem):
        checkpointer.wait()
    assert not Path("step").exists()


def test_a_wait_after_an_interrupted_one_still_waits(tree, monkeypatch):
    interrupted, real = threading.Event(), os.pwritev

    def pwritev(*args):
        while not interrupted.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return real(*args)

    def interrupt(_, frame):
        if not interrupted.is_set() and "wait" in [f.name for f in traceback.extract_stack(frame)]:
            interrupted.set()
            raise InterruptedError

    monkeypatch.setattr(os, "pwritev", pwritev)
    before, checkpointer = signal.signal(signal.SIGUSR1, lambda *_: None), DirectCheckpointer()
    try:
        checkpointer.save("step", tree)
        signal.signal(signal.SIGUSR1, interrupt)
        with pytest.raises(InterruptedError):
            checkpointer.wait()
        checkpointer.wait()
        assert Path("step").exists()
    finally:
        interrupted.set()
        signal.signal(signal.SIGUSR1, before)


def test_training_may_change_its_containers_while_a_save_is_under_way(tree, monkeypatch):
    go, real = threading.Event(), DirectTreeHandler._describe
    monkeypatch.setattr(DirectTreeHandler, "_describe", lambda *args: go.wait() and real(*args))
    state, custom, path = tree | {"best": {}, "losses": []}, {"epoch": 1}, Path("step").absolute()
    checkpointer = ocp.AsyncCheckpointer(pytree_handler())
    checkpointer.save(path, args=ocp.args.PyTreeSave(state, custom_metadata=custom))
    state["losses"].append(0.5)
    state["best"]["loss"], custom["epoch"] = 0.5, 2
    go.set()
    checkpointer.wait_until_finished()
    assert bits(checkpointer.restore(path)) == bits(tree | {"best": {}, "losses": []})
    assert checkpointer.metadata(path).item_metadata.custom_metadata == {"epoch": 1}


def test_a_path_may_lead_through_a_parent_folder(tree):
    os.mkdir("code")
    path, state = (
        Path("code/../step"),
        tree | {"key": jax.device_put(jax.random.key(0), sharding())},
    )
    with DirectCheckpointer() as checkpointer:
        checkpointer.save(path, state)
    assert described(checkpointer.restore(path, state)) == described(state)
