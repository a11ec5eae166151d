"""Bytes, files and memory: predicted, checked before queueing, and given back by all ranks."""

import os
from pathlib import Path

import pytest

from hpcckpt.plan import estimates, space
from hpcckpt.storage.filesystems.room import free_room
from tests.support import (
    QUICK,
    hpcckpt,
    launch,
    plan_of,
    python_with,
    rendered,
    with_own_mounts,
)


def report_room(monkeypatch, blocks=2**30, free_blocks=2**30, files=2**30, free_files=2**30):
    usage = (4096, 4096, blocks, free_blocks, free_blocks, files, free_files, free_files, 0, 255)
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result(usage))


def shortage(words):
    return space.shortage(plan_of(*words.split()), [free_room(Path())], "here")


def test_the_space_check_counts_the_bytes_really_written(monkeypatch):
    report_room(monkeypatch, free_blocks=2560)
    assert shortage("size=4MiB checkpoints=2 model=llama3-405b") is None
    assert shortage("size=4MiB checkpoints=30 keep_last=1") is None
    hpcckpt(f"run {QUICK} --checkpoints 3").expect(2, "the checkpoints need", "only 10 MiB free")


@pytest.mark.starts_jobs
def test_a_read_needs_no_room(monkeypatch):
    run = rendered(f"{QUICK} --ranks-per-node 1")
    launch(run, "write").expect(0)
    report_room(monkeypatch, free_blocks=1)
    hpcckpt("submit", run).expect(0)


def test_a_file_system_that_reports_no_size_is_not_full(monkeypatch):
    report_room(monkeypatch, blocks=0, free_blocks=0, files=0, free_files=0)  # As tmpfs may.
    assert shortage("") is None
    assert "the free space is unknown" in space.describe(plan_of(), [free_room(Path())])


def test_too_few_free_files_are_refused(monkeypatch):
    report_room(monkeypatch, free_files=500)
    assert shortage("size=8MiB engine=raw") is None
    assert "orbax makes the most" in shortage("size=8MiB engine=raw,orbax ocdbt=false")


@pytest.mark.starts_jobs
def test_too_few_free_files_are_refused_in_the_job_too():
    Path("few").mkdir()
    run = rendered(f"{QUICK} --checkpoints 100 --ranks-per-node 1 --checkpoint-folder few")
    script = f"mount -t tmpfs -o nr_inodes=50 tmpfs few && {run}/write.sh"
    with_own_mounts("-c", script).expect(1, "the checkpoints need up to")


def test_datasize_counts_the_files_of_the_engine_that_makes_most():
    def files(options):
        return hpcckpt(f"datasize --json --ranks-per-node 6 {options}").json["files_per_checkpoint"]

    assert files("--engine raw") == 7
    assert files("--engine raw,orbax") == files("--engine orbax") > 7


@pytest.mark.starts_jobs
def test_every_rank_takes_part_in_removing_a_checkpoint():
    log = Path("unlinked").absolute()
    python = python_with(f"""
real = os.unlink
def unlink(path, **options):
    if "step-1/" in str(path):
        print(RANK, file=open({str(log)!r}, "a"))
    real(path, **options)
os.unlink = unlink
""")
    launch(rendered(f"{QUICK} --keep-last 1 --python", python), "write").expect(0)
    assert sorted(log.read_text().split()) == ["0", "1"]


@pytest.mark.parametrize(
    ("options", "measured_mib"),
    [("size=256MiB weights_only=true ranks_per_node=1 read_ranks_per_node=6", 551)],
)
def test_a_reader_that_touches_whole_chunks_is_predicted_within_a_quarter(options, measured_mib):
    plan = plan_of(*options.split())
    predicted = plan.specs[0].rank_memory(plan.write, plan.read)
    assert predicted / 2**20 == pytest.approx(measured_mib, rel=0.25)
    assert estimates.node_memory(plan) >= predicted * plan.read.ranks_per_node


@pytest.mark.parametrize("flag", ["--chunk-size", "--target-file-size"])
def test_a_size_of_a_few_bytes_lacks_its_unit(flag):
    hpcckpt(f"render {flag} 64").expect(2, flag, "is a unit missing?", "64MiB")
