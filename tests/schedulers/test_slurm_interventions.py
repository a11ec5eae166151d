"""What a real Slurm does to jobs that are held, hidden, preempted, or edited by hand."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import (
    QUICK,
    checkpoint_folder,
    collected,
    executable,
    in_second_step,
    steps_done,
    until,
)

pytestmark = [pytest.mark.starts_jobs, pytest.mark.xdist_group("slurm")]


def edit(script, old, new):
    text = Path(script).read_text()
    assert old in text
    Path(script).write_text(text.replace(old, new))


def test_a_plain_user_finds_jobs_that_were_queued_by_hand_on_a_hidden_partition(cluster):
    """Only Slurm's commands run as that user, since the interpreter may be out of its reach."""
    conf, copy = cluster.folder / "slurm.conf", "/dev/shm/slurm.conf"
    cluster.sh(f"install -m 644 {conf} {copy}").expect(0)
    as_user = f"cd /; SLURM_CONF={copy} exec setpriv --reuid nobody --regid nogroup --clear-groups"
    for command in ("squeue", "scancel"):
        executable(f"bin/{command}", f'{as_user} {shutil.which(command)} "$@"')
    cluster.render(f"{QUICK} --queue hidden")
    user = {"PATH": f"{os.getcwd()}/bin:{os.environ['PATH']}", "LOGNAME": "nobody"}
    cluster.sh(f"({as_user} sbatch --hold) <run/write.sh").expect(0)
    assert cluster.sh("squeue -h", **user).out == ""
    cluster.sh("hpcckpt status run", **user).expect(3, "is held", "JobHeldUser")
    cluster.sh("hpcckpt cancel run", **user).expect(0, "Cancelled job")
    assert cluster.sh("squeue -h --all").out == ""


def test_waiting_ends_on_a_held_job_which_stays_queued(cluster):
    cluster.render(f"{QUICK} --nodes 1")
    edit("run/write.sh", "#SBATCH --exclusive", "#SBATCH --begin=now+1hour")
    job = cluster.sh("sbatch --parsable run/write.sh").expect(0).out.strip()
    cluster.sh(f"scontrol hold {job}").expect(0)
    cluster.sh("hpcckpt submit run --skip-checks --wait").expect(3, "is held", "JobHeldAdmin")
    cluster.sh(f"scontrol release {job}").expect(0)
    write, read = cluster.sh("hpcckpt status run --json").expect(3).json["jobs"]
    assert (write["job_id"], write["state"], read["state"]) == (job, "queued", "held")


def test_a_reservation_that_has_ended_is_refused_or_named(cluster):
    cluster.render(f"{QUICK} --nodes 1 --reservation brief --walltime 5m")
    edit("run/write.sh", "#SBATCH --exclusive", "#SBATCH --begin=now+4")
    reserve = "scontrol create reservation Reservation=brief Users=root Nodes=n1"
    cluster.sh(f"{reserve} StartTime=now EndTime=now+3 && sbatch run/write.sh").expect(0)
    cluster.sh("hpcckpt submit run --skip-checks --wait").expect(3, "write job", "stays queued")
    cluster.sh("hpcckpt doctor run").expect(1, "FAIL scripts", "reservation")
    cluster.sh("hpcckpt cancel run").expect(0)


def test_a_preempted_write_is_requeued_and_stays_within_its_room(cluster):
    python = in_second_step("write", "time.sleep(600)", rank=0)
    cluster.render(f"{QUICK} --nodes 1 --keep --python {python}")
    edit("run/write.sh", "--no-requeue", "--requeue")
    cluster.sh("hpcckpt submit run --skip-checks").expect(0)
    until(lambda: steps_done("run", 0))
    Path("run/mended").touch()
    cluster.sh("srun --partition urgent --nodes 4 --exclusive true").expect(0)
    jobs = cluster.sh("hpcckpt status run --json").expect(3).json["jobs"]
    assert [job["state"] for job in jobs] == ["queued", "held"]
    cluster.sh("hpcckpt submit run").expect(0, "Nothing is missing")
    # Slurm keeps a requeued job waiting for two minutes.
    cluster.sh(f"scontrol update JobId={jobs[0]['job_id']} StartTime=now").expect(0)
    cluster.sh("hpcckpt submit run --wait").expect(0, "PASS")
    series = cluster.on_server(checkpoint_folder("run")).glob("*-write")
    assert [path.name for path in series] == ["002-write"]


def test_a_launcher_line_that_was_edited_is_named_and_its_job_is_shown(cluster):
    cluster.submit(f"{QUICK} --nodes 1 --one-job --keep --skip-checks --wait").expect(0)
    edit("run/read.sh", "--ntasks=1 --ntasks-per-node=1", "--ntasks=2 --ntasks-per-node=2")
    job = cluster.sh("sbatch --parsable --ntasks-per-node=2 run/read.sh").expect(0).out.strip()
    cluster.drain()
    outcome = cluster.sh("hpcckpt status run").expect(0, f"job {job}", "was the script edited?")
    assert "mpi4py" not in outcome.text


def test_checkpoints_on_a_nodes_own_disk_are_found_there(cluster):
    Path("own").mkdir()
    cluster.sh("srun -w n4 mount -t tmpfs tmpfs $PWD/own").expect(0)
    cluster.render(f"{QUICK} --nodes 1 --checkpoint-folder own")
    cluster.run_on("n4", "write")
    cluster.sh("hpcckpt clean run").expect(1, "written to tmpfs on n4")
    cluster.sh("srun -w n4 hpcckpt clean run").expect(0, "Removed")
    cluster.sh("hpcckpt clean run").expect(0, "There is no")


def test_a_run_inside_another_launchers_step(cluster):
    line = f"srun --mpi=pmi2 -n1 {sys.executable} -m hpcckpt run {QUICK} --keep --run-dir run"
    of_pmix = {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1.0", "PMIX_SERVER_URI4": "gone"}
    cluster.sh(line, **of_pmix).expect(0)
    assert collected("run")["valid"]
