"""A checkpointer for a script that needs no manager of steps."""

import os
import re
from concurrent import futures
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import v1
from orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler import BasePyTreeSaveArgs
from orbax.checkpoint._src.path.atomicity_types import COMMIT_SUCCESS_FILE, TMP_DIR_SUFFIX
from orbax.checkpoint.experimental.v1._src.handlers.pytree_handler import create_v0_save_args
from orbax.checkpoint.experimental.v1._src.loading.loading import (
    _standardize_abstract_checkpointables,
)

from hpcckpt.direct import file_checksums
from hpcckpt.direct.context import DirectPyTreeHandler, direct_context
from hpcckpt.direct.metadata import TREE_METADATA
from hpcckpt.direct.options import DirectOptions
from hpcckpt.direct.tree_handler import all_processes


class DirectCheckpointer:
    """Saves in the background, and follows the Orbax Context in which it is called.

    As a context manager it waits for the last save on the way out.
    """

    def __init__(self, *, timeout_seconds: int | None = None, **options: Any) -> None:
        self._timeout_seconds, self._options = timeout_seconds, options
        self._own_options = DirectOptions(**options)
        self._saving: futures.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.wait()

    def save(self, path: str | os.PathLike[str], tree: object) -> None:
        """Returns once the arrays are on the host. Every process must call it."""
        self.wait()
        folder, context = _local_folder(path), self._context()
        trees = DirectPyTreeHandler(context, self._own_options).trees
        registry = trees._type_handler_registry  # v1 alone refuses NumPy's scalars.
        registry.add(np.number, registry.get(float), override=True, ignore_warnings=True)
        args = _save_arguments(context, tree)
        trees.check(args)
        processes = context.multiprocessing.v0()
        # v1's own save begins with a collective, which on CPUs connects every pair of processes.
        saving = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(handler_impl=trees, multiprocessing_options=processes),
            self._timeout_seconds,
            async_options=context.asynchronous.v0(),
            multiprocessing_options=processes,
            file_options=context.file.v0(),
            atomicity_options=context.atomicity.v0(),
        )
        given = ocp.args.PyTreeSave(tree, args.save_args, args.ocdbt_target_data_file_size)
        saving.save(folder, args=given)
        # In Python 3.11, a join that was interrupted takes the thread for ended. A future does not.
        waiter = futures.ThreadPoolExecutor(1, thread_name_prefix="hpcckpt-wait")
        self._saving = waiter.submit(saving.close)
        waiter.shutdown(wait=False)

    def wait(self) -> None:
        """Returns once the last save is durable and committed, or raises its error."""
        if saving := self._saving:
            error = saving.exception()  # Until it returns, any other call must wait too.
            if self._saving is saving:
                self._saving = None
            if error:
                raise error

    def restore(
        self, path: str | os.PathLike[str], abstract_state: object = None, *, pad: bool = False
    ) -> Any:
        """As v1.load. With `pad`, a leaf of another shape is cut or filled with zeros."""
        self.wait()
        folder = _local_folder(path)
        if tree := _tree_folder(folder):
            restored = self.restore_item(tree, abstract_state, pad=pad)
        else:  # Another layout, which Orbax reads or explains.
            with self._context(pad):
                restored = v1.load(folder, abstract_state)
        if any(isinstance(leaf, np.number) for leaf in jax.tree.leaves(abstract_state)):
            return jax.tree.map(_like_a_numpy_scalar, abstract_state, restored)
        return restored

    def restore_item(self, folder: Path, abstract_state: object, *, pad: bool) -> Any:
        """Restores the folder of one tree, without asking whether its checkpoint is committed."""
        context = self._context(pad)
        handler = DirectPyTreeHandler(context, self._own_options)
        target = _standardize_abstract_checkpointables(abstract_state)
        handler.validate_abstract_leaves_handleable(target)
        return handler.restore(context.file.path_class(folder), target)

    def _context(self, pad: bool = False) -> v1.Context:
        context = direct_context(**self._options)
        context.array.loading.enable_padding_and_truncation |= pad
        if context.multiprocessing.active_processes is None:
            context.multiprocessing.active_processes = all_processes().active_processes
        return context


def _save_arguments(context: v1.Context, tree: object) -> BasePyTreeSaveArgs:
    """Orbax resolves the arguments leaf by leaf, which is needless where no option is set."""
    saving = context.array.saving
    if saving.scoped_storage_options_creator or any(vars(saving.storage_options).values()):
        return create_v0_save_args(context, tree)
    return BasePyTreeSaveArgs(tree, None, saving.ocdbt_target_data_file_size)


def _like_a_numpy_scalar(target: object, restored: Any) -> Any:
    return target.dtype.type(restored) if isinstance(target, np.number) else restored


def _local_folder(path: str | os.PathLike[str]) -> Path:
    # pathlib has folded the two slashes of a URL into one by the time that a Path gets here.
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise ValueError(
            f"{os.fspath(path)} is a URL, and DirectCheckpointer needs a mounted file system. "
            "Use stock Orbax for an object store."
        )
    return Path(path).absolute()


def _tree_folder(checkpoint: Path) -> Path | None:
    """The folder of a committed checkpoint's only tree: itself, or its one item. Else None."""
    if TMP_DIR_SUFFIX in checkpoint.name or not (checkpoint / COMMIT_SUCCESS_FILE).exists():
        return None
    for place in ("", "*/"):  # Our list of checksums marks a tree that has lost its metadata.
        files = [
            file
            for name in (TREE_METADATA, file_checksums.FILE)
            for file in checkpoint.glob(place + name)
        ]
        if len(trees := {file.parent for file in files}) == 1:
            return trees.pop()
    return None
