"""Every option, by its effect on disk or on the bytes that ranks move."""

import contextlib
import itertools
import json
import re
from datetime import datetime
from pathlib import Path

import h5py
import pytest
import tensorstore
from msgspec.structs import replace

from hpcckpt.jobs.render import render
from hpcckpt.plan.variants import Change, variants_for
from tests.engines import NOTE_RANGES_WRITTEN, check_ranges_written
from tests.support import (
    QUICK,
    checkpoint_folder,
    collected,
    files_below,
    hpcckpt,
    launch,
    plan_of,
    python_with,
    records,
    rendered,
    samples,
    severities,
)

pytestmark = pytest.mark.xdist_group("options")
KIB = 2**10
SMALL_IO = {"io_threads": 1, "io_block": 64 * KIB, "buffered": True}
CHANGES = {
    "default": {},
    "sync": {"async_save": False},
    "plain": {"compression": False},
    "files": {"ocdbt": False},
    "zarr2": {"ocdbt": False, "zarr3": False},
    "chunks": {"chunk_size": 64 * KIB},
    "small files": {"target_file_size": 256 * KIB},
    "in flight": {"bytes_in_flight": 2048 * KIB},
    "buffered raw": {"engine": ["raw"]} | SMALL_IO,
    "buffered direct": {"engine": ["orbax-direct"], "checksums": False} | SMALL_IO,
}
# Code for `python_with`: it logs the calls that write, fsync or rename a file.
LOG_CALLS = """
import fcntl, threading
real_pwritev, real_fsync, real_rename = os.pwritev, os.fsync, os.rename
log = open("calls", "a", buffering=1)
def name_of(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")
def pwritev(descriptor, buffers, offset):
    direct = bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)
    thread = threading.current_thread().name
    log.write(f"write {name_of(descriptor)} {sum(map(len, buffers))} {thread} {direct}\\n")
    return real_pwritev(descriptor, buffers, offset)
def fsync(descriptor):
    real_fsync(descriptor)
    log.write(f"fsync {name_of(descriptor)}\\n")
def rename(old, new):
    log.write(f"rename {new}\\n")
    real_rename(old, new)
os.pwritev, os.fsync, os.rename = pwritev, fsync, rename
"""


class Swept:
    """One pair of jobs with a variant for each change."""

    def __init__(self, folder, settings, changes):
        with contextlib.chdir(folder):
            settings += f" python={python_with(NOTE_RANGES_WRITTEN + LOG_CALLS)}"
        plan = plan_of(f"run_dir={folder}/run", "keep=true", "checkpoints=1", *settings.split())
        variants = variants_for(
            plan.settings, [Change(each, each.get("engine", ())) for each in changes.values()]
        )
        self.run, self.names = render(replace(plan, variants=variants)).path, list(changes)
        self.results = dict(
            zip(changes, hpcckpt("submit --json", self.run).expect(0).json["results"], strict=True)
        )

    def path(self, name):
        return next(checkpoint_folder(self.run).glob(f"*/{self.names.index(name)}-*/step-1"))

    def calls(self):
        return (self.run / "calls").read_text().splitlines()

    def sizes(self, name, pattern):
        return [path.stat().st_size for path in self.path(name).rglob(pattern) if path.is_file()]

    def chunk_bytes(self, name):
        store = {"driver": "ocdbt", "base": f"file://{self.path(name)}/state"}
        spec = {"driver": "zarr3", "kvstore": store | {"path": "mu.layers.gate"}}
        return tensorstore.open(spec).result().chunk_layout.write_chunk_template.size * 4


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    return Swept(tmp_path_factory.mktemp("swept"), "size=8MiB ranks_per_node=1", CHANGES)


@pytest.mark.starts_jobs
def test_a_sync_save_blocks_throughout(swept):
    sync, default = (swept.results[name]["write"] for name in ("sync", "default"))
    assert sync["blocking_seconds"] == sync["seconds"]
    assert default["blocking_seconds"] < default["seconds"]


@pytest.mark.starts_jobs
def test_compression(swept):
    for name, least, most in (("default", 0.88, 0.94), ("plain", 1, 1.02)):
        result, on_disk = swept.results[name], sum(swept.sizes(name, "*"))
        assert least < on_disk / result["bytes_per_checkpoint"] < most
        assert result["stored_bytes"] == pytest.approx(on_disk, rel=0.02)


