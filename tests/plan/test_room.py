"""Bytes, files and memory: predicted, checked before queueing, and given back by all ranks."""

import os
from pathlib import Path

import pytest

from hpcckpt.plan import estimates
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


@pytest.mark.starts_jobs
def test_the_space_check_counts_the_bytes_really_written(monkeypatch):
    report_room(monkeypatch, free_blocks=2560)
    hpcckpt(f"doctor {QUICK} --model llama3-405b").expect(0)
    hpcckpt(f"run {QUICK} --checkpoints 3").expect(2, "the checkpoints need", "10 MiB free")
    hpcckpt(f"doctor {QUICK} --checkpoints 30 --keep-last 1").expect(0)
    run = rendered(f"{QUICK} --checkpoints 3")
    launch(run, "write").expect(0)
    hpcckpt("submit", run).expect(0)  # A read needs no room.


@pytest.mark.starts_jobs
def test_a_file_system_that_reports_no_size_is_not_full():
    Path("unsized").mkdir()
    script = f"""mount -t tmpfs -o size=0,nr_inodes=0 tmpfs unsized
hpcckpt doctor {QUICK} --checkpoint-folder unsized
hpcckpt render {QUICK} --checkpoint-folder unsized --run-dir run; run/write.sh"""
    with_own_mounts("-ec", script).expect(0, "the free space is unknown", "save 2/2")


@pytest.mark.starts_jobs
def test_too_few_free_files_are_refused_on_the_login_node_and_in_the_job():
    Path("few").mkdir()
    line = "--size 8MiB --no-ocdbt --checkpoint-folder few"
    script = f"""mount -t tmpfs -o nr_inodes=500 tmpfs few
hpcckpt doctor --size 8MiB --engine raw --checkpoint-folder few || exit 9
hpcckpt run {line}; echo "run: $?"
hpcckpt render {line} --run-dir run; run/write.sh"""
    outcome = with_own_mounts("-c", script).expect(1, "run: 2", "orbax makes the most")
    assert outcome.text.count("the checkpoints need up to") == 2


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
