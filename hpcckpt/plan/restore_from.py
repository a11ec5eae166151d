"""Plans a run that writes nothing, and restores what is there: --restore-from."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hpcckpt import text
from hpcckpt.config.settings import ENGINE_KEYS, Settings, flag
from hpcckpt.engines import ENGINES
from hpcckpt.errors import InputError
from hpcckpt.plan.plan import Plan, Source
from hpcckpt.plan.request import KeptRun, Request
from hpcckpt.plan.variants import Change, Variant, variants_for
from hpcckpt.workload import orbax_checkpoints
from hpcckpt.workload.layout import Layout, Leaf, lay_out
from hpcckpt.workload.tensors import ITEM_SIZES
from hpcckpt.workload.train_state import Precision

_OF_THE_STATE = ("model", "size", "size_per_node", "weights_only", "stacked", *Precision._fields)
_OF_THE_WRITE = ["checkpoint_folder", "stripe_count", "stripe_size", "ost_pool", "time_budget"]
_OF_THE_WRITE += ["keep", "keep_last", "one_job", "avoid_writers", "elastic", "relaunches"]
_OF_THE_WRITE += ["per_step_interval", "train_step", "restore_in_loop", "mtbf", "server_cache"]
_NEED_A_WRITE = ("min_write", "division")
_OF_THE_MESH = ("devices_per_rank", "replicas", "tensor_parallel")
_LARGEST_REPLICATED = 4096  # In bytes. Such leaves are counters and keys, which cannot be padded.


class Stored(NamedTuple):
    source: Source
    layout: Layout
    parameters: int
    nbytes: int
    notes: Sequence[str] = ()


def options_of_a_restore() -> set[str]:
    return {name for spec in ENGINES.values() for name in spec.restore_options}


def can_change(plan: Plan, changes: Mapping[str, object]) -> bool:
    """Whether a run with a source would follow these settings."""
    fixed = {*_OF_THE_STATE, *_OF_THE_WRITE, *(ENGINE_KEYS.keys() - options_of_a_restore())}
    fixed |= set() if plan.reads_foreign_checkpoint else {"engine", "checkpoints"}
    return fixed.isdisjoint(changes)


def without_a_write(request: Request) -> Request:
    """Sets aside what concerns only a write, and says so of what the user has stated."""
    settings, usual = request.settings, Settings()
    for name in _NEED_A_WRITE:
        if request.stated(name) and getattr(settings, name):
            raise InputError(f"{flag(name)} needs a write, and --restore-from has none. Keep one.")
    idle = [*_OF_THE_STATE, *_OF_THE_WRITE, *_NEED_A_WRITE]
    idle += [name for name in ENGINE_KEYS if name not in options_of_a_restore()]
    notes = request.notes
    if stated := [flag(name) for name in idle if request.stated(name)]:
        verb = "have" if stated[1:] else "has"
        notes += (f"{', '.join(stated)} {verb} no effect: --restore-from reads what is there.",)
    settings = replace(
        settings,
        **{name: getattr(usual, name) for name in idle},
        restore_from=os.path.abspath(os.path.expanduser(settings.restore_from)),
        nodes=settings.read_nodes or settings.nodes,
        ranks_per_node=settings.read_ranks_per_node or settings.ranks_per_node,
    )
    origins = {name: origin for name, origin in request.origins.items() if name not in idle}
    return request._replace(settings=settings, origins=origins, notes=notes)


def open_source(request: Request, settings: Settings, is_tuning: bool) -> tuple[Settings, Stored]:
    """The settings gain what the source decides."""
    if request.kept_run:
        settings, stored = _of_run(request, settings, request.kept_run)
    else:
        # A second restore of the same files is cold only where eviction works.
        repeats = settings.checkpoints if request.chosen("checkpoints") or is_tuning else 1
        stored = _of_checkpoint(Path(settings.restore_from), repeats)
        settings = replace(settings, checkpoints=repeats)
    for folder in {settings.restore_from, stored.source.path}:
        if Path(settings.run_dir).resolve().is_relative_to(Path(folder).resolve()):
            raise InputError(
                f"the run directory would be in {folder}, which --restore-from must leave as it "
                "is. Give a --run-dir elsewhere."
            )
    return replace(settings, checkpoint_folder=stored.source.path, keep=True), stored


def _of_run(request: Request, settings: Settings, kept: KeptRun) -> tuple[Settings, Stored]:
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
    unless_chosen = {name: getattr(first, name) for name in options_of_a_restore()}
    unless_chosen |= {"engine": engines, "checkpoints": count}
    # Its own mesh may not divide another number of devices.
    if settings.nodes * settings.ranks_per_node == plan.write.ranks:
        unless_chosen |= {name: getattr(first, name) for name in _OF_THE_MESH}
    own = {name: value for name, value in unless_chosen.items() if not request.chosen(name)}
    stored = Stored(kept.source, plan.write, plan.parameters, plan.bytes_per_checkpoint)
    return replace(settings, model=first.model, **own), stored


def _of_checkpoint(folder: Path, repeats: int) -> Stored:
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
            name, dtype = f"{number}/{array.name}", _of_the_same_size(array.dtype, array.name)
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
    parameters = sum(math.prod(leaf.shape) for leaf in leaves)
    return Stored(source, layout, parameters, layout.padded_bytes, notes)


def _of_the_same_size(dtype: str, name: str) -> str:
    """Only sizes are planned. The restore takes each array's type from the checkpoint."""
    if dtype == "complex128":
        raise InputError(f"--restore-from: {name} is of type {dtype}, which cannot be planned.")
    return dtype if dtype in ITEM_SIZES else "uint64" if dtype == "complex64" else "uint8"


def reading_layout(settings: Settings, written: Layout) -> Layout:
    """It pads what was stored, so that it reads all of that."""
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
    return written.leaves[0].chunk_shape is not None


def variants_of_source(
    request: Request, settings: Settings, changes: Sequence[Change], is_users_sweep: bool
) -> tuple[tuple[Variant, ...], tuple[int, ...]]:
    """With, for a run, the variant whose checkpoints each of them restores."""
    fixed = {name for change in changes for name in change.options} - options_of_a_restore()
    if fixed and is_users_sweep:
        raise InputError(
            f"--sweep {min(fixed)}: the checkpoint has fixed that. With --restore-from, sweep "
            f"{', '.join(sorted(options_of_a_restore()))}."
        )
    changes = [change for change in changes if fixed.isdisjoint(change.options)]
    if not request.kept_run:
        return variants_for(settings, changes), ()
    chosen = {n: getattr(settings, n) for n in options_of_a_restore() if request.chosen(n)}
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
