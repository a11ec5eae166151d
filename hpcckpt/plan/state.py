"""Plans the state that a run saves: its model's leaves, and how each job's devices share them."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hpcckpt import text
from hpcckpt.config.settings import Settings, typed_form
from hpcckpt.errors import InputError
from hpcckpt.plan.plan import Source
from hpcckpt.workload.layout import Layout, lay_out
from hpcckpt.workload.maxtext.models import MaxTextModel
from hpcckpt.workload.maxtext.state import maxtext_state_of
from hpcckpt.workload.models import Model
from hpcckpt.workload.scaling import UnfitSize
from hpcckpt.workload.tensors import Tensor
from hpcckpt.workload.train_state import state_of


class PlannedState(NamedTuple):
    write: Layout
    read: Layout
    parameters: int
    nbytes: int  # Of one checkpoint, without padding.
    notes: Sequence[str] = ()
    source: Source | None = None


def plan_state(model: Model, settings: Settings) -> PlannedState:
    try:
        if isinstance(model, MaxTextModel):
            parameters, leaves, notes = maxtext_state_of(
                model,
                settings.size,
                settings.stacked,
                settings.precision,
                settings.weights_only,
                settings.python,
            )
        else:
            parameters, leaves = state_of(
                model, settings.size, settings.stacked, settings.precision
            )
            notes = ()
    except UnfitSize as error:
        typed = typed_form("size", settings.size_per_node or settings.size)
        nodes = f" on {text.count(settings.nodes, 'node')}" if settings.size_per_node else ""
        raise InputError(f"{settings.size_flag} {typed}{nodes} {error}") from None
    nbytes = sum(leaf.nbytes for leaf in leaves)
    return PlannedState(*layouts_for(settings, leaves), parameters, nbytes, notes)


def layouts_for(settings: Settings, tensors: list[Tensor]) -> tuple[Layout, Layout]:
    """The write job's layout, and the read job's."""
    mesh = (settings.devices_per_rank, settings.replicas, settings.tensor_parallel)
    write = lay_out(tensors, settings.nodes, settings.ranks_per_node, *mesh)
    nodes, ranks_per_node = settings.read_nodes, settings.read_ranks_per_node
    if nodes * ranks_per_node == write.ranks:
        return write, replace(write, nodes=nodes, ranks_per_node=ranks_per_node)
    # The read job starts from the padded shapes, so that it reads and verifies every stored byte.
    stored = [t._replace(shape=leaf.shape) for t, leaf in zip(tensors, write.leaves, strict=True)]
    return write, lay_out(stored, nodes, ranks_per_node, *mesh)
