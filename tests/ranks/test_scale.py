"""What a job of thousands of ranks depends on: few connections, at an address that works."""

import shutil
import sys
from pathlib import Path

import pytest

from hpcckpt.engines import ENGINES
from tests.support import INSTALLED, ROOT, hpcckpt, launch, python_with, records, rendered, shell

TINY = "--size 1MiB --weights-only --checkpoints 1"
WITH_A_RUNTIME = ",".join(name for name in INSTALLED if ENGINES[name].runtime)
COUNT_SOCKETS = """
import psutil
from hpcckpt.ranks.driver import Driver
real = Driver._record
def record(*arguments, **named):
    connected = [c for c in psutil.Process().net_connections("tcp") if c.status == "ESTABLISHED"]
    print(RANK, len(connected), file=open("sockets", "a"))
    real(*arguments, **named)
Driver._record = record
"""


def most_sockets(line, run):
    """By rank, at the end of any save or restore."""
    hpcckpt(f"run {TINY} {line} --run-dir {run} --python", python_with(COUNT_SOCKETS)).expect(0)
    most = {}
    for row in Path(run, "sockets").read_text().splitlines():
        rank, count = map(int, row.split())
        most[rank] = max(count, most.get(rank, 0))
    return most


@pytest.mark.starts_jobs
def test_each_rank_is_connected_only_to_the_coordinator():
    sockets = most_sockets("--ranks-per-node 3 --engine orbax,orbax-direct", "run")
    assert sockets == {0: 3 + 1, 1: 1, 2: 1}


@pytest.mark.starts_jobs
def test_ranks_raise_their_limit_of_open_files_whatever_the_engine():
    python = python_with("""
import atexit, resource
files = resource.RLIMIT_NOFILE
resource.setrlimit(files, (200, 900))
atexit.register(lambda: print("may open", *resource.getrlimit(files)))
""")
    run = rendered(f"{TINY} --engine raw --ranks-per-node 1 --python", python)
    launch(run, "write").expect(0, "may open 900 900")


def test_a_broadcast_is_said_to_be_unproven_at_scale():
    line = "render --site slurm --replicas 2 --single-replica-restore"
    assert "unproven" not in hpcckpt(line).expect(0).text
    hpcckpt(f"{line} --nodes 256 --ranks-per-node 12").expect(0, "unproven beyond 8", "3,072 open")


def on_two_networks(mode, options, script, python=sys.executable):
    if not shutil.which("ip") or shell("unshare", "--net", "--mount", "true").code:
        pytest.skip("needs ip and root")
    Path("site.toml").write_text(
        'extends = "slurm"\nlauncher = "hydra"\n'
        'launcher_args = ["-launcher", "fork", "-hosts", "n0,n1", "-localhost", "127.0.0.1"]'
    )
    python = f"{Path('on-node').absolute()} {python}"
    rendered(f"--site site.toml {TINY} --ranks-per-node 1 {options} --python", python)
    nodes = ["unshare", "--net", "--mount", ROOT / "tests/cluster/two-networks", mode]
    return shell(*nodes, "bash", "-ec", script)


@pytest.mark.starts_jobs
def test_nodes_whose_names_lead_to_loopback_meet_and_broadcast():
    options = f"--engine {WITH_A_RUNTIME} --replicas 2 --single-replica-restore"
    on_two_networks("open", options, "bash run/write.sh; bash run/read.sh").expect(0)
    write, read = records("run")
    assert [node[0] for node in write["hosts"]] == ["n0", "n1"]
    assert {step["verified"] for step in read["steps"]} == {True}


@pytest.mark.starts_jobs
def test_nodes_without_ipv4_meet():
    on_two_networks("ipv6", f"--engine {WITH_A_RUNTIME}", "bash run/write.sh").expect(0)
    [write] = records("run")
    assert [node[0] for node in write["hosts"]] == ["n0", "n1"] and write["status"] == "ok"


@pytest.mark.starts_jobs
def test_ranks_that_cannot_meet_say_so():
    impatient = python_with("from hpcckpt.ranks import rendezvous; rendezvous._CONNECT_SECONDS = 2")
    outcome = on_two_networks("firewalled", "", "bash run/write.sh", impatient)
    outcome.expect(1, "the ranks cannot meet", "10.77.0.1 from n1 (timed out)")
