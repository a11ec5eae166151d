"""--nodelist, --exclude, --reservation, lists of queues, and Slurm's own variables."""

import os
import re
from pathlib import Path

import pytest

from hpcckpt.errors import InputError
from hpcckpt.parsing.hosts import expand, host_list
from tests.support import QUICK, hpcckpt, plan_of, rendered, stand_ins


def directives(run, script):
    return re.findall(r"^#(?:SBATCH|PBS) (.*)", (run / f"{script}.sh").read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("n2,n1, n2", "n2 n1"),
        ("nid[008-010,12],login", "nid008 nid009 nid010 nid12 login"),
        ("x[1-2]c[0-1]n0", "x1c0n0 x1c1n0 x2c0n0 x2c1n0"),
        (["n[9-10]", "a.b-c"], "n9 n10 a.b-c"),
    ],
)
def test_lists_of_nodes(typed, names):
    assert expand(host_list(typed)) == names.split()


@pytest.mark.parametrize(
    "typed", ["n[3-1]", "n[1-", "n[]", "a;b", "./hosts", "a\nb", "n[0-999][0-999]", "-x", True]
)
def test_what_is_no_list_of_nodes(typed):
    with pytest.raises(InputError):
        host_list(typed)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--nodelist n1", "this machine has no nodes"),
        ("--exclude n1", "this machine cannot exclude"),
        ("--reservation r", "this machine has no reservations"),
        ("--site pbs --exclude n1", "PBS cannot exclude nodes. Name those to use with --nodelist"),
        ("--site pbs --queue short,long", "PBS takes one name"),
        ("--site slurm --nodelist n[1-2] --exclude n[2-3]", "n2 is in both"),
        ("--site slurm --nodelist n[1-3]", "Give --nodes 3"),
        ("--site slurm --nodelist n[1-3] --avoid-writers", "2 to write, then 2 to read"),
        ("--stripe-count -2", "from -1 to"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, words):
    hpcckpt(f"render {options}").expect(2, words)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("options", "writers", "readers"),
    [
        ("n[1-3] --read-nodes 3", "n1,n2", "n1,n2,n3"),
        ("n[1-2] --read-nodes 1", "n1,n2", "n1"),
        ("n[1-3] --read-nodes 1 --avoid-writers", "n1,n2", "n3"),
    ],
)
def test_each_job_gets_its_part_of_the_nodelist(options, writers, readers):
    run = rendered(f"--site slurm --nodelist {options}")
    assert f"--nodelist={writers}" in directives(run, "write")
    assert f"--nodelist={readers}" in directives(run, "read")


def test_pbs_names_hosts_in_chunks_and_takes_a_reservation_as_the_queue():
    options = "--nodelist a,b --read-nodes 5 --reservation R12.polaris-pbs-01"
    found = directives(rendered(f"--site alcf-polaris --account X {options}"), "read")
    chunks = "1:host=a:system=polaris+1:host=b:system=polaris+3:system=polaris"
    assert f"-l select={chunks}" in found
    assert [each for each in found if each.startswith("-q")] == ["-q R12"]


def test_a_profiles_exclusions_are_added_to():
    Path("mine.toml").write_text('extends = "slurm"\nextra_directives = ["-x bad[1-2]"]')
    run = rendered("--site mine.toml --exclude n1")
    assert directives(run, "write")[-1] == "--exclude=bad[1-2],n1"


@pytest.mark.parametrize(
    ("options", "is_warned"), [("--elastic", True), ("--elastic --hpc", False)]
)
def test_a_relaunch_that_would_make_the_run_invalid_is_warned_of(options, is_warned):
    assert ("Add --hpc" in hpcckpt(f"render {options}").expect(0).text) == is_warned


def test_all_osts():
    assert plan_of("stripe_count=-1").settings.stripe_count == -1
    hpcckpt("render --stripe-count -1").expect(0)


@pytest.mark.parametrize(
    ("options", "variables", "passed_on", "told"),
    [
        ("", "SBATCH_RESERVATION=r SBATCH_QOS=q SLURM_MPI_TYPE=pmix", True, False),
        ("--reservation mine --queue main", "SBATCH_RESERVATION=r SBATCH_PARTITION=p", False, True),
        ("--account a", "SBATCH_ACCOUNT=a SLURM_ACCOUNT=a SLURM_TIME_FORMAT=x", False, False),
        ("", "SBATCH_TIMELIMIT=5 SLURM_HINT=nomultithread SRUN_CPUS_PER_TASK=2", False, True),
        ("", "SLURM_JOB_ID=3 SLURM_NTASKS=7 SLURM_MPI_TYPE=none", False, False),
        ("--site pmi2.toml", "SLURM_MPI_TYPE=pmix", False, True),
    ],
)
def test_slurms_variables_are_obeyed_or_named(monkeypatch, options, variables, passed_on, told):
    Path("pmi2.toml").write_text('extends = "slurm"\nlauncher_args = ["--mpi=pmi2"]')
    stand_ins(monkeypatch, sbatch="env >seen; echo 7", squeue="true")
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    line = f"submit --site slurm {QUICK} --python /env/python --skip-checks {options}"
    said = hpcckpt(line).expect(0).text
    for variable in variables.split():
        assert (variable in Path("seen").read_text().splitlines()) == passed_on
        assert (variable in said) == told


def test_a_reservation_on_pbs_is_free_of_the_limits_of_the_sites_queues():
    plan = plan_of("site=alcf-polaris", "account=X", "nodes=550", "reservation=R12")
    assert plan.settings.queue == "R12" and plan.queue.takes_two
