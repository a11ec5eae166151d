"""Ranks record what they saw of the cache, and the collector chooses what counts."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorstore

from hpcckpt.ranks.cache import NodeCache, can_probe_afterwards
from hpcckpt.ranks.placement import PriorAccess
from hpcckpt.ranks.read_size import best_compression_ratio
from hpcckpt.records.samples import (
    CacheEvidence,
    Eviction,
    Network,
    NodeSample,
    TargetUse,
    decode_samples,
    encode_samples,
)
from hpcckpt.results.judged.cold_rules import NodeRead, deciding_rule
from hpcckpt.storage.byte_ranges import WHOLE_FILE
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import Mount
from hpcckpt.workload import state, values
from hpcckpt.workload.tensors import ITEM_SIZES

SIZE = 2**20
STRANGER = CacheEvidence(SIZE, 0, SIZE, None, Eviction.FADVISE, wrote=False, read_before=False)


def rule_for(filesystem, cache, moved=SIZE, stored_share=1.0):
    sample = NodeSample(1.0, moved, 0, cache)
    read = NodeRead.of(sample, cache, kind_of(Mount(filesystem)), stored_share)
    return deciding_rule(read).name


@pytest.mark.parametrize(("filesystem", "before"), [("gpfs", SIZE), ("ext4", None)])
def test_a_node_keeps_both_probes_where_the_client_has_a_cache_of_its_own(filesystem, before):
    node = SimpleNamespace(rank=0, size=1, bcast=lambda own: own, allgather=lambda own: [own])
    world = SimpleNamespace(node_comm=node, is_node_leader=True, barrier=lambda: None)
    control, data = Path("control"), Path("data")
    for path in (control, data):
        path.write_bytes(bytes(SIZE))
    cache = NodeCache(world, kind_of(Mount(filesystem)), Eviction.FADVISE, control)
    probe = cache.before_restore(lambda: {data: WHOLE_FILE}, PriorAccess(True, False), False, False)
    assert (probe.resident_before_eviction, probe.resident_bytes) == (before, 0)


@pytest.mark.parametrize(
    ("filesystem", "before", "after", "rule"),
    [
        ("gpfs", SIZE // 5, 0, "resident"),
        ("gpfs", SIZE // 20, 0, "other-node"),  # No more than the indexes.
        ("gpfs", SIZE // 20, SIZE // 20, "resident"),
        ("gpfs", None, SIZE // 5, "resident"),  # Earlier releases stored one probe.
        ("lustre", SIZE, 0, "not-resident"),
    ],
)
def test_the_collector_chooses_between_the_probes(filesystem, before, after, rule):
    cache = STRANGER._replace(resident_bytes=after, resident_before_eviction=before)
    assert rule_for(filesystem, cache) == rule


NEW, OF_THE_WRITE = PriorAccess(False, False, took_part=False), PriorAccess(False, False)


@pytest.mark.parametrize(
    ("filesystem", "node", "facts", "waits"),
    [
        ("lustre", NEW, "direct", True),
        ("lustre", OF_THE_WRITE, "direct", True),
        ("lustre", PriorAccess(False, True), "direct counted", False),
        ("lustre", NEW, "counted", True),
        ("lustre", OF_THE_WRITE, "counted", False),
        ("lustre", NEW, "", False),
        ("fuse.daos", NEW, "direct", False),
        ("gpfs", NEW, "blind", True),
        ("ext4", NEW, "direct counted", False),
    ],
)
def test_the_probes_wait_only_where_they_can_prove_as_much(filesystem, node, facts, waits):
    known = "direct" in facts, "counted" in facts, "blind" not in facts
    assert can_probe_afterwards(kind_of(Mount(filesystem)), node, *known) == waits


def test_all_that_a_node_has_seen_is_stored():
    late = STRANGER._replace(probed_first=False, on_node_disk=None, network=Network(7, False, 1, 2))
    samples = [NodeSample(1.0, SIZE, 0, late, [TargetUse(3, 9, 0.5, 2.0)])]
    samples.append(NodeSample(1.0, SIZE, 0, STRANGER, []))
    assert decode_samples(encode_samples(samples)) == samples


def test_both_probes_are_stored():
    caches = [STRANGER._replace(resident_before_eviction=count) for count in (7, None, 0)]
    samples = [NodeSample(1.0, SIZE, 0, cache) for cache in caches]
    assert decode_samples(encode_samples(samples)) == samples


def test_samples_of_earlier_releases_keep_their_bytes():
    stored = (
        b'{"seconds":[1.0],"moved":[9],"direct":[0],"probed":[9],"resident":[0],"needed":[9],'
        b'"fetched":[-1],"evicted":[1],"wrote":[1],"read_before":[0]}'
    )
    assert encode_samples(decode_samples(stored)) == stored


SMALL_LEAVES = STRANGER._replace(needed_bytes=1_600_000, least_bytes=1_240_000, wrote=True)


@pytest.mark.parametrize(
    ("written", "moved", "probed", "fetched"),
    [  # As two ranks of one node recorded them, for 1,000 leaves of bfloat16.
        pytest.param(8_345_576, 2_748_356, 8_015_515, 1_376_256, id="orbax"),
        pytest.param(4_879_733, 2_515_610, 4_544_148, 1_261_568, id="no compression"),
        pytest.param(2_233_592, 2_416_631, 1_422_631, 8_208_384, id="no OCDBT"),
    ],
)
def test_small_leaves_are_cold_only_if_storage_delivered_them(written, moved, probed, fetched):
    def rule(**changes):
        cache = SMALL_LEAVES._replace(probed_bytes=probed, fetched_bytes=fetched)
        return rule_for("ext4", cache._replace(**changes), moved, written / cache.needed_bytes)

    assert rule() == "not-resident"
    assert rule(fetched_bytes=1_100_000) == "not-delivered"
    assert rule(resident_bytes=16_384) == "resident"
    assert rule(probed_bytes=1_100_000) == "not-covered"


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_the_least_size_is_close_below_what_zstd_leaves(dtype):
    shape = (64, 1024)
    data = np.empty(shape, state.numpy_dtype(dtype))
    values.fill(data, 1, dtype, shape, ((0, 64), (0, 1024)))
    metadata = {"codecs": [{"name": "zstd"}], "shape": [data.nbytes], "data_type": "uint8"}
    spec = {"driver": "zarr3", "kvstore": "memory://", "metadata": metadata}
    store = tensorstore.open(spec, create=True).result()
    store.write(data.view(np.uint8).ravel()).result()
    left = len(store.kvstore["c/0"]) / data.nbytes
    assert left - 0.1 < best_compression_ratio(dtype) < left + 0.01
