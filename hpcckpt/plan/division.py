"""MLPerf's division rules. They depend on settings alone, so planning applies them too."""

from collections.abc import Iterator
from typing import NamedTuple

CLOSED_CHECKPOINTS = 10
MIN_PROCESSES_PER_HOST = 4
# For each model: the processes of a closed run, and tensor times pipeline parallelism.
PROCESSES = {
    "llama3-8b": (8, 1),
    "llama3-70b": (64, 8),
    "llama3-405b": (512, 256),
    "llama3-1t": (1024, 512),
}


class JobSize(NamedTuple):
    processes: int
    hosts: int


class DivisionEntry(NamedTuple):
    """A run as the division rules see it."""

    division: str
    model: str
    jobs: tuple[JobSize, ...]
    writes: int
    reads: int
    results_dir: str
    checkpoint_folder: str


Breach = tuple[str, str]  # The check's name, and what was seen.


def _model(entry: DivisionEntry) -> Iterator[Breach]:
    if entry.model not in PROCESSES:
        names = ", ".join(PROCESSES)
        yield "model", f"the model is {entry.model}; use the whole train state of one of {names}."


def _processes(entry: DivisionEntry) -> Iterator[Breach]:
    if entry.model not in PROCESSES:
        return
    exact, unit = PROCESSES[entry.model]
    for processes, hosts in sorted(set(entry.jobs)):
        seen = f"{entry.model} has {processes} processes on {hosts} host(s)"
        if entry.division == "open" and (processes % unit or not processes):
            yield "process_count", f"{seen}; the open division needs a multiple of {unit}."
        if entry.division == "closed" and processes != exact:
            yield "process_count", f"{seen}; the closed division needs {exact}."
        if entry.division == "closed" and processes < MIN_PROCESSES_PER_HOST * hosts:
            yield "processes_per_host", f"{seen}; put {MIN_PROCESSES_PER_HOST} or more on each."


def _counts(entry: DivisionEntry) -> Iterator[Breach]:
    if entry.division == "closed" and not entry.writes == entry.reads == CLOSED_CHECKPOINTS:
        yield (
            "checkpoint_count",
            f"{entry.writes} writes and {entry.reads} reads; the closed division needs 10 of each.",
        )


def _paths(entry: DivisionEntry) -> Iterator[Breach]:
    results = entry.results_dir.rstrip("/") + "/"
    checkpoints = entry.checkpoint_folder.rstrip("/") + "/"
    if not entry.results_dir or not entry.checkpoint_folder or checkpoints.startswith(results):
        yield (
            "separate_paths",
            f"checkpoints ({entry.checkpoint_folder or 'not set'}) are not apart from results "
            f"({entry.results_dir or 'not set'}); give --checkpoint-folder a place of its own.",
        )


def breaches(entry: DivisionEntry) -> list[Breach]:
    rules = (_model, _processes, _counts, _paths) if entry.division else ()
    return [breach for rule in rules for breach in rule(entry)]
