"""Ordinary Orbax checkpoints, written and read with O_DIRECT. For use in training scripts."""

from hpcckpt.direct.checkpointer import DirectCheckpointer
from hpcckpt.direct.context import direct_context
from hpcckpt.direct.handlers import pytree_handler, standard_handler

__all__ = ["DirectCheckpointer", "direct_context", "pytree_handler", "standard_handler"]
