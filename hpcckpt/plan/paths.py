"""Fills in the folders and the interpreter, so that jobs can start in any directory."""

import getpass
import os
import re
import shlex
import time

from msgspec.structs import replace

from hpcckpt.config.settings import Settings, flag
from hpcckpt.config.sites import Site
from hpcckpt.errors import InputError
from hpcckpt.masking import HIDDEN
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import located
from hpcckpt.plan.request import Request

_VARIABLE = re.compile(r"\$(\w+)|\$\{([^}]*)\}")
_PLACEHOLDER = re.compile(r"\$\w+|\$\{[^}]*\}|\{\w+\}")
_COMMAND = re.compile(r"\$\([^)]*\)|`[^`]*`")


def with_paths(request: Request, run_id: str, strict: bool) -> tuple[Settings, Site]:
    """Unless `strict`, a placeholder that has no value here stays as it is."""
    settings, site = request.settings, request.site
    if strict and site.needs_account and not settings.account:
        raise InputError(
            f"site {site.name} needs an account. Add --account PROJECT, or set HPCCKPT_ACCOUNT."
        )
    pool, _, container = settings.daos.partition(":")
    if settings.daos and not (pool and container):
        raise InputError(f"--daos {settings.daos}: write POOL:CONTAINER.")

    run_dir = new_folder(request, run_id[:4], strict)
    settings = replace(
        settings,
        run_dir=run_dir,
        checkpoint_folder=_folder(request, "checkpoint_folder", strict) or f"{run_dir}/checkpoints",
        python=_python(settings.python),
    )
    return settings, replace(
        site, mount=tuple(_with_placeholders_filled(line, settings) for line in site.mount)
    )


def new_folder(request: Request, suffix: str, strict: bool = True) -> str:
    """The folder that --run-dir names. By default, one named by the time and this suffix."""
    usual = f"hpcckpt-runs/{time.strftime('%Y%m%d-%H%M%S')}-{suffix}"
    return _folder(request, "run_dir", strict) or _absolute(usual)


def _folder(request: Request, name: str, strict: bool) -> str:
    """That setting as an absolute path, or nothing if it is not set."""
    typed: str = getattr(request.settings, name)
    if not typed:
        return ""
    # os.path.expandvars would accept a variable that is set but empty.
    path = _VARIABLE.sub(lambda found: os.environ.get(found[1] or found[2]) or found[0], typed)
    path = _with_placeholders_filled(path, request.settings)
    missing = _first_unexpanded(_PLACEHOLDER, path)
    if missing and not strict:
        return path
    with located(f"{name} (from {request.origins[name]})"):
        if missing:
            raise InputError(
                f"{typed} needs {missing}, which is not set on this machine. Set it, or give "
                f"{flag(name)} without it."
            )
        if name == "checkpoint_folder" and (command := _first_unexpanded(_COMMAND, path)):
            raise InputError(f"no shell runs {command}. Write its result, a $VARIABLE or {{user}}.")
        return _absolute(path)


def _first_unexpanded(pattern: re.Pattern[str], path: str) -> str | None:
    """The first match in the path. One in the name of an existing folder is plain text."""
    for found in pattern.finditer(path):
        folder = path[: found.end()] + path[found.end() :].partition("/")[0]
        if not os.path.isdir(os.path.expanduser(folder)):
            return found[0]
    return None


def _with_placeholders_filled(template: str, settings: Settings) -> str:
    pool, _, container = settings.daos.partition(":")
    values = {"account": settings.account, "pool": pool, "container": container}
    values["lowercase_account"] = settings.account.lower()
    if "{user}" in template:
        values["user"] = getpass.getuser()
    return re.sub(r"\{(\w+)\}", lambda found: values.get(found[1]) or found[0], template)


def _absolute(path: str) -> str:
    if re.match(r"\w+://", path):
        raise InputError(f"{path} is a URL. Give a folder on a mounted file system.")
    return parsers.line(os.path.abspath(os.path.expanduser(path)))


def _python(command: str) -> str:
    if HIDDEN in command:
        raise InputError(
            f"--python {command!r}: a report has hidden a value as {HIDDEN}. Fill it in."
        )
    return shlex.join(parsers.python_command(command))
