"""The settings of a run. The flags, the config keys, --help and `configview` are made from them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from hpcckpt.engines import DEFAULT_ENGINE, ENGINES
from hpcckpt.parsing import hosts
from hpcckpt.parsing import parsers as p
from hpcckpt.parsing.keys import Key, Table, keyed_fields, keys_of, spellings, switch, without_unset
from hpcckpt.storage.filesystems.striping import Striping
from hpcckpt.workload.train_state import Precision

MAX_NODES = 100_000
MAX_CHECKPOINTS = 10_000
SHORTEST_STALL = 2.0  # In seconds.
_NODES = p.whole(1, MAX_NODES)
_RANKS = p.whole(1, 1024)
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "float8_e4m3fn"}
DTYPE = p.one_of("dtype", {name.replace("_", "-"): name for name in _DTYPES.values()} | _DTYPES)
OPTIMIZER = p.one_of(
    "optimizer",
    dict.fromkeys(("adam", "adamw", "adam-pax"), "adam") | {"muon": "muon", "sgd": "sgd"},
)


def _path(help: str, metavar: str, *aliases: str) -> Key:
    return Key(p.path, help, metavar, aliases, needs_text=True)


class _GeneralSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Zero and empty text mean "not set". Planning fills in the defaults that depend on others."""

    site: Annotated[str, _path("The machine: a site's name, or your own profile.", "NAME|FILE")] = (
        "local"
    )
    run_dir: Annotated[
        str, _path("A new folder for scripts, logs and results.", "DIR", "results_dir")
    ] = ""
    label: Annotated[
        str,
        Key(
            p.line,
            "A description of this run, shown in its reports.",
            "TEXT",
            nulls=(),
            is_verbatim=True,
        ),
    ] = ""
    checkpoint_folder: Annotated[str, _path("A folder on the file system to measure.", "DIR")] = ""
    expect_filesystem: Annotated[
        str, Key(p.name, "Fail unless the checkpoint folder has this df -T type.", "TYPE")
    ] = ""
    daos: Annotated[
        str,
        Key(
            p.name,
            "Mount this DAOS container in each job and measure it.",
            "POOL:CONT",
            needs_text=True,
        ),
    ] = ""
    stripe_count: Annotated[
        int, Key(p.whole(-1, 2000), "Stripe the run's files over this many OSTs; -1 is all.", "N")
    ] = 0
    stripe_size: Annotated[int, Key(p.size, "The stripe size of the run's files.", "SIZE")] = 0
    ost_pool: Annotated[str, Key(p.name, "Put the run's files in this OST pool.", "NAME")] = ""

    model: Annotated[
        str,
        _path(
            "llama3-8b, -70b, -405b, -1t; a hub id, config.json, safetensors or Orbax checkpoint.",
            "NAME|PATH",
        ),
    ] = "llama3-8b"
    restore_from: Annotated[
        str,
        _path("Only restore this Orbax checkpoint, or those that a run kept.", "CHECKPOINT|RUN"),
    ] = ""
    size: Annotated[int, Key(p.size, "Scale the model to this checkpoint size.", "SIZE")] = 0
    size_per_node: Annotated[
        int, Key(p.size, "Scale the model to this size for each node that writes.", "SIZE")
    ] = 0
    checkpoints: Annotated[
        int, Key(p.whole(1, MAX_CHECKPOINTS), "Checkpoints to write.", "N", ("steps",))
    ] = 10
    time_budget: Annotated[
        int,
        Key(p.long_duration, "Write for this long, or until --checkpoints are written.", "TIME"),
    ] = 0
    engine: Annotated[
        tuple[str, ...],
        Key(
            p.listed(p.choice("engine", *ENGINES)),
            f"{', '.join(ENGINES)}. Repeat it to compare engines in the same jobs.",
            "NAME",
            ("engines",),
        ),
    ] = (DEFAULT_ENGINE,)
    weights_only: Annotated[bool, switch("Leave out the optimizer's state.")] = False
    weight_dtype: Annotated[
        str, Key(p.or_empty(DTYPE), "The weights' dtype. Default: bfloat16, or as stored.", "DTYPE")
    ] = ""
    master_weights: Annotated[bool, switch("Keep a float32 copy of the weights too.")] = True
    optimizer: Annotated[
        str,
        Key(
            OPTIMIZER,
            "The optimizer whose state is saved.",
            "adam|muon|sgd",
            ("opt_type",),
        ),
    ] = "adam"
    optimizer_dtype: Annotated[
        str, Key(DTYPE, "The dtype of the optimizer's moments.", "DTYPE")
    ] = "float32"
    mu_dtype: Annotated[
        str, Key(p.or_empty(DTYPE), "The first moment's dtype, if it differs.", "DTYPE")
    ] = ""
    stacked: Annotated[
        bool, switch("Stack all layers in one array for each weight.", "scan_layers")
    ] = True
    keep: Annotated[bool, switch("Keep the checkpoints after a good read.")] = False
    keep_last: Annotated[
        int,
        Key(
            p.whole(0, MAX_CHECKPOINTS),
            "Hold only the newest N checkpoints on disk, and read those.",
            "N",
            ("max_num_checkpoints_to_keep", "max_to_keep"),
        ),
    ] = 0

    nodes: Annotated[int, Key(_NODES, "Nodes of the write job.", "N")] = 2
    ranks_per_node: Annotated[int, Key(_RANKS, "MPI ranks on each node.", "N")] = 4
    read_nodes: Annotated[int, Key(_NODES, "Nodes of the read job, if not --nodes.", "N")] = 0
    read_ranks_per_node: Annotated[
        int, Key(_RANKS, "Ranks on each node of the read job, if they differ.", "N")
    ] = 0
    account: Annotated[str, Key(p.name, "The project to charge.", "A")] = ""
    queue: Annotated[
        str, Key(p.names, "Queue, partition or QOS. Default: one that fits.", "Q", ("partition",))
    ] = ""
    nodelist: Annotated[
        str, Key(hosts.host_list, "Nodes that the jobs must use, such as nid[01-04].", "NODES")
    ] = ""
    exclude: Annotated[
        str, Key(hosts.host_list, "Slurm: nodes that the jobs must not use.", "NODES")
    ] = ""
    reservation: Annotated[str, Key(p.names, "Run the jobs in this reservation.", "R")] = ""
    walltime: Annotated[
        int, Key(p.long_duration, "Each job's time limit. Default: an estimate.", "1h|01:00:00")
    ] = 0
    python: Annotated[
        str, Key(p.line, "The command that starts Python in the jobs. Default: this Python.", "CMD")
    ] = ""
    one_job: Annotated[bool, switch("Run the write and the read in one job.")] = False
    avoid_writers: Annotated[
        bool, switch("Slurm: keep the read job off the writers' nodes if enough remain.")
    ] = False
    elastic: Annotated[
        bool, switch("Relaunch a write that fails, and resume it.", "elastic_enabled")
    ] = False
    relaunches: Annotated[
        int, Key(p.whole(1, 100), "How many times --elastic may relaunch.", "N")
    ] = 3
    timeout: Annotated[
        float, Key(p.seconds, "Time limit of one save or restore. Default: from its size.", "TIME")
    ] = 0.0

    platform: Annotated[
        str, Key(p.choice("platform", "cpu", "gpu"), "Where JAX holds the state.", "cpu|gpu")
    ] = "cpu"
    devices_per_rank: Annotated[int, Key(p.whole(1, 64), "JAX devices of each rank.", "N")] = 1
    replicas: Annotated[
        int, Key(p.whole(1, 10**6), "Data-parallel replicas, each with a copy of the state.", "N")
    ] = 1
    tensor_parallel: Annotated[
        int,
        Key(
            p.whole(1, 4096),
            "Tensor parallelism. FSDP takes the remaining devices.",
            "N",
            ("ici_tensor_parallelism",),
        ),
    ] = 1

    per_step_interval: Annotated[float, Key(p.seconds, "Pause between saves.", "TIME")] = 0.0
    train_step: Annotated[
        float,
        Key(p.seconds, "Run training steps of this length during each save; 0 runs none.", "TIME"),
    ] = 0.0
    restore_in_loop: Annotated[
        bool,
        switch(
            "Also evict and restore each checkpoint in the write job.",
            "standalone_checkpointer_enable_restore_in_loop",
        ),
    ] = False

    evict: Annotated[
        str,
        Key(
            p.choice("eviction", "fadvise", "drop-caches", "none"),
            "How to empty the page cache before each restore.",
            "fadvise|drop-caches|none",
            nulls=("null",),
        ),
    ] = "fadvise"
    drop_page_cache_before_restore: Annotated[bool, switch("The same as --evict drop-caches.")] = (
        False
    )
    o_direct: Annotated[bool, switch("Fail where the file system refuses O_DIRECT.")] = False
    require_cold: Annotated[bool, switch("Fail unless the reads are proven cold.")] = False
    server_cache: Annotated[
        int,
        Key(p.size, "The storage servers' cache. Warn if reads may come from it.", "SIZE"),
    ] = 0
    min_write: Annotated[int, Key(p.rate, "Fail if the write rate is below this.", "RATE")] = 0
    min_read: Annotated[int, Key(p.rate, "Fail if the read rate is below this.", "RATE")] = 0
    max_stall: Annotated[
        float, Key(p.seconds, "Fail if storage stalls for longer than this.", "TIME")
    ] = 0.0
    hpc: Annotated[
        bool, switch("Only warn if MLPerf's rules on the gap and the launches are broken.")
    ] = False
    division: Annotated[
        str,
        Key(
            p.choice("division", "closed", "open"),
            "Also check this MLPerf division's rules.",
            "closed|open",
        ),
    ] = ""
    mtbf: Annotated[
        int,
        Key(
            p.long_duration,
            "Your training's mean time between failures, to advise an interval.",
            "TIME",
        ),
    ] = 0

    @property
    def precision(self) -> Precision:
        precision = Precision(*(getattr(self, name) for name in Precision._fields))
        return precision.without_optimizer() if self.weights_only else precision

    @property
    def striping(self) -> Striping:
        return Striping(self.stripe_count, self.stripe_size, self.ost_pool)

    @property
    def size_flag(self) -> str:
        """The flag to name in a message about the size."""
        return "--size-per-node" if self.size_per_node else "--size"

    def nodes_named_for(self, script: str, nodes: int) -> list[str]:
        """The names in --nodelist that this script's job gets, if it has so many nodes."""
        first = self.nodes if script == "read" and self.avoid_writers else 0
        return hosts.expand(self.nodelist)[first : first + nodes]