@pytest.mark.starts_jobs
def test_formats(swept):
    marks = ("manifest.ocdbt", "zarr.json", ".zarray")
    for name, mark in zip(("default", "files", "zarr2"), marks, strict=True):
        assert [each for each in marks if swept.sizes(name, each)] == [mark]


@pytest.mark.starts_jobs
def test_chunk_size_is_independent_of_file_size(swept):
    assert swept.chunk_bytes("chunks") <= 64 * KIB < 256 * KIB < swept.chunk_bytes("default")
    assert max(swept.sizes("chunks", "d/*")) > 1024 * KIB
    assert max(swept.sizes("small files", "d/*")) <= 2 * 256 * KIB


@pytest.mark.starts_jobs
def test_few_bytes_in_flight_make_many_small_commits(swept):
    assert len(swept.sizes("in flight", "d/*")) > len(swept.sizes("default", "d/*"))


@pytest.mark.starts_jobs
def test_the_probes_cover_every_format(swept):
    for index, result in enumerate(swept.results.values()):
        seen = samples(swept.run, "002-read", f"restore-{index}-1")
        assert seen["probed"][0] >= 0.98 * result["stored_bytes"]
        assert result["read"]["cache"] == "cold"


@pytest.fixture(scope="module")
def replicated(tmp_path_factory):
    changes = {
        "default": {},
        "parallel": {"replica_parallel": True},
        "files parallel": {"replica_parallel": True, "ocdbt": False},
        "broadcast": {"single_replica_restore": True},
        "direct": {"engine": ["orbax-direct"]},
        "direct parallel": {"engine": ["orbax-direct"], "replica_parallel": True},
        "hdf5": {"engine": ["hdf5"]},
        "raw parallel": {"engine": ["raw"], "replica_parallel": True},
        "shared parallel": {"engine": ["raw"], "replica_parallel": True, "shared_file": True},
    }
    settings = "size=4MiB weights_only=true replicas=2 tensor_parallel=2 devices_per_rank=2"
    return Swept(tmp_path_factory.mktemp("replicated"), settings, changes)


@pytest.mark.starts_jobs
def test_replicas_share_the_writing_only_when_asked(replicated):
    def shares(name, pattern):
        sizes = [sum(replicated.sizes(name, pattern.format(rank))) for rank in (0, 1)]
        return [round(size / sum(sizes), 1) for size in sizes]

    assert shares("default", "ocdbt.process_{}/d/*") == shares("hdf5", "rank-{}.*") == [1, 0]
    assert shares("parallel", "ocdbt.process_{}/d/*") == [0.5, 0.5]
    assert shares("raw parallel", "rank-{}.*") == [0.5, 0.5]
    assert shares("direct", "ocdbt.process_direct{}/d/values") == [1, 0]
    assert shares("direct parallel", "ocdbt.process_direct{}/d/values") == [0.5, 0.5]


@pytest.mark.starts_jobs
def test_a_replica_is_credited_only_with_what_it_wrote(replicated):
    for variant in range(len(replicated.names)):
        check_ranges_written(replicated.run, variant)


@pytest.mark.starts_jobs
def test_a_single_replica_restore_reads_once(replicated):
    default, broadcast = (replicated.results[name]["read"] for name in ("default", "broadcast"))
    assert default["amplification"] == pytest.approx(2, rel=0.1)
    assert default["reread_bytes"] > 2**21
    assert broadcast["amplification"] == pytest.approx(1, rel=0.1)


@pytest.mark.starts_jobs
def test_hdf5_keeps_bfloat16(replicated):
    with h5py.File(replicated.path("hdf5") / "rank-0.h5") as file:
        dataset = file["params/embedding/device-0"]
        assert (dataset.attrs["dtype"], dataset.dtype.itemsize) == ("bfloat16", 2)


@pytest.mark.starts_jobs
def test_maxtexts_loop_pauses_outside_the_clock_and_restores_apart():
    # As for most batch users, neither root nor sudo is to be had.
    python = python_with("os.geteuid = lambda: 1000; os.environ['PATH'] = ''")
    line = (
        "per_step_interval=1 standalone_checkpointer_enable_restore_in_loop=True "
        "drop_page_cache_before_restore=True checkpoint_save_use_replica_parallel=True "
        "checkpoint_storage_pytree_chunk_size_bytes=536870912 --size 4MiB --checkpoints 2 "
        "--weights-only --ranks-per-node 1"
    )
    report = hpcckpt(f"run {line} --run-dir run --json --python", python).expect(0).json
    steps = records("run")[0]["steps"]
    assert [step["kind"] for step in steps] == ["save", "restore"] * 2
    starts = [datetime.fromisoformat(step["start_time"]).timestamp() for step in steps]
    assert starts[2] - starts[1] - steps[1]["seconds"] >= 1
    loop = report["results"][0]["restore_in_loop"]
    assert loop["seconds"] == [steps[1]["seconds"], steps[3]["seconds"]]
    assert (loop["cache"], loop["verified"]) == ("cold", True)
    assert severities(report) == {"eviction_fallback": "warning"}


