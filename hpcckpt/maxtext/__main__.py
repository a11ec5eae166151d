"""The command line of the launcher."""

import importlib.util
import runpy
import sys

from hpcckpt.config.maxtext.command import TRAINER
from hpcckpt.errors import InputError
from hpcckpt.maxtext.attach import attach

_USAGE = f"""Usage: python -m hpcckpt.maxtext MODULE [ARGS...]

Runs MaxText's MODULE as `python -m` would, with its checkpoints on hpcckpt.direct. For example:

  python -m hpcckpt.maxtext {TRAINER} run_name=first base_output_directory=$PWD/out"""


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    try:
        if not arguments or arguments[0].startswith("-"):
            raise InputError(f"the first argument must be a module.\n{_USAGE}")
        _require("maxtext", "Install hpcckpt into the environment that has MaxText.")
        _require(arguments[0], f"Give a dotted name, such as {TRAINER}.")
        attach(arguments[0])
        # alter_sys puts the module's file into argv[0], by which MaxText picks its default YAML.
        sys.argv = arguments
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    return 0


def _require(module: str, cure: str) -> None:
    try:
        found = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        found = None
    if not found:
        raise InputError(f"{sys.executable} has no module {module!r}. {cure}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
