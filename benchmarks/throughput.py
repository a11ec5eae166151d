"""The engines, fio and a plain Orbax script: two ranks, the same size, fsynced and cold."""

import functools
import json
import os
import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.figures import HPCCKPT, output_of, row
from hpcckpt.engines import ENGINES
from hpcckpt.text import GIB, MIB

Figures = dict[str, float]
_PHASES = ("write", "read")
_FIO = {
    "fio libaio 16M x 8": "--ioengine=libaio --bs=16M --iodepth=8 --numjobs=2",
    "fio libaio 4M x 8": "--ioengine=libaio --bs=4M --iodepth=8 --numjobs=2",
    "fio libaio 1M x 32": "--ioengine=libaio --bs=1M --iodepth=32 --numjobs=2",
    "fio psync 16M x 16": "--ioengine=psync --bs=16M --numjobs=16",
}
_LARGE = 4 * GIB


def measure(scratch: Path, size: int, rounds: int) -> list[list[str]]:
    if not shutil.which("fio"):
        sys.exit("The benchmark needs fio. Install it with your system's package manager.")
    contenders: dict[str, Callable[[Path, int], Figures]] = {
        **{name: functools.partial(_fio, flags) for name, flags in _FIO.items()},
        **{engine: functools.partial(_engine, engine) for engine in reversed(ENGINES)},
        "plain Orbax": _plain_orbax,
    }
    seen: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:  # Drift then favours none.
            seen[name].append(figures := contenders[name](scratch / "run", size))
            shutil.rmtree(scratch / "run")
            os.sync()
            rates = ", ".join(f"{phase} {figures[phase]:.2f}" for phase in _PHASES)
            print(f"round {number + 1}, {name}: {rates} GiB/s", file=sys.stderr)
    return _rows(seen)


def _rows(seen: dict[str, list[Figures]]) -> list[list[str]]:
    def column(name: str, figure: str) -> list[float]:
        return [figures[figure] for figures in seen[name]]

    rows = []
    for phase, of_raw, of_stock in (("write", 0.85, 2), ("read", 0.75, 7)):
        fio = max(_FIO, key=lambda name: statistics.median(column(name, phase)))
        rows += [row(f"{phase} GiB/s, {name}", column(name, phase)) for name in (fio, *ENGINES)]
        for name, base, *bounds in [
            ("raw", fio, 1.0),
            ("orbax-direct", "raw", of_raw),
            ("orbax-direct", "orbax", of_stock),
            ("orbax", "plain Orbax", 0.95, 1.05),
        ]:
            pairs = zip(column(name, phase), column(base, phase), strict=True)
            rows.append(row(f"{phase}, {name} / {base}", (a / b for a, b in pairs), *bounds))
        for name, most in (("orbax-direct", 0.5), ("orbax", None)):
            rows.append(row(f"{phase} CPU s/GiB, {name}", column(name, f"{phase} cpu"), most=most))
    for name in ("raw", "orbax-direct"):
        rows.append(row(f"peak memory / allowance, {name}", column(name, "allowed"), most=1))
    for name in ENGINES:
        rows.append(row(f"datasize / peak memory, {name}", column(name, "predicted"), 0.75, 1.25))
    return rows


def _checkpoints(size: int) -> int:
    return 1 if size > _LARGE else 3


def _options(size: int) -> list[str]:
    # Unlimited, stock Orbax would need nearly three times the checkpoint in memory.
    limit = [f"bytes_in_flight={size // 10}"] if size > _LARGE else []
    return [f"size={size}", f"checkpoints={_checkpoints(size)}", "require_cold=true", *limit]


def _engine(engine: str, run: Path, size: int) -> Figures:
    options = [*_options(size), f"engine={engine}", "--json"]
    [result] = json.loads(output_of(*HPCCKPT, "run", *options, "--run-dir", run))["results"]
    expected = json.loads(output_of(*HPCCKPT, "datasize", *options))
    records = (json.loads(path.read_text()) for path in run.glob("invocations/*/metadata.json"))
    peak = max(step["peak_rank_memory"] for record in records for step in record["steps"])
    return {
        **{phase: result[phase]["gib_per_s"] for phase in _PHASES},
        **{f"{phase} cpu": result[phase]["cpu_seconds_per_gib"] for phase in _PHASES},
        "allowed": peak / (1.15 * expected["bytes_per_rank"] + 600 * MIB),
        "predicted": expected["memory_bytes_per_rank"] / peak,
    }


def _plain_orbax(run: Path, size: int) -> Figures:
    output_of(*HPCCKPT, "render", *_options(size), "--run-dir", run)
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", 2, "-hosts", "127.0.0.1"]
    script = [sys.executable, "-m", "mpi4py", "-m", "benchmarks.plain_orbax", run]
    outputs = {phase: output_of(*mpiexec, "-launcher", "fork", *script, phase) for phase in _PHASES}
    return {phase: float(output.split("GiB/s ")[1].split()[0]) for phase, output in outputs.items()}


def _fio(flags: str, run: Path, size: int) -> Figures:
    run.mkdir()
    each = size // int(flags.rpartition("=")[2])
    common = f"--size={each} --direct=1 --end_fsync=1 --group_reporting --output-format=json"
    # Without huge pages, fio is bound by pinning its buffers, and no ceiling.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    rates = {}
    for phase in _PHASES:
        milliseconds = 0
        for number in range(_checkpoints(size)):
            job = f"--name=step{number} --rw={phase} {flags} {common}".split()
            report = json.loads(output_of("fio", *job, cwd=run, env=environment))
            milliseconds += report["jobs"][0][phase]["runtime"]
        rates[phase] = _checkpoints(size) * size / GIB / (milliseconds / 1000)
    return rates
