"""The path for GPUs. The CPU backend stands in: it has pinned host memory too, and copies to it."""

import os
import weakref
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType
from orbax.checkpoint import v1

from hpcckpt.direct import DirectCheckpointer, direct_context, saving, standard_handler, uploads
from hpcckpt.text import MIB
from tests.direct_support import bits, described, saved, sharding

LIMIT = 4 * MIB


@pytest.fixture(autouse=True)
def _as_on_gpus(monkeypatch):
    monkeypatch.setattr("hpcckpt.direct.devices.has_own_memory", lambda _: True)
    monkeypatch.setattr("hpcckpt.direct.save_plan._kept", [])


@pytest.fixture
def state():
    """A shard of three times the limit, and many that are far smaller."""
    numbers = np.random.default_rng(0).random((6 * 2**10, 2**10), "float32")
    small = {str(n): jax.device_put(numbers[n : n + 256], sharding("b")) for n in range(8)}
    return {"large": jax.device_put(numbers, sharding("a")), "small": small}


@pytest.fixture
def pinned(monkeypatch):
    """The addresses of each copy to the host."""
    seen, real = [], saving._begin_copy

    def begin_copy(*args):
        copy = real(*args)
        assert copy.sharding.memory_kind == "pinned_host"
        start = copy.unsafe_buffer_pointer()
        seen.append(range(start, start + copy.nbytes))
        return copy

    monkeypatch.setattr(saving, "_begin_copy", begin_copy)
    return seen


def test_a_save_writes_from_the_pinned_memory_itself(state, pinned, monkeypatch):
    buffers, real = [], os.pwritev

    def pwritev(descriptor, views, offset):
        buffers.extend((np.frombuffer(view, "u1").ctypes.data, len(view)) for view in views)
        return real(descriptor, views, offset)

    monkeypatch.setattr(os, "pwritev", pwritev)
    moved = []
    path = saved(state, on_transfer=moved.append)
    in_place = sum(n for start, n in buffers if any(start in span for span in pinned))
    assert in_place > 0.99 * moved[0].direct_bytes == 0.99 * 32 * MIB
    assert bits(v1.load(path, state)) == bits(state)


def with_own_checkpointer(path, state, **options):
    with DirectCheckpointer(**options) as checkpointer:
        checkpointer.save(path, state)
        jax.tree.map(lambda leaf: leaf.delete(), state)
    return path


def with_v1(path, state, **options):
    with direct_context(**options):
        response = v1.save_async(path, state)
        jax.tree.map(lambda leaf: leaf.delete(), state)
        response.result()
    return path


def with_v1_training(path, state, **options):
    with direct_context(**options), v1.training.Checkpointer(path) as checkpointer:
        checkpointer.save_async(1, state)
        jax.tree.map(lambda leaf: leaf.delete(), state)
    return path / "1"


def with_a_manager(path, state, **options):
    with ocp.CheckpointManager(path, item_handlers=standard_handler(**options)) as manager:
        manager.save(1, args=ocp.args.StandardSave(state))
        jax.tree.map(lambda leaf: leaf.delete(), state)
    return path / "1"


@pytest.mark.parametrize(
    ("save", "checksums"),
    [
        (with_own_checkpointer, True),
        (with_v1, False),
        (with_v1_training, True),
        (with_a_manager, True),
    ],
)
@pytest.mark.slow
def test_a_save_keeps_to_the_limit_and_needs_no_array_once_it_returns(
    state, save, checksums, monkeypatch
):
    alive, peaks, real = weakref.WeakValueDictionary(), [], saving._to_host

    def to_host(parts):
        chunks = real(parts)
        alive.update(chunks)
        peaks.append(sum(chunk.nbytes for chunk in alive.values()))
        return chunks

    monkeypatch.setattr(saving, "_to_host", to_host)
    given = jax.tree.map(lambda leaf: leaf.copy(), state)
    path = save(Path("step").absolute(), given, bytes_in_flight=LIMIT, checksums=checksums)
    assert LIMIT / 2 < max(peaks) <= LIMIT
    assert bits(DirectCheckpointer().restore(path, state)) == bits(state)


