"""Finds the run's launcher, and builds its command line."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from hpcckpt.commands import call
from hpcckpt.config.sites import cpu_range
from hpcckpt.errors import InputError
from hpcckpt.plan.plan import Plan
from hpcckpt.schedulers.launchers import LAUNCHERS, Start
from hpcckpt.workload.layout import Layout

NO_MPI = (
    'Either install hpcckpt with its `local` extra, which brings MPICH (pip install ".[local]"), '
    "or load your site's MPI module and build mpi4py on it (pip install --no-binary mpi4py mpi4py)."
)


class FoundLauncher(NamedTuple):
    family: str
    command: str


def bundled_mpiexec(plan: Plan) -> Path | None:
    """The mpiexec in the jobs' Python environment, if any. mpi4py loads that MPI first."""
    python = shlex.split(plan.settings.python)
    found = shutil.which(python[0]) if len(python) == 1 else None
    if not found or os.path.dirname(found) in ("/usr/bin", "/bin"):
        return None
    beside = Path(found).with_name("mpiexec")
    return beside if beside.exists() else None


def find_launcher(plan: Plan) -> FoundLauncher:
    site = plan.site
    if site.launcher in LAUNCHERS:
        usual = LAUNCHERS[site.launcher].command
        return FoundLauncher(site.launcher, site.launcher_command or usual)
    ours = Path(sys.executable).with_name("mpiexec")
    command = site.launcher_command or bundled_mpiexec(plan) or shutil.which("mpiexec")
    if not command and not ours.exists():
        raise InputError(f"no MPI was found: there is no mpiexec. {NO_MPI}")
    command = str(command or ours)
    reply = call(command, "--version")
    for family, launcher in LAUNCHERS.items():
        if any(mark in reply.out + reply.err for mark in launcher.version_marks):
            return _without_a_port(plan, FoundLauncher(family, command))
    raise InputError(
        f"cannot tell which launcher {command} is ({reply.complaint[:200]}). "
        f"Name it in a profile, as launcher = one of {', '.join(LAUNCHERS)}."
    )


def _without_a_port(plan: Plan, found: FoundLauncher) -> FoundLauncher:
    """Prefers MPICH's gforker on one machine: it opens no port, and Hydra listens everywhere."""
    site = plan.site
    mpiexec = Path(shutil.which(found.command) or found.command)
    forker = mpiexec.with_name(LAUNCHERS["gforker"].command)
    needs_hydra = site.launcher_command or site.launcher_args or site.node_cpus
    if found.family == "hydra" and site.is_local and not needs_hydra and forker.exists():
        return FoundLauncher("gforker", str(forker))
    return found


def check_fits(found: FoundLauncher, library: str) -> None:
    """Refuses a launcher that cannot start the MPI whose version string is `library`."""
    if not re.search(LAUNCHERS[found.family].libraries, library):
        raise InputError(
            f"the launcher {found.command} ({found.family}) cannot start the MPI that mpi4py "
            f"loads ({library[:60]}). Name that MPI's own mpiexec as launcher_command in a "
            "profile, or build mpi4py on the launcher's MPI."
        )


def launcher_line(plan: Plan, found: FoundLauncher, layout: Layout) -> str:
    site, bundled = plan.site, bundled_mpiexec(plan)
    is_stock_mpich = bundled is not None and bundled.with_suffix(".hydra").exists()
    names_plugin = any(arg.startswith("--mpi") for arg in site.launcher_args)
    start = Start(
        scheduler=site.traits,
        nodes=layout.nodes,
        ranks_per_node=layout.ranks_per_node,
        cpus_per_rank=site.node_cpus // layout.ranks_per_node,
        needs_pmi2=is_stock_mpich and not names_plugin,
        socket_cpus=[cpu_range(each) for each in site.socket_cpus],
    )
    return LAUNCHERS[found.family].line(found.command, start, site.launcher_args)
