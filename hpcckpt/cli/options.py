"""The options and arguments that several commands share. Most are made from the settings."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from hpcckpt.config.maxtext.files import is_yaml
from hpcckpt.config.settings import KEYS, SPELLINGS, flag
from hpcckpt.config.sites import shipped_sites
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import plain_key
from hpcckpt.plan.request import Request, gather
from hpcckpt.storage.permissions import no_more_open_than

if TYPE_CHECKING:
    from hpcckpt.records.rundir import RunDir
    from hpcckpt.workflows.folders import Folder

F = TypeVar("F", bound=Callable[..., object])
_ALIASES = {alias: name for name, key in KEYS.items() for alias in key.aliases}
_PATHS = {"run_dir", "checkpoint_folder", "model"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
run_argument = click.argument("run_path", metavar="RUN", type=click.Path())


def canonical_flag(token: str) -> str:
    """Lets every alias of a setting serve as its flag."""
    key = plain_key(token)
    negation = "no_" if key.startswith("no_") else ""
    name = _ALIASES.get(key.removeprefix(negation))
    return (negation + name if name else key).replace("_", "-")


def settings_options(*without: str) -> Callable[[F], F]:
    """Gives a command an option for every setting but these, and --config and KEY=VALUE."""

    def decorate(command: F) -> F:
        for name, key in reversed(KEYS.items()):
            if name in without:
                continue
            names, extra = flag(name), dict[str, Any](metavar=key.metavar)
            if key.parse is parsers.switch:
                names, extra = f"{names}/{flag(f'no_{name}')}", {"default": None}
            elif name == "engine":
                extra["multiple"] = True
            elif name == "site":
                extra["shell_complete"] = complete_site
            elif name in _PATHS:
                extra["type"] = click.Path(readable=False)
            command = click.option(names, name, help=key.help, **extra)(command)
            if key.alias_in_gb:  # It takes another unit, so it cannot stand for the flag.
                command = click.option(flag(key.alias_in_gb), hidden=True)(command)
        config = click.option(
            "--config", type=click.Path(), help="A TOML file of settings, or MaxText's YAML."
        )
        return click.argument("assignments", metavar="[KEY=VALUE]...", nargs=-1)(config(command))

    return decorate


def given_flags(options: dict[str, Any]) -> dict[str, Any]:
    """The settings that were given as flags. The values of a repeated flag are joined by commas."""
    given = {name: options[name] for name in SPELLINGS if options.get(name) not in (None, ())}
    return {name: ",".join(v) if isinstance(v, tuple) else v for name, v in given.items()}


def request_from(options: dict[str, Any], here: bool = False) -> Request:
    request = gather(given_flags(options), options["assignments"], options["config"], here)
    if not request.settings.restore_from:
        return request
    from hpcckpt.records.restore_from import with_kept_run

    return with_kept_run(request)


def open_folder(path: str) -> "Folder":
    """Whatever the command writes from now on is no more open than the runs' plan.json."""
    from hpcckpt.workflows.folders import Folder

    folder = Folder.open(path)
    for run in folder.runs:
        click.get_current_context().with_resource(no_more_open_than(run.umask))
    return folder


def open_run(path: str) -> "RunDir":
    if (folder := open_folder(path)).study:
        raise InputError(f"{folder.path} is a study. Name one of its runs.")
    return folder.runs[0]


def rendered_run_in(options: dict[str, Any]) -> str | None:
    """The folder of a run or a study, if the command was given one in place of settings."""
    words: Sequence[str] = options["assignments"]
    if not words or (("=" in words[0] or is_yaml(words[0])) and not Path(words[0]).is_dir()):
        return None
    if words[1:] or given_flags(options) or options["config"]:
        raise InputError("a rendered run keeps its settings. Give RUN alone, or settings alone.")
    return words[0]


def complete_site(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    return [name for name in shipped_sites() if name.startswith(start)]
