"""What the login node knows of an engine. Specs import nothing heavy: no NumPy, JAX or MPI."""

from typing import ClassVar, Literal, NamedTuple

import msgspec

from hpcckpt.workload.layout import Layout

Options = dict[str, bool | int]
# What can limit a rate.
Limit = Literal["stall", "slow-target", "slow-node", "metadata", "client-cpu", "storage", "unclear"]


class Package(NamedTuple):
    module: str  # As it is imported.
    distribution: str  # As it is installed.
    extra: str = ""  # The extra of hpcckpt that installs it, if it is optional.


class IorRun(NamedTuple):
    nodes: int
    tasks_per_node: int
    options: list[str]  # All but the number of repetitions and the file's name.


class EngineSpec(msgspec.Struct, frozen=True, kw_only=True):
    """An engine with its options set.

    The fields of a subclass are the engine's options. Each is annotated with a `Key`, and so
    becomes a flag, a config key and an axis of `tune`.
    """

    name: ClassVar[str]
    packages: ClassVar[tuple[Package, ...]] = ()
    # A module with a NAME, whose `start(ranks, setup)` runs once before any engine is made.
    runtime: ClassVar[str | None] = None
    needs_file_locks: ClassVar[bool] = False
    can_use_gpus: ClassVar[bool] = False
    is_ceiling: ClassVar[bool] = False  # The other engines' rates are given as shares of its own.
    joins_default_sweep: ClassVar[bool] = False  # `tune` tries it unasked.
    # The options that a restore may set anew. The others are fixed by how the checkpoint was saved.
    restore_options: ClassVar[tuple[str, ...]] = ()
    reads_any_orbax: ClassVar[bool] = False  # It can restore a checkpoint of another program's.
    needs_maxtext_launcher: ClassVar[bool] = False  # MaxText uses it only under hpcckpt.maxtext.

    def rank_memory(self, written: Layout, held: Layout) -> int:
        """A rank's peak memory in a job that holds the state as `held`."""
        raise NotImplementedError

    def files_per_checkpoint(self, written: Layout) -> int:
        """Folders count as files, as they do in a quota. An estimate errs high."""
        raise NotImplementedError

    def check_options(self) -> None:
        """Raises InputError if the options cannot work in any run."""

    def check(self, written: Layout, reading: Layout) -> None:
        """Raises InputError if the options cannot work with these layouts."""

    def notes(self, written: Layout, reading: Layout) -> list[str]:
        """What the user should know before the jobs are queued."""
        return []

    def sweep(self, written: Layout) -> list[Options]:
        """The changes that `tune` tries by default, one at a time."""
        return []

    def sweep_on_gpus(self, written: Layout) -> list[Options]:
        """The further changes that `tune` tries under --platform gpu."""
        return []

    @property
    def copies_on_gpu(self) -> int:
        """How many copies of its shards a GPU may hold at once."""
        return 1

    @property
    def most_pinned_bytes(self) -> float:
        """The most that a rank's save from GPUs holds in pinned host memory at once."""
        return 0

    @property
    def saves_in_background(self) -> bool:
        """An engine that can do so has the shared option `async_save`."""
        return getattr(self, "async_save", False)

    def needs_rehearsal(self, written: Layout) -> bool:
        """Whether only a warm-up at full size keeps one-time costs out of the first timing."""
        return False

    @property
    def replicas_share_writing(self) -> bool:
        """Whether a shard's bytes may come from any of its replicas, and not the first alone."""
        return False

    @property
    def shares_a_file(self) -> bool:
        """Whether all ranks write one file, of which a node reads only some ranges."""
        return False

    @property
    def uses_o_direct(self) -> bool:
        """Whether it tries O_DIRECT, and so can honour --o-direct."""
        return False

    @property
    def compresses(self) -> bool:
        """Whether it may store far fewer bytes than the state has."""
        return False

    @property
    def restores_by_broadcast(self) -> bool:
        """Whether a restore needs its runtime's collectives, which connect every pair of ranks."""
        return False

    @property
    def saves_by_computing(self) -> bool:
        """Whether a save computes on the global arrays, which on CPUs needs collectives too."""
        return False

    def cures_for(self, limit: Limit) -> list[dict[str, object]]:
        """Changes of settings to try against this limit, the best first."""
        return []

    def cures_for_idle_writers(self) -> list[dict[str, object]]:
        """Changes of settings to try where only the ranks of the first replica write."""
        return []

    def as_ior(self, written: Layout, cpus_per_rank: int, stripe_unit: int) -> IorRun | None:
        """How IOR does the same I/O, if it can. `cpus_per_rank` is 0 where that sets no limit."""
        return None

    def code_to_paste(self) -> str | None:
        """Python that saves `state` at `path`, and loads `abstract_state` into `restored`.

        A background save leaves a place to train in, marked by TRAIN_HERE.
        None if a training script could not use this engine; `tune` then leaves it unranked.
        """
        return None

    def maxtext_settings(self, written: Layout) -> Options | None:
        """The same choice as MaxText's settings, or None if MaxText cannot make it."""
        return None
