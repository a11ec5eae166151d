"""Builds every launcher line. Three families share the name mpiexec and take different flags."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from hpcckpt.commands import call
from hpcckpt.errors import InputError
from hpcckpt.plan.plan import Plan
from hpcckpt.workload.layout import Layout

NO_MPI = (
    'Either install hpcckpt with its `local` extra, which brings MPICH (pip install ".[local]"), '
    "or load your site's MPI module and build mpi4py on it (pip install --no-binary mpi4py mpi4py)."
)
_SIGNATURES = {"HYDRA": "hydra", "Open MPI": "openmpi", "OpenRTE": "openmpi", "revision": "pals"}


class Launcher(NamedTuple):
    family: str
    command: str


def bundled_mpiexec(plan: Plan) -> Path | None:
    """An MPI installed in the jobs' own environment, which is the one that mpi4py loads."""
    python = shlex.split(plan.settings.python)
    found = shutil.which(python[0]) if len(python) == 1 else None
    if not found or os.path.dirname(found) in ("/usr/bin", "/bin"):
        return None
    beside = Path(found).with_name("mpiexec")
    return beside if beside.exists() else None


def find_launcher(plan: Plan) -> Launcher:
    site = plan.site
    if site.launcher != "auto":
        usual = "srun" if site.launcher == "srun" else "mpiexec"
        return Launcher(site.launcher, site.launcher_command or usual)
    ours = Path(sys.executable).with_name("mpiexec")
    command = site.launcher_command or bundled_mpiexec(plan) or shutil.which("mpiexec")
    if not command and not ours.exists():
        raise InputError(f"no MPI was found: there is no mpiexec. {NO_MPI}")
    command = str(command or ours)
    reply = call(command, "--version")
    for signature, family in _SIGNATURES.items():
        if signature in reply.out + reply.err:
            return Launcher(family, command)
    raise InputError(
        f"cannot tell which launcher {command} is ({reply.complaint[:200]}). "
        'Name it in a profile: launcher = "hydra", "openmpi", "pals" or "srun".'
    )


def launcher_line(plan: Plan, launcher: Launcher, layout: Layout) -> str:
    """Binding is always stated: a rank pinned to one thread would throttle its I/O threads."""
    site, ranks, per_node = plan.site, layout.ranks, layout.ranks_per_node
    cpus = site.node_cpus // per_node
    match launcher.family:
        case "srun":
            binding = f"--cpus-per-task={cpus} --cpu-bind=cores" if cpus else "--cpu-bind=none"
            flags = f"--nodes={layout.nodes} --ntasks={ranks} --ntasks-per-node={per_node} "
            flags += f"{binding} --kill-on-bad-exit=1 --export=ALL"
            bundled = bundled_mpiexec(plan)
            chosen = any(arg.startswith("--mpi") for arg in site.launcher_args)
            if bundled and bundled.with_suffix(".hydra").exists() and not chosen:
                flags += " --mpi=pmi2"  # Else each task of a stock MPICH is rank 0 of 1.
        case "pals":
            binding = f"--depth {cpus} --cpu-bind depth" if cpus else "--cpu-bind none"
            # PALS would copy the interpreter to the nodes, away from its environment.
            flags = f"-n {ranks} --ppn {per_node} {binding} --no-transfer"
        case "hydra":
            flags = f"-n {ranks} -ppn {per_node} -bind-to {f'core:{cpus}' if cpus else 'none'}"
            if site.scheduler == "local":
                flags += " -launcher fork -hosts 127.0.0.1"
        case _:
            binding = f":pe={cpus} --bind-to core" if cpus else " --bind-to none"
            flags = f"-n {ranks} --map-by ppr:{per_node}:node{binding}"
            if site.scheduler == "local":
                flags += " --oversubscribe" + " --allow-run-as-root" * (os.geteuid() == 0)
            else:
                flags += "".join(f" -x {n}" for n in ("PATH", "LD_LIBRARY_PATH", *site.environment))
            if site.scheduler == "pbs":
                flags += ' --hostfile "$PBS_NODEFILE"'
    return " ".join([shlex.quote(launcher.command), flags, *map(shlex.quote, site.launcher_args)])
