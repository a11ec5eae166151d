"""For the tests of hpcckpt.direct, on eight devices in this process."""

import itertools
import tempfile
from pathlib import Path

import jax
import numpy as np
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hpcckpt.direct import DirectCheckpointer

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)  # Orbax compiles a slice for each shape.

DTYPES = ["bool", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "complex64", "complex128"]
DTYPES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["float32", "float64"]
VALUES = "ocdbt.process_direct0/d/values"


def sharding(*spec):
    return NamedSharding(Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b")), PartitionSpec(*spec))


def possible_shardings(shape):
    sizes = {None: 1, "a": 2, "b": 4}
    return [
        sharding(*spec)
        for spec in itertools.product(sizes, repeat=len(shape))
        if spec.count("a") <= 1 >= spec.count("b")
        and all(length % sizes[axis] == 0 for length, axis in zip(shape, spec, strict=True))
    ][::-1]


def shardings(shape):
    return st.sampled_from(possible_shardings(shape))


def fresh_path():
    return Path(tempfile.mkdtemp(dir="."), "step").absolute()


def saved(tree, **options):
    path = fresh_path()
    with DirectCheckpointer(**options) as checkpointer:
        checkpointer.save(path, tree)
    return path


def bits(tree):
    return jax.tree.map(lambda a: (a.dtype.name, a.shape, np.asarray(a).tobytes()), tree)


def described(tree):
    """All that a script could tell two restored trees apart by."""

    def of_leaf(leaf):
        if not isinstance(leaf, jax.Array | np.ndarray):
            return type(leaf), leaf
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()
        traits = [getattr(leaf, name, None) for name in ("sharding", "committed", "weak_type")]
        return type(leaf), leaf.dtype.name, leaf.shape, *traits, data

    leaves, structure = jax.tree.flatten(tree)
    return structure, [of_leaf(leaf) for leaf in leaves]


def train_state():
    """A leaf of each type."""
    numbers = np.arange(4096, dtype="float32").reshape(64, 64)
    return {
        "w": jax.device_put(numbers, sharding("b")),
        "layers": [jax.device_put(numbers[0].astype("bfloat16"), sharding()), None],
        "rng": jax.device_put(jax.random.key(7), sharding()),
        "int4": jax.device_put((numbers % 8).astype("int4"), sharding()),
        "fnuz": jax.device_put((numbers % 8).astype("float8_e4m3fnuz"), sharding("a")),
        "host": numbers.copy(),
        "step": 3,
        "name": "a run",
    }
