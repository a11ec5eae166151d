"""Handlers for Orbax's v0 Checkpointer and CheckpointManager."""

import copy
import functools
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint._src.serialization import jax_array_handlers
from orbax.checkpoint._src.serialization.type_handler_registry import GLOBAL_TYPE_HANDLER_REGISTRY

from hpcckpt.direct import type_handlers
from hpcckpt.direct.options import DirectOptions
from hpcckpt.direct.tree_handler import DirectTreeHandler, all_processes


def pytree_handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    """A handler for PyTreeSave and PyTreeRestore. Its options are those of DirectOptions."""
    return pytree_handler_with(DirectOptions(**options), use_zarr3=True)


def pytree_handler_with(own: DirectOptions, **of_orbax: Any) -> ocp.PyTreeCheckpointHandler:
    """Like `pytree_handler`, for a caller that has arguments for Orbax's handler too."""
    wrap = functools.cache(lambda stock: type_handlers.wrapped(stock, own))
    registry = copy.copy(GLOBAL_TYPE_HANDLER_REGISTRY)  # With the types that a script has added.
    registry._type_registry = [(takes, wrap(stock)) for takes, stock in registry._type_registry]
    registry._typestr_registry = {n: wrap(stock) for n, stock in registry._typestr_registry.items()}
    # A subclass would not do: Orbax records the handler's class in the checkpoint, and a reader
    # without hpcckpt must know it.
    handler = ocp.PyTreeCheckpointHandler(
        **of_orbax,
        use_compression=False,
        type_handler_registry=registry,
        multiprocessing_options=all_processes(),
    )
    handler._handler_impl = DirectTreeHandler(handler._handler_impl, registry.get(jax.Array), own)
    return handler


def standard_handler(**options: Any) -> ocp.StandardCheckpointHandler:
    """A handler for StandardSave and StandardRestore. Its options are those of DirectOptions."""
    handler = ocp.StandardCheckpointHandler()
    handler._impl = pytree_handler(**options)
    return handler


def stock_is_replica_parallel() -> bool:
    """Whether stock Orbax's replicas share the writing here, if a script does not choose."""
    return bool(jax_array_handlers._get_default_use_replica_parallel())
