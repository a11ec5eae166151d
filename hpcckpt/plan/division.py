"""MLPerf's division rules. They depend on settings alone, so planning applies them too."""

from collections.abc import Iterator
from typing import NamedTuple

CLOSED_CHECKPOINTS = 10
MIN_PROCESSES_PER_HOST = 4
SUBSET_PROCESSES = 8
# For each model: the processes of a closed run, and the number that those of an open run must be a
# multiple of (its tensor parallelism times its pipeline parallelism).
PROCESSES = {
    "llama3-8b": (8, 1),
    "llama3-70b": (64, 8),
    "llama3-405b": (512, 256),
    "llama3-1t": (1024, 512),
}


class JobSize(NamedTuple):
    processes: int
    hosts: int


class DivisionRules(NamedTuple):
    """The rules that differ between MLPerf's rounds. The defaults are for hpcckpt's own runs."""

    has_large_subsets: bool = False  # Eight processes may run their share of any model.
    open_is_like_closed: bool = False  # The open division has the closed one's fixed counts too.
    may_nest_paths: bool = False  # Checkpoints may lie below the results.


class DivisionEntry(NamedTuple):
    """A run as the division rules see it."""

    division: str
    model: str
    jobs: tuple[JobSize, ...]
    writes: int
    reads: int
    results_dir: str
    checkpoint_folder: str
    is_subset: bool = False  # The processes moved only their share of a full run's checkpoint.
    rules: DivisionRules = DivisionRules()

    @property
    def has_fixed_counts(self) -> bool:
        return self.division == "closed" or self.rules.open_is_like_closed


Violation = tuple[str, str]  # The check's name, and what was seen.


def _model(entry: DivisionEntry) -> Iterator[Violation]:
    if entry.model not in PROCESSES:
        names = ", ".join(PROCESSES)
        yield "model", f"the model is {entry.model}; it must be the whole state of one of {names}."


def _processes(entry: DivisionEntry) -> Iterator[Violation]:
    if entry.model not in PROCESSES:
        return
    exact, unit = PROCESSES[entry.model]
    for processes, hosts in sorted(set(entry.jobs)):
        seen = f"{entry.model} has {processes} processes on {hosts} host(s)"
        if entry.division == "open":
            fits, needed = processes > 0 and processes % unit == 0, f"a multiple of {unit}"
        else:
            fits, needed = processes == exact, str(exact)
        if entry.is_subset and entry.rules.has_large_subsets:
            fits = fits or processes == SUBSET_PROCESSES
            needed += f", or {SUBSET_PROCESSES} for a subset"
        elif entry.is_subset:
            needed += ", and since v3.0 no model larger than llama3-8b has a subset"
        if not fits:
            yield "process_count", f"{seen}; the {entry.division} division needs {needed}."
        if entry.has_fixed_counts and processes < MIN_PROCESSES_PER_HOST * hosts:
            yield "processes_per_host", f"{seen}; each needs {MIN_PROCESSES_PER_HOST} or more."


def _counts(entry: DivisionEntry) -> Iterator[Violation]:
    if entry.has_fixed_counts and not entry.writes == entry.reads == CLOSED_CHECKPOINTS:
        yield (
            "checkpoint_count",
            f"{entry.writes} writes and {entry.reads} reads; the {entry.division} division needs "
            f"{CLOSED_CHECKPOINTS} of each.",
        )


def _paths(entry: DivisionEntry) -> Iterator[Violation]:
    results = entry.results_dir.rstrip("/") + "/"
    checkpoints = entry.checkpoint_folder.rstrip("/") + "/"
    clash = (
        checkpoints == results if entry.rules.may_nest_paths else checkpoints.startswith(results)
    )
    if not entry.results_dir or not entry.checkpoint_folder or clash:
        yield (
            "separate_paths",
            f"checkpoints ({entry.checkpoint_folder or 'not set'}) are not apart from results "
            f"({entry.results_dir or 'not set'}); the checkpoint folder needs a place of its own.",
        )


def violations(entry: DivisionEntry) -> list[Violation]:
    rules = (_model, _processes, _counts, _paths) if entry.division else ()
    return [found for rule in rules for found in rule(entry)]


def doubt_about_processes(entry: DivisionEntry) -> str:
    """A warning for exactly 4 processes on a host, on which MLPerf's rules disagree. Else empty."""
    at_the_limit = (job.processes == MIN_PROCESSES_PER_HOST * job.hosts for job in entry.jobs)
    if entry.division != "closed" or not any(at_the_limit):
        return ""
    return (
        f"a host has exactly {MIN_PROCESSES_PER_HOST} processes. MLPerf's table of the closed "
        f"division allows that, but rule 4.6.2 and its checker want more than "
        f"{MIN_PROCESSES_PER_HOST}. Put 8 on each host, if they fit."
    )
