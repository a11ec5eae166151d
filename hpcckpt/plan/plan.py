"""The plan: everything that the jobs need, resolved once on the login node."""

import math
import shlex
from typing import Literal, NamedTuple

import msgspec

from hpcckpt import text
from hpcckpt.config.maxtext.command import MaxTextCommand
from hpcckpt.config.settings import ENGINE_KEYS, Settings
from hpcckpt.config.sites import Queue, Site
from hpcckpt.engines import ENGINES
from hpcckpt.engines.spec import EngineSpec, Package
from hpcckpt.masking import OutputMask, mask_command
from hpcckpt.parsing.keys import keys_of
from hpcckpt.plan.division import DivisionEntry, JobSize
from hpcckpt.plan.variants import Variant
from hpcckpt.schedulers import SCHEDULERS
from hpcckpt.workload.layout import Layout

FORMAT = 1
Phase = Literal["write", "read"]
PHASES: tuple[Phase, ...] = ("write", "read")
Script = Literal["write", "read", "job"]  # `job` runs both phases in one allocation.
SCRIPTS: tuple[Script, ...] = ("write", "read", "job")
MAX_GAP = 30.0  # MLPerf's limit, in seconds from the write's end to the read's start.
_COUNTS = (
    "nodes",
    "ranks_per_node",
    "read_nodes",
    "read_ranks_per_node",
    "devices_per_rank",
    "replicas",
    "tensor_parallel",
)
_MLPERF_BYTES_PER_PARAMETER = 14
_LONGEST_START_UP = 3600.0  # Imports from a busy shared file system can take this long.


class Workload(NamedTuple):
    """What two runs must share for their rates to be comparable."""

    size: int  # Of a checkpoint. It is the size that was asked for, if scaling came within 0.5%.
    model: str
    is_scaled: bool
    is_from_files: bool
    jobs: tuple[tuple[int, int], ...]  # The nodes and ranks per node of the write and the read.
    platform: str
    train_step: float
    site: str
    source: str = ""

    def __str__(self) -> str:
        write, read = (
            f"{text.count(nodes, 'node')} x {text.count(ranks, 'rank')}"
            for nodes, ranks in (self.jobs[0], self.jobs[-1])
        )
        model = self.model + (", scaled" if self.is_scaled else "")
        if self.source:
            model = f"restored from {self.source}"
        elif self.is_from_files:  # Else a reader would think that those files were verified.
            model = f"made-up values in the shapes of {model}"
        training = f"{text.duration(self.train_step)} steps, " if self.train_step else ""
        return (
            f"{text.size(self.size)} ({model}), {write}"
            f"{f', read by {read}' if read != write else ''}, {self.platform.upper()}, "
            f"{training}site {self.site}"
        )


