"""Every engine's verdict on a real CephFS, held against the bytes that its server sent."""

import json
import tomllib
from pathlib import Path

import pytest

from tests.cli.test_docs import blocks
from tests.ranks.test_stalls import ENGINES, check_freezes, freezing
from tests.slurm_cluster import skip_without
from tests.support import (
    ALL_ENGINES,
    COLD_IF_DIRECT,
    INSTALLED,
    ROOT,
    checkpoint_folder,
    collected,
    message_of,
    python_with,
    records,
    severities,
)

pytestmark = [pytest.mark.starts_jobs, pytest.mark.xdist_group("slurm")]
# A ceph-fuse caches 200 MiB, which holds all that one node handles in a run of this size.
WORKLOAD = "--size 16MiB --checkpoints 1 --keep"
ALL_COLD = dict.fromkeys(INSTALLED, "cold")


@pytest.fixture
def ceph(cluster):
    """The cluster, with CephFS mounted. The first test to need it starts it."""
    skip_without("ceph", "ceph-mon", "ceph-osd", "ceph-mds", "ceph-mgr", "ceph-fuse")
    log = cluster.folder / "ceph.log"
    if not log.exists():
        cluster.sh(f"cd /; {ROOT}/tests/cluster/ceph {cluster.folder} >{log} 2>&1")
    mounted = cluster.sh(f"srun -w n4 mountpoint {cluster.folder}/cephfs")
    assert mounted.code == 0, log.read_text()
    return cluster


def write(ceph, nodes, options, mount="cephfs"):
    counting = (ROOT / "tests/cluster/served.py").read_text()
    python = python_with(
        f"{counting}\nif (RANK, PHASE) == (0, 'read'): note_every_restore('{Path.cwd()}/served')"
    )
    run = ceph.render(
        f"{WORKLOAD} {options} --nodes {len(nodes.split(','))} "
        f"--checkpoint-folder {ceph.folder / mount} --python {python}"
    )
    ceph.run_on(nodes, "write")
    assert records(run)[0]["error"] is None
    return run


def read(ceph, nodes):
    """Each engine's verdict, once it has been held against the server's counter."""
    notes = Path("served")
    notes.write_text("")
    ceph.run_on(nodes, "read")
    served = dict(line.split() for line in notes.read_text().splitlines())
    report = collected("run")
    verdicts = {}
    for result in report["results"]:
        name, rates = result["name"], result["read"]
        assert rates["verified"], report["findings"]
        share = int(served[name]) / (result["stored_bytes"] or result["bytes_per_checkpoint"])
        truth = "cold" if share > 0.95 else "warm" if share < 0.05 else f"{share:.0%} served"
        assert rates["cache"] == truth, (name, rates["evidence"])
        verdicts[name] = truth
    was_served = "warm" not in verdicts.values()
    assert report["valid"] == was_served, report["findings"]
    assert severities(report).get("cold_read") == (None if was_served else "error")
    return verdicts


def test_every_engine_on_its_own_node_and_on_one_where_another_program_has_read(ceph):
    run = write(ceph, "n1", ALL_ENGINES)
    assert read(ceph, "n1") == COLD_IF_DIRECT
    assert "evict" not in collected(run)["results"][0]["read"]["cure"]
    ceph.sh(f"srun -w n2 find {checkpoint_folder(run)} -type f -exec cksum {{}} +").expect(0)
    assert read(ceph, "n2") == COLD_IF_DIRECT


def test_every_engine_with_shifted_shards(ceph):
    write(ceph, "n1,n2", ALL_ENGINES)
    assert read(ceph, "n1,n2") == ALL_COLD  # The usual run: the read gets the writers' nodes.


def test_several_ranks_on_a_node_and_a_second_read(ceph):
    write(ceph, "n1,n2", "--engine raw,hdf5 --ranks-per-node 2")
    assert read(ceph, "n1,n2") == {"raw": "cold", "hdf5": "cold"}
    assert read(ceph, "n1,n2") == {"raw": "cold", "hdf5": "warm"}
    assert "nodes that have neither written nor read" in message_of(collected("run"), "cold_read")


