"""hpcckpt.direct against stock Orbax: the same result or both raise, and each reads the other."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st
from orbax.checkpoint import v1
from orbax.checkpoint._src.futures import future, synchronization
from orbax.checkpoint._src.metadata.tree import PyTreeMetadataOptions
from orbax.checkpoint._src.serialization.types import DefaultSerializationStatusCallback
from orbax.checkpoint.experimental.v1._src.context import options as v1_options

from hpcckpt.direct import DirectCheckpointer, direct_context, pytree_handler, standard_handler
from tests.direct_support import (
    DTYPES,
    VALUES,
    described,
    fresh_path,
    possible_shardings,
    saved,
    sharding,
    shardings,
    train_state,
)
from tests.support import files_below

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided", "ignore:Casting")
Pair = collections.namedtuple("Pair", "mu nu")
RAISES = "raises"


def cast_the_first_layer(path, _):
    is_it = path == (jax.tree_util.DictKey("layers"), jax.tree_util.SequenceKey(0))
    return v1_options.ArrayOptions.Saving.StorageOptions(dtype="float16" if is_it else None)


# Other values than the usual for each option of a Context.
OPTIONS = {
    "array.loading.enable_padding_and_truncation": [True],
    "array.loading.load_and_broadcast_options.broadcast_memory_limit_bytes": [2**20],
    "array.loading.load_and_broadcast_options.broadcast_memory_scaling_factor": [0.5],
    "array.loading.load_and_broadcast_options.primary_replica_id": [1],
    "array.loading.load_and_broadcast_options.replica_axis_index": [1],
    "array.loading.raise_array_data_missing_error": [False],
    "array.loading.use_load_and_broadcast": [True],
    "array.saving.array_metadata_store": [None],
    "array.saving.enable_pinned_host_transfer": [True],
    "array.saving.enable_post_merge_validation": [False],
    "array.saving.enable_replica_parallel_separate_folder": [True],
    "array.saving.enable_write_sharding_file": [False],
    "array.saving.max_replicas_for_replica_parallel": [2],
    "array.saving.min_slice_bytes_for_replica_parallel": [256],
    "array.saving.ocdbt_target_data_file_size": [2048, -1],
    "array.saving.scoped_storage_options_creator": [cast_the_first_layer],
    "array.saving.storage_options.chunk_byte_size": [1024],
    "array.saving.storage_options.dtype": ["bfloat16"],
    "array.saving.storage_options.shard_axes": [(0,)],
    "array.saving.use_compression": [True],
    "array.saving.use_ocdbt": [False],
    "array.saving.use_replica_parallel": [True, False],
    "array.saving.use_zarr3": [False],
    "asynchronous.create_directories_asynchronously": [False],
    "asynchronous.post_finalization_callback": [lambda: None],
    "asynchronous.timeout_secs": [100],
    "atomicity.allow_legacy_atomic_rename": [True],
    "atomicity.mode": [v1_options.AtomicityMode.COMMIT_FILE],
    "checkpoint_layout": ["auto"],
    "file.path_class": [type(epath.Path())],
    "file.path_permission_mode": [0o700],
    "file.skip_sync_file_validations": [True],
    "memory.copy_device_arrays_for_async_transfer": [True],
    "memory.deepcopy_host_arrays": [False],
    "memory.expected_surge_bytes": [2**20],
    "memory.is_prioritized_key_fn": [lambda path: True],
    "memory.read_concurrent_bytes": [1, 2**20],
    "memory.serialization_status_callback": [DefaultSerializationStatusCallback()],
    "memory.transfer_concurrent_bytes": [2**20],
    "memory.write_concurrent_bytes": [1, 2**20],
    "multiprocessing.active_processes": [{0}],
    "multiprocessing.barrier_sync_key_prefix": ["mine"],
    "multiprocessing.primary_host": [None],
    "pytree.loading.partial_load": [True],
    "pytree.saving.pytree_metadata_options": [PyTreeMetadataOptions(support_rich_types=True)],
}
NOT_VARIED = {
    "checkpointables.registry": "test_a_scripts_own_handlers_are_inherited has it",
    "deletion.gcs_deletion_options.todelete_full_path": "for object stores, which are Orbax's",
    "memory.regulator_options": "Orbax turns it into transfer_concurrent_bytes before we look",
    "pathways.checkpointing_impl": "it gives the handler a dispatcher, and Orbax then moves all",
    "safetensors.max_over_read_ratio": "that layout has no handler of trees",
    "safetensors.read_chunk_bytes": "the same",
}
SETTINGS = [(name, value) for name, values in OPTIONS.items() for value in values]
PLACES = ["outside", "on", "inside"]


def option_names(options, prefix):
    if not isinstance(options, v1_options._ActiveContextGuard):
        return [prefix]
    fields = [field.name for field in dataclasses.fields(options)]
    return [name for f in fields for name in option_names(getattr(options, f), f"{prefix}.{f}")]


def test_every_option_of_a_context_has_been_decided_about():
    context, groups = v1.Context(), {}
    for name, member in sorted(vars(v1.Context).items(), reverse=True):
        if isinstance(member, property):  # Each group also has an older name, ending in _options.
            groups[id(getattr(context, name))] = name.replace("async_options", "asynchronous")
    assert len(groups) == len(vars(context))
    found = {n for group in groups.values() for n in option_names(getattr(context, group), group)}
    assert found == OPTIONS.keys() | NOT_VARIED.keys()


def with_settings(context, chosen):
    for name, value in chosen:
        *parents, last = name.split(".")
        setattr(functools.reduce(getattr, parents, context), last, value)
    return context


@contextlib.contextmanager
def direct(chosen, place):
    def at(here):
        return chosen if place == here else []

    with (
        with_settings(v1.Context(), at("outside")),
        with_settings(direct_context(), at("on")) as ours,
        with_settings(v1.Context(ours), at("inside")),
    ):
        yield


def outcome(action):
    try:
        return described(action())
    except Exception as error:
        print(repr(error))  # Shown if the test fails.
        return RAISES


def assert_alike(savers, loaders):
    """Stock Orbax's come first. Returns what they gave."""
    paths = [fresh_path() for _ in savers]
    saves = [outcome(functools.partial(s, p)) for s, p in zip(savers, paths, strict=True)]
    assert saves.count(RAISES) in (0, len(saves))
    if RAISES in saves:
        return RAISES
    # The first two loaders read both checkpoints. Any other reads ours.
    cases = [*itertools.product(loaders[:2], paths), *itertools.product(loaders[2:], paths[1:])]
    stock, *others = (outcome(functools.partial(load, path)) for load, path in cases)
    assert others == [stock] * len(others)
    return stock


