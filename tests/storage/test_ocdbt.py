"""Our index against TensorStore's reader, and our look-up against TensorStore's writer."""

import math
import random
import tempfile
from pathlib import Path

import pytest
import tensorstore
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hpcckpt.storage import ocdbt
from hpcckpt.storage.ocdbt import Location
from hpcckpt.storage.zarr import contiguous_chunk_shape

CONTENT = bytes(range(256)) * 1000
LOCATIONS = st.builds(
    Location, st.just("d/values"), st.integers(0, 200_000), st.integers(1, 50_000)
)


def opened(folder, **config):
    spec = {"driver": "ocdbt", "base": f"file://{folder}/", "config": config}
    return tensorstore.KvStore.open(spec).result()


def bytes_of(folder, value):
    if isinstance(value, bytes):
        return value
    return (folder / value.file).read_bytes()[value.offset : value.offset + value.length]


@settings(max_examples=25)
@given(st.dictionaries(st.text(min_size=1), LOCATIONS | st.binary(max_size=300), min_size=1))
def test_tensorstore_reads_any_index_of_ours(values):
    folder = Path(tempfile.mkdtemp(dir=".")).absolute()
    (folder / "d").mkdir()
    (folder / "d/values").write_bytes(CONTENT)
    ocdbt.write_index(folder, values)
    store = opened(folder)
    read = {key.decode(): store[key] for key in store.list().result()}
    assert read == {key: bytes_of(folder, value) for key, value in values.items()}
    assert ocdbt.look_up(folder, values) == values


@settings(max_examples=3)
@example(writers=1000, keys=3000, seed=0)
@example(writers=1, keys=100_000, seed=0)
@given(writers=st.integers(1, 30), keys=st.integers(30, 3000), seed=st.integers(0, 2**32))
@pytest.mark.slow
def test_the_indexes_of_many_writers_merge(writers, keys, seed):
    root, draw, values = Path(tempfile.mkdtemp(dir=".")).absolute(), random.Random(seed), {}
    for writer in range(writers):
        folder = root / f"ocdbt.process_direct{writer}"
        (folder / "d").mkdir(parents=True)
        (folder / "d/values").write_bytes(draw.randbytes(4096))
        own = {
            f"layers.{n % 97}.w/c.{n}": Location(
                "d/values", draw.randrange(2048), draw.randint(1, 2048)
            )
            for n in range(writer, keys, writers)
        }
        ocdbt.write_index(folder, own)
        values |= {key: v._replace(file=f"{folder.name}/{v.file}") for key, v in own.items()}
    ocdbt.merge(root)
    merged = opened(root)
    height = tensorstore.ocdbt.dump(merged.base).result()["versions"][-1]["root_height"]
    assert (height > 0) == (keys == 100_000)  # A reader of one key then decodes a small part.
    assert {key.decode() for key in merged.list().result()} == values.keys()
    assert ocdbt.look_up(root, values) == values
    for key in draw.sample(sorted(values), 5):
        assert merged[key] == bytes_of(root, values[key])


def test_keys_are_found_in_a_tree_of_several_levels(tmp_path):
    values = {f"layer.{n % 7}/c.{n}": str(n).encode() * (n % 9) for n in range(600)}
    store = opened(tmp_path, max_decoded_node_bytes=300, max_inline_value_bytes=8)
    with tensorstore.Transaction(atomic=True) as transaction:
        for key, value in values.items():
            store.with_transaction(transaction)[key] = value
    assert tensorstore.ocdbt.dump(store.base).result()["versions"][-1]["root_height"] > 1
    for wanted in (list(values), list(values)[::41]):
        found = ocdbt.look_up(tmp_path, ["a", *wanted, "layer.3/c.x", "z"])
        assert {k: bytes_of(tmp_path, v) for k, v in found.items()} == {
            k: values[k] for k in wanted
        }


@given(st.lists(st.integers(1, 3000), max_size=3), st.sampled_from([1, 2, 4]))
def test_chunks_tile_a_shard_in_contiguous_stretches(shape, item_size):
    chunk = contiguous_chunk_shape(shape, item_size, 2**16)
    assert all(length % part == 0 for length, part in zip(shape, chunk, strict=True))
    first_wide = next((axis for axis, part in enumerate(chunk) if part > 1), len(chunk))
    assert list(chunk[first_wide + 1 :]) == shape[first_wide + 1 :]
    assert math.prod(chunk) * item_size >= min(math.prod(shape) * item_size, 2**16 // 8)


@pytest.mark.parametrize(
    ("shape", "chunk"), [((32, 512, 14336), (1, 64, 14336)), ((50257, 768), (1733, 768))]
)
def test_chunks_of_real_shards(shape, chunk):
    assert contiguous_chunk_shape(shape, 4, 4 * 2**20) == chunk
