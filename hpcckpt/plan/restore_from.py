"""Plans a run that writes nothing, and restores what is there: --restore-from."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from hpcckpt import text
from hpcckpt.config.settings import ENGINE_KEYS, Settings, flag
from hpcckpt.engines import ENGINES
from hpcckpt.errors import InputError
from hpcckpt.plan.plan import Plan, Source
from hpcckpt.plan.request import KeptRun, Request
from hpcckpt.plan.state import PlannedState
from hpcckpt.plan.variants import Change, Variant, variants_for
from hpcckpt.workload import orbax_checkpoints
from hpcckpt.workload.layout import Layout, Leaf, lay_out
from hpcckpt.workload.tensors import ITEM_SIZES
from hpcckpt.workload.train_state import Precision

_OF_THE_STATE = ("model", "size", "size_per_node", "weights_only", "stacked", *Precision._fields)
_OF_THE_WRITE = (
    *("checkpoint_folder", "stripe_count", "stripe_size", "ost_pool", "time_budget"),
    *("keep", "keep_last", "one_job", "avoid_writers", "elastic", "relaunches"),
    *("per_step_interval", "train_step", "restore_in_loop", "mtbf", "server_cache"),
)
_RESTORE_OPTIONS = {name for spec in ENGINES.values() for name in spec.restore_options}
# The settings that were fixed when the checkpoints were written.
_FIXED = (*_OF_THE_STATE, *_OF_THE_WRITE, *(n for n in ENGINE_KEYS if n not in _RESTORE_OPTIONS))
_NEED_A_WRITE = ("min_write", "division")
_OF_THE_MESH = ("devices_per_rank", "replicas", "tensor_parallel")
_LARGEST_REPLICATED = 4096  # In bytes. Such leaves are counters and keys, which cannot be padded.


def can_change(plan: Plan, changes: Mapping[str, object]) -> bool:
    """Whether these settings would have an effect on a run under --restore-from."""
    fixed_by_a_run = () if plan.reads_foreign_checkpoint else ("engine", "checkpoints")
    return changes.keys().isdisjoint((*_FIXED, *fixed_by_a_run))


def without_a_write(request: Request) -> Request:
    """Resets the settings that concern only a write, with a note on those that the user gave."""
    settings, usual = request.settings, Settings()
    for name in _NEED_A_WRITE:
        if request.stated(name) and getattr(settings, name):
            raise InputError(
                f"{flag(name)} needs a write, and --restore-from has none. Leave it out."
            )
    unused, notes = (*_FIXED, *_NEED_A_WRITE), request.notes
    if stated := [flag(name) for name in unused if request.stated(name)]:
        verb = "have" if stated[1:] else "has"
        notes += (f"{', '.join(stated)} {verb} no effect: --restore-from reads what is there.",)
    settings = replace(
        settings,
        **{name: getattr(usual, name) for name in unused},
        restore_from=os.path.abspath(os.path.expanduser(settings.restore_from)),
        nodes=settings.read_nodes or settings.nodes,
        ranks_per_node=settings.read_ranks_per_node or settings.ranks_per_node,
    )
    origins = {name: origin for name, origin in request.origins.items() if name not in unused}
    return request._replace(settings=settings, origins=origins, notes=notes)


def open_source(
    request: Request, settings: Settings, is_tuning: bool
) -> tuple[Settings, PlannedState]:
    """Reads what is stored. The settings gain what that decides, such as the engine."""
    if request.kept_run:
        settings = _settings_for_run(request, settings, request.kept_run)
        first, source = request.kept_run
        written, parameters, nbytes = first.write, first.parameters, first.bytes_per_checkpoint
        notes: list[str] = []
    else:
        # A second restore of the same files is cold only where eviction works.
        repeats = settings.checkpoints if request.chosen("checkpoints") or is_tuning else 1
        source, written, notes = _open_checkpoint(Path(settings.restore_from), repeats)
        parameters = sum(math.prod(leaf.shape) for leaf in written.leaves)
        nbytes = written.padded_bytes
        settings = replace(settings, checkpoints=repeats)
    for folder in {settings.restore_from, source.path}:
        if Path(settings.run_dir).resolve().is_relative_to(Path(folder).resolve()):
            raise InputError(
                f"the run directory would be in {folder}, which --restore-from must leave as it "
                "is. Give a --run-dir elsewhere."
            )
    read = reading_layout(settings, written)
    state = PlannedState(written, read, parameters, nbytes, notes, source)
    return replace(settings, checkpoint_folder=source.path, keep=True), state


def _settings_for_run(request: Request, settings: Settings, kept: KeptRun) -> Settings:
    """The kept run's own settings hold, unless the user has chosen others."""
    plan, first = kept.plan, kept.plan.settings
    engines = tuple(dict.fromkeys(variant.engine for variant in plan.variants))
    if request.chosen("engine") and (lacking := set(settings.engine) - set(engines)):
        raise InputError(
            f"{settings.restore_from} has no checkpoints of {' or '.join(sorted(lacking))}. Leave "
            f"out --engine, or name one of {', '.join(engines)}."
        )
    count = len(plan.kept_of(kept.source.last))
    if request.chosen("checkpoints") and settings.checkpoints > count:
        raise InputError(
            f"{settings.restore_from} has kept {text.count(count, 'checkpoint')}. Lower "
            "--checkpoints, or leave it out."
        )
    unless_chosen = {name: getattr(first, name) for name in _RESTORE_OPTIONS}
    unless_chosen |= {"engine": engines, "checkpoints": count}
    # The kept run's mesh may not fit another number of devices.
    if settings.nodes * settings.ranks_per_node == plan.write.ranks:
        unless_chosen |= {name: getattr(first, name) for name in _OF_THE_MESH}
    own = {name: value for name, value in unless_chosen.items() if not request.chosen(name)}
    return replace(settings, model=first.model, **own)


