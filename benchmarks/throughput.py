"""The engines, fio and a plain Orbax script: two ranks, the same size, fsynced and cold."""

import json
import math
import os
import shutil
import statistics
import sys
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
_FRESH, _UNCHECKED, _UNCOMPRESSED = (
    "raw into fresh memory",
    "orbax-direct unchecked",
    "orbax uncompressed",
)
_LIMITED = "orbax-direct as on GPUs, limited"
_LIMIT = 128 * MIB
_PATCHES = {_FRESH: "fresh memory", _LIMITED: "as on GPUs"}
_DCP = {
    f"torch-dcp, {threads} thread(s){words}": [
        "engine=torch-dcp",
        f"writer_threads={threads}",
        *more,
    ]
    for threads, words, more in (
        (1, "", []),
        *((n, ", sync", ["async_save=false"]) for n in (1, 4)),
    )
}
_VARIANTS = (
    {name: [f"engine={name}"] for name in ENGINES if name != "torch-dcp"}
    | _DCP
    | {
        _FRESH: ["engine=raw"],
        _UNCHECKED: ["engine=orbax-direct", "checksums=false"],
        _LIMITED: ["engine=orbax-direct", f"bytes_in_flight={_LIMIT}"],
        _UNCOMPRESSED: ["engine=orbax", "compression=false"],
    }
)
# The phase, the contender, what it is held against, and the bounds of their ratio.
_RATIOS = [
    ("write", _UNCHECKED, "raw", 0.9),
    ("write", "orbax-direct", "raw", 0.8),
    ("read", _UNCHECKED, _FRESH, 0.9),
    ("read", "orbax-direct", _FRESH, 0.8),
    *((phase, "orbax-direct", _UNCOMPRESSED, 2.5) for phase in _PHASES),
    *((phase, "raw", _UNCOMPRESSED) for phase in _PHASES),
    *((phase, "orbax-direct", "orbax") for phase in _PHASES),
    *((phase, "orbax", "plain Orbax", 0.95, 1.05) for phase in _PHASES),
]
CONTENDERS = [*_FIO, *_VARIANTS, "plain Orbax"]


def measure(
    scratch: Path, size: int, many_leaves: bool, rounds: int, contenders: list[str]
) -> list[list[str]]:
    if _FIO.keys() & contenders and not shutil.which("fio"):
        sys.exit("The benchmark needs fio. Install it with your system's package manager.")
    options = _options(size)
    if many_leaves:
        options += ["stacked=false", f"model={_deep_model(scratch, size)}"]
    seen: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in contenders[:: -1 if number % 2 else 1]:  # Drift then favours none.
            if name in _FIO:
                figures = _fio(_FIO[name], scratch / "run", size)
            elif name in _VARIANTS:
                figures = _engine(name, scratch / "run", options)
            else:
                figures = _plain_orbax(scratch / "run", options)
            seen[name].append(figures)
            shutil.rmtree(scratch / "run")
            os.sync()
            rates = ", ".join(f"{phase} {figures[phase]:.2f}" for phase in _PHASES)
            print(f"round {number + 1}, {name}: {rates} GiB/s", file=sys.stderr)
    return _rows(seen)


def _rows(seen: dict[str, list[Figures]]) -> list[list[str]]:
    def column(name: str, figure: str) -> list[float]:
        return [figures[figure] for figures in seen[name]]

    rows, ratios = [], list(_RATIOS)
    variants = [name for name in _VARIANTS if name in seen]
    for phase in _PHASES:
        fios = sorted(_FIO.keys() & seen, key=lambda name: statistics.median(column(name, phase)))
        ratios += [(phase, "raw", best, 1.0) for best in fios[-1:]]
        dcps = sorted(_DCP.keys() & seen, key=lambda name: statistics.median(column(name, phase)))
        ratios += [(phase, "orbax-direct", best, 1.0) for best in dcps[-1:]]
        rows += [
            row(f"{phase} GiB/s, {name}", column(name, phase)) for name in fios[-1:] + variants
        ]
    for phase, name, base, *bounds in ratios:
        if name in seen and base in seen:
            pairs = zip(column(name, phase), column(base, phase), strict=True)
            rows.append(row(f"{phase}, {name} / {base}", (a / b for a, b in pairs), *bounds))
    for name in variants:
        most = 0.5 if name == "orbax-direct" else None
        rows += [
            row(f"{p} CPU s/GiB, {name}", column(name, f"{p} cpu"), most=most) for p in _PHASES
        ]
        if name in ("raw", "orbax-direct"):
            rows.append(row(f"peak memory / allowance, {name}", column(name, "allowed"), most=1))
        if name == _LIMITED:
            most = _LIMIT // MIB + 600
            rows.append(row(f"MiB beyond the state, {name}", column(name, "beyond"), most=most))
            continue
        rows.append(row(f"datasize / peak memory, {name}", column(name, "predicted"), 0.75, 1.25))
    return rows


def _deep_model(scratch: Path, size: int) -> Path:
    """A Llama of about this size with 30 layers, which unstacked is over 1,000 leaves."""
    layers, bytes_per_parameter = 30, 14
    hidden = round(math.sqrt(size / bytes_per_parameter / (13 * layers + 8)) / 16) * 16
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_attention_heads": 1,
        "num_hidden_layers": layers,
        "vocab_size": 4 * hidden,
    }
    (scratch / "config.json").write_text(json.dumps(config))
    return scratch / "config.json"


def _checkpoints(size: int) -> int:
    return 1 if size > _LARGE else 3


def _options(size: int) -> list[str]:
    # Unlimited, stock Orbax would need nearly three times the checkpoint in memory.
    limit = [f"bytes_in_flight={size // 10}"] if size > _LARGE else []
    return [f"size={size}", f"checkpoints={_checkpoints(size)}", "require_cold=true", *limit]


def _engine(name: str, run: Path, options: list[str]) -> Figures:
    options = [*options, *_VARIANTS[name], "--json"]  # The last value of a setting wins.
    patch = {}
    if name in _PATCHES:
        folder = str(Path(__file__).with_name("patches"))
        patch = {"PYTHONPATH": folder, "BENCHMARK_PATCH": _PATCHES[name]}
    report = output_of(*HPCCKPT, "run", *options, "--run-dir", run, env=os.environ | patch)
    [result] = json.loads(report)["results"]
    expected = json.loads(output_of(*HPCCKPT, "datasize", *options))
    records = (json.loads(path.read_text()) for path in run.glob("invocations/*/metadata.json"))
    peak = max(step["peak_rank_memory"] for record in records for step in record["steps"])
    return {
        **{phase: result[phase]["gib_per_s"] for phase in _PHASES},
        **{f"{phase} cpu": result[phase]["cpu_seconds_per_gib"] for phase in _PHASES},
        "allowed": peak / (1.15 * expected["bytes_per_rank"] + 600 * MIB),
        "beyond": (peak - expected["bytes_per_rank"]) / MIB,
        "predicted": expected["memory_bytes_per_rank"] / peak,
    }


def _plain_orbax(run: Path, options: list[str]) -> Figures:
    output_of(*HPCCKPT, "render", *options, "--run-dir", run)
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
