"""What many leaves cost `orbax-direct`, in a process's first save and restore and in later ones."""

import statistics
from pathlib import Path

from benchmarks.figures import ratio_row, row
from benchmarks.runs import PHASES, Timed, Workload, timed_steps
from hpcckpt.text import MIB

_DIRECT = "orbax-direct"
_LEAST_OF_RAW = {(True, "write"): 0.8, (True, "read"): 0.7}  # With many leaves; else 0.8.
_READS_FILE = "reads"  # patches/sitecustomize.py writes it.


def measure(scratch: Path, size: int, rounds: int) -> list[list[str]]:
    rows, cpu = [], {}
    (scratch / _READS_FILE).unlink(missing_ok=True)
    for many, name in ((False, "48 leaves"), (True, "1,092 leaves")):
        words = ["run", f"engine=raw,{_DIRECT}", f"checkpoints={rounds + 1}"]
        steps = timed_steps(Workload(scratch, size, many), *words, patch="fresh memory")
        for phase in PHASES:
            raw, own = (_of(steps, phase, engine) for engine in ("raw", _DIRECT))
            rates = [[step.gib_per_s for step in each] for each in (own, raw)]
            cpu[many, phase] = [step.cpu_seconds_per_gib for step in own[1:]]
            least = _LEAST_OF_RAW.get((many, phase), 0.8)
            rows += [
                row(f"{name}: {phase} GiB/s, raw", rates[1]),
                ratio_row(f"{name}: first {phase} / raw", *(each[:1] for each in rates)),
                ratio_row(f"{name}: later {phase}s / raw", *(each[1:] for each in rates), least),
                row(f"{name}: {phase} CPU s/GiB", cpu[many, phase]),
            ]
        rows += _read_sizes(scratch / _READS_FILE, name)
    for phase in PHASES:
        name = f"{phase} CPU s/GiB, 1,092 leaves / 48"
        rows.append(ratio_row(name, cpu[True, phase], cpu[False, phase], None, 2))
    return rows


def _of(steps: list[Timed], phase: str, engine: str) -> list[Timed]:
    return [step for step in steps if (step.phase, step.variant) == (phase, engine)]


def _read_sizes(file: Path, name: str) -> list[list[str]]:
    """Of the calls that read arrays. The metadata and the indexes take a few small ones more."""
    calls = [line.split() for line in file.read_text().splitlines()]
    file.unlink()
    own, raw = (
        statistics.mean(int(nbytes) for suffix, nbytes in calls if (suffix == ".bin") == is_raw)
        for is_raw in (False, True)
    )
    return [
        row(f"{name}: MiB in a read", [own / MIB]),
        row(f"{name}: size of a read / raw's", [own / raw], 0.8),
    ]
