"""Open MPI and Intel MPI beside MPICH, and what every rank finds in its environment."""

import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.slurm_cluster import skip_without
from tests.support import (
    QUICK,
    SMALL,
    executable,
    hpcckpt,
    launch,
    python_with,
    records,
    rendered,
    start,
    until,
    with_own_mounts,
)

pytestmark = pytest.mark.starts_jobs

LIBRARIES = {"openmpi": "libmpi.so.40", "impi-rt": "libmpi.so.12"}


def site_with(mpi, launcher_of=None, lines="", extends="local"):
    """Each MPI has a prefix of its own, which `make test` installs."""
    prefix = Path(sys.prefix, "other-mpi")
    if not (prefix / (mpi or launcher_of)).exists():
        pytest.skip(f"needs {mpi or launcher_of}; make test installs it")
    lines += f'\nlauncher_command = "{prefix / (launcher_of or mpi)}/bin/mpiexec"\n'
    if mpi:
        lines += f'environment.MPI4PY_LIBMPI = "{prefix / mpi}/lib/{LIBRARIES[mpi]}"\n'
        lines += f'environment.PATH = "{prefix / mpi}/bin:$PATH"\n'
    Path("site.toml").write_text(f'extends = "{extends}"\n{lines}')
    return "--site site.toml"


@pytest.mark.parametrize(
    ("mpi", "name", "engine"),
    [("openmpi", "Open MPI", "orbax"), ("impi-rt", "Intel(R) MPI", "raw")],
)
def test_the_main_job(mpi, name, engine):
    report = hpcckpt(f"run {SMALL} --engine {engine} {site_with(mpi)} --json").expect(0).json
    assert name in report["versions"]["mpi"] and report["results"][0]["read"]["verified"]


def test_a_launcher_of_another_mpi_is_named_here_and_in_the_job():
    site = site_with(None, launcher_of="openmpi")
    hpcckpt(f"run {QUICK} {site}").expect(2, "(openmpi) cannot start the MPI that mpi4py loads")
    outcome = hpcckpt(f"run {QUICK} {site} --skip-checks").expect(1, "launcher", "mpi4py's MPI")
    assert "memory" not in outcome.text.partition("INVALID")[2]


def test_open_mpi_gives_the_jobs_variables_to_ranks_on_other_nodes(monkeypatch):
    """Its daemon is started as ssh would, with none of them. Both nodes are this machine."""
    skip = "while [[ $1 == -* ]]; do shift; done; node=$1; shift"
    agent = executable(
        "ssh", f'{skip}; env -i PATH="$PATH" HOME="$HOME" unshare --uts sh -c "hostname $node; $*"'
    )
    Path("nodes").write_text("node1\nnode2\n")
    monkeypatch.setenv("PBS_NODEFILE", str(Path("nodes").absolute()))
    lines = f'''setup = ["export FROM_SET_UP=a"]
launcher_args = ["--allow-run-as-root", "--prtemca", "plm_ssh_agent", "{agent}"]'''
    tells = executable("tells", '[[ $2 != hpcckpt.ranks ]] || echo "$HOSTNAME has $FROM_SET_UP"')
    site = site_with("openmpi", lines=lines, extends="pbs")
    run = rendered(f"{QUICK} {site} --ranks-per-node 1 --python", tells)
    skip_without("ip")
    network = """ip link set lo up; ip link add eth0 type veth peer name eth1
ip address add 10.77.0.1/24 dev eth0; ip link set eth0 up; ip link set eth1 up
until [[ $(ip link show eth0) == *'state UP'* ]]; do sleep 0.1; done; bash "$0"/write.sh"""
    outcome = with_own_mounts("-c", 'unshare --net bash -c "$0" "$1"', network, run)
    assert "node1 has a" in outcome.text and "node2 has a" in outcome.text


def test_a_profiles_variables_are_expanded_in_the_job_and_run_nothing():
    values = {"A": "$HOME/bin:${B}x$UNSET", "C": r"\$HOME $(touch ran) `touch ran` $ 'a'"}
    table = "".join(f"environment.{name} = '''{value}'''\n" for name, value in values.items())
    Path("site.toml").write_text(f'extends = "local"\nsetup = ["B=b"]\n{table}')
    tells = executable("tells", 'printf "%s\\n" "$A" "$C" >seen; false')
    run = rendered("--site site.toml --python", tells)
    launch(run, "write").expect(1)
    expected = [f"{Path.home()}/bin:bx", "$HOME $(touch ran) `touch ran` $ 'a'"]
    assert (run / "seen").read_text().splitlines() == expected and not (run / "ran").exists()


def test_a_rank_that_is_stuck_in_mpis_start_ends_on_sigterm():
    """The other rank never comes, so the first waits in MPI, which holds the GIL."""
    code = "import time\nopen(f'started-{RANK}', 'w').write(str(os.getpid()))\n"
    code += "RANK and time.sleep(600)"
    run = rendered(f"{QUICK} --python", python_with(code))
    script = start("bash", run / "write.sh")
    rank = until(lambda: (run / "started-0").exists() and (run / "started-0").read_text())
    until(lambda: "libmpi" in Path(f"/proc/{rank}/maps").read_text())
    psutil.Process(int(rank)).send_signal(signal.SIGTERM)
    assert script.wait(60) == 1 and records(run)[0]["status"] == "failed"
