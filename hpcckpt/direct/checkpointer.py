"""Orbax's own checkpointer, set up with the direct handler."""

import os
import re
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import v1

from hpcckpt.direct.handler import DirectArrayHandler
from hpcckpt.direct.names import check_distinct
from hpcckpt.storage import durable
from hpcckpt.storage.stages import BeginStage, Stage


def all_processes() -> ocp.options.MultiprocessingOptions:
    """Naming the processes makes Orbax meet at JAX's coordinator, and not in a collective."""
    return ocp.options.MultiprocessingOptions(active_processes=set(range(jax.process_count())))


class ReportingHandler(ocp.BasePyTreeCheckpointHandler):  # type: ignore[misc]
    """Says when the first process begins to merge the indexes, which Orbax tells only later."""

    def __init__(self, *, on_stage: BeginStage | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._on_stage = on_stage

    def finalize(self, directory: object) -> None:
        if self._on_stage:
            self._on_stage(Stage.COMMIT)
        super().finalize(directory)


class _CheckingHandler(ReportingHandler):
    """Sees the whole tree, which a handler of one type of leaf does not."""

    async def async_save(self, directory: object, args: ocp.args.PyTreeSave) -> object:
        check_distinct(args.item)
        return await super().async_save(directory, args)


def pytree_handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    """For PyTreeSave in an Orbax Checkpointer or manager. Options are DirectArrayHandler's."""
    return _handler(_CheckingHandler, options)


def standard_handler(**options: Any) -> ocp.StandardCheckpointHandler:
    """The same for StandardSave and StandardRestore."""
    handler = ocp.StandardCheckpointHandler()
    # It takes no type handlers. A subclass would not do: Orbax records the handler's class in the
    # checkpoint, and a reader without hpcckpt must know it.
    if not isinstance(getattr(handler, "_impl", None), ocp.PyTreeCheckpointHandler):
        raise RuntimeError(
            f"standard_handler does not know Orbax {ocp.__version__}. Use pytree_handler."
        )
    handler._impl = pytree_handler(**options)
    return handler


def _handler(kind: type[ReportingHandler], options: dict[str, Any]) -> ocp.PyTreeCheckpointHandler:
    handlers = ocp.type_handlers
    kept = [kind for kind in handlers.supported_types() if kind is not jax.Array]
    registry = handlers.create_type_handler_registry(
        *((kind, handlers.get_type_handler(kind)) for kind in kept),
        (jax.Array, DirectArrayHandler(**options)),
    )
    layout = {
        "use_ocdbt": True,
        "use_zarr3": True,
        "type_handler_registry": registry,
        "multiprocessing_options": all_processes(),
    }
    inner = kind(on_stage=options.get("on_stage"), **layout)
    return ocp.PyTreeCheckpointHandler(handler_impl=inner, **layout)


class DirectCheckpointer:
    """Saves in the background and commits by renaming, as Orbax does.

    As a context manager it waits for the last save on the way out.
    """

    def __init__(self, *, timeout_seconds: int = 1200, **options: Any) -> None:
        self._saving: Path | None = None
        self._orbax = ocp.AsyncCheckpointer(
            _handler(ReportingHandler, options),
            timeout_secs=timeout_seconds,
            multiprocessing_options=all_processes(),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.wait()

    def save(self, path: str | os.PathLike[str], tree: object) -> None:
        """Returns once the arrays are on the host. Every process must call it."""
        self.wait()
        folder = _local_folder(path)
        check_distinct(tree)  # Before Orbax makes its temporary folder.
        self._orbax.save(folder, args=ocp.args.PyTreeSave(tree))
        self._saving = folder

    def wait(self) -> None:
        """Returns once the last save is durable and committed, or raises its error."""
        saved, self._saving = self._saving, None
        self._orbax.wait_until_finished()
        if saved:
            sync_metadata(saved)

    def restore(
        self,
        path: str | os.PathLike[str],
        abstract_state: object = None,
        *,
        like: object = None,
        pad: bool = False,
    ) -> Any:
        """`abstract_state` is a tree of arrays or jax.ShapeDtypeStruct with the shardings wanted.

        `like` is another name for it. With neither, the arrays get the shardings that they were
        saved with. With `pad`, a leaf of another shape is cut or filled with zeros.
        """
        self.wait()
        folder, target = _local_folder(path), like if abstract_state is None else abstract_state
        tree = _tree_folder(folder)
        if tree is None:  # Another layout, which stock Orbax reads or explains.
            context = v1.Context()
            context.array.loading.enable_padding_and_truncation = pad
            with context:
                return v1.load(folder, target)
        stored = None if target is not None else self._orbax.metadata(tree).item_metadata.tree
        return self._orbax.restore(tree, args=restore_arguments(target, stored, pad))


def restore_arguments(target: object, stored: object, pad: bool) -> ocp.args.PyTreeRestore:
    """Without a target, the `stored` metadata gives the shardings."""
    if target is None:
        return ocp.args.PyTreeRestore(restore_args=jax.tree.map(_as_saved, stored))
    restore_args = ocp.checkpoint_utils.construct_restore_args(target, strict=not pad)
    return ocp.args.PyTreeRestore(target, restore_args)


def _local_folder(path: str | os.PathLike[str]) -> Path:
    # pathlib has folded the two slashes of a URL into one by the time that a Path gets here.
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise ValueError(
            f"{os.fspath(path)} is a URL, and DirectCheckpointer needs a mounted file system. "
            "Use stock Orbax for an object store."
        )
    return Path(path).absolute()


def _tree_folder(checkpoint: Path) -> Path | None:
    """The checkpoint itself, or its only item, as v1 and a CheckpointManager lay it out."""
    if (checkpoint / "_METADATA").exists():
        return checkpoint
    items = list(checkpoint.glob("*/_METADATA"))
    is_committed = ".orbax-checkpoint-tmp" not in checkpoint.name
    return items[0].parent if len(items) == 1 and is_committed else None


def _as_saved(stored: object) -> ocp.RestoreArgs:
    sharding = getattr(stored, "sharding", None)
    if sharding is None:
        return ocp.RestoreArgs()
    return ocp.ArrayRestoreArgs(sharding=sharding.to_jax_sharding())


def metadata_files(tree: Path) -> list[Path]:
    """Orbax's few small files at the top of a checkpoint or of a tree in it."""
    names = ("_CHECKPOINT_METADATA", "commit_success.txt", "orbax.checkpoint", "_METADATA")
    return [tree / name for name in names if (tree / name).exists()]


def sync_metadata(checkpoint: Path, *trees: Path) -> None:
    """Orbax fsyncs its arrays, but neither these files nor the rename that commits them."""
    if jax.process_index() == 0:
        for folder in (*trees, checkpoint):
            for path in (*metadata_files(folder), folder):
                durable.fsync(path)
        durable.fsync(checkpoint.parent)
