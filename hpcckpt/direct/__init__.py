"""Ordinary Orbax checkpoints, written and read with O_DIRECT. For use in training scripts."""

from hpcckpt.direct.checkpointer import DirectCheckpointer, pytree_handler, standard_handler
from hpcckpt.direct.context import direct_context
from hpcckpt.direct.handler import DirectArrayHandler

__all__ = [
    "DirectArrayHandler",
    "DirectCheckpointer",
    "direct_context",
    "pytree_handler",
    "standard_handler",
]
