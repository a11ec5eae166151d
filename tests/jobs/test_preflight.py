"""What is caught on the login node, and what the scheduler's odd answers come to."""

import errno
import fcntl
import os
import sys
from pathlib import Path

import pytest

from hpcckpt.plan import estimates
from tests.support import (
    hpcckpt,
    plan_of,
    python_seeing,
    stand_ins,
)


@pytest.mark.slow
def test_doctor_passes_here_and_names_what_a_site_lacks():
    hpcckpt("doctor").expect(0, "MPICH", "takes locks", "free")
    hpcckpt("doctor --site alcf-polaris --engine raw").expect(
        1, "needs an account", "not on lustre"
    )
    assert not os.listdir()


def without(module):
    Path("hidden").mkdir()
    Path("hidden/sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    return python_seeing("hidden")


def test_a_missing_package_is_named():
    hpcckpt("run --run-dir run --python", without("orbax")).expect(2, "cannot import orbax")
    assert not Path("run").exists()


def test_packages_that_are_too_old_are_named_if_an_engine_needs_them():
    for package in ("jax", "orbax_checkpoint"):
        Path(f"site/{package}-0.7.1.dist-info").mkdir(parents=True)
        Path(f"site/{package}-0.7.1.dist-info/METADATA").write_text("Version: 0.7.1")
    python = python_seeing("site")
    hpcckpt("run --python", python).expect(2, "too old", "jax 0.7.1", "orbax-checkpoint 0.7.1")
    hpcckpt("doctor --engine raw --python", python).expect(0)


def test_with_no_mpi_library_both_cures_are_named(monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "/no/such/libmpi.so")
    hpcckpt("run").expect(2, "`local` extra", "site's MPI module")


def test_a_folder_without_locks(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "fcntl", no_locks)
    hpcckpt("run --checkpoint-folder .").expect(2, f"file locking fails in {Path.cwd()}")
    assert not os.listdir()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("run --model llama3-405b", "of memory on each node"),
        ("run --nodes 2", "this one machine"),
        ("run --site slurm", "Use hpcckpt submit --wait"),
        ("run --checkpoint-folder /dev/null/x", "not a folder"),
        ("run --checkpoint-folder gs://bucket", "is a URL"),
        ("run --expect-filesystem lustre", "not on lustre"),
        ("run --o-direct", "orbax cannot use O_DIRECT. orbax-direct and raw can"),
        ("run --bytes-in-flight 1MiB", "that one shard of"),
        ("run --single-replica-restore", "needs replicas"),
        ("run --replicas 3", "does not divide"),
        ("run --avoid-writers", "needs Slurm"),
        ("run --evict none drop_page_cache_before_restore=True", "contradicts"),
        ("run --division closed", "cannot pass --division closed"),
        ("run --size 512", "Is a unit missing?"),
        ("submit --site alcf-polaris", "needs an account"),
        ("submit --site alcf-polaris --account X --model llama3-1t --walltime 1h", "memory"),
        ("submit --site alcf-polaris --account X --ranks-per-node 33", "do not fit"),
        ("submit --site alcf-polaris --account X --platform gpu --ranks-per-node 8", "4 GPUs"),
        ("submit --site alcf-polaris --account X --nodes 3 --queue debug", "debug-scaling"),
        ("submit --site alcf-polaris --account X --nodes 8 --walltime 2h", "preemptable"),
        ("submit --site alcf-polaris --account X --nodes 500", "no usual queue takes"),
        ("submit --site alcf-polaris --account X --daos a:b", "no [with_daos]"),
        ("submit --site alcf-crux --account X --platform gpu", "no GPUs"),
        ("submit --site nersc-perlmutter", "needs $SCRATCH"),
        ("tune --sweep nodes=1,2", "can be swept"),
        ("tune" + " --sweep chunk_size=1,2,3" * 4, "the limit is 64"),
    ],
)
def test_a_run_that_cannot_work_is_refused(options, words, monkeypatch):
    monkeypatch.delenv("SCRATCH", raising=False)
    hpcckpt(options).expect(2, words)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("site", "asked", "queue"),
    [
        ("alcf-polaris", "", "capacity"),
        ("alcf-polaris", "one_job=true walltime=1h", "debug"),
        ("alcf-polaris", "nodes=8", "debug-scaling"),
        ("alcf-polaris", "nodes=10", "prod"),
        ("alcf-polaris", "nodes=10 read_nodes=30", "prod"),
        ("alcf-aurora", "nodes=10624 model=llama3-1t", "prod"),
        ("olcf-frontier", "walltime=3h", "extended"),
        ("lumi", "platform=gpu", "standard-g"),
    ],
)
def test_a_queue_is_picked(site, asked, queue):
    plan = plan_of(f"site={site}", "account=X", *asked.split())
    assert plan.settings.queue == queue
    assert plan.settings.walltime <= plan.queue.max_walltime


def test_a_cluster_gets_a_cluster_sized_workload():
    plan = plan_of("site=alcf-polaris", "account=X")
    assert (plan.parameters, plan.settings.checkpoints) == (8_030_261_248, 5)
    assert plan.settings.walltime >= estimates.job_seconds(plan)
    assert plan.settings.python == sys.executable


def test_an_unknown_launcher_gets_no_flags(monkeypatch):
    stand_ins(monkeypatch, aprun="echo aprun 6.6")
    Path("cray.toml").write_text('extends = "pbs"\nlauncher_command = "aprun"')
    hpcckpt("render --site cray.toml").expect(2, "cannot tell which launcher aprun is")
    Path("cray.toml").write_text('extends = "pbs"\nlauncher = "aprun"')
    hpcckpt("render --site cray.toml").expect(2, "unknown launcher 'aprun'")
