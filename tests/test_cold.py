"""Cold, warm or unproven: on real file systems, and by what each probe is worth elsewhere."""

import mmap
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcckpt.records.metadata import BLIND, Node, Samples
from hpcckpt.results.checks import cold
from hpcckpt.storage import page_cache
from hpcckpt.storage.mounts import Mount, mount_of
from tests.support import (
    QUICK,
    checkpoint_folder,
    collected,
    files_below,
    hpcckpt,
    launch,
    message_of,
    python_with,
    rendered,
    severities,
    with_own_mounts,
)

SIZE = 10**9
ALL_ENGINES = "--engine orbax,orbax-direct,hdf5,raw"
HDF5 = "--size 16MiB --checkpoints 1 --engine hdf5 --evict none --hpc"


def caches(report):
    return {result["engine"]: result["read"]["cache"] for result in report["results"]}


def test_a_read_straight_after_its_write_is_warm_and_invalid_even_with_hpc():
    line = f"run --size 4MiB --checkpoints 1 {ALL_ENGINES} --evict none --hpc --restore-in-loop"
    report = hpcckpt(f"{line} --run-dir run --json").expect(1).json
    direct = dict.fromkeys(("orbax-direct", "raw"), "cold")
    assert caches(report) == {"orbax": "warm", "hdf5": "warm"} | direct
    assert severities(report) == {"cold_read": "error", "restore_in_loop_cache": "warning"}
    assert checkpoint_folder("run").exists()


def test_evicted_half_warmed_and_read_twice():
    run = rendered(f"{HDF5} --keep")
    launch(run, "write").expect(0)
    files = [path for path in files_below(checkpoint_folder(run)) if path.suffix == ".h5"]

    def verdict():
        launch(run, "read").expect(0)
        return caches(collected(run))["hdf5"]

    assert all(map(page_cache.evict, files))
    assert verdict() == "cold"
    assert verdict() == "warm"
    page_cache.evict(files[0])
    assert verdict() == "warm"
    assert "50.0% resident" in message_of(collected(run), "cold_read")


def test_tmpfs_is_always_warm():
    if mount_of(Path("/dev/shm")).type != "tmpfs":
        pytest.skip("needs a tmpfs at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        hpcckpt(f"run {QUICK} --hpc --checkpoint-folder", folder).expect(1, "held in memory")
        hpcckpt("run --require-cold --checkpoint-folder", folder).expect(2, "cannot pass")


@pytest.mark.parametrize(
    "mount",
    [
        'bindfs -o kernel_cache "$PWD/ram" top',
        "truncate -s 64M ram/image; mkfs.ext4 -q ram/image; mkdir disk empty; "
        "mount -o loop ram/image disk; mkdir disk/upper disk/work; "
        "mount -t overlay -o lowerdir=empty,upperdir=disk/upper,workdir=disk/work overlay top",
    ],
    ids=["bindfs", "overlay"],
)
def test_memory_below_another_file_system_is_not_cold(mount):
    if not shutil.which("bindfs"):
        pytest.skip("needs bindfs")
    script = f"""mkdir ram top; mount -t tmpfs tmpfs ram; {mount}; trap 'umount top' EXIT
hpcckpt run {HDF5} --evict fadvise --require-cold --checkpoint-folder top --json"""
    report = with_own_mounts("-ec", script).expect(1).json
    assert caches(report) == {"hdf5": "unproven"}


@pytest.mark.parametrize(("below", "trusted"), [("sda", True), ("loop3", False), ("zram0", False)])
def test_a_volume_is_trusted_as_the_devices_below_it(below, trusted, monkeypatch):
    for folder in ("dm-9/slaves/md9p1", f"md9/slaves/{below}", "md9/md9p1/partition"):
        Path("block", folder).mkdir(parents=True)
    Path("block/md9p1").symlink_to("md9/md9p1")
    Path("table").write_text("1 0 253:9 / / rw - ext4 /dev/dm-9 rw\n")
    monkeypatch.setattr("hpcckpt.storage.mounts._BLOCK_DEVICES", Path("block"))
    assert cold.trust_in(mount_of(Path(), Path("table"))).pages == trusted


@pytest.mark.parametrize("answer", ["None", "0"])
def test_probes_that_are_missing_or_constant_prove_nothing(answer):
    blind = f"""
from hpcckpt.storage import page_cache
page_cache.resident_bytes = page_cache.process_fetched_bytes = lambda *_: {answer}
"""
    report = hpcckpt(f"run {HDF5} --evict fadvise --json --python", python_with(blind)).json
    assert report["valid"] and caches(report) == {"hdf5": "unproven"}


def test_a_file_system_that_refuses_o_direct():
    refuse = """
real = os.open
def no_direct(path, flags, *more, **named):
    if flags & os.O_DIRECT:
        raise OSError(22, "Invalid argument")
    return real(path, flags, *more, **named)
os.open = no_direct
"""
    python = python_with(refuse)
    read = hpcckpt(f"run {QUICK} --json --python", python).expect(0).json["results"][0]["read"]
    assert (read["o_direct"], read["cache"]) == (False, "cold")
    hpcckpt(f"run {QUICK} --o-direct --python", python).expect(1, "refuses O_DIRECT")


def test_the_probes_tell_the_truth():
    path = Path("file")
    path.write_bytes(os.urandom(64 * mmap.PAGESIZE))
    assert page_cache.resident_bytes(path) == path.stat().st_size
    assert page_cache.evict(path) and page_cache.resident_bytes(path) == 0
    before = page_cache.process_fetched_bytes()
    path.read_bytes()
    assert page_cache.process_fetched_bytes() - before >= path.stat().st_size


def test_nfs_counts_what_the_server_sent():
    statistics = "".join(
        f"device s:/{name} mounted on /{name} with fstype nfs4 statvers=1.1\n"
        f"\topts:\trw\n\tbytes:\t1 2 3 4 {sent} 6 7 8\n"
        for name, sent in (("home", 50), (r"my\040data", 500))
    )
    assert page_cache.nfs_fetched_bytes(Mount("nfs4", "", "/my data"), statistics) == 500
    assert page_cache.nfs_fetched_bytes(Mount("nfs4", "", "/other"), statistics) is None


@pytest.mark.parametrize(
    ("path", "kind"), [("/a b/c", "lustre"), ("/a bc", "ext4"), ("/tmp/x/y", "tmpfs")]
)
def test_the_mount_of_a_path(path, kind, monkeypatch):
    Path("table").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "2 1 0:2 / /a\\040b rw shared:1 - lustre mgs:/fs rw\n"
        "3 1 0:3 / /tmp/x rw - fuse.daos dfuse rw\n"
        "4 1 0:4 / /tmp rw - tmpfs tmpfs rw\n"
    )
    monkeypatch.setattr("hpcckpt.storage.mounts.nearest_existing", lambda path: path)
    assert mount_of(Path(path), Path("table")).type == kind


