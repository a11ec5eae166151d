"""Damage to a checkpoint of hpcckpt.direct is an error that names the file, or does no harm."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

from hpcckpt.direct import DirectCheckpointer, direct_context, standard_handler
from tests.direct_support import VALUES, bits, described, fresh_path, saved, sharding, train_state
from tests.support import files_below, flip_a_bit, truncate

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


def harmful_files(path, damage, restore):
    """It fails if a restore is wrong, or its error is not of that file."""
    whole, harmful = described(restore()), set()
    for file in files_below(path):
        original = file.read_bytes()
        damage(file)
        try:
            assert described(restore()) == whole, file
        except (OSError, ValueError) as error:
            assert file.name in str(error), (file, error)
            harmful.add(str(file.relative_to(path)))
        file.write_bytes(original)
    return harmful


@pytest.mark.parametrize(
    ("damage", "has_target"),
    [(Path.unlink, True), (truncate, False), (flip_a_bit, True), (flip_a_bit, False)],
)
def test_any_file_of_a_tree_with_every_type_of_leaf(damage, has_target):
    path, target = saved(train_state()), train_state() if has_target else None
    harmful = harmful_files(path, damage, lambda: DirectCheckpointer().restore(path, target))
    assert {"_METADATA", "_strings.json", "array_metadatas/process_0", VALUES} <= harmful
    assert not any(name.endswith("d/index") for name in harmful)  # The merged index is whole.


@pytest.mark.parametrize(
    "options",
    [{}, {"use_compression": True}, {"use_ocdbt": False}, {"use_zarr3": False}],
    ids=json.dumps,
)
@pytest.mark.parametrize("leaf", ["host", "int4", "fnuz", "cast"])
def test_a_flipped_bit_where_stock_orbax_moves_the_bytes(leaf, options):
    noise = np.random.default_rng(0).integers(1, 8, (2**7, 2**7))
    dtype = {"int4": "int4", "fnuz": "float8_e4m3fnuz"}.get(leaf, "float32")
    data, path, context = noise.astype(dtype), fresh_path(), direct_context()
    vars(context.array.saving).update(options)
    context.array.saving.storage_options.dtype = "float16" if leaf == "cast" else None
    with context:
        v1.save(path, {"x": data if leaf == "host" else jax.device_put(data, jax.devices()[0])})
        file = max(files_below(path), key=lambda file: file.stat().st_size)
        flip(file, 2000)
        with pytest.raises(OSError, match=re.escape(str(file))):
            v1.load(path)
    with pytest.raises(Exception, match=r"Error reading|reading array index"):
        v1.load(path)


@pytest.mark.parametrize("spec", [("a",), ("b",), (None, "a")], ids=["as saved", "rows", "columns"])
@pytest.mark.parametrize("at", [5000, 3 * 2**19, 2**21 - 5000])
def test_a_flipped_bit_is_an_error_here_and_in_stock_orbax(spec, at):
    array = jax.device_put(np.ones((2**10, 2**10), "float32"), sharding("a"))
    path, like = saved({"w": array}), {"w": jax.device_put(array, sharding(*spec))}
    assert bits(DirectCheckpointer().restore(path, like)) == bits(like)
    flip(path / VALUES, at)
    with pytest.raises(OSError, match=rf"chunk w/c\.0\.0 fails its checksum.*{VALUES}"):
        DirectCheckpointer().restore(path, like)
    with pytest.raises(Exception) as raised:
        v1.load(path, like)
    assert "DATA_LOSS" in f"{raised.value} {raised.value.__cause__}"


@pytest.mark.parametrize("content", ["", "[]", '{"tree_metadata": 1}', "\0\xff"])
@pytest.mark.parametrize("is_ours", [True, False])
def test_damaged_metadata_is_named_whoever_wrote_it(content, is_ours):
    path, state = fresh_path(), {"w": train_state()["w"]}
    with direct_context() if is_ours else v1.Context():
        v1.save(path, state)
    (path / "state/_METADATA").write_text(content)
    with pytest.raises(OSError, match="state/_METADATA"):
        DirectCheckpointer().restore(path, state)
    with direct_context(), pytest.raises(OSError, match="state/_METADATA"):
        v1.load(path, state)


def test_a_missing_index_is_named_when_only_shapes_are_read():
    path = saved(train_state())
    (path / "manifest.ocdbt").unlink()
    with pytest.raises(OSError, match=r"step/manifest\.ocdbt"):
        ocp.Checkpointer(standard_handler()).restore(path)


def test_a_target_of_another_structure_verifies_the_small_files_once(monkeypatch):
    state, verified, context = train_state(), [], v1.Context()
    path, context.pytree.loading.partial_load = saved(state), True
    monkeypatch.setattr("hpcckpt.direct.file_checksums.verify", verified.append)
    with context:
        DirectCheckpointer().restore(path, {"w": state["w"]})
    assert verified == [path]
