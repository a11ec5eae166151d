"""Reads a result folder of mlpstorage v2.0 or v3.0, for the same checks. It writes nothing."""

import json
import math
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hpcckpt import text
from hpcckpt.errors import InputError
from hpcckpt.plan.division import DivisionEntry, JobSize
from hpcckpt.results.checks.facts import Facts
from hpcckpt.results.checks.rules import run_checks
from hpcckpt.results.rates import with_rates
from hpcckpt.results.report import LaunchSummary, Rates, ReadRates, Report, Result

R = TypeVar("R", bound=Rates)
_MALFORMED = (
    OSError,
    ValueError,
    TypeError,
    AttributeError,
    KeyError,
    OverflowError,
    RecursionError,
)
_NOTE = "Rates are the submitter's own: MLPerf's mean of rates, timed on rank 0, and not verified."


class _Invocation(NamedTuple):
    launch: LaunchSummary
    entry: DivisionEntry
    result: Result
    hpc: bool
    fsync: bool
    same_filesystem: bool
    node_memory_bytes: int
    host: str


def validate(folder: Path, require_cold: bool = False) -> Report:
    invocations, damaged = [], []
    for path in _invocation_folders(folder):
        try:
            invocations.append(_read(path))
        except _MALFORMED as error:
            damaged.append(f"{path} cannot be read ({type(error).__name__}: {error}).")
    writes = [each for each in invocations if each.launch.writes and each.launch.status == "ok"]
    write = writes[-1] if writes else None
    later = invocations[invocations.index(write) :] if write else []
    read = next((each for each in later if each.launch.reads and each.launch.status == "ok"), None)
    pair = [each for each in (write, read) if each]

    results, foreign = [], []
    entry = DivisionEntry("", "", (), 0, 0, "", "")
    if write:
        results = [write.result]
        write.result.read = read.result.read if read else ReadRates(verified=None)
        entry = write.entry._replace(
            jobs=tuple(each.entry.jobs[0] for each in pair),
            writes=sum(each.launch.writes for each in invocations),
            reads=sum(each.launch.reads for each in invocations),
        )
    if write and read:
        same = "the writer's" if read.host == write.host else f"not the writer's ({write.host})"
        read.result.read.evidence = (
            f"MLPerf records no cache evidence, and the reader's first host, {read.host}, is {same}"
        )
        if (read.entry.model, read.entry.checkpoint_folder) != (
            entry.model,
            entry.checkpoint_folder,
        ):
            foreign = [
                f"{read.launch.name} read another model or folder than {write.launch.name} wrote."
            ]
    facts = Facts(
        launches=[each.launch for each in invocations],
        write=write.launch if write else None,
        read=read.launch if read else None,
        results=results,
        entry=entry,
        hpc=any(each.hpc for each in invocations),
        fsync=bool(write and write.fsync),
        require_cold=require_cold,
        same_filesystem=any(each.same_filesystem for each in pair),
        node_memory_bytes=write.node_memory_bytes if write else 0,
        damaged=damaged,
        foreign=foreign,
    )
    workload = f"MLPerf Storage {entry.model} {entry.division}".strip()
    return facts.report(
        run_checks(facts), True, run_dir=str(folder), workload=workload, notes=[_NOTE]
    )


def _invocation_folders(folder: Path) -> list[Path]:
    if (folder / "plan.json").exists():
        raise InputError(f"{folder} is a run of hpcckpt. Use hpcckpt collect.")
    files = [*folder.rglob("*metadata*.json"), *folder.rglob("summary.json")]
    found = sorted({path.parent for path in files})
    found = [path for path in found if "training" not in path.relative_to(folder).parts]
    if not found:
        raise InputError(f"{folder} holds no MLPerf results. Give a folder such as .../llama3-8b.")
    if len(workloads := sorted({str(path.parent) for path in found})) > 1:
        raise InputError(f"{folder} holds several workloads. Give one: {text.some(workloads)}.")
    return found


