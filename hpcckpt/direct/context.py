"""The direct handler for Orbax's v1 API, through its public CheckpointableHandler."""

import asyncio
import dataclasses
import itertools
from collections.abc import Awaitable
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import v1

from hpcckpt.direct.checkpointer import all_processes, pytree_handler, restore_arguments

_saves = itertools.count()  # Every process saves in the same order, so this names a barrier.


def direct_context(**options: Any) -> v1.Context:
    """A v1 Context in which trees of arrays take the direct path. Options are the handler's."""
    context = v1.Context()
    if options.get("bytes_in_flight"):
        # The save then writes before it returns, and v1 would make the folder only after that.
        context.asynchronous.create_directories_asynchronously = False

    class DirectPyTreeHandler(_TreeHandler):
        """Orbax makes a handler itself, with no arguments."""

        def __init__(self) -> None:
            super().__init__(pytree_handler(**options), context)

    # Orbax records a handler's name in the checkpoint. What this one writes is an ordinary tree,
    # so it bears the stock name, which a reader without hpcckpt knows.
    stock = v1.handlers.PyTreeHandler
    DirectPyTreeHandler.__module__ = stock.__module__
    DirectPyTreeHandler.__qualname__ = stock.__qualname__

    usual = v1.handlers.global_registry()
    registry = v1.handlers.local_registry(include_global_registry=False)
    for handler, name in usual.get_all_entries():
        registry.add(
            DirectPyTreeHandler if handler is stock else handler,
            checkpointable_name=name,
            secondary_typestrs=usual.get_secondary_typestrs(handler),
        )
    context.checkpointables.registry = registry
    return context


class _TreeHandler:
    """Saves and loads with a v0 PyTree handler, and leaves everything else to v1's own."""

    def __init__(self, direct: ocp.PyTreeCheckpointHandler, context: v1.Context) -> None:
        self._direct, self._context = direct, context
        self._stock = v1.handlers.PyTreeHandler()

    async def save(self, directory: v1.path.PathAwaitingCreation, tree: object) -> Awaitable[None]:
        commits = await self._direct.async_save(directory.path, args=ocp.args.PyTreeSave(tree))
        barrier = f"hpcckpt_direct_{next(_saves)}"

        def finish() -> None:
            for commit in commits:
                commit.result()
            self._wait_for_all(f"{barrier}_written")
            if jax.process_index() == 0:
                self._direct.finalize(directory.path)
            self._wait_for_all(f"{barrier}_merged")

        async def in_background() -> None:
            await directory.await_creation()
            await asyncio.to_thread(finish)

        return in_background()

    async def load(self, directory: v1.path.Path, target: object = None) -> Awaitable[object]:
        stored = self._direct.metadata(directory).tree if target is None else None
        pad = self._context.array.loading.enable_padding_and_truncation
        arguments = restore_arguments(target, stored, pad)
        if target is not None:
            partial = self._context.pytree.loading.partial_load
            arguments = dataclasses.replace(arguments, partial_restore=partial)
        return asyncio.to_thread(self._direct.restore, directory, args=arguments)

    async def metadata(self, directory: v1.path.Path) -> object:
        return await self._stock.metadata(directory)

    def is_handleable(self, tree: object) -> bool:
        return bool(self._stock.is_handleable(tree))

    def is_abstract_handleable(self, target: object) -> bool:
        return bool(self._stock.is_abstract_handleable(target))

    def _wait_for_all(self, name: str) -> None:
        ocp.multihost.sync_global_processes(
            name,
            timeout=self._context.asynchronous.timeout_secs,
            processes=all_processes().active_processes,
        )
