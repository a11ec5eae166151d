"""Two engines against programs that owe nothing to the driver: fio, and a plain Orbax script."""

import json
import os
import shutil
import statistics
import sys
from collections.abc import Callable
from functools import partial

from benchmarks.figures import HPCCKPT, output_of, ratio_row, row
from benchmarks.runs import PHASES, Workload, clear, timed_steps
from hpcckpt.text import GIB

Rates = dict[str, float]  # In GiB/s, by phase.
_CHECKPOINTS = 2
_FIO = {
    "fio libaio 16M x 8": "--ioengine=libaio --bs=16M --iodepth=8 --numjobs=2",
    "fio libaio 1M x 32": "--ioengine=libaio --bs=1M --iodepth=32 --numjobs=2",
    "fio psync 16M x 16": "--ioengine=psync --bs=16M --numjobs=16",
}


def raw_against_fio(workload: Workload, rounds: int) -> list[list[str]]:
    if not shutil.which("fio"):
        sys.exit("This part needs fio. Install it with your system's package manager.")
    contenders = {name: partial(_fio, flags, workload) for name, flags in _FIO.items()}
    seen = _in_turns(contenders | {"raw": partial(_engine, "raw", workload)}, rounds)
    rows = []
    for phase in PHASES:
        best = max(_FIO, key=lambda name: statistics.median(seen[name, phase]))
        rows += [row(f"{phase} GiB/s, {name}", seen[name, phase]) for name in (best, "raw")]
        rows.append(ratio_row(f"{phase}, raw / {best}", seen["raw", phase], seen[best, phase], 1))
    return rows


def orbax_against_a_script(workload: Workload, rounds: int) -> list[list[str]]:
    contenders = {"ours": partial(_engine, "orbax", workload), "plain": partial(_script, workload)}
    seen = _in_turns(contenders, rounds)
    return [
        ratio_row(f"{p}, orbax / plain Orbax", seen["ours", p], seen["plain", p], 0.95, 1.05)
        for p in PHASES
    ]


def _in_turns(
    contenders: dict[str, Callable[[], Rates]], rounds: int
) -> dict[tuple[str, str], list[float]]:
    """The rates of each contender and phase. The order reverses, so that drift favours none."""
    seen: dict[tuple[str, str], list[float]] = {}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            for phase, rate in contenders[name]().items():
                seen.setdefault((name, phase), []).append(rate)
    return seen


def _engine(name: str, workload: Workload) -> Rates:
    steps = timed_steps(workload, "run", f"engine={name}", f"checkpoints={_CHECKPOINTS}")
    return {
        phase: statistics.harmonic_mean([s.gib_per_s for s in steps if s.phase == phase])
        for phase in PHASES
    }


def _script(workload: Workload) -> Rates:
    run = workload.scratch / "run"
    output_of(*HPCCKPT, "render", *workload.words, f"checkpoints={_CHECKPOINTS}", "--run-dir", run)
    mpiexec = os.path.join(os.path.dirname(sys.executable), "mpiexec")
    launcher = [mpiexec, "-n", 2, "-hosts", "127.0.0.1", "-launcher", "fork"]
    script = [sys.executable, "-m", "mpi4py", "-m", "benchmarks.plain_orbax", run]
    outputs = {phase: output_of(*launcher, *script, phase) for phase in PHASES}
    clear(run)
    return {phase: float(output.split("GiB/s ")[1].split()[0]) for phase, output in outputs.items()}


def _fio(flags: str, workload: Workload) -> Rates:
    folder = workload.scratch / "run"
    folder.mkdir()
    each = workload.size // int(flags.rpartition("=")[2])
    common = f"--size={each} --direct=1 --end_fsync=1 --group_reporting --output-format=json"
    # Without huge pages, fio is bound by pinning its buffers, and no ceiling.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    rates = {}
    for phase in PHASES:
        milliseconds = 0
        for number in range(_CHECKPOINTS):
            job = f"--name=step{number} --rw={phase} {flags} {common}".split()
            report = json.loads(output_of("fio", *job, cwd=folder, env=environment))
            milliseconds += report["jobs"][0][phase]["runtime"]
        rates[phase] = _CHECKPOINTS * workload.size / GIB / (milliseconds / 1000)
    clear(folder)
    return rates
