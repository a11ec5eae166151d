"""The command line. Each command imports what it needs when it runs, so that --help is fast."""

import gc
import signal
import sys

import click

from hpcckpt import __version__, commands
from hpcckpt.cli import job_commands, plan_commands, result_commands
from hpcckpt.cli.options import canonical_flag
from hpcckpt.errors import Failure
from hpcckpt.workflows.printing import say


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In the order of their use, and not of the alphabet.

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except Failure as error:
            say(f"hpcckpt: {error}")
            ctx.exit(error.exit_code)
        except BrokenPipeError:
            raise
        except OSError as error:
            say(f"hpcckpt: {error.filename or 'error'}: {error.strerror or error}")
            ctx.exit(1)


def _set_verbose(context: click.Context, parameter: click.Parameter, verbose: bool) -> None:
    if verbose:
        commands.set_verbose(True)
        context.call_on_close(lambda: commands.set_verbose(False))


_verbose_option = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_set_verbose,
    help="Show each program that hpcckpt runs, and its reply.",
)


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": canonical_flag,
        "max_content_width": 100,
    },
)
@click.version_option(__version__, message="hpcckpt %(version)s")
@_verbose_option
def cli() -> None:
    """Measure how fast a file system writes and reads a model's checkpoints.

    \b
    On this machine:  hpcckpt run
    On a cluster:     hpcckpt submit --site alcf-polaris --account PROJECT --wait

    Exit codes: 0 valid, 1 failed or invalid, 2 bad input, 3 not finished or cannot tell.
    """


for _command in (*job_commands.COMMANDS, *result_commands.COMMANDS, *plan_commands.COMMANDS):
    cli.add_command(_verbose_option(_command))


def main() -> None:
    # Unwinds like Ctrl-C, so that a local job is ended and its record closed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # At the usual 700, garbage collections take a quarter of the time of a large collect.
    gc.set_threshold(100_000)
    cli(prog_name="hpcckpt")
