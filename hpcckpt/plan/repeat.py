"""What a run saves so that it can be repeated from another folder, by another user."""

import os
from collections.abc import Sequence

from hpcckpt.config.settings import KEYS, Settings
from hpcckpt.config.settings_file import SavedRun, as_toml
from hpcckpt.config.sites import OVERLAYS
from hpcckpt.parsing.keys import Table
from hpcckpt.plan.request import Request


def settings_to_repeat(request: Request, planned: Settings, sweep: Sequence[str] | None) -> str:
    """What planning has derived is left out, to be derived again."""
    asked, profile = request.settings, request.profile

    def from_anywhere(table: Table) -> Table:
        found = {name: from_anywhere(table[name]) for name in OVERLAYS if name in table}
        anchored: Table = table | found
        if folder := table.get("checkpoint_folder"):
            anchored["checkpoint_folder"] = _absolute_unexpanded(folder)
        if "restore_from" in table:
            anchored["restore_from"] = planned.restore_from
        if table.get("model") == asked.model:
            anchored["model"] = planned.model
        if table.get("python") == asked.python and asked.python[:1] not in ("", "~"):
            anchored["python"] = planned.python
        return anchored

    chosen = {name: getattr(asked, name) for name in KEYS if request.chosen(name)}
    copy = profile._replace(table=from_anywhere(profile.table))
    return as_toml(from_anywhere(chosen), SavedRun(copy, None if sweep is None else tuple(sweep)))


def _absolute_unexpanded(folder: str) -> str:
    """~, $VARIABLES and {placeholders} stay, so that each user gets a folder of their own."""
    if os.path.expandvars(folder).startswith(("/", "~", "$")):
        return folder
    return os.path.abspath(folder)
