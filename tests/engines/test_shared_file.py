"""`raw --shared-file`: where the parts lie, and what a damaged file or a full disk does."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from hpcckpt.engines.raw.run import Raw
from hpcckpt.engines.raw.shared_file import SharedFile
from hpcckpt.engines.raw.spec import RawSpec
from hpcckpt.storage.byte_ranges import union
from hpcckpt.workload import state
from hpcckpt.workload.layout import lay_out
from hpcckpt.workload.tensors import Tensor
from tests.support import (
    QUICK,
    checkpoint_folder,
    collected,
    hpcckpt,
    launch,
    on_call,
    python_with,
    records,
    with_own_mounts,
)

TENSORS = [Tensor("step", (), "int32"), Tensor("a", (3, 70_001)), Tensor("b", (1, 9000))]


def engines(spec, written, reading):
    """One for each rank, to be called in turn. Rank 0's result is kept for the others."""
    first = []

    def engine(rank):
        def run_on_root(work):
            first.extend([work()] if rank == 0 else [])
            return first[-1]

        ranks = SimpleNamespace(rank=rank, run_on_root=run_on_root, barrier=lambda: None)
        return Raw(spec, ranks, written, reading, lambda _: None, 60, False)

    return [engine(rank) for rank in range(reading.ranks)]


def save(spec, written, monkeypatch):
    """Returns the folder, which is left uncommitted, and each rank's bytes."""
    monkeypatch.setattr(Path, "rename", lambda *_: None)
    moved = []
    for rank, engine in enumerate(engines(spec, written, written)):
        held = engine.prepare_save(state.make(written, rank, seed=1))
        moved.append(engine.begin_save(Path("step-1").absolute(), held).wait())
    assert all(each.synced_bytes >= each.bytes for each in moved)
    return Path("step-1.incomplete").absolute(), [each.bytes for each in moved]


def wrong_leaves(spec, written, reading, path):
    wrong = set()
    for rank, engine in enumerate(engines(spec, written, reading)):
        shards = engine.restore(path, engine.prepare_restore()).shards
        wrong.update(state.wrong_leaves(shards, written, reading, rank, seed=1))
    return wrong


@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize(
    ("ranks", "devices", "replicas", "replica_parallel", "empty"),
    [(3, 1, 1, False, 0), (4, 1, 2, False, 2), (6, 1, 6, True, 2), (2, 3, 3, True, 0)],
)
def test_uneven_and_empty_parts_are_read_by_other_ranks(
    monkeypatch, ranks, devices, replicas, replica_parallel, empty, buffered
):
    spec = RawSpec(
        shared_file=True, replica_parallel=replica_parallel, buffered=buffered, io_block=2**16
    )
    written = lay_out(TENSORS, 1, ranks, devices, replicas)
    path, moved = save(spec, written, monkeypatch)
    assert moved.count(0) == empty and len(set(moved)) > 1
    assert sum(moved) == written.padded_bytes
    file = SharedFile.find(path)
    assert list(path.iterdir()) == [file.path] and file.stride % 2**16 == 0
    assert wrong_leaves(spec, written, lay_out(TENSORS, 1, 5), path) == set()


def test_a_rank_is_probed_for_its_own_part_and_the_step_counter(monkeypatch):
    spec, written = RawSpec(shared_file=True), lay_out(TENSORS, 1, 3)
    path, moved = save(spec, written, monkeypatch)
    file = SharedFile.find(path)
    of_ranks = [engine.ranges_to_read(path) for engine in engines(spec, written, written)]
    counter, *own = of_ranks[1][file.path]
    assert counter == range(4) and sum(map(len, own)) == moved[1]
    assert own[0].start == file.stride and own[-1].stop <= 2 * file.stride
    assert sum(map(len, union(of_ranks)[file.path])) == written.padded_bytes


def test_a_file_is_probed_for_the_step_counter_but_its_targets_are_not_credited():
    written = lay_out(TENSORS, 1, 3)
    last = engines(RawSpec(), written, written)[2]
    assert set(last.ranges_to_read(Path())) == {Path("rank-0.bin"), Path("rank-2.bin")}
    assert set(last.ranges_to_read(Path(), scalars=False)) == {Path("rank-2.bin")}


def test_a_file_that_is_cut_short_or_gone_is_named(monkeypatch):
    spec, written = RawSpec(shared_file=True), lay_out(TENSORS, 1, 2)
    path, _ = save(spec, written, monkeypatch)
    file = SharedFile.find(path)
    os.truncate(file.path, file.stride + 5000)
    with pytest.raises(OSError, match=f"before its data does.*{file.path.name}"):
        wrong_leaves(spec, written, written, path)
    file.path.unlink()
    with pytest.raises(OSError, match=f"holds 0 files.*{path.name}"):
        wrong_leaves(spec, written, written, path)


def test_ior_shares_a_file_in_whole_stripes():
    written = lay_out([Tensor("a", (5 * 2**20,), "float32")], 1, 2)
    options = RawSpec(shared_file=True, io_block=2**20, io_threads=1).as_ior(written, 0, 3 * 2**20)
    assert " ".join(options.options) == "-a POSIX --posix.odirect -e -g -C -w -r -t 1024k -b 9216k"


@pytest.mark.starts_jobs
def test_a_run_is_cold_and_verified_until_a_bit_flips():
    more = "--keep --keep-last 1 --restore-in-loop --read-ranks-per-node 1 --run-dir run --json"
    [result] = hpcckpt(f"run {QUICK} --shared-file {more}").expect(0).json["results"]
    assert (result["read"]["cache"], result["read"]["verified"]) == ("cold", True)
    assert result["read"]["metadata_cache"] == "warm"
    [checkpoint] = checkpoint_folder("run").glob("*/*/step-*")
    file = SharedFile.find(checkpoint)
    content = bytearray(file.path.read_bytes())
    content[file.start_of(1)] ^= 1
    file.path.write_bytes(content)
    launch(Path("run"), "read").expect(1)
    assert "wrong bytes" in records("run")[-1]["error"] and not collected("run")["valid"]


@pytest.mark.starts_jobs
def test_a_disk_that_fills_up_fails_the_job():
    # The write job checks for room before its first save, so the disk shrinks only after that.
    python = python_with(on_call(1, "run", "os.system('mount -o remount,size=2M $SMALL')"))
    script = f"""mkdir small; mount -t tmpfs tmpfs small; export SMALL=$PWD/small
hpcckpt run {QUICK} --shared-file --checkpoint-folder small --run-dir run --python {python}"""
    with_own_mounts("-c", script).expect(1, "No space left on device", "shared-stride-")
    assert [record["status"] for record in records("run")] == ["failed"]
