"""How a job's devices share the state: the mesh, and each leaf's padded shape and sharding.

Plain arithmetic, so that login nodes and engines without JAX agree with JAX on every shard.
The FSDP axis is split into its prime factors, which lets each leaf give them to whichever of
its dimensions need the least padding. Every device holds exactly the same number of bytes.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from hpcckpt.errors import InputError
from hpcckpt.storage.boxes import Box, cell_box, cells_touching
from hpcckpt.workload.tensors import ITEM_SIZES, Shape, Tensor

Spec = tuple[tuple[int, ...], ...]  # For each dimension, the mesh axes that split it.
_HARMLESS_PADDING = 1.01


class Leaf(msgspec.Struct, frozen=True, omit_defaults=True):
    """One array of the state, with its padded shape."""

    name: str
    dtype: str
    shape: Shape
    spec: Spec
    # Set if another program wrote the checkpoint. Its mesh is unknown, so chunks count as shards.
    chunk_shape: Shape | None = None

    @property
    def spans_replicas(self) -> bool:
        """Whether each replica holds a part of it, and not a copy."""
        return any(0 in axes for axes in self.spec)

    def as_tensor(self) -> Tensor:
        """The leaf without its sharding, to be laid out on another mesh."""
        tensor = Tensor(self.name, self.shape, self.dtype)
        return tensor._replace(sharding="over replicas") if self.spans_replicas else tensor


class Piece(NamedTuple):
    """The part of a leaf that one device writes."""

    device: int
    box: Box


class Layout(msgspec.Struct, frozen=True, dict=True):  # The dict holds the cached properties.
    """The state as the devices of one job share it."""

    nodes: int
    ranks_per_node: int
    devices_per_rank: int
    mesh: Shape  # The sizes of its axes: the replicas, each prime factor of FSDP, the tensor axis.
    leaves: tuple[Leaf, ...]

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def replicas(self) -> int:
        return self.mesh[0]

    @property
    def shards(self) -> int:
        return math.prod(self.mesh[1:])

    @property
    def all_replicas_write(self) -> bool:
        """Whether every replica holds a part of some leaf, and so writes in any case."""
        return any(leaf.spans_replicas for leaf in self.leaves)

    @property
    def axis_names(self) -> tuple[str, ...]:
        factors = len(self.mesh) - 2
        fsdp = ["fsdp"] if factors == 1 else [f"fsdp{index}" for index in range(factors)]
        return ("replica", *fsdp, "tensor")

    @functools.cached_property
    def padded_bytes(self) -> int:
        return sum(math.prod(leaf.shape) * ITEM_SIZES[leaf.dtype] for leaf in self.leaves)

    @functools.cached_property
    def rank_bytes(self) -> int:
        return sum(map(self.shard_bytes, self.leaves)) * self.devices_per_rank

    def is_consistent(self) -> bool:
        """Checks a layout that was read from a file, beyond the types of its fields."""
        kinds = {(leaf.dtype, leaf.shape, leaf.spec) for leaf in self.leaves}
        return (
            len(self.mesh) > 2
            and min(len(kinds), self.nodes, self.ranks_per_node, self.devices_per_rank, *self.mesh)
            > 0
            and all(dtype in ITEM_SIZES and len(shape) == len(spec) for dtype, shape, spec in kinds)
            and all(0 <= n < len(self.mesh) for *_, spec in kinds for axes in spec for n in axes)
            and all(min(shape, default=0) >= 0 for _, shape, _ in kinds)
        )

    def shard_shape(self, leaf: Leaf) -> Shape:
        return leaf.chunk_shape or _shard_shape(leaf.shape, leaf.spec, self.mesh)

    def shard_bytes(self, leaf: Leaf) -> int:
        return math.prod(self.shard_shape(leaf)) * ITEM_SIZES[leaf.dtype]

    def devices(self, rank: int) -> range:
        return range(rank * self.devices_per_rank, (rank + 1) * self.devices_per_rank)

    def box(self, leaf: Leaf, device: int) -> Box:
        position = _unravel(device, self.mesh)
        cell = [
            _ravel([position[axis] for axis in axes], [self.mesh[axis] for axis in axes])
            for axes in leaf.spec
        ]
        return cell_box(cell, self.shard_shape(leaf))

    def boxes(self, leaf: Leaf, rank: int) -> list[Box]:
        """The distinct shards of a leaf that a rank holds."""
        return sorted({self.box(leaf, device) for device in self.devices(rank)})

    def holders(self, leaf: Leaf, box: Box) -> Iterator[int]:
        """The devices whose shards overlap the box. Of copies, only the first replica's count."""
        for cell in cells_touching(box, self.shard_shape(leaf), leaf.shape):
            position = [0] * len(self.mesh)
            for index, axes in zip(cell, leaf.spec, strict=True):
                parts = _unravel(index, [self.mesh[axis] for axis in axes])
                for axis, part in zip(axes, parts, strict=True):
                    position[axis] = part
            yield _ravel(position, self.mesh)

    def piece(self, leaf: Leaf, device: int, replica_parallel: bool) -> Piece | None:
        """What the device writes, if anything. Replicas that share a shard cut its first axis."""
        replica, box = device // self.shards, self.box(leaf, device)
        if leaf.spans_replicas:
            return Piece(device, box)
        if self._is_whole_everywhere(leaf):
            return Piece(device, box) if device == 0 else None
        writers = self.replicas if replica_parallel else 1
        start, stop = box[0]
        low, high = (start + (stop - start) * n // writers for n in (replica, replica + 1))
        return Piece(device, ((low, high), *box[1:])) if replica < writers and low < high else None

    def writers(self, leaf: Leaf, box: Box, replica_parallel: bool) -> list[int]:
        """Every device that may have written part of the box."""
        copies = range(self.replicas if replica_parallel and not leaf.spans_replicas else 1)
        if self._is_whole_everywhere(leaf):
            return [0]
        return [first + copy * self.shards for first in self.holders(leaf, box) for copy in copies]

    def _is_whole_everywhere(self, leaf: Leaf) -> bool:
        """Whether every device holds all of it, as of a scalar. The first device writes it."""
        return not leaf.shape or (self.shards > 1 and not any(leaf.spec))


def source_ranks(written: Layout, reading: Layout, rank: int, replica_parallel: bool) -> set[int]:
    """The ranks of the write job whose data this reading rank needs."""
    kinds = {
        (stored.shape, stored.spec, wanted.shape, wanted.spec): (stored, wanted)
        for stored, wanted in zip(written.leaves, reading.leaves, strict=True)
    }
    return {
        device // written.devices_per_rank
        for stored, wanted in kinds.values()
        for box in reading.boxes(wanted, rank)
        for device in written.writers(stored, box, replica_parallel)
    }


def lay_out(
    tensors: Sequence[Tensor],
    nodes: int,
    ranks_per_node: int,
    devices_per_rank: int = 1,
    replicas: int = 1,
    tensor_parallel: int = 1,
) -> Layout:
    devices = nodes * ranks_per_node * devices_per_rank
    fsdp, rest = divmod(devices, replicas * tensor_parallel)
    if rest:
        raise InputError(
            f"--replicas {replicas} times --tensor-parallel {tensor_parallel} does not divide the "
            f"{devices} devices of {nodes} node(s) x {ranks_per_node} rank(s) x "
            f"{devices_per_rank} device(s). Change one of them."
        )
    mesh = (replicas, *(_prime_factors(fsdp) or [1]), tensor_parallel)
    leaves = (_leaf(tensor, mesh) for tensor in tensors)
    return Layout(nodes, ranks_per_node, devices_per_rank, mesh, tuple(leaves))


@functools.cache  # Most leaves have the shape of another.
def _shard_shape(shape: Shape, spec: Spec, mesh: Shape) -> Shape:
    return tuple(
        length // math.prod(mesh[axis] for axis in axes)
        for length, axes in zip(shape, spec, strict=True)
    )


def _leaf(tensor: Tensor, mesh: Shape) -> Leaf:
    if tensor.sharding == "whole" or not tensor.shape:
        return Leaf(tensor.name, tensor.dtype, tensor.shape, ((),) * len(tensor.shape))
    shape, spec = _padded_and_sharded(
        tensor.shape, tensor.layer_axis if tensor.stacked else None, mesh
    )
    if tensor.sharding == "over replicas" and mesh[0] > 1:
        # Along the first dimension that divides evenly. If none does, each replica holds a copy.
        for index, (length, axes) in enumerate(zip(shape, spec, strict=True)):
            if length % math.prod(mesh[axis] for axis in (0, *axes)) == 0:
                spec = (*spec[:index], (0, *axes), *spec[index + 1 :])
                break
    return Leaf(tensor.name, tensor.dtype, shape, spec)


@functools.cache
def _padded_and_sharded(shape: Shape, layer_axis: int | None, mesh: Shape) -> tuple[Shape, Spec]:
    """The padded shape, and the sharding that needs the least padding."""
    # FSDP prefers leading dimensions, and takes the layer axis last. The three longest suffice.
    dimensions = sorted(range(len(shape)), key=lambda dimension: dimension == layer_axis)
    longest = sorted(dimensions, key=lambda dimension: -shape[dimension])[:3]
    dimensions = [dimension for dimension in dimensions if dimension in longest]

    def padded(split: Shape) -> Shape:
        parts = [1] * (len(shape) - 1) + [mesh[-1]]
        for dimension, part in zip(dimensions, split, strict=True):
            parts[dimension] *= part
        return tuple(-(-length // part) * part for length, part in zip(shape, parts, strict=True))

    harmless = math.prod(shape) * _HARMLESS_PADDING
    splits = _factorisations(math.prod(mesh[1:-1]), len(dimensions))
    best = min(splits, key=lambda split: max(math.prod(padded(split)), harmless))

    spec: list[list[int]] = [[] for _ in shape]
    free = list(range(1, len(mesh) - 1))
    for dimension, part in zip(dimensions, best, strict=True):
        for prime in _prime_factors(part):
            axis = next(axis for axis in free if mesh[axis] == prime)
            free.remove(axis)
            spec[dimension].append(axis)
    if mesh[-1] > 1:
        spec[-1].append(len(mesh) - 1)
    return padded(best), tuple(map(tuple, spec))


@functools.cache
def _factorisations(number: int, parts: int) -> list[Shape]:
    """Every ordered way to write it as a product, the largest first factor first."""
    if parts == 1:
        return [(number,)]
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    divisors = sorted({*small, *(number // n for n in small)}, reverse=True)
    return [(n, *rest) for n in divisors for rest in _factorisations(number // n, parts - 1)]


def _prime_factors(number: int) -> list[int]:
    for factor in itertools.takewhile(lambda n: n * n <= number, itertools.count(2)):
        if number % factor == 0:
            return [factor, *_prime_factors(number // factor)]
    return [number] if number > 1 else []


def _unravel(index: int, shape: Sequence[int]) -> list[int]:
    position = []
    for length in reversed(shape):
        index, part = divmod(index, length)
        position.append(part)
    return position[::-1]


def _ravel(position: Sequence[int], shape: Sequence[int]) -> int:
    index = 0
    for part, length in zip(position, shape, strict=True):
        index = index * length + part
    return index
