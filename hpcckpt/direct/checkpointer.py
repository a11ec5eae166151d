"""Orbax's own checkpointer, set up with the direct handler."""

import os
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import v1

from hpcckpt.direct.handler import DirectArrayHandler
from hpcckpt.storage import durable


def all_processes() -> ocp.options.MultiprocessingOptions:
    """Naming the processes makes Orbax meet at JAX's coordinator, and not in a collective."""
    return ocp.options.MultiprocessingOptions(active_processes=set(range(jax.process_count())))


def pytree_handler(**options: Any) -> Any:
    """For an Orbax Checkpointer or CheckpointManager. Options are DirectArrayHandler's."""
    handlers = ocp.type_handlers
    kept = [kind for kind in handlers.supported_types() if kind is not jax.Array]
    registry = handlers.create_type_handler_registry(
        *((kind, handlers.get_type_handler(kind)) for kind in kept),
        (jax.Array, DirectArrayHandler(**options)),
    )
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_zarr3=True,
        type_handler_registry=registry,
        multiprocessing_options=all_processes(),
    )


class DirectCheckpointer:
    """Saves in the background and commits by renaming, as Orbax does."""

    def __init__(self, *, timeout_seconds: int = 1200, **options: Any) -> None:
        self._saving: Path | None = None
        self._orbax = ocp.AsyncCheckpointer(
            pytree_handler(**options),
            timeout_secs=timeout_seconds,
            multiprocessing_options=all_processes(),
        )

    def save(self, path: str | os.PathLike[str], tree: Any) -> None:
        """Returns once the arrays are on the host. Every process must call it."""
        self.wait()
        self._orbax.save(Path(path).absolute(), args=ocp.args.PyTreeSave(tree))
        self._saving = Path(path).absolute()

    def wait(self) -> None:
        """Returns once the last save is durable and committed, or raises its error."""
        saved, self._saving = self._saving, None
        self._orbax.wait_until_finished()
        if saved:
            sync_metadata(saved)

    def restore(self, path: str | os.PathLike[str], like: Any, *, pad: bool = False) -> Any:
        """`like` is a tree of arrays or jax.ShapeDtypeStruct with the shardings to restore onto.

        With `pad`, a leaf of another shape is cut or filled with zeros.
        """
        self.wait()
        folder = Path(path).absolute()
        if not (folder / "_METADATA").exists():  # Another writer's layout.
            context = v1.Context()
            context.array.loading.enable_padding_and_truncation = pad
            with context:
                return v1.load(folder, like)
        restore_args = ocp.checkpoint_utils.construct_restore_args(like, strict=not pad)
        return self._orbax.restore(folder, args=ocp.args.PyTreeRestore(like, restore_args))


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
