"""Fills in the folders and the interpreter, so that jobs can start in any directory."""

import getpass
import os
import re
import shlex
import sys
import time

from msgspec.structs import replace

from hpcckpt.config.settings import Settings
from hpcckpt.config.sites import Site
from hpcckpt.config.sources import Request
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import located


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
    known = {"account": settings.account, "pool": pool, "container": container}

    def fill(template: str) -> str:
        for name, value in known.items():
            template = template.replace(f"{{{name}}}", value or f"{{{name}}}")
        return template.replace("{user}", getpass.getuser()) if "{user}" in template else template

    run_dir = settings.run_dir or f"hpcckpt-runs/{time.strftime('%Y%m%d-%H%M%S')}-{run_id[:4]}"
    run_dir = _absolute("--run-dir", run_dir)
    folder = settings.checkpoint_folder or f"{run_dir}/checkpoints"
    if settings.checkpoint_folder and not request.origins["checkpoint_folder"].startswith("--"):
        folder = os.path.expandvars(fill(folder))
    unfilled = folder != f"{run_dir}/checkpoints" and not request.chosen("checkpoint_folder")
    missing = re.search(r"\$\w+|\$?\{\w+\}", folder) if unfilled else None
    if missing and strict:
        raise InputError(
            f"the checkpoint folder of {site.name}, {folder}, needs {missing[0]}, which is not "
            "set. Set it, or give --checkpoint-folder."
        )
    settings = replace(
        settings,
        run_dir=run_dir,
        checkpoint_folder=folder if missing else _absolute("--checkpoint-folder", folder),
        python=_python(settings.python),
    )
    return settings, replace(site, mount=tuple(map(fill, site.mount)))


def _absolute(option: str, path: str) -> str:
    with located(option):
        if re.match(r"\w+://", path):
            raise InputError(f"{path} is a URL. Give a folder on a mounted file system.")
        return parsers.line(os.path.abspath(os.path.expanduser(path)))


def _python(command: str) -> str:
    try:
        words = shlex.split(command) or [sys.executable]
    except ValueError as error:
        raise InputError(f"--python {command!r}: {error}.") from None
    if command and os.path.isfile(command):  # A path with spaces.
        words = [command]
    # Not realpath: a virtual environment's interpreter is a symlink that must stay one.
    if "/" in words[0]:
        words[0] = os.path.abspath(os.path.expanduser(words[0]))
    return shlex.join(words)
