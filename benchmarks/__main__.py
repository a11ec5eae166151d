"""make bench: every speed target, as a ratio within this run. Use a quiet machine."""

import tempfile
from pathlib import Path

import click

from benchmarks import overheads, throughput
from hpcckpt import text
from hpcckpt.parsing import parsers


@click.command()
@click.option("--size", "sizes", multiple=True, default=["1GiB", "10GiB"], show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--folder", default=".", type=click.Path(exists=True), help="On the disk to use.")
@click.option("--only", type=click.Choice(["throughput", "overheads"]))
def main(sizes: list[str], rounds: int, folder: str, only: str | None) -> None:
    with tempfile.TemporaryDirectory(prefix="hpcckpt-bench-", dir=folder) as name:
        scratch = Path(name).absolute()
        for size in sizes if only != "overheads" else ():
            rows = throughput.measure(scratch, parsers.size(size), rounds)
            click.echo(f"\n{text.table([[size, 'median (range)', 'target', ''], *rows])}")
        if only != "throughput":
            rows = overheads.measure(scratch, rounds)
            click.echo(f"\n{text.table([['overheads', 'median (range)', 'target', ''], *rows])}")


main()