_ENGINE_OPTIONS = {field.name: field for spec in ENGINES.values() for field in keyed_fields(spec)}

# The engines' options are settings too, but only an engine's own code may name one. So the type
# checker is shown the general settings alone.
if TYPE_CHECKING:
    Settings = _GeneralSettings
else:
    Settings = msgspec.defstruct(
        "Settings",
        [(field.name, field.type, field.default) for field in _ENGINE_OPTIONS.values()],
        bases=(_GeneralSettings,),
        module=__name__,
        kw_only=True,
    )

KEYS = keys_of(Settings)
SPELLINGS = spellings(KEYS)
ENGINE_KEYS = {name: KEYS[name] for name in _ENGINE_OPTIONS}
# The headings in --help, each by the first setting below it.
HEADINGS = {
    "site": "Where",
    "model": "What",
    "nodes": "Jobs",
    "platform": "Mesh",
    "per_step_interval": "The write loop",
    "evict": "Cold reads and rules",
    next(iter(ENGINE_KEYS)): "Engines",
}
_NAMING_FILES = {"site", "model", "python", "restore_from"}
_UNITS: dict[p.Parser[object], tuple[tuple[str, int], ...]] = {
    p.size: (("GiB", 2**30), ("GB", 10**9), ("MiB", 2**20), ("KiB", 2**10)),
    p.rate: (("GiB/s", 2**30), ("GB/s", 10**9), ("MiB/s", 2**20), ("B/s", 1)),
    p.long_duration: (("h", 3600), ("m", 60), ("s", 1)),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def typed_form(name: str, value: object) -> str:
    """A setting's value as a user would type it."""
    return typed_value(KEYS.get(name), value)


def typed_value(key: Key | None, value: object) -> str:
    """Text that the key's parser reads back as the same value."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | list):
        return ",".join(value)
    if isinstance(value, float) and 0 < value < 1 and value * 1000 == round(value * 1000):
        return f"{round(value * 1000)}ms"
    if key and isinstance(value, int) and value:
        for unit, scale in _UNITS.get(key.parse, ()):
            if value % scale == 0:
                return f"{value // scale}{unit}"
    return str(value)


def typed_flag(name: str, value: object) -> list[str]:
    """The arguments that give the setting this value."""
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), typed_form(name, value)]


def with_files_found(table: Table, folder: Path = Path()) -> Table:
    """Looks for each file that a setting names in the current folder, and then in `folder`."""
    found = {}
    for name in without_unset(table).keys() & _NAMING_FILES:
        typed = os.path.expandvars(table[name])
        beside = folder / typed
        looks_like_a_path = "/" in typed or "." in typed
        if looks_like_a_path and not os.path.exists(typed) and os.path.exists(beside):
            found[name] = os.path.abspath(beside)
        elif os.path.exists(typed):
            found[name] = typed
    return table | found
