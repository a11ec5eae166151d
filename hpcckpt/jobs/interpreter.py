"""Checks the Python that the jobs will use, under the site's set-up lines."""

import importlib.metadata
import json
import os
import re
import shlex
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from hpcckpt import __version__
from hpcckpt.commands import call
from hpcckpt.errors import InputError, needs_extra
from hpcckpt.jobs.launchers import NO_MPI
from hpcckpt.plan.plan import Plan


class _Report(msgspec.Struct):
    """What probe.py prints."""

    python: str
    import_errors: dict[str, str]
    versions: dict[str, str]
    mpi: str
    mpi_error: str


def check_interpreter(plan: Plan, really_import: bool) -> str:
    python, report = plan.settings.python, _probe(plan, really_import)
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
    return f"{python} ({report.python}); mpi4py loads {report.mpi}"


def _probe(plan: Plan, really_import: bool) -> _Report:
    python, site = plan.settings.python, plan.site
    arguments = ["import" if really_import else "find", json.dumps(plan.packages)]
    # As in the job, but a set-up line may work only on compute nodes, so its failure is no verdict.
    script = [
        *(f"set +eu; eval {shlex.quote(line)} >/dev/null" for line in site.setup),
        *(f"export {name}={shlex.quote(value)}" for name, value in site.environment.items()),
        f'cd / && {python} -c "$PROBE_SOURCE" {shlex.join(arguments)}',
    ]
    shell = ["bash", "-c"] if site.is_local else ["bash", "-l", "-c"]
    env = os.environ | {"PROBE_SOURCE": Path(__file__).with_name("probe.py").read_text()}
    reply = call(*shell, "\n".join(script), env=env, timeout=600)
    found = re.search(r"^report (.*)", reply.out, re.MULTILINE)
    if not found:
        raise InputError(f"--python {python} does not run Python: {reply.complaint[-300:]}")
    return msgspec.json.decode(found[1], type=_Report)


def _too_old(versions: dict[str, str]) -> list[str]:
    """Those below the lower bounds of pyproject.toml."""
    try:
        requirements = map(Requirement, importlib.metadata.requires("hpcckpt") or [])
    except importlib.metadata.PackageNotFoundError:
        return []
    old = []
    for requirement in requirements:
        try:
            found = Version(versions.get(requirement.name, ""))
        except InvalidVersion:
            continue
        for bound in requirement.specifier:
            if bound.operator == ">=" and found.release < Version(bound.version).release:
                old.append(f"{requirement.name} {found} (it needs {bound.version} or newer)")
    return old
