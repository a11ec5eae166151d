"""Cold, warm or unproven: on real file systems, and by what each probe is worth elsewhere."""

import mmap
import os
import re
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcckpt.records.metadata import Client, Node
from hpcckpt.records.samples import CacheEvidence, Eviction, Network, NodeSample
from hpcckpt.results.judged import cold
from hpcckpt.results.judged.cold_rules import RULES, NodeRead, deciding_rule, judge_metadata
from hpcckpt.results.measured.run import MeasuredRun, Variant
from hpcckpt.results.measured.timings import TimedStep, Timings
from hpcckpt.storage import page_cache
from hpcckpt.storage.byte_ranges import bytes_within, union
from hpcckpt.storage.filesystems import nfs
from hpcckpt.storage.filesystems.base import Traffic
from hpcckpt.storage.filesystems.kinds import FILE_SYSTEMS, kind_of
from hpcckpt.storage.filesystems.mounts import Mount, mount_of
from tests.support import (
    ALL_ENGINES,
    COLD_IF_DIRECT,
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
from tests.synthetic import make_run

SIZE = 10**9
HDF5 = "--size 16MiB --checkpoints 1 --engine hdf5 --evict none --hpc"


def mount_table(monkeypatch, lines):
    Path("proc/self").mkdir(parents=True)
    Path("proc/self/mounts").write_text(lines)
    monkeypatch.setattr("psutil.PROCFS_PATH", os.path.abspath("proc"))


def caches(report):
    return {result["engine"]: result["read"]["cache"] for result in report["results"]}


@pytest.mark.starts_jobs
def test_a_read_straight_after_its_write_is_warm_and_invalid_even_with_hpc():
    line = f"run --size 4MiB --checkpoints 1 {ALL_ENGINES} --evict none --hpc --restore-in-loop"
    report = hpcckpt(f"{line} --run-dir run --json").expect(1).json
    assert caches(report) == COLD_IF_DIRECT
    assert severities(report) == {"cold_read": "error", "restore_in_loop_cache": "warning"}
    assert checkpoint_folder("run").exists()


@pytest.mark.starts_jobs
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
    message = message_of(collected(run), "cold_read")
    # Half was cached, and a kernel that reclaims idle pages takes some of that meanwhile.
    assert 35 <= float(re.search(r"([\d.]+)% resident", message)[1]) <= 50
    assert collected(run)["findings"][0]["changes"] == [{"evict": "fadvise"}]


@pytest.mark.starts_jobs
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
@pytest.mark.starts_jobs
def test_memory_below_another_file_system_is_not_cold(mount):
    if not shutil.which("bindfs"):
        pytest.skip("needs bindfs")
    script = f"""mkdir ram top; mount -t tmpfs tmpfs ram; {mount}; trap 'umount top' EXIT; set +e
hpcckpt run {HDF5} --evict fadvise --require-cold --checkpoint-folder top --json --skip-checks
hpcckpt run {HDF5} --require-cold --checkpoint-folder top"""
    report = with_own_mounts("-ec", script).expect(2, "--require-cold cannot pass").json
    assert caches(report) == {"hdf5": "unproven"} and not report["valid"]


@pytest.mark.parametrize(("below", "trusted"), [("sda", True), ("loop3", False), ("zram0", False)])
def test_a_volume_is_trusted_as_the_devices_below_it(below, trusted, monkeypatch):
    for folder in ("dm-9/slaves/md9p1", f"md9/slaves/{below}", "md9/md9p1/partition"):
        Path("block", folder).mkdir(parents=True)
    Path("block/md9p1").symlink_to("md9/md9p1")
    mount_table(monkeypatch, "/dev/dm-9 / ext4 rw 0 0\n")
    monkeypatch.setattr("hpcckpt.storage.filesystems.mounts._BLOCK_DEVICES", Path("block"))
    assert kind_of(mount_of(Path())).page_cache_only == trusted


@pytest.mark.parametrize("answer", ["None", "0"])
@pytest.mark.starts_jobs
def test_probes_that_are_missing_or_constant_prove_nothing(answer):
    blind = f"""
from hpcckpt.storage import page_cache
page_cache.resident_bytes = page_cache.process_fetched_bytes = lambda *_: {answer}
"""
    report = hpcckpt(f"run {HDF5} --evict fadvise --json --python", python_with(blind)).json
    assert report["valid"] and caches(report) == {"hdf5": "unproven"}


@pytest.mark.starts_jobs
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


def test_a_probe_sees_only_the_ranges_that_the_nodes_ranks_read():
    path, mib = Path("file"), 2**20
    with path.open("wb") as file:
        file.write(bytes(mib))
        file.truncate(16 * mib)
    of_ranks = [range(100, 5000)], [range(4000, 9000), range(15 * mib, 99 * mib)]
    [ranges] = union({path: each} for each in of_ranks).values()
    assert bytes_within(ranges, range(16 * mib)) == 8900 + mib
    assert page_cache.resident_bytes(path, ranges) == 8900
    assert page_cache.resident_bytes(path, ranges[1:]) == 0


def test_nfs_counts_what_the_server_sent(monkeypatch):
    statistics = "".join(
        f"device s:/{name} mounted on /{name} with fstype nfs4 statvers=1.1\n"
        f"\topts:\trw\n\tbytes:\t1 2 3 4 {sent} 6 7 8\n"
        for name, sent in (("home", 50), (r"my\040data", 500))
    )
    Path("mountstats").write_text(statistics)
    monkeypatch.setattr(nfs, "STATISTICS", Path("mountstats"))
    assert nfs.NFS.traffic(Mount("nfs4", "", "/my data")) == Traffic(500, read_bytes=1 + 3)
    assert nfs.NFS.traffic(Mount("nfs4", "", "/other")) is None


@pytest.mark.parametrize(
    ("path", "kind"), [("/a b/c", "lustre"), ("/a bc", "ext4"), ("/tmp/x/y", "tmpfs")]
)
def test_the_mount_of_a_path(path, kind, monkeypatch):
    mount_table(
        monkeypatch,
        "/dev/sda1 / ext4 rw 0 0\n"
        "mgs:/fs /a\\040b lustre rw 0 0\n"
        "dfuse /tmp/x fuse.daos rw 0 0\n"
        "tmpfs /tmp tmpfs rw 0 0\n",
    )
    monkeypatch.setattr("hpcckpt.storage.filesystems.mounts.nearest_existing", lambda path: path)
    assert mount_of(Path(path)).type == kind


def seen(
    direct=0,
    probed=SIZE,
    resident=0,
    fetched=0,
    evicted=True,
    wrote=True,
    read_before=False,
    moved=SIZE,
    **more,
):
    """By default, a node that wrote these bytes, evicted them, and saw none cached or fetched."""
    eviction = Eviction.FADVISE if evicted else Eviction.NONE
    cache = CacheEvidence(probed, resident, SIZE, fetched, eviction, wrote, read_before)
    return NodeSample(1.0, moved, direct, cache._replace(**more))


def rule_for(filesystem, sample):
    return deciding_rule(NodeRead.of(sample, sample.cache, kind_of(Mount(filesystem))))


# A node that is new to the checkpoints, and has probed only after its restore.
NEWCOMER = {"wrote": False, "took_part": False, "probed_first": False, "resident": None}
AFTERWARDS = NEWCOMER | {"resident_after": SIZE}
PROBE_CASES = [
    ("lustre", {"on_node_disk": True, "network": Network(0)}, "warm", "node-disk"),
    ("lustre", {"on_node_disk": True, "direct": SIZE}, "unproven", "maybe-node-disk"),
    ("lustre", {"on_node_disk": True, "network": Network(SIZE)}, "unproven", "maybe-node-disk"),
    ("lustre", {"on_node_disk": None}, "unproven", "maybe-node-disk"),
    ("lustre", NEWCOMER | {"on_node_disk": None, "direct": SIZE}, "cold", "direct"),
    ("lustre", {"direct": SIZE, "network": Network(0)}, "warm", "not-delivered"),
    ("lustre", {"network": Network(SIZE // 2, is_exact=False)}, "warm", "not-delivered"),
    ("lustre", {"network": Network(0, uncounted_bytes=SIZE)}, "cold", "not-resident"),
    ("lustre", {"resident": None, "network": Network(SIZE)}, "cold", "evicted-and-delivered"),
    (
        "lustre",
        {"resident": None, "network": Network(SIZE, True, SIZE // 2)},
        "unproven",
        "familiar",
    ),
    (
        "lustre",
        {"resident": None, "evicted": False, "network": Network(SIZE)},
        "warm",
        "not-evicted",
    ),
    ("lustre", AFTERWARDS | {"network": Network(SIZE)}, "cold", "not-resident"),
    ("lustre", AFTERWARDS | {"network": Network(SIZE - SIZE // 50)}, "warm", "resident"),
    ("lustre", AFTERWARDS, "unproven", "probed-too-late"),
    ("lustre", AFTERWARDS | {"network": Network(SIZE, False)}, "unproven", "probed-too-late"),
    ("nfs4", AFTERWARDS | {"network": Network(SIZE, True, SIZE)}, "unproven", "probed-too-late"),
    ("nfs4", {"resident": None, "fetched": SIZE}, "unproven", "familiar"),
    ("nfs4", {"resident": SIZE, "direct": SIZE, "fetched": SIZE}, "cold", "direct"),
    ("ext4", {"fetched": SIZE}, "cold", "not-resident"),
    ("ext4", {"fetched": SIZE, "resident": None}, "cold", "delivered"),
    ("ext4", {"fetched": SIZE // 2}, "warm", "not-delivered"),
    ("ext4", {"fetched": SIZE, "resident": SIZE // 50}, "warm", "resident"),
    ("ext4", {"fetched": SIZE, "resident": SIZE, "direct": SIZE}, "cold", "direct"),
    ("ext4", {"fetched": SIZE, "probed": SIZE // 2}, "unproven", "not-covered"),
    ("ext4", {"fetched": SIZE, "moved": 0}, "unproven", "not-counted"),
    ("lustre", {}, "cold", "not-resident"),
    ("lustre", {"resident": SIZE, "wrote": False}, "warm", "resident"),
    ("lustre", {"resident": None}, "unproven", "familiar"),
    ("lustre", {"resident": None, "evicted": False}, "warm", "not-evicted"),
    ("gpfs", {}, "warm", "own-cache"),
    ("gpfs", {"wrote": False, "read_before": True}, "warm", "own-cache"),
    ("gpfs", {"wrote": False}, "cold", "other-node"),
    ("gpfs", {"direct": SIZE}, "unproven", "familiar"),
    ("gpfs", {"wrote": False, "read_nearby": True}, "unproven", "read-ahead"),
    ("lustre", {"wrote": False, "read_nearby": True}, "cold", "not-resident"),
    ("zfs", {"fetched": SIZE}, "warm", "own-cache"),
    ("ceph", {}, "cold", "not-resident"),
    ("fuse.ceph-fuse", {}, "warm", "own-cache"),
    ("fuse.ceph-fuse", {"direct": SIZE}, "cold", "direct"),
    ("fuse.ceph-fuse", {"wrote": False}, "cold", "other-node"),
    ("nfs4", {"fetched": SIZE}, "cold", "not-resident"),
    ("nfs4", {}, "warm", "not-delivered"),
    ("fuse.daos", {}, "cold", "not-resident"),
    ("fuse.daos", {"resident": SIZE, "direct": SIZE}, "unproven", "direct-past-cache"),
    ("fuse.rclone", {"wrote": False}, "unproven", "no-probe"),
    ("overlay", {"fetched": SIZE}, "unproven", "familiar"),
    ("unknown", {"resident": None, "fetched": None}, "unproven", "familiar"),
    ("tmpfs", {"direct": SIZE, "wrote": False}, "warm", "memory"),
]


@pytest.mark.parametrize(("filesystem", "changes", "verdict", "name"), PROBE_CASES)
def test_what_each_probe_is_worth(filesystem, changes, verdict, name):
    rule = rule_for(filesystem, seen(**changes))
    assert (rule.verdict, rule.name) == (verdict, name)


def test_every_rule_decides_some_case():
    assert {name for *_, name in PROBE_CASES} == {rule.name for rule in RULES}


@pytest.mark.parametrize("kind", ["zfs", "tmpfs"])
def test_a_cold_read_is_not_required_of_a_file_system_that_cannot_prove_one(kind):
    line = f"render --site slurm --require-cold --expect-filesystem {kind}"
    hpcckpt(line).expect(2, "--require-cold cannot pass")


@given(
    st.sampled_from([*(kind.mount_types[0] for kind in FILE_SYSTEMS), "overlay"]),
    st.integers(SIZE // 20, SIZE),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_cached_bytes_are_never_called_cold(filesystem, cached, mincore, counter, evicted):
    in_page_cache = 0 if filesystem in ("gpfs", "zfs", "fuse.ceph-fuse") else cached
    observed = seen(
        resident=in_page_cache if mincore else None,
        fetched=SIZE - cached if counter else None,
        evicted=evicted,
    )
    assert rule_for(filesystem, observed).verdict != "cold"


@given(st.integers(SIZE // 50, SIZE), st.integers(0, 3 * SIZE), st.booleans())
def test_other_traffic_never_hides_cached_bytes(cached, others, is_exact):
    network = Network(SIZE - cached + others, is_exact, others)
    assert rule_for("lustre", seen(**AFTERWARDS, network=network)).verdict != "cold"


@pytest.mark.parametrize(
    ("filesystem", "changes", "verdict"),
    [
        ("lustre", {}, "warm"),
        ("lustre", {"wrote": False}, "warm"),  # As every earlier release has recorded it.
        ("lustre", {"dropped_lookups": True}, "unproven"),
        ("lustre", NEWCOMER | {"direct": SIZE}, "cold"),
        ("lustre", NEWCOMER | {"direct": SIZE, "took_part": True}, "unproven"),
        ("lustre", AFTERWARDS | {"network": Network(SIZE)}, "cold"),
        ("lustre", AFTERWARDS | {"network": Network(0)}, "warm"),
        ("lustre", AFTERWARDS, "unproven"),
        ("gpfs", NEWCOMER, "cold"),
    ],
)
def test_whether_the_lookups_were_in_the_clock(filesystem, changes, verdict):
    sample = seen(**changes)
    reads = [NodeRead.of(sample, sample.cache, kind_of(Mount(filesystem)))]
    assert judge_metadata(reads).cache == verdict


def test_one_warm_node_makes_the_read_warm_and_is_named():
    rows = [seen(), seen(resident=SIZE), seen()]
    hosts = [Node(f"x{n}", "", 1) for n in range(3)]
    timed = [TimedStep(SimpleNamespace(checkpoint=1), rows, hosts)]
    read = Timings(bytes_per_checkpoint=3 * SIZE, timed=timed, mount=Mount("lustre"))
    variant = Variant(engine="raw", name="raw", write=Timings(bytes_per_checkpoint=0), read=read)
    [verdict] = cold.judge_reads(MeasuredRun(run_dir="", variants=[variant]))
    assert verdict.cache == "warm" and "1 of 3 reads by a node (x1)" in verdict.evidence


@pytest.mark.parametrize(("options", "verdict"), [("rw", "cold"), ("rw,fsc=tag", "warm")])
def test_a_cache_on_the_nodes_disk_is_out_of_evictions_reach(options, verdict, monkeypatch):
    mount_table(monkeypatch, f"mon:/ / ceph {options} 0 0\n")
    sample = seen()
    read = NodeRead.of(sample, sample.cache, kind_of(mount_of(Path())))
    assert deciding_rule(read).verdict == verdict


@pytest.mark.parametrize(
    ("fetched", "verdict"), [(None, "unproven"), (0, "warm"), (SIZE, "unproven")]
)
def test_on_nfs_the_counter_can_only_give_away_a_cache_on_disk(fetched, verdict):
    sample = seen(fetched=fetched, wrote=True)
    read = NodeRead.of(sample, sample.cache, kind_of(Mount("nfs4", caches_on_disk=True)))
    assert deciding_rule(read).verdict == verdict


@pytest.mark.parametrize(
    ("filesystem", "boot_ids", "devices", "sharing"),
    [
        ("fuse.ceph-fuse", "abc", [7, 7, 7], ""),
        ("fuse.ceph-fuse", "aaa", [7, 8, 9], ""),
        ("fuse.ceph-fuse", "aaa", [7, 8, 7], "xz"),
        ("fuse.ceph-fuse", "aab", [None, None, None], "xy"),  # A record without devices.
        ("gpfs", "aab", [7, 8, 9], "xy"),  # One pool serves every mount.
    ],
)
def test_which_hosts_may_share_a_cache(filesystem, boot_ids, devices, sharing):
    clients = map(Client, map(Node, "xyz", boot_ids, [1, 1, 1]), devices)
    assert cold.hosts_sharing_a_cache(clients, kind_of(Mount(filesystem))) == set(sharing)


CURES = (
    "--checkpoint-folder",
    "--evict",
    "read.sh",
    "--avoid-writers",
    "--nodes",
    "--site",
    "--engine",
    "Another program",
)
WROTE = {"wrote": True}
CACHED = WROTE | {"resident_bytes": SIZE}
UNEVICTED = CACHED | {"eviction": Eviction.NONE}


@pytest.mark.parametrize(
    ("filesystem", "settings", "evidence", "cures"),
    [
        ("tmpfs", "", UNEVICTED, "--checkpoint-folder"),
        ("zfs", "", UNEVICTED, "--checkpoint-folder"),
        ("overlay", "", WROTE, "--checkpoint-folder"),
        ("ext4", "nodes=1", UNEVICTED, "--evict"),
        ("ext4", "nodes=1", CACHED, "Another program"),
        ("ext4", "nodes=1", WROTE | {"resident_bytes": None, "fetched_bytes": None}, ""),
        ("lustre", "", UNEVICTED, "--evict,read.sh,--avoid-writers,--engine"),
        ("gpfs", "", UNEVICTED, "read.sh,--avoid-writers"),
        ("gpfs", "avoid_writers=true", WROTE, "read.sh"),
        ("gpfs", "site=pbs", WROTE, "read.sh"),
        ("gpfs", "one_job=true", WROTE, "--avoid-writers"),
        ("gpfs", "nodes=1", WROTE, "read.sh,--nodes"),
        ("gpfs", "site=local", WROTE, "--site"),
        ("beegfs", "", WROTE, "--avoid-writers"),  # Valid, so its checkpoints are gone.
        ("beegfs", "keep=true", WROTE, "read.sh,--avoid-writers"),
    ],
)
def test_advice_can_work_where_it_is_given(filesystem, settings, evidence, cures):
    settings += " evict=none" * (evidence is UNEVICTED)
    run = make_run("run", f"size=64MiB {settings}", filesystem=filesystem, **evidence)
    message = message_of(collected(run), "cold_read")
    assert message and ",".join(cure for cure in CURES if cure in message) == cures


@pytest.mark.parametrize(
    ("engines", "cure"),
    [("raw", {}), ("hdf5,raw", {"engine": ["orbax-direct", "raw"]})],
)
def test_the_cure_for_buffering_keeps_engines_that_can_use_o_direct(engines, cure):
    settings = f"size=64MiB engine={engines} buffered=true"
    report = collected(make_run("run", settings, filesystem="fuse.ceph-fuse", **WROTE))
    assert report["findings"][0]["changes"][-1] == cure | {"buffered": False}