def seen(**changes):
    """A node that wrote these bytes, evicted them, and saw none cached and none fetched."""
    usual = {"moved": SIZE, "direct": 0, "probed": SIZE, "resident": 0, "needed": SIZE}
    return cold.Seen(**usual | {"fetched": 0, "evicted": 1, "wrote": 1, "read_before": 0} | changes)


@pytest.mark.parametrize(
    ("filesystem", "changes", "verdict"),
    [
        ("ext4", {"fetched": SIZE}, "cold"),
        ("ext4", {"fetched": SIZE // 2}, "warm"),
        ("ext4", {"fetched": SIZE, "resident": SIZE // 50}, "warm"),
        ("ext4", {"fetched": SIZE, "resident": SIZE, "direct": SIZE}, "cold"),
        ("ext4", {"fetched": SIZE, "probed": SIZE // 2}, "unproven"),
        ("lustre", {}, "cold"),
        ("lustre", {"resident": SIZE, "wrote": 0}, "warm"),
        ("lustre", {"resident": BLIND}, "unproven"),
        ("lustre", {"resident": BLIND, "evicted": 0}, "warm"),
        ("gpfs", {}, "warm"),
        ("gpfs", {"wrote": 0, "read_before": 1}, "warm"),
        ("gpfs", {"wrote": 0}, "cold"),
        ("gpfs", {"direct": SIZE}, "unproven"),
        ("zfs", {"fetched": SIZE}, "warm"),
        ("nfs4", {"fetched": SIZE}, "cold"),
        ("nfs4", {}, "warm"),
        ("fuse.daos", {}, "cold"),
        ("fuse.daos", {"resident": SIZE, "direct": SIZE}, "unproven"),
        ("fuse.rclone", {"wrote": 0}, "unproven"),
        ("overlay", {"fetched": SIZE}, "unproven"),
        ("unknown", {"resident": BLIND, "fetched": BLIND}, "unproven"),
        ("tmpfs", {"direct": SIZE, "wrote": 0}, "warm"),
    ],
)
def test_what_each_probe_is_worth(filesystem, changes, verdict):
    assert cold.judge_node(seen(**changes), cold.trust_in(Mount(filesystem)))[0] == verdict


@given(
    st.sampled_from(["ext4", "xfs", "btrfs", "lustre", "gpfs", "nfs", "zfs", "overlay", "ceph"]),
    st.integers(SIZE // 20, SIZE),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_cached_bytes_are_never_called_cold(filesystem, cached, mincore, counter, evicted):
    in_page_cache = 0 if filesystem in ("gpfs", "zfs") else cached
    observed = seen(
        resident=in_page_cache if mincore else BLIND,
        fetched=SIZE - cached if counter else BLIND,
        evicted=evicted,
    )
    assert cold.judge_node(observed, cold.trust_in(Mount(filesystem)))[0] != "cold"


def test_one_warm_node_makes_the_read_warm_and_is_named():
    rows = [seen(), seen(resident=SIZE), seen()]
    columns = zip(cold.Seen._fields, map(list, zip(*rows, strict=True)), strict=True)
    hosts = [Node(f"x{n}", "", 1) for n in range(3)]
    restore = cold.Restore(Samples(seconds=[1] * 3, **dict(columns)), hosts, 1)
    verdict = cold.judge([restore], Mount("lustre"), set())
    assert verdict.cache == "warm" and "1 of 3 reads by a node (x1)" in verdict.evidence
