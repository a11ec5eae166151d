"""Where a real Slurm puts the jobs, and what it says of those that it cannot place."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import QUICK, records, until

pytestmark = [pytest.mark.starts_jobs, pytest.mark.xdist_group("slurm")]


def hosts_of_each_launch():
    return [{host for host, _, _ in record["hosts"]} for record in records("run")]


def test_avoiding_the_writers_keeps_the_users_exclusions_and_reservation(cluster):
    reserve = "scontrol create reservation Reservation=r Users=root StartTime=now Duration=200"
    cluster.sh(f"{reserve} Nodes=n[2-4]").expect(0)
    try:
        options = "--nodes 1 --reservation r --exclude n2 --avoid-writers --queue other,main"
        cluster.submit(f"{QUICK} {options} --walltime 1h --wait").expect(0)
        assert sorted(map(sorted, hosts_of_each_launch())) == [["n3"], ["n4"]]
        read = cluster.sh(f"scontrol show job {records('run')[1]['job_id']}").out
        assert re.search(r"ExcNodeList=n\[?2", read) and "Reservation=r" in read
    finally:
        cluster.sh("scancel --user root")
        until(lambda: cluster.sh("scontrol delete Reservation=r").code == 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--queue main,otehr", "Did you mean 'other'?"),
        ("--queue other --nodelist n1", "partition other has no node n1"),
        ("--exclude n[1-2] --read-nodes 3", "--exclude leaves 2 nodes"),
        ("--reservation absent", "reservation is invalid"),
    ],
)
def test_what_slurm_could_not_place_is_refused(cluster, options, words):
    cluster.submit(f"{QUICK} --walltime 10m {options}").expect(2, words)
    assert not os.listdir()


def test_waiting_ends_on_a_job_beyond_its_partitions_limit_and_only_ours_are_cancelled(cluster):
    outcome = cluster.submit(f"{QUICK} --queue other --walltime 1h --skip-checks --wait")
    outcome.expect(3, "cannot start", "PartitionTimeLimit")
    write = cluster.sh("hpcckpt status run --json").json["jobs"][0]["job_id"]
    assert write in Path("run/jobs.json").read_text()
    cluster.sh(f"scontrol update JobId={write} JobName=thesis").expect(0)
    cluster.sh("hpcckpt cancel run").expect(3, "its name is 'thesis'")
    assert cluster.sh("squeue -h -o %j").out == "thesis\n"


def test_the_users_mpi_type_reaches_srun_whose_refusal_is_the_cause(cluster):
    options = f"{QUICK} --nodes 1 --site slurm --python 'env {sys.executable}' --skip-checks"
    cluster.submit(options, SLURM_MPI_TYPE="nonsense").expect(0)
    cluster.drain()
    assert "not started: srun: error: Invalid MPI type 'nonsense'" in records("run")[0]["error"]
