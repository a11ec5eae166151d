"""Settings from the environment: HPCCKPT_ACCOUNT, and the like for every name of a setting."""

import difflib
import os

from hpcckpt.config.settings import KEYS, with_files_found
from hpcckpt.errors import InputError
from hpcckpt.parsing.keys import Table, located, plain_key, spellings

_PREFIX = "hpcckpt_"


def read_variables() -> tuple[list[tuple[str, Table]], list[str]]:
    """Each variable with the setting that it gives, and notes on those that give none."""
    names, given, notes = spellings(KEYS), dict[str, tuple[str, object]](), []
    for variable, typed in sorted(os.environ.items()):
        if not variable.lower().startswith(_PREFIX):
            continue
        origin, spelling = f"${variable}", plain_key(variable).removeprefix(_PREFIX)
        if spelling not in names:
            _refuse_if_misspelt(origin, spelling)
            notes.append(f"{origin} has no effect: no setting has that name.")
            continue
        name = names[spelling]
        with located(origin):
            value = KEYS[name].read(typed, spelling)
        other, others_value = given.setdefault(name, (origin, value))
        if others_value != value:
            raise InputError(f"{other} and {origin} give {name} different values. Unset one.")
    found = [(name, *given[name]) for name in KEYS if name in given]
    return [(origin, with_files_found({name: value})) for name, origin, value in found], notes


def _refuse_if_misspelt(origin: str, spelling: str) -> None:
    """Only a near miss is refused, since module systems set such names as HPCCKPT_ROOT."""
    for nearest in difflib.get_close_matches(spelling, spellings(KEYS), n=1, cutoff=0.8):
        meant = (_PREFIX + nearest).upper()
        raise InputError(f"{origin} is no setting. Did you mean {meant}? Rename it, or unset it.")