def on_arrays(change):
    def target(tree, _=None):
        return jax.tree.map(lambda x: change(x) if isinstance(x, jax.Array) else x, tree)

    return target


def abstract(array, shape=None, dtype=None):
    shape = array.shape if shape is None else shape
    other = possible_shardings(shape)[0]
    return jax.ShapeDtypeStruct(shape, dtype or array.dtype, sharding=other)


def is_key(array):
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


TARGETS = {
    "none": lambda tree, path: None,
    "the arrays": lambda tree, path: tree,
    "resharded": on_arrays(abstract),
    "eval_shape": on_arrays(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype)),
    "metadata": lambda tree, path: v1.metadata(path).metadata,
    "the checkpoint's metadata": lambda tree, path: v1.metadata(path),
    "cast": on_arrays(lambda x: abstract(x, dtype=None if is_key(x) else "complex64")),
    "padded": on_arrays(lambda x: abstract(x, tuple(n + 4 for n in x.shape))),
    "truncated": on_arrays(lambda x: abstract(x, tuple(-(-n // 2) for n in x.shape))),
    "numpy": on_arrays(lambda x: x if is_key(x) else np.empty(x.shape, x.dtype)),
    "types": on_arrays(lambda x: jax.ShapeDtypeStruct),
    "in host memory": on_arrays(
        lambda x: abstract(x).update(sharding=x.sharding.with_memory_kind("pinned_host"))
    ),
    "a part": lambda tree, path: {"w": tree["w"]},
    "a placeholder": lambda tree, path: tree | {"w": ...},
    "none for a leaf": lambda tree, path: tree | {"w": None},
    "one more": lambda tree, path: tree | {"more": tree["w"]},
    "a dict for a list": lambda tree, path: jax.tree.map(
        lambda x: {str(n): v for n, v in enumerate(x)} if type(x) is list else x,
        tree,
        is_leaf=lambda x: type(x) is list,
    ),
}


def compare_v1(tree, target, chosen=(), place="on"):
    contexts = [lambda: with_settings(v1.Context(), chosen), lambda: direct(chosen, place)]

    def save(context, path):
        try:
            with context():
                v1.save(path, tree)
        except Exception as error:  # Orbax's threads would wait 20 minutes for the folder.
            operation = synchronization.OperationIdGenerator.get_current_operation_id()
            with contextlib.suppress(Exception):
                signals = list(synchronization.HandlerAwaitableSignal)
                future.set_signals(signals, operation_id=operation, error=error)
            raise

    def load(context, path):
        with context():
            return v1.load(path, TARGETS[target](tree, path))

    def restore(path):
        with contexts[0]():
            return DirectCheckpointer().restore(path, TARGETS[target](tree, path))

    savers, loaders = ([functools.partial(f, c) for c in contexts] for f in (save, load))
    return assert_alike(savers, [*loaders, restore])


@st.composite
def arrays(draw):
    shape = tuple(draw(st.lists(st.sampled_from([8, 8, 12, 4, 3, 1] * 4 + [0]), max_size=3)))
    kind = draw(st.sampled_from(["jax"] * 4 + ["numpy", "key"]))
    if kind == "key":
        keys = jax.random.split(jax.random.key(1, impl=draw(st.sampled_from([None, "rbg"]))), shape)
        return jax.device_put(keys, draw(shardings(shape)))
    dtype = draw(st.sampled_from([*DTYPES, "int4", "float8_e4m3fnuz"]))
    data = (np.arange(np.prod(shape, dtype=int)) * 3 % 7).reshape(shape).astype(dtype)
    data = np.asarray(data)
    if kind == "numpy":
        return data
    return jax.device_put(data, draw(shardings(shape) | st.just(jax.devices()[3])))


NODES = st.recursive(
    arrays() | arrays() | st.sampled_from([3, 0.5, True, "text", "", None, {}, [], ()]),
    lambda nodes: (
        st.lists(nodes, min_size=1, max_size=3)
        | st.builds(Pair, nodes, nodes)
        | st.dictionaries(st.sampled_from(["a", "0", "x y", "ü"]), nodes, min_size=1)
    ),
    max_leaves=5,
)
TREES = st.fixed_dictionaries({"w": arrays(), "layers": st.lists(NODES, min_size=1, max_size=2)})
EXAMPLES = settings(max_examples=int(os.environ.get("EXAMPLES", 12)), derandomize=True)


@EXAMPLES
@given(
    TREES,
    st.sampled_from(list(TARGETS)),
    st.lists(st.sampled_from(SETTINGS), max_size=4),
    st.sampled_from(PLACES),
)
@pytest.mark.slow
def test_any_tree_target_and_options_of_v1(tree, target, chosen, place):
    compare_v1(tree, target, chosen, place)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_each_kind_of_target(target):
    needs = {"padded": "padding", "truncated": "padding", "a part": "partial_load"}
    chosen = [setting for setting in SETTINGS if needs.get(target, "?") in setting[0]]
    is_wrong = target in ("one more", "a dict for a list")
    assert (compare_v1(train_state(), target, chosen, "inside") == RAISES) == is_wrong


@pytest.mark.parametrize(
    ("setting", "place"), list(zip(SETTINGS, itertools.cycle(PLACES))), ids=lambda x: x[0]
)
@pytest.mark.slow
def test_each_option(setting, place):
    name, value = setting
    tree = {key: leaf for key, leaf in train_state().items() if key in ("w", "layers", "host")}
    chosen = [setting, *[("array.saving.use_replica_parallel", False)] * ("primary_host" in name)]
    is_too_small = name.endswith(("bytes", "size")) and value <= 1
    is_refused = is_too_small or name.endswith("use_load_and_broadcast")  # Of the only replica.
    assert (compare_v1(tree, "resharded", chosen, place) == RAISES) == is_refused


# Other values than the usual for each field of v0's arguments. None stands for the usual.
SAVE_ARGS = {"aggregate": True, "dtype": "float16", "chunk_byte_size": 64, "shard_axes": (0,)}
RESTORE_ARGS = {
    "restore_type": lambda x: {"restore_type": np.ndarray},
    "dtype": lambda x: {"dtype": "complex64"},
    "sharding": lambda x: {"sharding": None},
    "mesh": lambda x: {"mesh": sharding().mesh},
    "mesh_axes": lambda x: {"mesh_axes": abstract(x).sharding.spec},
    "global_shape": lambda x: {"global_shape": (s := tuple(2 * n for n in x.shape)), "shape": s},
    "shape": lambda x: {"global_shape": None, "shape": None},
    "strict": lambda x: {"strict": False},
}
TREE_ARGS = {
    ocp.args.PyTreeSave: {"ocdbt_target_data_file_size": 2048, "custom_metadata": {"a": 1}},
    ocp.args.StandardSave: {"custom_metadata": {"a": 1}},
    ocp.args.PyTreeRestore: {
        "transforms": {},
        "transforms_default_to_original": False,
        "legacy_transform_fn": lambda item, structure, infos: (structure, infos),
        "partial_restore": True,
    },
    ocp.args.StandardRestore: {
        "strict": False,
        "support_layout": True,
        "fallback_sharding": sharding(),
    },
}


def test_every_field_of_v0s_arguments_has_been_decided_about():
    tables = {ocp.SaveArgs: SAVE_ARGS, ocp.ArrayRestoreArgs: RESTORE_ARGS} | TREE_ARGS
    for kind, table in tables.items():
        fields = {field.name for field in dataclasses.fields(kind)}
        assert fields - {"item", "save_args", "restore_args"} == table.keys()


@EXAMPLES
@given(TREES, st.sampled_from(list(TARGETS)), st.booleans(), st.data())
def test_any_tree_target_and_arguments_of_v0(tree, target, is_standard, data):
    def some_of(table):
        return {n: table[n] for n in data.draw(st.sets(st.sampled_from(list(table)), max_size=2))}

    saving, restoring = list(TREE_ARGS)[is_standard::2]
    of_tree, of_restore, of_leaf = map(
        some_of, (TREE_ARGS[saving], TREE_ARGS[restoring], SAVE_ARGS)
    )
    changes = some_of(RESTORE_ARGS).values()
    stock = ocp.StandardCheckpointHandler if is_standard else ocp.PyTreeCheckpointHandler
    handlers = [stock, standard_handler if is_standard else pytree_handler]

    def save(handler, path):
        save_args = jax.tree.map(lambda _: ocp.SaveArgs(), tree) | {"w": ocp.SaveArgs(**of_leaf)}
        ocp.Checkpointer(handler()).save(path, args=saving(tree, save_args, **of_tree))

    def restore(handler, path):
        item, more = TARGETS[target](tree, path), of_restore
        if item is not None and not is_standard:
            args = ocp.checkpoint_utils.construct_restore_args(item)
            for change in changes if isinstance(args["w"], ocp.ArrayRestoreArgs) else []:
                args["w"] = dataclasses.replace(args["w"], **change(tree["w"]))
            more = more | {"restore_args": args}
        checkpointer = ocp.Checkpointer(handler())
        restored = checkpointer.restore(path, args=restoring(item, **more))
        return restored, checkpointer.metadata(path).item_metadata.custom_metadata

    assert_alike(*([functools.partial(f, h) for h in handlers] for f in (save, restore)))


def saved_with(*chosen, place="outside"):
    path, state = fresh_path(), train_state()
    with direct(chosen, place):
        v1.save(path, {"w": state["w"], "layers": state["layers"]})
    return path


@pytest.mark.parametrize("place", PLACES)
def test_the_permissions_that_a_script_has_set_hold(place):
    private = ("file.path_permission_mode", 0o700)
    assert saved_with(private, place=place).stat().st_mode & 0o777 == 0o700
    with direct([private], place):
        assert saved(train_state()).stat().st_mode & 0o777 == 0o700


def test_options_that_change_no_value_show_on_disk():
    def chunk_shape(path):
        return v1.metadata(path).metadata["w"].storage_metadata.chunk_shape

    assert chunk_shape(saved_with()) == (16, 64)
    assert chunk_shape(saved_with(("array.saving.use_replica_parallel", True))) == (8, 64)
    small = saved_with(("array.saving.storage_options.chunk_byte_size", 1024))
    assert chunk_shape(small) == (4, 64) and (small / "state" / VALUES).exists()
    split = saved_with(("array.saving.ocdbt_target_data_file_size", 8192))
    assert len(list(split.glob(f"state/{VALUES}*"))) == 3
    unlisted = saved_with(("array.saving.enable_write_sharding_file", False))
    assert not (unlisted / "state/_sharding").exists()
    assert (saved_with(("array.saving.use_ocdbt", False)) / "state/w/zarr.json").exists()
    compressed = saved_with(("array.saving.use_compression", True), place="on")
    assert sum(f.stat().st_size for f in files_below(compressed) if "/d/" in str(f)) < 2**14


def test_a_callback_hears_of_every_array():
    class Callback(DefaultSerializationStatusCallback):
        def on_write_end(self, keypath):
            heard.append(jax.tree_util.keystr(keypath))

    heard = []
    saved_with(("memory.serialization_status_callback", Callback()))
    assert sorted(heard) == ["['layers'][0]", "['w']"]


def test_a_scripts_own_handlers_are_inherited():
    registry = v1.handlers.local_registry().add(v1.handlers.JsonHandler, checkpointable_name="cfg")
    path = fresh_path()
    with direct([("checkpointables.registry", registry)], "outside"):
        v1.save_checkpointables(path, {"cfg": {"a": 1}, "state": train_state()})
    assert (path / "cfg/data.json").exists() and (path / "state" / VALUES).exists()


def test_a_handler_with_no_options_has_stock_orbaxs_limit():
    stock = ocp.PyTreeCheckpointHandler()._save_concurrent_bytes
    assert pytree_handler()._handler_impl.save_limit == stock > 0


def test_a_key_in_an_uncompressed_checkpoint_of_stock_orbax_is_a_key():
    chosen = [("array.saving.use_compression", False)]
    assert compare_v1(train_state(), "none", chosen) == described(train_state())


def test_types_of_64_bits_are_narrowed_as_stock_orbax_narrows_them():
    path = saved({"w": jax.device_put(np.arange(8.0), sharding())})
    jax.config.update("jax_enable_x64", False)
    try:
        assert described(DirectCheckpointer().restore(path)) == described(v1.load(path))
    finally:
        jax.config.update("jax_enable_x64", True)


@pytest.mark.parametrize("target", ["the arrays", "resharded", "in host memory"])
def test_many_leaves_of_one_kind(target):
    w = train_state()["w"]
    tree = {"w": w, "layers": [w + 1, w + 2, *(jax.device_put(w + n, sharding()) for n in (3, 4))]}
    assert compare_v1(tree, target) != RAISES


def test_a_kept_plan_serves_only_the_tree_that_it_was_made_for():
    w = train_state()["w"]
    for tree in (
        {"a": w, "b": [w]},
        {"a": w + 1, "b": [w + 2]},
        {"a": w, "b": {"0": w}},
        {"a": w, "b": [np.asarray(w)]},
        {"a": w, "b": [w.astype("int32")]},
        {"a": w, "b": [jax.device_put(w, sharding("a"))]},
        {"a": w, "b": [None]},
        {"a": w, "b": [{}]},
    ):
        assert described(v1.load(saved(tree))) == described(tree)
    for key in (1, True, 1.0):
        assert list(v1.load(saved({key: w}))) == [str(key)]


def test_a_target_from_eval_shape_under_the_scripts_mesh():
    def make_state():
        return {"w": jax.numpy.ones((8, 8), out_sharding=jax.P("a"))}

    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"))):
        path, target = saved(make_state()), jax.eval_shape(make_state)
        restored = DirectCheckpointer().restore(path, target)
        assert described(restored) == described(v1.load(path, target))
