"""Each run of mlpstorage as a measured value, with what it was asked to do."""

from collections import Counter
from pathlib import Path

from hpcckpt.config.settings import Settings
from hpcckpt.plan.division import PROCESSES, DivisionEntry
from hpcckpt.results.measured.asked import Asked
from hpcckpt.results.measured.mlperf.invocation import Invocation
from hpcckpt.results.measured.mlperf.pieces import with_pieces_joined
from hpcckpt.results.measured.mlperf.runs import Run, find_runs
from hpcckpt.results.measured.run import MeasuredRun, MlperfRun, Variant
from hpcckpt.results.measured.timings import Timings


def measure_all(top: Path, require_cold: bool, assume_hpc: bool) -> list[tuple[MeasuredRun, Asked]]:
    """Several runs are told apart by their `run_id`."""
    runs = find_runs(top)
    names = _names(runs, top) if len(runs) > 1 else [""]
    settings, found = Settings(require_cold=require_cold), []
    for run, name in zip(runs, names, strict=True):
        measured, entry, description = _measure(run, name)
        asked = Asked(
            entry=entry, description=description, settings=settings, assume_hpc=assume_hpc
        )
        found.append((measured, asked))
    return found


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


def _measure(run: Run, name: str) -> tuple[MeasuredRun, DivisionEntry, str]:
    """The last complete write counts, with the first complete read from there on."""
    invocations = with_pieces_joined(run.invocations)
    complete = [each for each in invocations if each.is_complete]
    write = next((each for each in reversed(complete) if each.launch.writes), None)
    later = complete[complete.index(write) :] if write else []
    read = next((each for each in later if each.launch.reads), None)
    first = write or next(iter(invocations), None)  # It gives the run its round and its model.

    entry, variants, foreign = DivisionEntry("", "", (), 0, 0, "", ""), [], []
    launches = [each.launch for each in invocations]
    if write and read and read.checkpoints != write.checkpoints:
        foreign = [f"{read.launch.name} read other files than {write.launch.name} wrote."]
    if write:
        nothing = Timings(bytes_per_checkpoint=write.write.bytes_per_checkpoint)
        restores = read.read if read else nothing
        variants = [Variant(engine="dlio", name="dlio", write=write.write, read=restores)]
        entry = write.entry._replace(
            jobs=tuple(each.entry.jobs[0] for each in (write, read) if each),
            writes=sum(each.writes for each in launches),
            reads=sum(each.reads for each in launches),
            rules=write.round.division_rules,
        )
    is_subset = bool(first and _is_subset(first.entry))
    words = [first.round.name, first.entry.model, first.entry.division] if first else []
    description = " ".join(filter(None, ["MLPerf Storage", *words, "subset" * is_subset]))
    measured = MeasuredRun(
        run_dir=str(run.folder),
        run_id=name,
        mlperf=MlperfRun(
            round=first.round.name if first else "",
            has_gap_limit=not first or first.round.has_gap_limit,
            pause_seconds=_pause(write, read) if write and read else None,
            first_hosts=(write.host, read.host) if write and read else (),
            is_subset=is_subset,
            missing_checkpoints=sum(each.missing_checkpoints for each in invocations),
            counted_hosts=write.counted_hosts if write else 0,
        ),
        launches=launches,
        invocations=launches,
        write=write.launch if write else None,
        read=read.launch if read else None,
        variants=variants,
        hpc=any(each.hpc for each in invocations),
        fsync=bool(write and write.fsync),
        node_memory_bytes=write.node_memory_bytes if write else 0,
        results_on_same_filesystem=any(each.same_filesystem for each in (write, read) if each),
        versions={"mlperf_storage": first.round.name} if first else {},
        damaged=run.damaged,
        foreign=foreign,
    )
    return measured, entry, description


def _is_subset(entry: DivisionEntry) -> bool:
    is_part = entry.model in PROCESSES and entry.jobs[0].processes < PROCESSES[entry.model][0]
    return entry.is_subset and is_part


def _pause(write: Invocation, read: Invocation) -> float | None:
    if write.returned and read.called:
        return max(0.0, (read.called - write.returned).total_seconds())
    return None
