"""What the login node can know before a job waits in the queue. `doctor` shows the same checks."""

import getpass
import importlib.metadata
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from hpcckpt import __version__, text
from hpcckpt.commands import call
from hpcckpt.config.engines import ENGINES
from hpcckpt.errors import InputError
from hpcckpt.jobs.launchers import NO_MPI, bundled_mpiexec, find_launcher
from hpcckpt.jobs.schedulers import scheduler_for
from hpcckpt.plan import estimates
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.refusals import check_memory
from hpcckpt.records.rundir import RunDir
from hpcckpt.storage.mounts import lock_problem, mount_of, nearest_existing

# Runs in the jobs' interpreter. It loads the MPI library, but starts neither it nor JAX.
_PROBE = """
import importlib, importlib.metadata, importlib.util, json, re, sys
report = {"python": sys.version.split()[0], "broken": {}, "mpi": "", "no_mpi": ""}
for name in sys.argv[3:]:
    try:
        if sys.argv[1] == "import" or name == "hpcckpt":
            importlib.import_module(name)
        elif not importlib.util.find_spec(name):
            raise ImportError("not installed")
    except Exception as error:
        report["broken"][name] = str(error)
report["hpcckpt"] = getattr(sys.modules.get("hpcckpt"), "__version__", "")
report["old"] = []
def numbers(version):
    return [int(part) for part in re.findall(r"\\d+", version)[:3]]
for name, least in json.loads(sys.argv[2]).items():
    try:
        if numbers(found := importlib.metadata.version(name)) < numbers(least):
            report["old"].append(f"{name} {found} (it needs {least} or newer)")
    except importlib.metadata.PackageNotFoundError:
        pass
try:
    import mpi4py
    mpi4py.rc.initialize = False
    from mpi4py import MPI
    report["mpi"] = " ".join(MPI.Get_library_version().splitlines()[0].strip("\\0").split())
except Exception as error:
    report["no_mpi"] = str(error).splitlines()[0]
print("\\nreport " + json.dumps(report))
"""


def checks(plan: Plan, thorough: bool = False) -> dict[str, Callable[[], str]]:
    """Each says what it found, or raises InputError."""
    return {
        "commands": lambda: _commands(plan),
        "python": lambda: _python(plan, thorough),
        "folder": lambda: _folder(plan),
        "space": lambda: _space(plan),
        "limits": lambda: _limits(plan),
    }


def _commands(plan: Plan) -> str:
    needed = list(scheduler_for(RunDir(Path(), plan)).commands)
    needed += ["lfs"] if plan.settings.stripe_count or plan.settings.stripe_size else []
    if missing := [command for command in needed if not shutil.which(command)]:
        raise InputError(
            f"{' and '.join(missing)} not found. Is this a login node of site {plan.site.name}? "
            "hpcckpt render writes the scripts anywhere."
        )
    launcher = find_launcher(plan)
    return f"{', '.join(needed)}; launcher {launcher.command} ({launcher.family})"


def _python(plan: Plan, thorough: bool) -> str:
    python, site = plan.settings.python, plan.site
    packages = dict.fromkeys(p for v in plan.variants for p in ENGINES[v.engine].packages)
    modules = ["hpcckpt", "mpi4py", "numpy", *packages]
    arguments = ["import" if thorough else "find", json.dumps(_least_versions(modules)), *modules]
    # As in the job, but a set-up line may work only on compute nodes, so its failure is no verdict.
    script = [
        *(f"set +eu; eval {shlex.quote(line)} >/dev/null" for line in site.setup),
        *(f"export {name}={shlex.quote(value)}" for name, value in site.environment.items()),
        f"cd / && {python} {shlex.join(['-c', _PROBE, *arguments])}",
    ]
    shell = ["bash", "-c"] if site.scheduler == "local" else ["bash", "-l", "-c"]
    reply = call(*shell, "\n".join(script), timeout=600)
    found = re.search(r"^report (.*)", reply.out, re.MULTILINE)
    cure = f"hpcckpt sites {site.name} shows how to build the environment."
    if not found:
        raise InputError(f"--python {python} does not run Python: {reply.complaint[-300:]}")
    report = json.loads(found[1])
    if report["broken"]:
        broken = "; ".join(f"{name} ({reason})" for name, reason in report["broken"].items())
        raise InputError(f"{python} cannot import {broken}. {cure}")
    if report["hpcckpt"] != __version__:
        raise InputError(f"{python} has hpcckpt {report['hpcckpt']}, not {__version__}. {cure}")
    if report["old"]:  # A site's module can shadow what pip installed.
        raise InputError(f"{python} has too old a version of {' and '.join(report['old'])}. {cure}")
    if report["no_mpi"]:
        raise InputError(f"mpi4py finds no MPI library ({report['no_mpi']}). {NO_MPI}")
    return f"{python} ({report['python']}); mpi4py loads {report['mpi']}"


