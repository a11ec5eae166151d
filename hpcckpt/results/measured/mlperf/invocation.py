"""One call of mlpstorage, read from its folder into the terms that the checks use."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from hpcckpt.plan.division import DivisionEntry, DivisionRules, JobSize
from hpcckpt.results.measured.mlperf import files
from hpcckpt.results.measured.run import LaunchSummary
from hpcckpt.results.measured.timings import Published, Timings
from hpcckpt.text import GIB

_DIVISIONS = ("closed", "open")


class Round(NamedTuple):
    """What differs between the rounds of MLPerf Storage. A result is judged by its own round."""

    name: str
    division_rules: DivisionRules
    allows_pieces: bool  # A phase's ten checkpoints may be spread over several invocations.
    has_gap_limit: bool


# From its Submission_guidelines.md, section 2.2.
V2 = Round(
    "v2.0",
    DivisionRules(has_large_subsets=True, open_is_like_closed=True, may_nest_paths=True),
    allows_pieces=True,
    has_gap_limit=False,
)
# From its Rules.md. By a slip these allowed large subsets, whose results were then withdrawn.
V3 = Round("v3.0", DivisionRules(may_nest_paths=True), allows_pieces=False, has_gap_limit=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class Invocation:
    round: Round
    launch: LaunchSummary
    entry: DivisionEntry
    write: Timings
    read: Timings
    # When mlpstorage was called and when it returned, to a second. v2.0 has no better times.
    called: datetime | None
    returned: datetime | None
    hpc: bool
    fsync: bool
    same_filesystem: bool
    node_memory_bytes: int
    host: str
    missing_checkpoints: int  # Asked for, and not recorded. `launch` counts the recorded ones.
    counted_hosts: int  # By its summary. `launch` counts those that its arguments name.

    @property
    def is_complete(self) -> bool:
        return self.launch.status == "ok"

    @property
    def checkpoints(self) -> tuple[str, str]:
        """Equal for two invocations that used the same files."""
        return self.entry.model, self.entry.checkpoint_folder


def read_invocation(folder: Path) -> Invocation:
    try:
        return _invocation(folder, files.metadata(folder), files.summary(folder))
    except (ValueError, OverflowError) as error:
        raise files.DamagedFileError(f"{folder} holds a bad time or number ({error})") from error


def _invocation(folder: Path, metadata: files.Metadata, summary: files.Summary) -> Invocation:
    args, metric = metadata.args, summary.metric
    settings = (metadata.parameters or metadata.combined_params or files.Settings()).checkpoint
    overrides = metadata.override_parameters or metadata.params_dict or files.Overrides()
    asked = max(args.num_checkpoints_write or 0, 0), max(args.num_checkpoints_read or 0, 0)
    saves, loads = files.step_seconds(folder)
    counted_hosts = summary.num_hosts or 1
    size = JobSize(args.num_processes or 0, _named_hosts(args) or counted_hosts)

    nbytes = round((files.positive(metric.gib) or 0) * GIB)
    write = _timings(saves, nbytes, metric.write_gib_per_s, metric.write_seconds)
    read = _timings(loads, nbytes, metric.read_gib_per_s, metric.read_seconds)
    is_complete = all(each.gib_per_s for each, n in zip((write, read), asked, strict=True) if n)
    writes, reads = asked
    if is_complete and saves is not None and loads is not None:
        writes, reads = len(saves), len(loads)

    io_start = _time(summary.start_time or summary.start)
    io_end = _time(summary.end_time or summary.end)
    stamp = metadata.run_datetime or ""
    called = _time(stamp) if re.fullmatch(r"\d{8}_\d{6}", stamp) else None
    runtime = files.positive(metadata.runtime)
    return Invocation(
        # No file names its round, but v3.0 renamed the settings and added the launch's times.
        round=V3 if metadata.parameters or metadata.invocation_start_time else V2,
        launch=LaunchSummary(
            name=folder.resolve().name,
            status="ok" if is_complete else "failed",
            error=None if is_complete else "its summary.json is missing or holds no rate",
            log=str(folder),
            start_time=_time(metadata.invocation_start_time) or io_start,
            end_time=_time(metadata.invocation_end_time) or io_end,
            io_start_time=io_start,
            io_end_time=io_end,
            writes=writes,
            reads=reads,
            nodes=size.hosts,
            ranks=size.processes,
        ),
        entry=DivisionEntry(
            division=_division(folder, metadata),
            model=_model(args.model),
            jobs=(size,),
            writes=writes,
            reads=reads,
            results_dir=args.results_dir or "",
            checkpoint_folder=(args.checkpoint_folder or "").rstrip("/"),
            is_subset=bool(args.checkpoint_subset) or "subset" in (settings.mode, overrides.mode),
        ),
        write=write,
        read=read,
        called=called,
        returned=called + timedelta(seconds=runtime) if called and runtime else None,
        hpc=bool(args.hpc),
        fsync=bool(settings.fsync),
        same_filesystem=files.shares_a_filesystem(folder),
        node_memory_bytes=int(sum(summary.host_memory_gib) / counted_hosts * GIB),
        missing_checkpoints=max(asked[0] - writes, 0) + max(asked[1] - reads, 0),
        counted_hosts=counted_hosts,
        host=summary.hostname,
    )


def _division(folder: Path, metadata: files.Metadata) -> str:
    """The division entered. `verification` comes last: it is only what the settings allow."""
    parts = [part.lower() for part in folder.resolve().parts]
    # A submission is filed as DIVISION/SUBMITTER/results/.
    filed = [name for name, below in zip(parts, parts[2:], strict=False) if below == "results"]
    asked = {True: "closed", False: "open", None: metadata.args.mode}[metadata.args.closed]
    claims = (str(claim).lower() for claim in (*reversed(filed), asked, metadata.verification))
    return next((claim for claim in claims if claim in _DIVISIONS), "")


def _model(name: str | None) -> str:
    size = re.search(r"(?<!\d)(405b|70b|8b|1t)", (name or "").lower())
    return f"llama3-{size[0]}" if size else name or "not recorded"


def _time(stamp: str | None) -> datetime | None:
    """mlpstorage writes local times with no zone. Only their differences matter."""
    time = datetime.fromisoformat(stamp) if stamp else None
    return time.replace(tzinfo=UTC) if time and not time.tzinfo else time


def _named_hosts(args: files.Arguments) -> int:
    """How many hosts --hosts names, or 0. The summary miscounts them if ranks go round-robin."""
    typed = ",".join(args.hosts) if isinstance(args.hosts, list) else args.hosts or ""
    names = {each.partition(":")[0] for each in re.findall(r"[^,\s]+", typed)}
    return 0 if names <= {"127.0.0.1", "localhost"} else len(names)


def _timings(
    seconds: list[float] | None,
    nbytes: int,
    mean_of_rates: float | None,
    mean_seconds: float | None,
) -> Timings:
    mean = files.positive(mean_seconds)
    published = Published(files.positive(mean_of_rates), nbytes / GIB / mean if mean else None)
    return Timings(
        bytes_per_checkpoint=nbytes, seconds=seconds or [], is_complete=True, published=published
    )
