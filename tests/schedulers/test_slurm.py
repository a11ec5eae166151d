"""Real multi-node jobs on a four-node Slurm in private namespaces."""

import os
import shlex
from pathlib import Path

import pytest

from tests.support import (
    ONE_RANK,
    QUICK,
    SMALL,
    checkpoint_folder,
    collected,
    files_below,
    in_second_step,
    records,
    samples,
    severities,
    steps_done,
    until,
)
from tests.workload.test_models import write_safetensors

pytestmark = [pytest.mark.starts_jobs, pytest.mark.xdist_group("slurm")]
MIB = 2**20


def hosts(record):
    return [host for host, _, _ in record["hosts"]]


def read_of(run):
    return collected(run)["results"][0]["read"]


def test_two_nodes_write_and_three_read_whatever_the_submitters_variables_say(cluster):
    variables = {"SLURM_MEM_PER_CPU": "1000", "SBATCH_PARTITION": "other", "SLURM_NTASKS": "7"}
    line = f"{SMALL} --engine orbax,raw --read-nodes 3 --queue main --wait --json"
    outcome = cluster.submit(line, **variables).expect(0)
    assert cluster.sh(f"squeue -h -t all -j {records('run')[0]['job_id']} -o %P").out == "main\n"
    assert outcome.json["hpc"] is True
    for result in outcome.json["results"]:
        assert (result["read"]["cache"], result["read"]["verified"]) == ("cold", True)
        assert result["read"]["amplification"] > 0.9
    assert [len(hosts(record)) for record in records("run")] == [2, 3]
    cluster.drain()
    assert not cluster.on_server(checkpoint_folder("run")).exists()


def test_the_lines_that_render_prints_work_with_an_odd_path_and_on_the_named_nodes(cluster):
    run = Path("a b/50%j x#y's").absolute()
    line = f"hpcckpt render --site slurm {ONE_RANK} --nodes 1 --read-nodes 2 --nodelist n4,n2"
    line += f" --keep --run-dir {shlex.quote(str(run))}"
    to_type = [each for each in cluster.sh(line).expect(0).out.splitlines() if each[:2] == "  "]
    cluster.sh("\n".join(["cd /", *to_type])).expect(0)
    cluster.drain()
    assert collected(run)["valid"]
    assert [set(hosts(record)) for record in records(run)] == [{"n4"}, {"n2", "n4"}]
    assert "restore 2/2" in (run / "logs/read.out").read_text()


def test_a_killed_task_is_named_its_read_is_cancelled_and_submit_repeats_both(cluster):
    python = in_second_step("write", "os.kill(os.getpid(), signal.SIGKILL)")
    outcome = cluster.submit(f"{QUICK} --keep --skip-checks --wait --python", python)
    outcome.expect(1, "a rank was killed", "task 1: Killed", "memory is the usual cause")
    cluster.drain()
    [write] = records("run")
    assert "SIGTERM" not in write["error"]  # Which the ranks got that srun then ended.
    cluster.sh("hpcckpt status run").expect(1, "task 1: Killed", "logs/001-write.log")
    Path("run/mended").touch()
    cluster.sh("hpcckpt submit run --wait").expect(0, "PASS")


def test_status_cancel_and_clean_on_live_jobs(cluster):
    python = in_second_step("write", "time.sleep(600)", rank=0)
    cluster.submit(f"{QUICK} --nodes 1 --skip-checks --python", python).expect(0)
    until(lambda: steps_done("run", 0))
    status = cluster.sh("hpcckpt status run --json").expect(3).json
    assert [job["state"] for job in status["jobs"]] == ["running", "held"]
    cluster.sh("hpcckpt submit run").expect(0, "Nothing is missing")
    assert len(cluster.sh("squeue -h").out.splitlines()) == 2
    cluster.sh("hpcckpt clean run").expect(1, "nothing was removed")
    cluster.sh("hpcckpt cancel run").expect(0, "Cancelled")
    cluster.drain()
    cluster.sh("hpcckpt collect run").expect(1, "was cancelled", "SIGTERM")
    status = cluster.sh("hpcckpt status run --json").expect(1).json
    assert [job["state"] for job in status["jobs"]] == ["cancelled", "cancelled"]
    cluster.sh("hpcckpt clean run").expect(0, "Removed")


def test_a_killed_job_does_not_stay_running(cluster):
    python = in_second_step("read", "time.sleep(600)", rank=0)
    cluster.submit(f"{QUICK} --nodes 1 --skip-checks --python", python).expect(0)
    until(lambda: steps_done("run", 1))
    cluster.sh(f"scancel --full --signal KILL {records('run')[1]['job_id']}").expect(0)
    cluster.drain()
    cluster.sh("hpcckpt collect run").expect(1, "002-read was cancelled")
    Path("run/mended").touch()
    cluster.sh("hpcckpt submit run --wait").expect(0)
    assert [record["phase"] for record in records("run")] == ["write", "read", "read"]


def test_a_queued_run_says_so_and_so_does_one_that_is_cancelled_by_hand(cluster):
    cluster.sh("sbatch --nodes 4 --exclusive --output /dev/null --wrap 'sleep 600'").expect(0)
    cluster.submit(f"{QUICK} --skip-checks").expect(0)
    outcome = cluster.sh("hpcckpt collect run").expect(3, "the write job is queued")
    assert "Run the write job" not in outcome.text
    write = cluster.sh("hpcckpt status run --json").json["jobs"][0]["job_id"]
    cluster.sh(f"scancel {write}").expect(0)
    cluster.sh("hpcckpt status run").expect(1, "cancelled before it started")
    cluster.sh("hpcckpt collect run").expect(1, f"write job {write}: cancelled")


