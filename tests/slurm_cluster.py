"""The `cluster` fixture: a four-node Slurm in private namespaces.

A module that uses it is marked `xdist_group("slurm")`, so that only one cluster is started.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import (
    ROOT,
    shell,
    until,
)

NAMESPACES = ["--net", "--uts", "--ipc", "--mount", "--pid"]


class Cluster:
    def __init__(self, folder, first_process):
        self.folder = folder
        self._enter = ["nsenter", "--target", first_process, *NAMESPACES]
        self.options = f"--site {folder}/site.toml --ranks-per-node 1"

    def sh(self, line, **variables):
        env = os.environ | {"SLURM_CONF": f"{self.folder}/slurm.conf"} | variables
        return shell(*self._enter, "bash", "-c", f"cd {shlex.quote(os.getcwd())}\n{line}", env=env)

    def submit(self, line, *more, **variables):
        words = shlex.join(map(str, more))
        return self.sh(f"hpcckpt submit {self.options} --run-dir run {line} {words}", **variables)

    def render(self, line):
        self.sh(f"hpcckpt render {self.options} --run-dir run {line}").expect(0)
        return Path("run").absolute()

    def run_on(self, nodes, phase):
        self.sh(f"sbatch --nodelist {nodes} run/{phase}.sh").expect(0)
        self.drain()

    def drain(self):
        self.sh("while jobs=$(squeue -h) || exit; [[ $jobs ]]; do sleep 0.1; done").expect(0)

    def fetched_by(self, node):
        """What the node's FUSE daemon has read: the truth, seen from outside the product."""
        counters = self.sh(f"cat /proc/$(cat {self.folder}/bindfs-{node}.pid)/io").out
        return int(re.search(r"rchar: (\d+)", counters)[1])

    def on_server(self, path):
        return self.folder / "server" / path.relative_to(self.folder / "client")


def skip_without(*commands):
    if missing := [command for command in commands if not shutil.which(command)]:
        pytest.skip(f"needs {', '.join(missing)}; .ci/run installs them")


@pytest.fixture(scope="session")
def _started(tmp_path_factory):
    skip_without("slurmctld", "slurmd", "sbatch", "bindfs", "ip", "nsenter")
    if not os.path.exists("/dev/fuse") or shell("unshare", *NAMESPACES, "--fork", "true").code:
        pytest.skip("needs /dev/fuse and root")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "site.toml").write_text(
        f'extends = "slurm"\ncheckpoint_folder = "{folder}/client"\n'
        'launcher_args = ["--mpi=pmi2"]\n'
    )
    command = ["unshare", *NAMESPACES, "--fork", "--mount-proc", "--kill-child"]
    with (folder / "start.log").open("w") as log:
        outer = subprocess.Popen(
            [*command, ROOT / "tests/cluster/start", folder], stdout=log, stderr=log
        )
    try:
        yield Cluster(folder, until(psutil.Process(outer.pid).children)[0].pid)
    finally:
        outer.kill()
        outer.wait()


@pytest.fixture
def cluster(_started):
    until(lambda: (_started.folder / "bindfs-n4.pid").exists())
    _started.sh("until [[ $(sinfo -h -p main -o %t:%D) == idle:4 ]]; do sleep 0.1; done").expect(0)
    yield _started
    _started.sh("scancel --user root")
