"""The direct path for Orbax's v1 API."""

import dataclasses
import functools
from collections.abc import Awaitable
from typing import Any

import jax
from orbax.checkpoint import v1
from orbax.checkpoint.experimental.v1._src.context.context import get_context
from orbax.checkpoint.experimental.v1._src.handlers.pytree_handler import create_v0_restore_args

from hpcckpt.direct import type_handlers
from hpcckpt.direct.fast_restore import restore_tree
from hpcckpt.direct.options import DirectOptions
from hpcckpt.direct.tree_handler import DirectTreeHandler

_STOCK = v1.handlers.PyTreeHandler


def direct_context(**options: Any) -> v1.Context:
    """A child of the current Context, in which trees take the direct path. See DirectOptions."""
    own = DirectOptions(**options)
    context = v1.Context(get_context())
    context.array.saving.use_compression = False

    class WithOptions(DirectPyTreeHandler):
        """Orbax makes a handler itself, with no arguments."""

        def __init__(self) -> None:
            super().__init__(get_context(), own)

    # Orbax records a handler's name in the checkpoint. What this one writes is an ordinary tree,
    # so it bears the stock name, which a reader without hpcckpt knows.
    WithOptions.__module__, WithOptions.__qualname__ = _STOCK.__module__, _STOCK.__qualname__

    inherited = context.checkpointables.registry
    registry = v1.handlers.local_registry(include_global_registry=False)
    for handler, name in inherited.get_all_entries():
        is_replaced = handler is _STOCK or issubclass(handler, DirectPyTreeHandler)
        registry.add(
            WithOptions if is_replaced else handler,
            checkpointable_name=name,
            secondary_typestrs=inherited.get_secondary_typestrs(handler),
        )
    context.checkpointables.registry = registry
    return context


class DirectPyTreeHandler(v1.handlers.PyTreeHandler):  # type: ignore[misc]
    """v1's own handler, which resolves targets and options, with our tree handler below it."""

    def __init__(self, context: v1.Context, options: DirectOptions) -> None:
        super().__init__(context=context)
        if (replica_parallel := context.array.saving.use_replica_parallel) is not None:
            options = dataclasses.replace(options, replica_parallel=replica_parallel)
        stock: Any = vars(self)["_handler_impl"]
        registry = stock._type_handler_registry
        for of_type in {handler._leaf_handler for _, handler in registry._type_registry}:
            if hasattr(of_type, "_handler_impl"):
                of_type._handler_impl = type_handlers.wrapped(of_type._handler_impl, options)
        arrays = registry.get(jax.Array)._leaf_handler._handler_impl
        self.trees = self._handler_impl = DirectTreeHandler(stock, arrays, options)

    async def save(self, directory: v1.path.PathAwaitingCreation, checkpointable: object) -> Any:
        if self.trees.save_limit:  # It may write before it returns, and so needs the folder now.
            await directory.await_creation()
        return await super().save(directory, checkpointable)

    async def load(
        self, directory: v1.path.Path, abstract_checkpointable: object = None
    ) -> Awaitable[object]:
        self.validate_abstract_leaves_handleable(abstract_checkpointable)

        async def in_background() -> object:
            return self.restore(directory, abstract_checkpointable)

        return in_background()

    def restore(self, directory: v1.path.Path, target: object) -> Any:
        arguments = functools.partial(create_v0_restore_args, self._context)
        return restore_tree(self.trees, directory, target, arguments)

    def validate_abstract_leaves_handleable(self, abstract_checkpointable: object) -> None:
        """Orbax's check is slow, is made several times, and depends only on a leaf's type."""
        flat = jax.tree.leaves(abstract_checkpointable)
        by_type = {leaf if isinstance(leaf, type) else type(leaf): leaf for leaf in flat}
        super().validate_abstract_leaves_handleable(list(by_type.values()))
