"""Puts each run of mlpstorage through the checks, and sums up the verdicts on several."""

from collections import Counter
from pathlib import Path

import msgspec

from hpcckpt.plan.division import PROCESSES, DivisionEntry
from hpcckpt.plan.plan import MAX_GAP
from hpcckpt.results.checks.facts import Facts
from hpcckpt.results.checks.rules import run_checks
from hpcckpt.results.mlperf.invocation import Invocation
from hpcckpt.results.mlperf.pieces import with_pieces_joined
from hpcckpt.results.mlperf.runs import Run, find_runs
from hpcckpt.results.report import ReadRates, Report, Result, SeveralRuns

_WHOSE_RATES = (
    "Rates are the submitter's own: MLPerf's mean of rates, timed on rank 0, and not verified."
)
_SUBSET = "A subset run moves only its own processes' share of the model's checkpoint."


def validate(folder: Path, require_cold: bool = False, assume_hpc: bool = False) -> Report:
    runs = find_runs(folder)
    reports = [_judge(run, require_cold, assume_hpc) for run in runs]
    if len(reports) == 1:
        return msgspec.structs.replace(reports[0], run_dir=str(folder))
    for report, name in zip(reports, _names(runs, folder), strict=True):
        report.run_id = name
    return SeveralRuns.of(reports, str(folder), f"{len(reports)} runs of MLPerf Storage")


def reports_below(folder: Path) -> list[Report]:
    """To set beside runs of hpcckpt. A long gap alone does not keep a result out of that."""
    return [_judge(run, require_cold=False, assume_hpc=True) for run in find_runs(folder)]


def _names(runs: list[Run], top: Path) -> list[str]:
    """A run goes by its folder, and by its first invocation too where it shares that folder."""
    runs_in = Counter(run.folder for run in runs)
    names = []
    for run in runs:
        path = run.folder.relative_to(top)
        if runs_in[run.folder] > 1:
            path /= Path(run.invocations[0].launch.log).name if run.invocations else "(damaged)"
        names.append(str(path))
    return names


def _judge(run: Run, require_cold: bool, assume_hpc: bool) -> Report:
    invocations = with_pieces_joined(run.invocations)
    write, read = _write_and_its_read(invocations)
    pair = [each for each in (write, read) if each]
    facts = Facts(
        launches=[each.launch for each in invocations],
        write=write.launch if write else None,
        read=read.launch if read else None,
        results=[_result(write, read)] if write else [],
        entry=_entry(pair, invocations),
        is_from_mlpstorage=True,
        hpc=any(each.hpc for each in invocations),
        assume_hpc=assume_hpc,
        fsync=bool(write and write.fsync),
        require_cold=require_cold,
        same_filesystem=any(each.same_filesystem for each in pair),
        node_memory_bytes=write.node_memory_bytes if write else 0,
        damaged=run.damaged,
    )
    if write and read and read.checkpoints != write.checkpoints:
        facts.foreign = [
            f"{read.launch.name} read another model or folder than {write.launch.name} wrote."
        ]
    notes = [_WHOSE_RATES]
    if write and read and not write.round.has_gap_limit and (facts.gap_seconds or 0) > MAX_GAP:
        facts.gap_excuse = _start_up_excuse(write, read)
        notes.append(
            f"MLPerf's own rules for {write.round.name} set no limit on the gap; the later "
            "rounds' limit is applied here."
        )

    workload, versions = ["MLPerf Storage"], {}
    if named := write or next(iter(invocations), None):
        versions["mlperf_storage"] = named.round.name
        workload += [named.round.name, named.entry.model, named.entry.division]
        if named.entry.is_subset and _is_part_of_model(named.entry):
            workload.append("subset")
            notes.append(_SUBSET)
    return facts.report(
        run_checks(facts),
        finished=True,
        run_dir=str(run.folder),
        workload=" ".join(filter(None, workload)),
        versions=versions,
        notes=notes,
    )


def _write_and_its_read(
    invocations: list[Invocation],
) -> tuple[Invocation | None, Invocation | None]:
    """The last complete write, and the first complete read from there on."""
    complete = [each for each in invocations if each.is_complete]
    write = next((each for each in reversed(complete) if each.launch.writes), None)
    later = complete[complete.index(write) :] if write else []
    return write, next((each for each in later if each.launch.reads), None)


def _result(write: Invocation, read: Invocation | None) -> Result:
    rates = read.read if read else ReadRates(verified=None)
    if read:
        same = "the writer's" if read.host == write.host else f"not the writer's ({write.host})"
        rates.evidence = (
            f"MLPerf records no cache evidence, and the reader's first host, {read.host}, is {same}"
        )
    return Result(
        engine="dlio",
        name="dlio",
        bytes_per_checkpoint=write.bytes_per_checkpoint,
        write=write.write,
        read=rates,
    )


def _entry(pair: list[Invocation], invocations: list[Invocation]) -> DivisionEntry:
    if not pair:
        return DivisionEntry("", "", (), 0, 0, "", "")
    write = pair[0]
    return write.entry._replace(
        jobs=tuple(each.entry.jobs[0] for each in pair),
        writes=sum(each.launch.writes for each in invocations),
        reads=sum(each.launch.reads for each in invocations),
        rules=write.round.division_rules,
    )


def _is_part_of_model(entry: DivisionEntry) -> bool:
    return entry.model in PROCESSES and entry.jobs[0].processes < PROCESSES[entry.model][0]


def _start_up_excuse(write: Invocation, read: Invocation) -> str:
    """A gap between the phases' I/O includes start-up, which no round holds against a run."""
    if not (write.returned and read.called):
        return ""
    pause = (read.called - write.returned).total_seconds()
    if pause > MAX_GAP:
        return ""
    return f"That includes start-up: the read was called {max(pause, 0):.0f} s after the write"
