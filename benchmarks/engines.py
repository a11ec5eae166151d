"""The engines against each other. They take turns in the same jobs, and a round is a checkpoint."""

import statistics

from benchmarks.figures import ratio_row, row
from benchmarks.runs import PHASES, Timed, Workload, timed_steps

_DIRECT, _UNCHECKED = "orbax-direct", "orbax-direct checksums=false"
_UNCOMPRESSED = "orbax compression=false"
# The contender, what it is held against, and the least that their ratio should be.
_RATIOS = [
    (_DIRECT, "raw", None),  # leaves.py has its targets.
    (_UNCHECKED, "raw", 0.9),
    (_DIRECT, _UNCOMPRESSED, 2.5),
    ("raw", _UNCOMPRESSED, None),
    (_DIRECT, "orbax", None),
]
_MOST_CPU_SECONDS_PER_GIB = 0.5


def against_orbax(workload: Workload, rounds: int) -> list[list[str]]:
    switches = ["checksums=true,false", "compression=true,false"]
    steps = _contest(workload, rounds, ["raw", _DIRECT, "orbax"], switches)
    rows = _rate_rows(steps)
    for name, base, least in _RATIOS:
        rows += [_ratio(steps, phase, name, base, least) for phase in PHASES]
    for name, most in (("raw", None), (_UNCHECKED, None), (_DIRECT, _MOST_CPU_SECONDS_PER_GIB)):
        for phase in PHASES:
            used = [step.cpu_seconds_per_gib for step in _own(steps, phase, name)]
            rows.append(row(f"{phase} CPU s/GiB, {name}", used, most=most))
    return rows


def against_torch(workload: Workload, rounds: int) -> list[list[str]]:
    """At PyTorch's best setting. A large state would not fit in memory with its background copy."""
    saves = "async_save=false" if workload.is_large else "async_save=true,false"
    steps = _contest(workload, rounds, [_DIRECT, "torch-dcp"], [saves, "writer_threads=1,4"])
    rows = _rate_rows(steps)
    for phase in PHASES:
        of_torch = {step.variant for step in steps if step.variant.startswith("torch-dcp")}
        best = max(of_torch, key=lambda name: statistics.median(_rates(steps, phase, name)))
        rows.append(_ratio(steps, phase, _DIRECT, best, 1.0))
    return rows


def shared_against_own_files(workload: Workload, rounds: int) -> list[list[str]]:
    steps = _contest(workload, rounds, ["raw"], ["shared_file=false,true"])
    shared = "raw shared_file=true"
    return _rate_rows(steps) + [_ratio(steps, phase, shared, "raw", 0.9) for phase in PHASES]


def _contest(workload: Workload, rounds: int, engines: list[str], axes: list[str]) -> list[Timed]:
    """Large checkpoints would fill the disk, so they get a run for each round."""
    runs, checkpoints = (rounds, 1) if workload.is_large else (1, rounds)
    steps = []
    for number in range(runs):
        order = ",".join(engines[:: -1 if number % 2 else 1])  # Drift then favours none.
        words = [f"engine={order}", f"checkpoints={checkpoints}", "train_step=0"]
        words += [f"--sweep={axis}" for axis in axes]
        steps += timed_steps(workload, "tune", *words, patch="fresh memory")
    return steps


def _own(steps: list[Timed], phase: str, name: str) -> list[Timed]:
    return [step for step in steps if (step.phase, step.variant) == (phase, name)]


def _rates(steps: list[Timed], phase: str, name: str) -> list[float]:
    return [step.gib_per_s for step in _own(steps, phase, name)]


def _rate_rows(steps: list[Timed]) -> list[list[str]]:
    names = sorted({step.variant for step in steps})
    return [row(f"{p} GiB/s, {name}", _rates(steps, p, name)) for name in names for p in PHASES]


def _ratio(steps: list[Timed], phase: str, name: str, base: str, least: float | None) -> list[str]:
    own, others = _rates(steps, phase, name), _rates(steps, phase, base)
    return ratio_row(f"{phase}, {name} / {base}", own, others, least)