@pytest.mark.starts_jobs
def test_the_page_cache_is_dropped_by_one_rank_of_a_node_by_sudo():
    code = f"""
import subprocess
os.geteuid = lambda: 1000
real = subprocess.run
def run(argv, **options):
    if argv[0] != "sudo":
        return real(argv, **options)
    print(*argv, file=open({str(Path("sudo-calls").absolute())!r}, "a"))
subprocess.run = run
"""
    report = hpcckpt(f"run {QUICK} --evict drop-caches --json --python", python_with(code)).json
    # For each of two restores: before the probe, and again for the names that it has looked up.
    assert Path("sudo-calls").read_text() == "sudo -n tee /proc/sys/vm/drop_caches\n" * 4
    assert report["findings"] == []


@pytest.mark.starts_jobs
def test_only_the_newest_checkpoints_stay_and_are_read():
    run = rendered(
        f"{QUICK} --engine hdf5 --checkpoints 4 --keep-last 2 --keep --no-stacked --weights-only"
    )
    hpcckpt("submit", run).expect(0)
    assert {path.parent.name for path in checkpoint_folder(run).rglob("rank-*")} == {
        "step-3",
        "step-4",
    }
    write, read = ([(s["checkpoint"], s["variant"]) for s in r["steps"]] for r in records(run))
    assert write == [(1, 0), (1, 1), (2, 1), (2, 0), (3, 0), (3, 1), (4, 1), (4, 0)]
    assert read == write[4:]
    contents = [path.read_bytes() for path in checkpoint_folder(run).rglob("rank-*")]
    assert all(a != b for a, b in itertools.combinations(contents, 2))
    leaves = json.loads((run / "plan.json").read_text())["write"]["leaves"]
    assert any(leaf["name"] == "params/layers_0/query" for leaf in leaves)


@pytest.mark.starts_jobs
def test_memory_levels_off_over_many_saves():
    run = rendered("--size 16MiB --weights-only --checkpoints 16 --keep-last 1 --ranks-per-node 1")
    launch(run, "write").expect(0)
    peaks = [step["peak_rank_memory"] for step in records(run)[0]["steps"]]
    assert peaks[15] - peaks[7] < 8 * 16 * 2**20 / 2  # Half of what a leak of each state would be.
    assert len(collected(run)["results"][0]["write"]["seconds"]) == 16


@pytest.mark.starts_jobs
@pytest.mark.parametrize("name", ["direct parallel", "hdf5", "raw parallel"])
def test_files_are_fsynced_before_they_are_committed(replicated, name):
    checkpoint, calls = replicated.path(name), replicated.calls()
    commit = calls.index(f"rename {checkpoint}")
    early = [call for call in calls[:commit] if call.startswith(f"fsync {checkpoint}.")]
    data = [p for p in files_below(checkpoint) if re.search("rank-|process_direct", str(p))]
    assert data
    for path in data:
        assert any(call.endswith(f"/{path.relative_to(checkpoint)}") for call in early)
    assert f"fsync {checkpoint.parent}" in calls[commit:]


@pytest.mark.starts_jobs
@pytest.mark.parametrize("name", ["buffered raw", "buffered direct"])
def test_the_io_options_shape_the_system_calls(swept, name):
    read = swept.results[name]["read"]
    assert (read["o_direct"], read["cache"]) == (False, "cold")
    writes = [call for call in swept.calls() if call.startswith(f"write {swept.path(name)}")]
    *_, sizes, threads, direct = zip(*map(str.split, writes), strict=True)
    assert 64 * KIB <= max(map(int, sizes)) < 128 * KIB
    assert (set(threads), set(direct)) == ({"hpcckpt-io_0"}, {"False"})


def test_io_options_that_cannot_work_are_refused():
    hpcckpt("render --engine raw --io-block 16").expect(2, "is a unit missing?")
    hpcckpt("render --engine raw --buffered --o-direct").expect(2, "cannot use O_DIRECT")
