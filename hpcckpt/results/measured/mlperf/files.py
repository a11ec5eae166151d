"""The JSON files that mlpstorage leaves for one invocation, as far as the checks read them."""

import json
import math
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import field

METADATA = "*metadata*.json"  # Usually checkpointing_TIMESTAMP_metadata.json.
SUMMARY = "summary.json"
T = TypeVar("T")


class DamagedFileError(Exception):
    """A file is missing, or is not what mlpstorage writes."""


class Arguments(msgspec.Struct):
    """The command line. Only these counts are right: v2.0's merged settings say 10 and 10."""

    model: str | None = None
    num_processes: int | None = None
    hosts: list[str] | str | None = None  # Each is HOST or HOST:SLOTS.
    num_checkpoints_write: int | None = None
    num_checkpoints_read: int | None = None
    results_dir: str | None = None
    checkpoint_folder: str | None = None
    closed: bool | None = None  # The division asked for, in v2.0.
    mode: str | None = None  # The same, in v3.0.
    checkpoint_subset: bool | None = None
    hpc: bool | None = None


class CheckpointSettings(msgspec.Struct):
    fsync: bool | None = None
    mode: str | None = None


class Settings(msgspec.Struct):
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)


class Overrides(msgspec.Struct):
    mode: str | None = field(default=None, name="checkpoint.mode")


class Metadata(msgspec.Struct):
    args: Arguments
    verification: str | None = None
    run_datetime: str | None = None
    runtime: float | None = None
    # Of v2.0.
    combined_params: Settings | None = None
    params_dict: Overrides | None = None
    # Of v3.0.
    parameters: Settings | None = None
    override_parameters: Overrides | None = None
    invocation_start_time: str | None = None
    invocation_end_time: str | None = None


class _Purpose(msgspec.Struct):
    """What every benchmark's metadata says of why mlpstorage was called."""

    class _Arguments(msgspec.Struct):
        command: str | None = None
        what_if: bool | None = None
        dry_run: bool | None = None

    benchmark_type: str | None = None
    args: _Arguments = field(default_factory=_Arguments)


class Metric(msgspec.Struct):
    """mlpstorage's GB are GiB."""

    gib: float | None = field(default=None, name="checkpoint_size_GB")
    write_gib_per_s: float | None = field(
        default=None, name="save_checkpoint_io_mean_GB_per_second"
    )
    read_gib_per_s: float | None = field(default=None, name="load_checkpoint_io_mean_GB_per_second")
    write_seconds: float | None = field(default=None, name="save_checkpoint_duration_mean_seconds")
    read_seconds: float | None = field(default=None, name="load_checkpoint_duration_mean_seconds")


class Summary(msgspec.Struct):
    start: str | None = None
    end: str | None = None
    start_time: str | None = None
    end_time: str | None = None
    num_hosts: int | None = None
    hostname: str = "unknown"
    host_memory_gib: list[float] = field(default_factory=list, name="host_memory_GB")
    metric: Metric = field(default_factory=Metric)


class _Step(msgspec.Struct):
    duration: float | None = None


class _Separation(msgspec.Struct):
    same_filesystem: bool | None = None


def metadata(folder: Path) -> Metadata:
    if not (path := min(folder.glob(METADATA), default=None)):
        raise DamagedFileError(f"{folder} has no metadata file, so its settings are unknown")
    return _load(path, Metadata)


def summary(folder: Path) -> Summary:
    """An invocation that failed leaves none."""
    return _load(folder / SUMMARY, Summary)


def step_seconds(folder: Path) -> tuple[list[float], list[float]] | tuple[None, None]:
    """Rank 0's time for each save and each load, unless the submitter left that file out."""
    # A text among the steps is the epoch's own time.
    epochs = _load(folder / "0_per_epoch_stats.json", dict[str, dict[str, _Step | str]])
    steps = {name: each for name, each in epochs.get("1", {}).items() if isinstance(each, _Step)}

    def times(verb: str) -> list[float]:
        recorded = (
            positive(each.duration) for name, each in steps.items() if name.startswith(verb)
        )
        return list(filter(None, recorded))

    return (times("save"), times("load")) if epochs else (None, None)


def positive(number: float | None) -> float | None:
    return number if number and math.isfinite(number) and number > 0 else None


def shares_a_filesystem(folder: Path) -> bool:
    return bool(_load(folder / "fs_separation.json", _Separation).same_filesystem)


def is_other_work(folder: Path) -> bool:
    """Whether this is another benchmark, or a call that ran nothing, such as `datasize`."""
    try:
        purpose = _load(min(folder.glob(METADATA), default=folder / "metadata.json"), _Purpose)
    except DamagedFileError:
        return False  # It may be a checkpoint run, so its damage must be reported.
    args = purpose.args
    return (
        purpose.benchmark_type not in (None, "checkpointing")
        or args.command not in (None, "run")
        or bool(args.what_if or args.dry_run)
    )


def _load(path: Path, shape: type[T]) -> T:
    """A file that is absent reads as an empty one."""
    try:
        # The standard library's parser, since v2.0 writes a bare NaN.
        content = json.loads(path.read_bytes()) if path.exists() else {}
        return msgspec.convert(content, shape, strict=False)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DamagedFileError(f"{path} cannot be read ({error})") from error
