"""The command and the settings.toml that repeat a run, also for another user in another folder."""

import os
import shlex
from collections.abc import Sequence

from hpcckpt.config.settings import KEYS, Settings, typed_flag
from hpcckpt.config.settings_file import SavedRun, as_toml
from hpcckpt.config.sites import OVERLAYS
from hpcckpt.parsing.keys import Table
from hpcckpt.plan.request import Request


def command_to_repeat(request: Request, planned: Settings, sweep: Sequence[str] | None) -> str:
    verb = "run" if request.site.is_local else "submit"
    words = ["hpcckpt", verb if sweep is None else "tune"]
    for name in filter(request.chosen, KEYS):
        value = getattr(planned, name)
        if name != "run_dir" and (value != "" or value != getattr(Settings(), name)):
            words += typed_flag(name, value)
    return shlex.join(words + [word for axis in sweep or () for word in ("--sweep", axis)])


def settings_to_repeat(request: Request, planned: Settings, sweep: Sequence[str] | None) -> str:
    """The text of settings.toml. It leaves out what planning derives, such as the walltime."""
    asked, profile = request.settings, request.profile

    def with_absolute_paths(table: Table) -> Table:
        found = {name: with_absolute_paths(table[name]) for name in OVERLAYS if name in table}
        absolute: Table = table | found
        if folder := table.get("checkpoint_folder"):
            absolute["checkpoint_folder"] = _absolute_unexpanded(folder)
        if "restore_from" in table:
            absolute["restore_from"] = planned.restore_from
        if table.get("model") == asked.model:
            absolute["model"] = planned.model
        if table.get("python") == asked.python and asked.python[:1] not in ("", "~"):
            absolute["python"] = planned.python
        return absolute

    chosen = {name: getattr(asked, name) for name in KEYS if request.chosen(name)}
    copy = profile._replace(table=with_absolute_paths(profile.table))
    return as_toml(
        with_absolute_paths(chosen), SavedRun(copy, None if sweep is None else tuple(sweep))
    )


def _absolute_unexpanded(folder: str) -> str:
    """~, $VARIABLES and {placeholders} stay, so that each user gets a folder of their own."""
    if os.path.expandvars(folder).startswith(("/", "~", "$")):
        return folder
    return os.path.abspath(folder)