class Source(msgspec.Struct, frozen=True, kw_only=True):
    """What --restore-from reads. Nothing is ever written or deleted there."""

    path: str  # One Orbax checkpoint, or the folder of a run's checkpoints.
    last: int  # The last checkpoint's number, or how often one Orbax checkpoint is restored.
    series: str = "stored"

    # Of a run:
    run_dir: str = ""
    run_id: str = ""
    variants: tuple[int, ...] = ()  # For each variant here, the number of the one that wrote.
    striping: str = ""

    # Of an Orbax checkpoint:
    trees: tuple[str, ...] = ()  # The folders of its items, relative to `path`.
    checksummed_bytes: int = 0
    is_bare: bool = False  # It is not compressed.

    @property
    def is_compressed(self) -> bool:
        """Only of an Orbax checkpoint. For a run, the engine's options tell."""
        return bool(self.trees) and not self.is_bare


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    run_id: str
    run_dir_inode: int = 0  # A move keeps it, and a copy does not. Zero if it is not known.
    hpcckpt_version: str
    command: str  # Repeats the run.
    tuning: bool
    notes: tuple[str, ...]
    settings: Settings
    parameters: int
    bytes_per_checkpoint: int
    variants: tuple[Variant, ...]
    site: Site
    queue: Queue | None
    write: Layout
    read: Layout
    source: Source | None = None  # Then there is no write job, and `write` is what was written.
    maxtext: MaxTextCommand | None = None  # Of a `tune` that was given a MaxText run.
    # The text of settings.toml. Rendering moves it into that file, so plan.json never holds it.
    settings_toml: str | msgspec.UnsetType = msgspec.UNSET

    def is_consistent(self) -> bool:
        """Checks a plan that was read from a file, beyond the types of its fields."""
        try:
            shlex.split(self.command)
            shlex.split(self.settings.python)
        except ValueError:
            return False
        settings = msgspec.structs.asdict(self.settings)
        numbers = [
            v
            for name, v in settings.items()
            if name != "stripe_count" and isinstance(v, int | float)
        ]
        return (
            self.site.scheduler in SCHEDULERS
            and min(len(self.variants), len(self.settings.engine), self.bytes_per_checkpoint) > 0
            and min(settings[name] for name in _COUNTS) > 0 <= min(numbers)
            and self.most_kept > 0
            and (self.settings.checkpoints or self.settings.time_budget) > 0
            and set(self.settings.engine) <= ENGINES.keys()
            and self.write.is_consistent()
            and self.read.is_consistent()
            and [len(each.shape) for each in self.write.leaves]
            == [len(each.shape) for each in self.read.leaves]
            and all(
                v.engine in ENGINES and v.options.keys() <= keys_of(ENGINES[v.engine]).keys()
                for v in self.variants
            )
        )

    def layout(self, phase: Phase) -> Layout:
        return self.write if phase == "write" else self.read

    @property
    def phases(self) -> tuple[Phase, ...]:
        return ("read",) if self.source else PHASES

    @property
    def has_two_jobs(self) -> bool:
        return not (self.source or self.settings.one_job)

    @property
    def job_layouts(self) -> list[Layout]:
        return list(map(self.layout, self.phases))

    @property
    def reads_foreign_checkpoint(self) -> bool:
        """Whether another program wrote the checkpoint, so that its values are not known."""
        return bool(self.source and self.source.trees)

    @property
    def most_kept(self) -> int:
        """The most checkpoints of one variant that the read job can find."""
        return len(self.kept_of(self.settings.checkpoints or self.settings.keep_last))

    def kept_of(self, last: int) -> range:
        """The numbers of the checkpoints that are still on disk once `last` has been written."""
        count = self.settings.checkpoints if self.source else self.settings.keep_last or last
        return range(max(1, last - count + 1), last + 1)

    @property
    def specs(self) -> list[EngineSpec]:
        return [variant.spec for variant in self.variants]

    @property
    def packages(self) -> list[Package]:
        """What the ranks import."""
        always = [Package("mpi4py", "mpi4py"), Package("numpy", "numpy")]
        return list(dict.fromkeys(always + [p for spec in self.specs for p in spec.packages]))

    @property
    def slow_task_timeout(self) -> float:
        """The limit for work that may take longer than a save, such as deleting checkpoints."""
        return max(60.0, 20 * self.settings.timeout)

    @property
    def start_up_timeout(self) -> float:
        return min(self.slow_task_timeout, _LONGEST_START_UP)

    def script_of(self, phase: Phase) -> Script:
        """The script that `submit` queues to begin with this phase."""
        return "read" if self.source else "job" if self.settings.one_job else phase

    def is_on_gpus(self, spec: EngineSpec) -> bool:
        return self.settings.platform == "gpu" and spec.can_use_gpus

    def rehearses(self, variant: Variant) -> bool:
        """Whether an untimed save and restore come first, to pay the one-time costs.

        On GPUs the first save pins its memory, and the first restore compiles.
        """
        if self.reads_foreign_checkpoint:  # A restarted job pays the one-time costs too.
            return False
        return self.is_on_gpus(variant.spec) or variant.spec.needs_rehearsal(self.write)

    def needs_collectives(self, phase: Phase) -> bool:
        """On CPUs any computation on a global array needs them. On GPUs only moving data does."""
        restores = phase == "read" or self.settings.restore_in_loop
        saves_on_cpus = phase == "write" and self.settings.platform == "cpu"
        return any(
            (restores and spec.restores_by_broadcast) or (saves_on_cpus and spec.saves_by_computing)
            for spec in self.specs
        )

    @property
    def workload(self) -> Workload:
        settings = self.settings
        is_as_asked = math.isclose(self.bytes_per_checkpoint, settings.size, rel_tol=0.005)
        return Workload(
            size=settings.size if is_as_asked else self.bytes_per_checkpoint,
            model="/".join(settings.model.split("/")[-2:]),
            is_scaled=bool(settings.size),
            is_from_files=settings.model.startswith("/"),
            jobs=tuple((job.nodes, job.ranks_per_node) for job in self.job_layouts),
            platform=settings.platform,
            train_step=settings.train_step,
            site=self.site.name,
            source=settings.restore_from,
        )

    def description(self, written: int = 0) -> str:
        """Under a time budget, only the records tell how many checkpoints were `written`."""
        if not (budget := self.settings.time_budget):
            return f"{self.settings.checkpoints} x {self.workload}"
        count = f"{written:,} x" if written else "Checkpoints of"
        return f"{count} {self.workload}, time budget {text.duration(budget)}"

    @property
    def mask(self) -> OutputMask:
        """Hides this run's secrets in what its jobs print."""
        site, settings = self.site, self.settings
        lines = [*site.setup, *site.mount, *site.directives, settings.python]
        return OutputMask(
            lines=[*lines, shlex.join(site.launcher_args)] if site.launcher_args else lines,
            variables=site.environment,
            public=[settings.run_dir, settings.checkpoint_folder],
            settings=ENGINE_KEYS,
        )

    @property
    def shared_settings(self) -> dict[str, object]:
        """The settings with secrets hidden, for reports and records."""
        return msgspec.structs.asdict(self.settings) | {
            "python": mask_command(self.settings.python)
        }

    def mlperf_args(self, phase: Phase) -> dict[str, bool | int | None]:
        """A launch's task, under MLPerf's names. Under a time budget its count is not known."""
        count = self.settings.checkpoints if phase == "write" else self.most_kept
        return {
            "hpc": self.settings.hpc,
            "num_checkpoints_write": 0,
            "num_checkpoints_read": 0,
            f"num_checkpoints_{phase}": None if self.settings.time_budget else count,
            "num_processes": self.layout(phase).ranks,
        }

    def division_entry(self) -> DivisionEntry:
        settings = self.settings
        reduced = (
            settings.size
            or self.bytes_per_checkpoint != _MLPERF_BYTES_PER_PARAMETER * self.parameters
        )
        return DivisionEntry(
            division=settings.division,
            model=f"a reduced {settings.model}" if reduced else settings.model,
            jobs=tuple(JobSize(layout.ranks, layout.nodes) for layout in (self.write, self.read)),
            writes=settings.checkpoints,
            reads=self.most_kept,
            results_dir=settings.run_dir,
            checkpoint_folder=settings.checkpoint_folder,
        )