@pytest.mark.parametrize("checksums", [True, False])
def test_a_restore_goes_through_a_few_reused_buffers(state, checksums, monkeypatch):
    path, mappings = saved(state, checksums=checksums), {}

    class Watched(uploads.ThreadBuffer):
        def take(self, nbytes):
            memory = super().take(nbytes)
            mappings[id(memory.base)] = memory.base
            return memory

    monkeypatch.setattr(uploads, "ThreadBuffer", Watched)
    restored = DirectCheckpointer(bytes_in_flight=LIMIT).restore(path, state)
    assert bits(restored) == bits(state)
    assert 0 < sum(mapping.nbytes for mapping in mappings.values()) <= LIMIT * 1.05


def test_padding_is_zero_whatever_the_buffer_held(state):
    path, like = saved(state), dict(state)
    like["large"] = jax.ShapeDtypeStruct((7000, 1100), "float32", sharding=sharding("b"))
    restored = DirectCheckpointer(bytes_in_flight=LIMIT).restore(path, like, pad=True)
    expected = np.pad(state["large"], [(0, 7000 - 6144), (0, 1100 - 1024)])
    assert np.array_equal(restored["large"], expected)


def test_state_that_is_kept_in_host_memory_returns_there(state):
    offloaded = {
        "large": jax.device_put(state["large"], sharding("a").with_memory_kind("pinned_host"))
    }
    path = saved(offloaded, bytes_in_flight=LIMIT)
    restored = DirectCheckpointer(bytes_in_flight=LIMIT).restore(path, offloaded)
    assert restored["large"].sharding == offloaded["large"].sharding
    assert bits(restored) == bits(offloaded)


def test_a_write_that_fails_before_the_save_returns_commits_nothing(state, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "pwritev", full)
    with pytest.raises(OSError, match="No space left"):
        saved(state, bytes_in_flight=LIMIT)
    assert not list(Path().glob("*/step"))


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
def test_a_shard_is_sliced_under_the_scripts_mesh(state, axes):
    mesh = jax.make_mesh((2, 4), ("a", "b"), (axes, axes))
    with jax.set_mesh(mesh):
        state = {"large": jax.device_put(np.asarray(state["large"]), jax.P("a"))}
        for limit in (LIMIT, 0):
            path = saved(state, bytes_in_flight=limit)
            restored = DirectCheckpointer(bytes_in_flight=limit).restore(path, state)
            assert described(restored) == described(state)


def test_orbaxs_limit_holds_where_a_context_sets_it(state, pinned):
    context = direct_context()
    context.memory.transfer_concurrent_bytes = LIMIT
    with context:
        v1.save(Path("step").absolute(), state)
    assert max(map(len, pinned)) <= LIMIT / 2


def test_a_limit_in_gigabytes_is_refused():
    with pytest.raises(ValueError, match="It counts bytes"):
        DirectCheckpointer(bytes_in_flight=8)


@pytest.mark.parametrize("as_on_gpus", [True, False])
def test_a_script_may_guard_transfers_and_have_64_bits_on_one_thread(as_on_gpus, monkeypatch):
    monkeypatch.setattr("hpcckpt.direct.devices.has_own_memory", lambda _: as_on_gpus)
    state = dict.fromkeys("vw", jax.device_put(np.arange(2.0**18), sharding("a")))
    jax.config.update("jax_transfer_guard", "disallow")
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            path = saved(state, bytes_in_flight=MIB)
            restored = DirectCheckpointer(bytes_in_flight=MIB).restore(path, state)
    finally:
        jax.config.update("jax_transfer_guard", None)
        jax.config.update("jax_enable_x64", True)
    assert described(restored) == described(state)
