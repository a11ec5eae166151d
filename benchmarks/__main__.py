"""make bench: every speed target, as a ratio within this run. Use a quiet machine."""

import itertools
import tempfile
from pathlib import Path

import click

from benchmarks import overheads, throughput
from hpcckpt import text
from hpcckpt.parsing import parsers

_LEAVES = ("few", "many")  # 48, and over 1,000.


@click.command()
@click.option("--size", "sizes", multiple=True, default=["1GiB", "10GiB"], show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--folder", default=".", type=click.Path(exists=True), help="On the disk to use.")
@click.option("--only", type=click.Choice(["throughput", "overheads"]))
@click.option("--leaves", multiple=True, type=click.Choice(_LEAVES), default=_LEAVES)
@click.option(
    "--contender",
    "contenders",
    multiple=True,
    type=click.Choice(throughput.CONTENDERS),
    default=throughput.CONTENDERS,
)
def main(
    sizes: list[str],
    rounds: int,
    folder: str,
    only: str | None,
    leaves: list[str],
    contenders: list[str],
) -> None:
    with tempfile.TemporaryDirectory(prefix="hpcckpt-bench-", dir=folder) as name:
        scratch = Path(name).absolute()
        for size, count in itertools.product(sizes, leaves) if only != "overheads" else ():
            nbytes, many = parsers.size(size), count == "many"
            rows = throughput.measure(scratch, nbytes, many, rounds, list(contenders))
            heading = [f"{size}, {count} leaves", "median (range)", "target", ""]
            click.echo(f"\n{text.table([heading, *rows])}")
        if only != "throughput":
            rows = overheads.measure(scratch, rounds)
            click.echo(f"\n{text.table([['overheads', 'median (range)', 'target', ''], *rows])}")


main()