def _load(path: Path) -> dict[str, Any]:
    # The standard library's parser, since v2.0 writes a bare NaN.
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _time(*candidates: Any) -> datetime | None:
    """mlpstorage writes local times with no zone. Only their differences matter."""
    found = next(filter(None, candidates), None)
    time = datetime.fromisoformat(found) if found else None
    return time.replace(tzinfo=UTC) if time and not time.tzinfo else time


def _read(path: Path) -> _Invocation:
    metadata = _load(min(path.glob("*metadata*.json"), default=path / "metadata.json"))
    summary = _load(path / "summary.json")
    args, metric = metadata["args"], summary.get("metric", {})
    config = metadata.get("parameters") or metadata.get("combined_params") or {}
    writes, reads = (int(args.get(f"num_checkpoints_{phase}") or 0) for phase in ("write", "read"))
    hosts, processes = int(summary.get("num_hosts") or 1), int(args.get("num_processes") or 0)
    io_start = _time(summary.get("start_time"), summary.get("start"))
    io_end = _time(summary.get("end_time"), summary.get("end"))

    nbytes = round((_positive(metric.get("checkpoint_size_GB")) or 0) * text.GIB)
    stats = _load(path / "0_per_epoch_stats.json").get("1", {})
    write = _rates(Rates(), "save", nbytes, metric, stats)
    read = _rates(ReadRates(verified=None), "load", nbytes, metric, stats)
    complete = (not writes or write.gib_per_s) and (not reads or read.gib_per_s)

    size = re.search(r"405b|70b|8b|1t", str(args.get("model")).lower())
    division = str(metadata.get("verification")).lower()
    return _Invocation(
        launch=LaunchSummary(
            name=path.name,
            status="ok" if complete else "failed",
            error=None if complete else "its summary.json is missing or holds no rate",
            log=str(path),
            start_time=_time(metadata.get("invocation_start_time")) or io_start,
            end_time=_time(metadata.get("invocation_end_time")) or io_end,
            io_start_time=io_start,
            io_end_time=io_end,
            writes=writes,
            reads=reads,
            nodes=hosts,
            ranks=processes,
        ),
        entry=DivisionEntry(
            division if division in ("closed", "open") else "",
            f"llama3-{size[0]}" if size else str(args.get("model")),
            (JobSize(processes, hosts),),
            writes,
            reads,
            str(args.get("results_dir") or ""),
            str(args.get("checkpoint_folder") or "").rstrip("/"),
        ),
        result=Result(
            engine="dlio", name="dlio", bytes_per_checkpoint=nbytes, write=write, read=read
        ),
        hpc=bool(args.get("hpc")),
        fsync=bool(config.get("checkpoint", {}).get("fsync")),
        same_filesystem=bool(_load(path / "fs_separation.json").get("same_filesystem")),
        node_memory_bytes=int(sum(summary.get("host_memory_GB", [])) / hosts * text.GIB),
        host=str(summary.get("hostname", "unknown")),
    )


def _rates(rates: R, verb: str, nbytes: int, metric: dict[str, Any], stats: dict[str, Any]) -> R:
    durations = (step.get("duration") for name, step in stats.items() if name.startswith(verb))
    rates.seconds = [seconds for each in durations if (seconds := _positive(each))]
    if rates.seconds:
        with_rates(rates, nbytes, rates.seconds)
    elif mean := _positive(metric.get(f"{verb}_checkpoint_duration_mean_seconds")):
        rates.bytes_over_time_gib_per_s = nbytes / text.GIB / mean
    published = _positive(metric.get(f"{verb}_checkpoint_io_mean_GB_per_second"))
    rates.gib_per_s = rates.mean_of_rates_gib_per_s = published
    return rates


def _positive(value: Any) -> float | None:
    number = float(value or 0)
    return number if math.isfinite(number) and number > 0 else None
