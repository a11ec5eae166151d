"""What a Lustre client tells of its traffic and its caches, and what a job makes of it."""

import errno
import fcntl
from pathlib import Path

import pytest

from hpcckpt.ranks.targets import RankUse, node_uses
from hpcckpt.ranks.traffic import between
from hpcckpt.records.samples import TargetUse
from hpcckpt.storage.filesystems.base import TargetCounters, Traffic
from hpcckpt.storage.filesystems.lustre import LUSTRE, client
from hpcckpt.storage.filesystems.mounts import Mount
from tests.lustre import attribute, be_on_lustre, printed
from tests.support import (
    QUICK,
    collected,
    edit_json,
    launch,
    python_with,
    records,
    rendered,
    samples,
    severities,
    stand_ins,
)
from tests.synthetic import make_run

MOUNT = Mount("lustre", "0@lo:/lustre/folder")
LLITE = printed("get-param-llite-stats-user")
STATS = printed("get-param-osc-stats-user") + LLITE


def test_a_user_reads_what_root_does_without_the_servers_own_devices():
    traffic = client.parse_stats(STATS)
    assert traffic == client.parse_stats(printed("get-param-osc-stats-root") + LLITE)
    assert (traffic.fetched_bytes, traffic.read_bytes) == (123_736_064, 126_878_696)
    assert sorted(traffic.targets) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("old", "new"),
    [("read_bytes", "bytes_read"), ("[bytes]", "[KiB]"), ("[usecs]", "[nsecs]"), (".stats=", ":")],
)
def test_counters_in_a_new_shape_are_unknown(old, new):
    assert client.parse_stats(STATS.replace(old, new)) is None


def test_without_root_an_older_client_gives_an_upper_bound(monkeypatch):
    stand_ins(monkeypatch, lctl="exit 2")
    monkeypatch.setattr(client, "PROCFS", Path("proc"))
    assert LUSTRE.traffic(MOUNT) is None
    Path("proc/osc/lustre-OST0000-osc-ffff").mkdir(parents=True)
    table = printed("get-param-osc-rpc-stats-root").split("rpc_stats=")[1]
    Path("proc/osc/lustre-OST0000-osc-ffff/rpc_stats").write_text(table)
    assert LUSTRE.traffic(MOUNT) == Traffic((3 * 256 + 2 * 512) * 4096, is_exact=False)


def test_traffic_is_a_difference_and_unknown_if_the_counters_were_cleared():
    before = Traffic(10, True, 10, {3: TargetCounters(10, 1.0)})
    after = Traffic(40, True, 60, {3: TargetCounters(40, 3.0)})
    assert between(before, after, 30) == Traffic(30, True, 20, {3: TargetCounters(30, 2.0)})
    assert between(after, before, 0) is None
    assert between(before, after._replace(targets={}), 0) is None


def test_a_node_lists_its_slowest_target_and_a_sample_of_the_rest():
    ranks = [RankUse(dict.fromkeys(range(9), 5), 1.0), RankUse({0: 5}, 2.0)]
    assert node_uses(ranks, None, 3)[0] == TargetUse(0, 10, 2.0)
    counted = Traffic(0, targets={n: TargetCounters(7, n) for n in range(20)})
    assert node_uses(ranks, counted, 3) == [
        TargetUse(8, 7, 1.0, 8),
        TargetUse(4, 7, 1.0, 4),
        TargetUse(0, 7, 2.0, 0),
    ]


@pytest.mark.parametrize(
    ("answer", "version", "is_held"),
    [(2, "2.17.57", True), (0, "2.15.8", False), (None, "2.12.9", False), (None, "2.15.8", None)],
)
def test_the_persistent_client_cache(monkeypatch, answer, version, is_held):
    def ioctl(_, request, state):
        if answer is None or request != 0x901066FC:
            raise OSError(errno.ENOTTY, "")
        state[0] = answer

    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    monkeypatch.setattr(client, "SYSFS", Path())
    Path("version").write_text(version)
    assert LUSTRE.is_on_node_disk(Path("version")) is is_held


@pytest.mark.parametrize("is_on", [0, 1])
def test_a_buffered_run_is_told_of_hybrid_io(monkeypatch, is_on):
    monkeypatch.setattr(client, "SYSFS", Path())
    (folder := Path("llite/lustre-ffff")).mkdir(parents=True)
    (folder / "hybrid_io").write_text(f"{is_on}\n")
    (folder / "hybrid_io_write_threshold_bytes").write_text("2097152\n")
    (folder / "hybrid_io_read_threshold_bytes").write_text("8388608\n")
    run, found = make_run("run", "engine=raw,hdf5 buffered=true"), LUSTRE.direct_above(MOUNT)
    edit_json(run / "invocations/001-write/metadata.json", lambda r: r.update(direct_above=found))
    said = [note for note in collected(run)["caveats"] if "hybrid I/O" in note]
    assert len(said) == is_on and all("2 MiB" in n and "of raw" in n for n in said)


# Ranks on a stand-in Lustre. The read job's are on another node, and log what they open.
ON_LUSTRE = """
import psutil, socket
from hpcckpt.ranks.clock import Clock
from hpcckpt.storage import page_cache
from hpcckpt.storage.filesystems.lustre import tools
mounted = psutil.disk_partitions()[0]._replace(device="0@lo:/l", mountpoint="/", fstype="lustre")
psutil.disk_partitions, tools.TIMEOUT = lambda all: [mounted], 0.5
os.getxattr = lambda *_: {attribute!r}
if PHASE == "read":
    socket.gethostname = page_cache.boot_id = lambda: "reader"
    log, start = open("{log}-%d" % RANK, "a", buffering=1), Clock.start
    Clock.start = lambda *given: (print("start", file=log), start(*given))
    sys.addaudithook(
        lambda event, what: event in ("open", "os.listdir", "os.scandir")
        and "/step-" in str(what[0]) and print(str(what[0]).split("/")[-2], file=log)
    )
"""


@pytest.mark.starts_jobs
def test_a_job_outlasts_its_tools_and_opens_no_file_before_the_clock(monkeypatch):
    calls = be_on_lustre(monkeypatch, {"setstripe *": "exec sleep 60"})
    stand_ins(monkeypatch, lctl=f"echo lctl >>{calls}; exec sleep 60")
    log = Path("opened").absolute()
    python = python_with(ON_LUSTRE.format(attribute=attribute("pool-large"), log=log))
    run = rendered(f"{QUICK} --stripe-count 4 --hpc --python", python)
    launch(run, "write").expect(0)
    launch(run, "read").expect(0)

    report = collected(run)
    write, read = (report["results"][0][phase] for phase in ("write", "read"))
    assert (read["cache"], read["metadata_cache"]) == ("cold", "cold")
    assert (write["layout"], write["targets"]) == ("2 stripes of 1 MiB in pool flash", 2)
    assert records(run)[0]["striping"] == "unknown" and "striping" in severities(report)
    assert sorted(use[0] for use in samples(run, "002-read", "restore-0-2")["targets"][0]) == [0, 1]
    assert [line.split()[0] for line in calls.read_text().splitlines()] == [
        "getstripe",
        "setstripe",
        "lctl",
        "lctl",
    ]
    for rank in (0, 1):
        _, _, first, second = Path(f"{log}-{rank}").read_text().split("start\n")
        assert (set(first.split()), set(second.split())) == ({"step-1"}, {"step-2"})