def _least_versions(modules: list[str]) -> dict[str, str]:
    """The lower bounds of pyproject.toml, for these modules' distributions."""
    try:
        requirements = importlib.metadata.requires("hpcckpt") or []
    except importlib.metadata.PackageNotFoundError:
        return {}
    bounds = (re.match(r"([\w-]+).*?>=([\d.]+)", line) for line in requirements)
    return {b[1]: b[2] for b in bounds if b and b[1].replace("-", ".") in modules}


def shadowed_mpi_warning(plan: Plan) -> str | None:
    bundled = bundled_mpiexec(plan)
    if bundled and plan.site.launcher in ("pals", "openmpi"):
        return (
            f"{bundled.parent} has an MPI of its own, which may not start under {plan.site.name}'s "
            "launcher. Install hpcckpt there without the `local` extra."
        )
    return None


def _folder(plan: Plan) -> str:
    folder, expected = Path(plan.settings.checkpoint_folder), plan.settings.expect_filesystem
    if plan.site.mount:
        return f"{folder} is mounted only in jobs, and checked there"
    existing, mount = nearest_existing(folder), mount_of(folder)
    if expected and not mount.is_a(expected):
        raise InputError(
            f"{folder} would be on {mount.type}, not on {expected} ({existing} is as much of it as "
            "exists). Check --account, or give --checkpoint-folder."
        )
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{existing} is not a folder that you may write in. Give another one.")
    if mount.type in ("tmpfs", "ramfs") and plan.settings.require_cold:
        raise InputError(f"--require-cold cannot pass: {folder} is on {mount.type}, in memory.")
    locks = any(ENGINES[variant.engine].uses_jax for variant in plan.variants)
    if locks and (problem := lock_problem(existing)):
        raise InputError(problem)
    return f"{folder} is on {mount.type}, writable{', and takes locks' if locks else ''}"


def _space(plan: Plan) -> str:
    if plan.site.mount:
        return "checked in the job"
    existing, needed = nearest_existing(Path(plan.settings.checkpoint_folder)), estimates.disk(plan)
    room = {"free": shutil.disk_usage(existing).free} | _lustre_quotas(existing)
    kind, least = min(room.items(), key=lambda item: item[1])
    if least < needed:
        raise InputError(
            f"the checkpoints need {text.size(needed)}, and {existing} has {text.size(least)} "
            f"{kind}. Use another --checkpoint-folder, --keep-last 1, or a smaller --size."
        )
    return f"{text.size(needed)} needed, {text.size(least)} {kind}"


def _lustre_quotas(folder: Path) -> dict[str, int]:
    if not shutil.which("lfs"):
        return {}
    owners = {"your": ["-u", getpass.getuser()]}
    if project := re.match(r"\s*([1-9]\d*)\s", call("lfs", "project", "-d", str(folder)).out):
        owners["the project's"] = ["-p", project[1]]
    room = {}
    for whose, owner in owners.items():
        reply = call("lfs", "quota", "-q", *owner, str(folder))
        row = re.search(r"\s(\d+)\*?\s+(\d+)\s+(\d+)\s", reply.out)  # Used, soft and hard, in KiB.
        if row and (limit := int(row[3]) or int(row[2])):
            room[f"left of {whose} quota"] = max(0, limit - int(row[1])) * 1024
    return room


def _limits(plan: Plan) -> str:
    if plan.site.scheduler == "local":
        import psutil

        check_memory(plan, psutil.virtual_memory().available, "this machine has only")
    scheduler_for(RunDir(Path(), plan)).check_limits()
    memory = f"about {text.size(estimates.node_memory(plan))} of memory a node"
    queue = f", queue {plan.queue.target}" if plan.queue else ""
    walltime = plan.settings.walltime  # Unset in a plan that was refused.
    return f"{memory}{queue}" + (f", walltime {text.clock(walltime)}" if walltime else "")
