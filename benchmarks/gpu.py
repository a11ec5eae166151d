"""Every engine on one GPU, as tables for docs/performance.md. The ranks run unpatched.

A peak never falls within a job, so each engine has a run of its own.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import click

from benchmarks.figures import HPCCKPT
from benchmarks.runs import PHASES, Workload, clear
from hpcckpt import text
from hpcckpt.engines import ENGINES
from hpcckpt.plan import estimates
from hpcckpt.plan.plan import Plan
from hpcckpt.records.metadata import Metadata
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir

_TRAIN_STEP = "100ms"
_KEPT_IF_LARGE = 2
# In a process of its own, which gives the GPU's memory back.
_FIND_BACKEND = """
import sys, jax
for backend in ("cuda", "rocm"):
    try:
        jax.devices(backend)
        print(backend)
    except RuntimeError as error:
        print(error, file=sys.stderr)
"""
_RATES = ["Engine", "State on", "Write GiB/s", "Read GiB/s", "Cache", "Verified"]
_SECONDS = ["Blocked s", "First save s", "First restore s"]
_TRAINING = ["Engine", "Step s", "Write GiB/s", "Blocked s", "Training lost s", "Verified"]
_MEMORY = ["Engine", "Host peak", "Host estimate", "Device peak", "Device estimate"]


class Run(NamedTuple):
    """Of one engine. It is valid, and so has verified every byte."""

    plan: Plan
    report: dict[str, Any]
    records: list[Metadata]

    @property
    def result(self) -> dict[str, Any]:
        return self.report["results"][0]


class RunFailed(Exception):
    pass


def backend_or_exit() -> str:
    asked = subprocess.run([sys.executable, "-c", _FIND_BACKEND], capture_output=True, text=True)
    if found := asked.stdout.split():
        return found[0]
    said = f"\nJAX said:\n{asked.stderr[-2000:].strip()}" if asked.stderr.strip() else ""
    click.echo(
        "JAX finds no GPU here, so nothing was measured. If there is one, install its plugin: "
        f'{sys.executable} -m pip install "jax[cuda13]" (or cuda12, or rocm7-local). '
        f"--on-cpu tries this part without a GPU.{said}",
        err=True,
    )
    sys.exit(2)


def show(workload: Workload, rounds: int, backend: str, engines: Iterable[str] = ENGINES) -> bool:
    """Returns whether every run was valid. One that fails does not stop the others."""
    plain, trained, failures = [], [], []
    for engine in engines:
        wanted: list[tuple[list[Run], list[str]]] = [(plain, [])]
        if ENGINES[engine].can_use_gpus:
            wanted.append((trained, [f"train_step={_TRAIN_STEP}"]))
        for runs, words in wanted:
            name = " ".join([engine, *words])
            click.echo(f"Running {name}", err=True)
            try:
                runs.append(run_engine(workload, rounds, backend, engine, words))
            except RunFailed as error:
                failures.append(f"FAILED, {name}: {error}")
    blocks = [*tables(plain, trained), *failures]
    click.echo("\n" + "\n\n".join(blocks))
    return not failures


def run_engine(workload: Workload, rounds: int, backend: str, engine: str, more: list[str]) -> Run:
    folder, profile = workload.scratch / "run", workload.scratch / "one-gpu.toml"
    on_gpu = backend != "cpu" and ENGINES[engine].can_use_gpus
    profile.write_text('extends = "local"\n' + f'gpu_backend = "{backend}"\n' * on_gpu)
    words = [*workload.state_words, f"engine={engine}", f"checkpoints={rounds}", *more]
    words += ["ranks_per_node=1", f"platform={'gpu' if on_gpu else 'cpu'}"]
    if workload.is_large:  # Else they would fill the disk.
        words.append(f"keep_last={min(rounds, _KEPT_IF_LARGE)}")
    command = [*HPCCKPT, "run", *words, "--site", str(profile), "--run-dir", str(folder), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    try:
        if not done.stdout.startswith("{"):
            raise RunFailed(done.stderr[-2000:].strip())
        report = json.loads(done.stdout)
        if done.returncode:
            errors = [each["message"] for each in report["findings"] if each["severity"] == "error"]
            raise RunFailed("\n".join([*errors, *report["log_tail"]]) or report["headline"])
        run = RunDir.open(folder)
        return Run(run.plan, report, [each.record for each in RunRecords.of(run).launches])
    finally:
        if folder.exists():
            clear(folder)


def tables(plain: list[Run], trained: list[Run]) -> list[str]:
    """A line on the workload and the machine, and then the tables, in Markdown."""
    found = [_setting(plain)] if plain else []
    for header, row, runs in (
        (_RATES + _SECONDS, _rates_row, plain),
        (_TRAINING, _training_row, trained),
        (_MEMORY, _memory_row, plain),
    ):
        if runs:
            lines = [header, *([f"`{run.result['name']}`", *row(run)] for run in runs)]
            first, *rows = (f"| {' | '.join(cells)} |" for cells in lines)
            found.append("\n".join([first, "|---" * len(header) + "|", *rows]))
    return found


def _setting(runs: list[Run]) -> str:
    plan, record = runs[0].plan, runs[0].records[0]
    devices = {run.records[0].platform for run in runs} - {"cpu"}
    names = ("jax", "orbax-checkpoint", "torch")
    versions = [f"{name} {record.versions[name]}" for name in names if name in record.versions]
    return (
        f"{text.size(plan.bytes_per_checkpoint)} in {len(plan.write.leaves):,} leaves, "
        f"{text.count(plan.settings.checkpoints, 'checkpoint')}, one rank. "
        f"{', '.join(devices) or 'No GPU'}; {record.cpu}; {record.filesystem.type}; "
        f"{', '.join(versions)}."
    )


def _rates_row(run: Run) -> list[str]:
    write, read = run.result["write"], run.result["read"]
    firsts = [each["rehearsal_seconds"] for each in (write, read)]
    return [
        "GPU" if run.plan.settings.platform == "gpu" else "host",
        _rate(write),
        _rate(read),
        read["cache"],
        _verified(run),
        _median(write["blocking_seconds"]),
        *map(text.figure, firsts),
    ]


def _training_row(run: Run) -> list[str]:
    write = run.result["write"]
    lost = f"{_median(write['training_lost_seconds'])} +/- "
    lost += _median(write["training_lost_error_seconds"])
    step = text.figure(write["train_step_seconds"])
    return [step, _rate(write), _median(write["blocking_seconds"]), lost, _verified(run)]


def _memory_row(run: Run) -> list[str]:
    plan = run.plan
    peak = max(step.peak_rank_memory for record in run.records for step in record.steps)
    host = [text.size(peak), text.size(estimates.node_memory(plan))]
    if not plan.specs[0].can_use_gpus:
        return [*host, "-", "-"]
    peaks = [record.peak_device_memory for record in run.records]
    expected = max(estimates.gpu_memory(plan, phase) for phase in PHASES)
    return [*host, text.size(max(peaks)) if all(peaks) else "unknown", text.size(expected)]


def _rate(rates: dict[str, Any]) -> str:
    low, high = (text.figure(rates[f"{end}_gib_per_s"]) for end in ("min", "max"))
    return f"{text.rate(rates['gib_per_s'], rates['is_upper_bound'])} ({low}-{high})"


def _median(values: list[float]) -> str:
    return text.figure(statistics.median(values))


def _verified(run: Run) -> str:
    return "yes" if run.result["read"]["verified"] else "NO"
