"""The layout of the state, and its values."""

import math
import zlib

import numpy as np
import pytest
import tensorstore
from hypothesis import given
from hypothesis import strategies as st

from hpcckpt.storage.boxes import overlap, whole, within
from hpcckpt.workload import state, values
from hpcckpt.workload.layout import lay_out, source_ranks
from hpcckpt.workload.tensors import ITEM_SIZES, Tensor
from tests.support import plan_of

SHAPES = st.lists(st.integers(1, 40), max_size=3).map(tuple)


@pytest.mark.parametrize(
    ("model", "nodes", "ranks"),
    [("8b", 10, 4), ("8b", 7, 12), ("70b", 101, 12), ("405b", 2048, 12), ("1t", 10624, 12)],
)
def test_awkward_rank_counts_share_evenly(model, nodes, ranks):
    plan = plan_of(
        "site=slurm", f"model=llama3-{model}", f"nodes={nodes}", f"ranks_per_node={ranks}"
    )
    assert 1 <= plan.write.rank_bytes * nodes * ranks / plan.bytes_per_checkpoint < 1.1


@given(SHAPES, st.integers(1, 6), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_the_pieces_cover_a_leaf_exactly_once(shape, fsdp, replicas, tensor, parallel):
    layout = lay_out([Tensor("a", shape)], fsdp, replicas, tensor, replicas, tensor)
    [leaf] = layout.leaves
    covered = np.zeros(leaf.shape, int)
    for device in range(math.prod(layout.mesh)):
        if piece := layout.piece(leaf, device, parallel):
            covered[within(piece.box, whole(leaf.shape))] += 1
    assert (covered == 1).all()


@given(SHAPES, st.integers(1, 6), st.integers(1, 7), st.booleans())
def test_a_reader_knows_every_writer_of_its_bytes(shape, writers, readers, parallel):
    written = lay_out([Tensor("a", shape)], writers, 2, replicas=2)
    reading = lay_out([Tensor("a", written.leaves[0].shape)], readers, 2, replicas=2)
    pieces = [written.piece(written.leaves[0], rank, parallel) for rank in range(written.ranks)]
    for rank in range(reading.ranks):
        box = reading.box(reading.leaves[0], rank)
        needed = {p.device for p in pieces if p and overlap(p.box, box) is not None}
        assert needed <= source_ranks(written, reading, rank, parallel)


def made(shape, dtype="float32", seed=1, box=None):
    box = box or whole(shape)
    data = np.zeros([stop - start for start, stop in box], state.numpy_dtype(dtype))
    values.fill(data, seed, dtype, shape, box)
    return data


@given(SHAPES | st.just((2, 70_000)), st.sampled_from(sorted(ITEM_SIZES)), st.data())
def test_any_part_follows_from_its_position_and_any_bit_is_checked(shape, dtype, data):
    starts = [data.draw(st.integers(0, length - 1)) for length in shape]
    box = tuple((n, data.draw(st.integers(n + 1, m))) for n, m in zip(starts, shape, strict=True))
    part = made(shape, dtype, box=box)
    assert part.tobytes() == made(shape, dtype)[within(box, whole(shape))].tobytes()
    assert values.matches(part, 1, dtype, shape, box)
    position = data.draw(st.integers(0, part.nbytes * 8 - 1))
    part.reshape(-1).view(np.uint8)[position // 8] ^= 1 << position % 8
    assert not values.matches(part, 1, dtype, shape, box)


def test_stale_swapped_missing_and_empty_shards_are_wrong():
    layout = lay_out([Tensor("a", (64, 64)), Tensor("b", (64, 64))], 1, 2)
    good = state.make(layout, 0, seed=1)

    def wrong(shards):
        return state.wrong_leaves(zip(good, shards, strict=False), layout, layout, 0, 1)

    a, b = good.values()
    assert wrong([a, b]) == []
    assert wrong([a]) == ["b"]
    for shards in (state.make(layout, 0, 2), state.make(layout, 1, 1), state.allocate(layout, 0)):
        assert wrong(shards.values()) == ["a", "b"]
    assert wrong([b, a]) == ["a", "b"]


def test_what_a_reader_pads_must_be_zero():
    padded = np.pad(made((3, 4)), ((0, 1), (0, 0)))
    assert values.matches(padded, 1, "float32", (3, 4), whole((4, 4)))
    padded[3, 0] = 1
    assert not values.matches(padded, 1, "float32", (3, 4), whole((4, 4)))


@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 0.78), ("float32", 0.93)])
def test_values_compress_like_trained_weights_and_repeat_no_block(dtype, share):
    data = made((2048, 2048), dtype).reshape(-1).view(np.uint8)
    codecs = [{"name": "bytes"}, {"name": "zstd"}]
    spec = {"driver": "zarr3", "kvstore": "memory://", "metadata": {"codecs": codecs}}
    layout = tensorstore.ChunkLayout(chunk_shape=data.shape)
    opened = tensorstore.open(
        spec, create=True, dtype="uint8", shape=data.shape, chunk_layout=layout
    )
    array = opened.result()
    array.write(data).result()
    assert len(array.kvstore["c/0"]) / data.size == pytest.approx(share, abs=0.02)
    blocks = data.reshape(-1, 4096)
    assert len({zlib.crc32(block) for block in blocks}) == len(blocks)
