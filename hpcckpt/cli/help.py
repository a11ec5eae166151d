"""The --help of a command with settings: the usual options, examples, then all the others."""

from typing import NamedTuple

import click

from hpcckpt.config.settings import HEADINGS, KEYS, flag

USUAL_HEADING = "Usual options"
_OTHER_HEADING = "Other options"
_WORKLOAD = ("model", "size", "checkpoints", "engine", "ranks_per_node")
_ON_A_CLUSTER = ("site", "account", "checkpoint_folder", *_WORKLOAD, "nodes")


class Opening(NamedTuple):
    """What a command's help shows first."""

    usual: tuple[str, ...]  # Names of the command's parameters.
    examples: dict[str, str]  # What each does, and its arguments.


OPENINGS = {
    "run": Opening(
        (
            *("checkpoint_folder", *_WORKLOAD, "train_step"),
            *("min_write", "min_read", "run_dir", "config", "as_json"),
        ),
        {
            "Measure a folder's file system": "--checkpoint-folder /scratch/me --size 2GiB",
            "Compare Orbax with plain files": "--engine orbax,orbax-direct,raw",
            "Measure the training time that saves cost": "--train-step 200ms",
            "Exit 1 if a rate is too low": "--min-write 1GiB/s --min-read 2GiB/s",
            "Repeat a run": "--config RUN/settings.toml",
        },
    ),
    "render": Opening(
        (*_ON_A_CLUSTER, "queue", "run_dir", "config"),
        {"Write scripts to read, or to queue by hand": "--site slurm --nodes 4 --run-dir first"},
    ),
    "submit": Opening(
        (*_ON_A_CLUSTER, "queue", "config", "wait"),
        {
            "Try a site with a small run": "--site alcf-polaris --account PROJECT --size 8GiB",
            "Measure on any Slurm cluster, and wait for the result": (
                "--site slurm --nodes 8 --checkpoint-folder /scratch/me --wait"
            ),
            "Repeat a run": "--config RUN/settings.toml",
        },
    ),
    "tune": Opening(
        ("sweep", *_ON_A_CLUSTER, "train_step", "wait"),
        {
            "Try one change at a time, on this machine": "--size 1GiB",
            "Try every combination, on a cluster": (
                "--site slurm --sweep chunk_size=16MiB,256MiB --sweep compression=true,false"
            ),
        },
    ),
    "study": Opening(
        ("vary", *_ON_A_CLUSTER, "size_per_node", "wait"),
        {
            "Find where more nodes stop helping": (
                "--site slurm --vary nodes=1,2,4,8 --size-per-node 64GiB"
            ),
            "Compare two file systems": "--vary checkpoint_folder=/scratch/me,/project/me",
        },
    ),
    "configview": Opening(
        (*_ON_A_CLUSTER, "queue", "config", "as_json"),
        {"See the settings that a site and your defaults give": "--site slurm --nodes 4"},
    ),
    "datasize": Opening(
        (*_ON_A_CLUSTER, "weights_only", "config", "as_json"),
        {"See what a model needs": "--site slurm --model llama3-70b --nodes 16"},
    ),
    "doctor": Opening(
        (*_ON_A_CLUSTER, "queue", "python", "config"),
        {"Check a cluster before you queue": "--site slurm --checkpoint-folder /scratch/me"},
    ),
}


class SettingsCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        opening = OPENINGS[self.name or ""]
        rows = self._rows(ctx)
        _write_options(formatter, USUAL_HEADING, [rows.pop(name) for name in opening.usual])
        with formatter.section("Examples"):
            indent = " " * formatter.current_indent
            for purpose, arguments in opening.examples.items():  # Unwrapped, to be pasted.
                formatter.write(f"{indent}# {purpose}\n{indent}hpcckpt {self.name} {arguments}\n")
        for heading, names in _groups().items():
            _write_options(formatter, heading, [rows.pop(name) for name in names if name in rows])
        _write_options(formatter, _OTHER_HEADING, list(rows.values()))

    def _rows(self, ctx: click.Context) -> dict[str, tuple[str, str]]:
        """Each visible option's flags and help, by its name."""
        rows = {}
        for parameter in self.get_params(ctx):
            name = parameter.name or ""
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                flags = f"--[no-]{flag(name)[2:]}" if parameter.secondary_opts else record[0]
                rows[name] = flags, record[1]
        return rows


def _groups() -> dict[str, list[str]]:
    """The names of the settings under each heading."""
    groups: dict[str, list[str]] = {}
    heading = ""
    for name in KEYS:
        heading = HEADINGS.get(name, heading)
        groups.setdefault(heading, []).append(name)
    return groups


def _write_options(
    formatter: click.HelpFormatter, heading: str, rows: list[tuple[str, str]]
) -> None:
    if rows:
        with formatter.section(heading):
            formatter.write_dl(rows, col_max=26)