def test_no_eviction(ceph):
    write(ceph, "n1", "--engine hdf5,raw --evict none")
    assert read(ceph, "n1") == {"raw": "cold", "hdf5": "warm"}
    cures = [result["read"]["cure"] for result in collected("run")["results"]]
    assert "cannot be emptied" in cures[0] and not any("evict" in cure for cure in cures)
    assert read(ceph, "n2") == {"raw": "cold", "hdf5": "cold"}
    # Only O_DIRECT needs no probe first, since ceph-fuse tells its users of no traffic.
    metadata = [each["read"]["metadata_cache"] for each in collected("run")["results"]]
    assert metadata == ["warm", "cold"]


def test_containers_that_share_one_client_are_not_other_nodes(ceph):
    write(ceph, "n1", "--engine hdf5", mount="for-all/cephfs")
    assert read(ceph, "n2") == {"hdf5": "warm"}
    # With the page cache emptied, only the records can tell what the client still holds.
    files = f"find {checkpoint_folder('run')} -type f"
    ceph.sh(f"{files} -exec dd if={{}} iflag=nocache count=0 ';'").expect(0)
    assert read(ceph, "n3") == {"hdf5": "warm"}
    advice = message_of(collected("run"), "cold_read")
    assert "had written or read those bytes" in advice and "share a mount" in advice
    assert "--avoid-writers" not in advice


def test_a_lone_node_that_may_read_its_own_cache_is_warned_of_before_it_is_queued(ceph):
    options = f"{ceph.options} --checkpoint-folder {ceph.folder}/cephfs --size 16MiB"
    warning = "a read by orbax is warm"
    ceph.sh(f"hpcckpt doctor {options} --nodes 1").expect(0, warning, "--avoid-writers")
    for cure in ("--nodes 2", "--nodes 1 --avoid-writers", "--nodes 1 --engine raw"):
        assert "is warm" not in ceph.sh(f"hpcckpt doctor {options} {cure}").expect(0).text
    study = ceph.sh(f"hpcckpt study {options} --vary nodes=1,2 --run-dir study")
    ceph.sh("hpcckpt cancel study").expect(0)
    study.expect(0, "Warning: nodes=1: CephFS", warning)


def test_a_stopped_server_is_a_stall(ceph):
    osd = f"$(<{ceph.folder}/ceph/osd.pid)"
    python = python_with(freezing("restoring", f"kill -STOP {osd}", f"kill -CONT {osd}"))
    options = f"--engine {ENGINES} --size 8MiB --checkpoints 2 --nodes 1"
    ceph.render(f"{options} --checkpoint-folder {ceph.folder}/cephfs --python {python}")
    ceph.run_on("n1", "write")
    ceph.run_on("n2", "read")
    check_freezes(collected("run"), "read")


def test_the_manuals_acceptance_test(ceph):
    page = ROOT / "docs/acceptance.md"
    [written] = map(tomllib.loads, blocks(page, "toml"))
    to_scale = {"site": f"{ceph.folder}/site.toml", "checkpoint_folder": f"{ceph.folder}/cephfs"}
    to_scale |= {"nodes": 2, "size_per_node": "4MiB", "time_budget": "2s", "server_cache": "1MiB"}
    to_scale |= {"min_write": "1KiB/s", "min_read": "1KiB/s"}
    assert to_scale.keys() < written.keys()
    settings = written | to_scale | {"ranks_per_node": 1}
    Path("accept.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
    *steps, gate = "".join(blocks(page, "sh")).splitlines()
    printed = [ceph.sh(line).expect(0).text for line in steps]
    assert sum("PASS" in each and "no stall over 60" in each for each in printed) == 3
    assert all(Path(name).stat().st_size for name in ("accepted.xml", "accepted.prom", "nodes.csv"))
    # Two such short runs may differ by any amount, so all three answers are right.
    answer = ceph.sh(gate)
    assert answer.code in (0, 1, 3) and "baseline" in answer.text and "raw, read" in answer.text


def test_a_kept_run_is_cold_only_where_its_past_does_not_matter(ceph):
    write(ceph, "n1,n2", "--engine raw,hdf5").rename("first")
    python = Path("injected/python").absolute()
    ceph.render(f"--restore-from first --nodes 2 --python {python}")
    ceph.sh(f"srun -w n3,n4 find {checkpoint_folder('first')} -type f -exec cksum {{}} +").expect(0)
    assert read(ceph, "n3,n4") == {"raw": "cold", "hdf5": "warm"}
