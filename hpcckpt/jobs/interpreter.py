"""Checks the Python that the jobs will use, after the site's set-up lines have run."""

import importlib.metadata
import json
import os
import re
import shlex
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec
from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from hpcckpt import __version__
from hpcckpt.commands import call
from hpcckpt.errors import InputError, needs_extra
from hpcckpt.jobs.gpu_plugin import check_gpu_plugin
from hpcckpt.jobs.launch_command import NO_MPI
from hpcckpt.jobs.scripts import expanding
from hpcckpt.plan.plan import Plan


class _Report(msgspec.Struct):
    """What interpreter_report.py prints."""

    python: str
    import_errors: dict[str, str]
    versions: dict[str, str]
    jax_plugins: dict[str, str]
    mpi: str
    mpi_error: str


class Inspection(NamedTuple):
    """The result of running the set-up lines and then the jobs' interpreter, as a job would."""

    failed_lines: dict[str, str]  # The set-up lines that failed, with the end of their output.
    report: _Report | None
    complaint: str


def inspect_interpreter(plan: Plan, really_import: bool) -> Inspection:
    """Without `really_import` it only looks for the packages, which is seconds faster."""
    python, site = plan.settings.python, plan.site
    arguments = ["import" if really_import else "find", json.dumps(plan.packages)]
    source = Path(__file__).with_name("interpreter_report.py").read_text()
    with tempfile.TemporaryDirectory() as folder:
        # A job runs its lines in the run directory, which holds none of the user's files either.
        script = ["set +eu", f"cd {shlex.quote(folder)}"]
        logs = [Path(folder, f"{number}.log") for number in range(len(site.setup))]
        for line, log in zip(site.setup, map(shlex.quote, map(str, logs)), strict=True):
            # Only a line that fails, or that ends the shell, leaves its log behind.
            script.append(f"eval {shlex.quote(line)} >{log} 2>&1 && rm {log}; set +eu")
        script += [f"export {name}={expanding(value)}" for name, value in site.environment.items()]
        script.append(f'cd / && {python} -c "$REPORT_SOURCE" {shlex.join(arguments)}')
        shell = ["bash", "-c"] if site.is_local else ["bash", "-l", "-c"]
        env = os.environ | {"REPORT_SOURCE": source}
        reply = call(*shell, "\n".join(script), env=env, timeout=600)
        failed_lines = {
            line: " ".join(log.read_text(errors="replace").split())[-300:]
            for line, log in zip(site.setup, logs, strict=True)
            if log.exists()
        }
    found = re.search(r"^report (.*)", reply.out, re.MULTILINE)
    report = msgspec.json.decode(found[1], type=_Report) if found else None
    return Inspection(failed_lines, report, reply.complaint[-300:])


def check_interpreter(plan: Plan, inspection: Inspection) -> str:
    """Refuses an interpreter that cannot run the plan, or returns what it has."""
    python, report = plan.settings.python, inspection.report
    if report is None:
        raise InputError(f"--python {python} does not run Python: {inspection.complaint}")
    cure = f"hpcckpt sites {plan.site.name} shows how to build the environment."
    for package in plan.packages:
        if package.extra and package.module in report.import_errors:
            reason = report.import_errors[package.module]
            raise needs_extra(
                f"{python} cannot import {package.module} ({reason}), and", package.extra
            )
    if report.import_errors:
        broken = "; ".join(f"{name} ({reason})" for name, reason in report.import_errors.items())
        raise InputError(f"{python} cannot import {broken}. {cure}")
    if (theirs := report.versions["hpcckpt"]) != __version__:
        raise InputError(f"{python} has hpcckpt {theirs}, not {__version__}. {cure}")
    if old := _too_old(report.versions):  # A site's module can shadow what pip installed.
        raise InputError(f"{python} has too old a version of {' and '.join(old)}. {cure}")
    if report.mpi_error:
        raise InputError(f"mpi4py finds no MPI library ({report.mpi_error}). {NO_MPI}")
    found = f"{python} ({report.python}); mpi4py loads {report.mpi}"
    if any(map(plan.is_on_gpus, plan.specs)):
        jaxlib = report.versions.get("jaxlib", "")
        found += f"; {check_gpu_plugin(plan, report.jax_plugins, jaxlib)}"
    return found


def _too_old(versions: dict[str, str]) -> list[str]:
    """The packages whose version is below the lower bound in pyproject.toml."""
    try:
        requirements = map(Requirement, importlib.metadata.requires("hpcckpt") or [])
    except importlib.metadata.PackageNotFoundError:
        return []
    old = []
    for requirement in requirements:
        try:
            found = Version(versions.get(requirement.name, ""))
        except InvalidVersion:  # The run does not need it, or a site has built it.
            continue
        for bound in requirement.specifier:
            if bound.operator == ">=" and found.release < Version(bound.version).release:
                old.append(f"{requirement.name} {found} (it needs {bound.version} or newer)")
    return old