def test_one_job_and_no_node_reads_what_it_wrote(cluster):
    line = f"{SMALL} --engine hdf5 --one-job --evict none --keep --skip-checks --wait --json"
    report = cluster.submit(line).expect(0).json
    write, read = records("run")
    assert write["job_id"] == read["job_id"]
    assert hosts(write) == hosts(read)[::-1]
    assert report["results"][0]["read"]["cache"] == "cold"
    assert samples("run", "002-read", "restore-0-1")["wrote"] == [0, 0]


def test_a_step_counter_does_not_make_its_writer_familiar_with_a_checkpoint(cluster):
    write_safetensors("m.safetensors", {"w": ("F32", [1024, 1024]), "step": ("F32", [])})
    line = "--model m.safetensors --checkpoints 1 --engine raw --one-job --keep --skip-checks"
    cluster.submit(f"{line} --wait").expect(0)
    assert samples("run", "002-read", "restore-0-1")["wrote"] == [0, 0]


def test_avoid_writers_does_not_leave_the_read_pending_where_too_few_nodes_remain(cluster):
    line = f"{QUICK} --nodes 1 --read-nodes 2 --queue other --walltime 10m --avoid-writers"
    cluster.submit(f"{line} --keep --wait").expect(0)
    write, read = map(hosts, records("run"))
    assert set(write) < set(read)
    assert "too few other nodes" in Path("run/logs/write.out").read_text()


def test_verdicts_agree_with_what_each_nodes_client_fetched(cluster):
    run = cluster.render("--size 32MiB --checkpoints 1 --engine hdf5 --nodes 1 --evict none --keep")
    cluster.run_on("n1", "write")
    [path] = [file for file in files_below(cluster.folder / "server") if run_owns(run, file)]
    seen_from_nodes = cluster.folder / "client" / path.relative_to(cluster.folder / "server")
    for node, cache, least, most in [
        ("n1", "warm", 0, 1),  # It wrote them.
        ("n2", "cold", 31, 40),
        ("n2", "warm", 0, 1),  # It has just read them.
        ("n3", "warm", 12, 17),  # It holds half.
    ]:
        if node == "n3":  # Only now, since a virtual machine may reclaim pages that lie idle.
            cluster.sh(f"srun -w n3 head -c 16M {seen_from_nodes} >/dev/null").expect(0)
        before = cluster.fetched_by(node)
        cluster.run_on(node, "read")
        assert least * MIB <= cluster.fetched_by(node) - before <= most * MIB
        assert read_of(run)["cache"] == cache
    assert severities(collected(run))["cold_read"] == "error"


def run_owns(run, file):
    return checkpoint_folder(run).name in file.parts and file.suffix == ".h5"


def test_eviction_makes_the_writers_own_read_cold(cluster):
    run = cluster.render("--size 32MiB --checkpoints 1 --engine hdf5 --nodes 1")
    cluster.run_on("n1", "write")
    before = cluster.fetched_by("n1")
    cluster.run_on("n1", "read")
    assert cluster.fetched_by("n1") - before >= 31 * MIB
    assert read_of(run)["cache"] == "cold"


def test_a_folder_that_nodes_do_not_share_is_refused_before_timing(cluster):
    Path("private").mkdir()
    private = Path("private").absolute()
    cluster.sh(f"srun -w n4 mount -t tmpfs tmpfs {private}").expect(0)
    cluster.render(f"{QUICK} --checkpoint-folder {private}")
    cluster.run_on("n3,n4", "write")
    assert f"n4 does not see the same {private}" in records("run")[0]["error"]
    assert "Next:" not in cluster.sh("hpcckpt status run").expect(1, "--checkpoint-folder").text


def test_plain_srun_is_caught(cluster):
    Path("plain.toml").write_text('extends = "slurm"\nlauncher_args = ["--mpi=none"]')
    outcome = cluster.submit(f"{QUICK} --site plain.toml --skip-checks --wait")
    outcome.expect(1, "MPI's world has 1 rank")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--nodes 5", "partition main takes up to 4 node(s)"),
        ("--queue other --walltime 1h", "for 30:00"),
        ("--ranks-per-node 5", "the scheduler refused the job"),
    ],
)
def test_what_would_never_run_is_refused(cluster, options, words):
    cluster.submit(f"{QUICK} {options}").expect(2, words)
    assert not os.listdir()
    assert not cluster.sh("squeue -h").out


def test_doctor(cluster):
    outcome = cluster.sh(f"hpcckpt doctor {cluster.options} {QUICK}").expect(0, "sbatch", "MPICH")
    assert "unknown sharing" in outcome.text and "ok scripts write.sh: Slurm would" in outcome.text


def test_doctor_names_all_that_cannot_run(cluster):
    Path("mine.toml").write_text(
        f'extends = "{cluster.folder}/site.toml"\n'
        'setup = ["true", "module load mpich/9.9"]\n'
        'extra_directives = ["--no-such-option"]\n'
        'queue = "mian"\n'
        'checkpoint_folder = "/dev/shm/me"\n'
    )
    cluster.sh(f"hpcckpt doctor --site mine.toml {QUICK}").expect(
        1,
        "FAIL set-up these set-up lines fail here, and one that fails stops a job: `module load",
        "FAIL sharing /dev/shm/me is on this machine's own",
        "FAIL limits unknown partition 'mian'. Did you mean 'main'?",
        "FAIL scripts write.sh: Slurm refuses it",
    )


def test_doctor_names_a_partition_that_is_closed_to_the_account(cluster):
    line = f"hpcckpt doctor {cluster.options} {QUICK} --queue closed --account a"
    cluster.sh(line).expect(1, "FAIL scripts")
