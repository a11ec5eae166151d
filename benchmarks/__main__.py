"""make bench: every speed target, as a ratio within this run. Use a quiet machine."""

import itertools
import sys
import tempfile
from pathlib import Path

import click

from benchmarks import engines, gpu, indexes, leaves, memory, overheads, yardsticks
from benchmarks.runs import Workload
from hpcckpt import text
from hpcckpt.parsing import parsers

_LEAVES = ("few", "many")  # 48, and over 1,000.
_OF_A_WORKLOAD = {
    "engines": engines.against_orbax,
    "torch": engines.against_torch,
    "shared": engines.shared_against_own_files,
    "fio": yardsticks.raw_against_fio,
    "script": yardsticks.orbax_against_a_script,
    "memory": memory.peaks,
}
_PARTS = (*_OF_A_WORKLOAD, "leaves", "indexes", "overheads")


@click.command()
@click.option("--only", "parts", multiple=True, type=click.Choice([*_PARTS, "gpu"]), default=_PARTS)
@click.option("--size", "sizes", multiple=True, default=["1GiB"], show_default=True)
@click.option("--leaves", "counts", multiple=True, type=click.Choice(_LEAVES), default=_LEAVES)
@click.option("--rounds", default=5, type=click.IntRange(min=1), show_default=True)
@click.option("--folder", default=".", type=click.Path(exists=True), help="On the disk to use.")
@click.option("--on-cpu", is_flag=True, help="Try the part gpu on JAX's CPU backend.")
def main(
    parts: list[str], sizes: list[str], counts: list[str], rounds: int, folder: str, on_cpu: bool
) -> None:
    backend = gpu.backend_or_exit() if "gpu" in parts and not on_cpu else "cpu"
    all_ran = True
    with tempfile.TemporaryDirectory(prefix="hpcckpt-bench-", dir=folder) as name:
        scratch = Path(name).absolute()
        for part, size, count in itertools.product(parts, sizes, counts):
            workload = Workload(scratch, parsers.size(size), count == "many")
            if part == "gpu":
                all_ran &= gpu.show(workload, rounds, backend)
            elif part in _OF_A_WORKLOAD:
                _show(f"{part}: {size}, {count} leaves", _OF_A_WORKLOAD[part](workload, rounds))
        if "leaves" in parts:
            _show("leaves: 1GiB", leaves.measure(scratch, text.GIB, rounds))
        if "indexes" in parts:
            _show("indexes", indexes.measure(scratch, rounds))
        if "overheads" in parts:
            _show("overheads", overheads.measure(scratch, rounds))
    sys.exit(0 if all_ran else 1)


def _show(heading: str, rows: list[list[str]]) -> None:
    click.echo(f"\n{text.table([[heading, 'median (range)', 'target', ''], *rows])}")


if __name__ == "__main__":
    main()