def _open_checkpoint(folder: Path, repeats: int) -> tuple[Source, Layout, list[str]]:
    """An Orbax checkpoint, the layout of its chunks, and notes on the step that was taken."""
    try:
        step, unfinished = orbax_checkpoints.newest_step(folder)
        trees = {
            tree: orbax_checkpoints.arrays_in(tree) for tree in orbax_checkpoints.trees_in(step)
        }
    except OSError as error:
        raise InputError(f"--restore-from: {error.filename}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        reason = str(error).partition(" [")[0][:400]
        raise InputError(
            f"--restore-from: {folder} is damaged, or no checkpoint: {reason}"
        ) from None
    leaves, checksummed, bare = [], 0, 0
    for number, arrays in enumerate(trees.values()):
        for array in arrays:
            name, dtype = f"{number}/{array.name}", _dtype_of_the_same_size(array.dtype, array.name)
            leaves.append(
                Leaf(name, dtype, array.shape, ((),) * len(array.shape), array.chunk_shape)
            )
            nbytes = math.prod(array.shape) * ITEM_SIZES[dtype]
            checksummed += nbytes * array.has_checksums
            bare += nbytes * array.is_bare
    if not leaves:
        raise InputError(f"--restore-from: {step} holds no arrays.")
    layout = Layout(1, 1, 1, (1, 1, 1), tuple(leaves))
    source = Source(
        path=str(step),
        last=repeats,
        trees=tuple(str(tree.relative_to(step)) for tree in trees),
        checksummed_bytes=checksummed,
        is_bare=bare >= 0.99 * layout.padded_bytes,
    )
    notes = [f"The newest finished step is {step.name}."] if step != folder else []
    notes += [f"The save of {name} never finished, so it is passed over." for name in unfinished]
    return source, layout, notes


def _dtype_of_the_same_size(dtype: str, name: str) -> str:
    """Only sizes are planned. The restore takes each array's type from the checkpoint."""
    if dtype == "complex128":
        raise InputError(f"--restore-from: {name} is of type {dtype}, which cannot be planned.")
    return dtype if dtype in ITEM_SIZES else "uint64" if dtype == "complex64" else "uint8"


def reading_layout(settings: Settings, written: Layout) -> Layout:
    """How the read job shares what was stored. It may pad that, but never leaves a byte out."""
    mesh = [getattr(settings, name) for name in _OF_THE_MESH]
    shape = {"nodes": settings.read_nodes, "ranks_per_node": settings.read_ranks_per_node}
    tensors = [leaf.as_tensor() for leaf in written.leaves]
    layout = lay_out(tensors, *shape.values(), *mesh)
    if (layout.ranks, layout.mesh) == (written.ranks, written.mesh) and not _is_foreign(written):
        return replace(written, **shape)

    def is_replicated(leaf: Leaf) -> bool:
        nbytes = math.prod(leaf.shape) * ITEM_SIZES[leaf.dtype]
        return _is_foreign(written) and nbytes <= _LARGEST_REPLICATED

    leaves = (
        replace(stored, chunk_shape=None) if is_replicated(stored) else sharded
        for stored, sharded in zip(written.leaves, layout.leaves, strict=True)
    )
    return replace(layout, leaves=tuple(leaves))


def _is_foreign(written: Layout) -> bool:
    """Whether another program wrote it."""
    return written.leaves[0].chunk_shape is not None


def variants_of_source(
    request: Request, settings: Settings, changes: Sequence[Change], is_users_sweep: bool
) -> tuple[tuple[Variant, ...], tuple[int, ...]]:
    """The variants. For a kept run, also the number of the variant that wrote what each reads."""
    fixed = {name for change in changes for name in change.options} - _RESTORE_OPTIONS
    if fixed and is_users_sweep:
        raise InputError(
            f"--sweep {min(fixed)}: the checkpoint has fixed that. With --restore-from, sweep "
            f"{', '.join(sorted(_RESTORE_OPTIONS))}."
        )
    changes = [change for change in changes if fixed.isdisjoint(change.options)]
    if not request.kept_run:
        return variants_for(settings, changes), ()
    chosen = {n: getattr(settings, n) for n in _RESTORE_OPTIONS if request.chosen(n)}
    found: dict[str, tuple[Variant, int]] = {}
    for number, first in enumerate(request.kept_run.plan.variants):
        own = replace(settings, engine=(first.engine,), **first.options | chosen)
        for_it = [
            c._replace(engines=()) for c in changes if first.engine in (c.engines or own.engine)
        ]
        for variant in variants_for(own, for_it) if first.engine in settings.engine else ():
            name = first.name + variant.name.removeprefix(first.engine)
            found.setdefault(name, (replace(variant, name=name), number))
    if not found:
        raise InputError(f"--sweep names no engine of {settings.restore_from}.")
    variants, numbers = zip(*found.values(), strict=True)
    return variants, numbers
