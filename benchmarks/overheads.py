"""What is outside the clock: making and verifying the state, commands, planning, collecting."""

import compileall
import statistics
import sys
import threading
import time
import timeit
from pathlib import Path

import hpcckpt
from benchmarks.figures import HPCCKPT, output_of, ratio_row, row
from hpcckpt.plan.build import draft_plan
from hpcckpt.plan.request import gather
from hpcckpt.ranks.sampler import Sampler
from hpcckpt.records.metadata import Progress
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.samples import TargetUse, Wait
from hpcckpt.records.study import Study
from hpcckpt.text import GIB
from hpcckpt.workload import state
from tests.synthetic import add_records, make_run

_AURORA = "model=llama3-1t nodes=10624 ranks_per_node=12"
_SAMPLED_SECONDS = 3
# Run in a small process of its own, since a child's peak memory starts at its parent's.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


def measure(scratch: Path, rounds: int) -> list[list[str]]:
    made, verified = zip(*(_state_rates() for _ in range(rounds)), strict=True)
    rows = [row("making, GiB/CPU s", made, 1), row("verifying, GiB/CPU s", verified, 1)]

    # As pip does at an install. Under PYTHONDONTWRITEBYTECODE, every start would compile afresh.
    compileall.compile_dir(Path(hpcckpt.__file__).parent, quiet=1)
    output_of(*HPCCKPT, "render", "--run-dir", scratch / "rendered")
    imports = [_cost(sys.executable, "-c", "import jax, orbax.checkpoint") for _ in range(rounds)]
    for words in (["--help"], ["render"], ["status", "rendered"]):
        shares = (_cost(*HPCCKPT, *words, cwd=scratch)[0] / seconds for seconds, _ in imports)
        rows.append(row(f"{words[0]} / importing JAX and Orbax", shares, most=0.15))

    render = [*HPCCKPT, "render", "site=alcf-aurora", "account=X", *_AURORA.split()]
    planning = (_cost(*render, cwd=scratch)[0] for _ in range(rounds))
    rows.append(row("planning 1t on 10,624 nodes, s", planning, most=2))
    huge = make_run(
        scratch / "huge", _AURORA, seconds=lambda *_: 60, fields=_followed, of_node=_on_slow_storage
    )
    seconds, memory = zip(*(_cost(*HPCCKPT, "collect", huge) for _ in range(rounds)), strict=True)
    rows += [row("collecting it, s", seconds, most=10), row("in GiB", memory, most=1)]
    page = (huge / "report.html").stat().st_size / 10**6
    rows.append(row("its page, MB", [page], most=2))
    costs = [[_sampler_cost(scratch, threads) for _ in range(rounds)] for threads in (0, 100)]
    rows.append(row("the timeline's sampler, % of one core", costs[0], most=1))
    rows.append(row("the same, while 100 threads move nothing", costs[1]))
    return rows + _long_run(scratch, rounds) + _many_runs(scratch, rounds)


def _long_run(scratch: Path, rounds: int) -> list[list[str]]:
    runs = [
        RunDir.open(make_run(scratch / f"steps-{count}", "time_budget=1h", written=count))
        for count in (10, 10_000)
    ]
    costs = [_cost(*HPCCKPT, "collect", runs[1].path) for _ in range(rounds)]
    early, late = zip(*(map(_recording_seconds, runs) for _ in range(rounds)), strict=True)
    seconds, memory = zip(*costs, strict=True)
    return [
        ratio_row("recording the 10,000th step / the 10th", list(late), list(early), None, 1.25),
        row("collecting 10,000 steps, s", seconds, most=10),
        row("in GiB", memory, most=1),
    ]


def _recording_seconds(run: RunDir) -> float:
    """Of one more step in the run's write: the median of a few, since each waits for the disk."""
    launch = run.launches()[0]
    record = launch.load()
    step = record.steps[-1]
    samples = launch.load_samples(record, step)
    times = timeit.repeat(lambda: launch.add_step(record, step, samples), number=1, repeat=21)
    return statistics.median(times)


def _followed(*_: object) -> dict[str, object]:
    return {"progress": Progress("engine", tuple(n / 100 for n in range(1, 100)))}


def _on_slow_storage(_: str, node: int, number: int) -> dict[str, object]:
    """As many waits and targets as a node records at this scale. One checkpoint stalls."""
    targets = [TargetUse((node + number + 40 * n) % 160, 2**30, 1.9, 9.0 + n) for n in range(4)]
    return {"waits": [Wait(0, 40 if number == 3 else 9, 0), Wait(45, 8, 0.5)], "targets": targets}


def _sampler_cost(scratch: Path, threads: int) -> float:
    """While bytes move it reads two files a tick. While none do, it looks at every thread too."""
    done = threading.Event()
    for _ in range(threads):
        threading.Thread(target=done.wait).start()
    sampler, start = Sampler([scratch], is_node_leader=True), time.process_time()
    sampler.start()
    time.sleep(_SAMPLED_SECONDS)
    sampler.stop()
    used = time.process_time() - start
    done.set()
    return 100 * used / _SAMPLED_SECONDS


def _many_runs(scratch: Path, rounds: int) -> list[list[str]]:
    def fields(*_: object) -> dict[str, object]:
        return {"stages": {"transfer": 2.0}, "cores": 64, "busy_share": 0.1}

    nodes = ",".join(map(str, range(1, 21)))
    words = f"--site slurm --engine orbax,raw --size-per-node 8GiB --vary nodes={nodes}".split()
    output_of(*HPCCKPT, "study", *words, "--render-only", "--run-dir", scratch / "study")
    for _, run in Study.open(scratch / "study").runs:
        add_records(run, fields=fields)
    for night in range(1000):
        make_run(scratch / f"nights/{night}", "checkpoints=5", fields=fields)
    study = [_cost(*HPCCKPT, "collect", scratch / "study")[0] for _ in range(rounds)]
    gate = [*HPCCKPT, "history", scratch / "nights", "--threshold", "10%"]
    history = [_cost(*gate)[0] for _ in range(rounds)]
    return [
        row("collecting a study of 20 runs, s", study, most=5),
        row("history of 1,000 runs, s", history, most=10),
    ]


def _state_rates() -> tuple[float, float]:
    layout = draft_plan(gather({"size": "1GiB"})).write
    start = time.process_time()
    shards = state.make(layout, 0, seed=1)
    middle = time.process_time()
    if state.wrong_leaves(shards.items(), layout, layout, 0, seed=1):
        sys.exit("The state does not verify.")
    gib = layout.rank_bytes / GIB
    return gib / (middle - start), gib / (time.process_time() - middle)


def _cost(*argv: object, cwd: Path | None = None) -> tuple[float, float]:
    """A command's seconds, and its peak memory in GiB."""
    seconds, kib = output_of(sys.executable, "-c", _MEASURE, *argv, cwd=cwd).split()
    return float(seconds), int(kib) / 2**20
