"""The plan of one tree's save. A training job saves the same tree each time, so it is cached."""

import base64
import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
import msgspec
import orbax.checkpoint as ocp
from fastcrc import crc32
from jax.tree_util import DictKey
from orbax.checkpoint._src.metadata.sharding import from_jax_sharding
from orbax.checkpoint._src.tree.utils import param_name_from_keypath

from hpcckpt.direct import chunking
from hpcckpt.direct.catalogue import Catalogue, StoredKind
from hpcckpt.direct.chunking import ArraySpec, OwnChunk, SaveSettings
from hpcckpt.storage.zarr import HEADER_NAMES, key_prefix

KeyPath = tuple[Any, ...]
USUAL_ARGUMENTS = ocp.SaveArgs()
_PLANS_KEPT = 8  # A step may have several trees.
_kept: list[tuple[object, "SavePlan"]] = []


class SavePlan:
    """It names leaves by their numbers in the flattened tree, and keeps none of them alive."""

    def __init__(
        self, flat: Sequence[tuple[KeyPath, Any]], leaves: Sequence[object], rules: SaveSettings
    ) -> None:
        self.rules = rules
        self.parts: list[tuple[str, int, OwnChunk]] = []  # A key, the leaf's number, and the chunk.
        self.others: list[int] = []  # The leaves that stock Orbax writes.
        self.empty_nodes: list[int] = []  # They are only in the metadata.
        self.tree_metadata: bytes | None = None  # Orbax's _METADATA, once it has been made.
        self._ours: dict[str, ArraySpec] = {}
        self._kinds: dict[ArraySpec, StoredKind | None] = {}
        chunks: dict[ArraySpec, list[OwnChunk]] = {}
        names = _distinct_names([path for path, _ in flat])
        arrays = []
        for number, (name, (path, value), leaf) in enumerate(zip(names, flat, leaves, strict=True)):
            if isinstance(leaf, ArraySpec) and leaf not in self._kinds:
                kind = self._kinds[leaf] = chunking.stored_kind(leaf, rules) if path else None
                chunks |= {leaf: chunking.own_chunks(kind, value)} if kind else {}
            if isinstance(leaf, ArraySpec) and leaf in chunks:
                self._ours[name] = leaf
                self.parts += [(key_prefix(name) + own.key, number, own) for own in chunks[leaf]]
            elif jax.tree_util.all_leaves([value]):
                self.others.append(number)
            else:
                self.empty_nodes.append(number)
            if isinstance(leaf, ArraySpec):
                arrays.append((name, self._kinds[leaf] or (leaf.shape, leaf.dtype.name)))
        self.fingerprint = crc32.iscsi(msgspec.json.encode(arrays))  # All processes must agree.

    @property
    def has_ours(self) -> bool:
        return bool(self._ours)

    @functools.cached_property
    def headers(self) -> dict[str, bytes]:
        of_leaf = {leaf: kind.array("").header() for leaf, kind in self._kinds.items() if kind}
        return {key_prefix(n) + HEADER_NAMES[0]: of_leaf[leaf] for n, leaf in self._ours.items()}

    @functools.cached_property
    def catalogue(self) -> bytes:
        kinds = {leaf: kind for leaf, kind in self._kinds.items() if kind}
        lists: dict[tuple[int, ...], int] = {}
        list_of_kind = [
            lists.setdefault(chunking.writers(kind, leaf.sharding), len(lists))
            for leaf, kind in kinds.items()
        ]
        numbers = {leaf: number for number, leaf in enumerate(kinds)}
        kind_of_leaf = {name: numbers[leaf] for name, leaf in self._ours.items()}
        listed = Catalogue(list(kinds.values()), list(lists), list_of_kind, kind_of_leaf)
        return msgspec.json.encode(listed)

    @functools.cached_property
    def shardings(self) -> dict[str, str]:
        """Our entries of Orbax's _sharding, with which a tree is restored without a target."""
        describe = functools.cache(from_jax_sharding)
        as_text = {
            leaf: described.to_serialized_string()
            for leaf in self._kinds
            if (described := describe(leaf.sharding))
        }
        return {
            base64.urlsafe_b64encode(name.encode()).decode(): as_text[leaf]
            for name, leaf in self._ours.items()
            if leaf in as_text
        }


def plan_for(
    flat: Sequence[tuple[KeyPath, Any]],
    args: Sequence[object],
    rules: SaveSettings,
    *settings: object,
) -> SavePlan:
    """A cached plan, or a new one. `settings` are all else that the metadata depends on."""
    leaves = [_described(value, arg) for (_, value), arg in zip(flat, args, strict=True)]
    paths = [path for path, _ in flat]
    # The keys 1, 1.0 and True are equal, but are stored under different names.
    key_types = [type(key.key) for path in paths for key in path if type(key) is DictKey]
    signature = (rules, json.dumps(settings), paths, key_types, leaves)
    for kept_for, plan in _kept:
        if kept_for == signature:
            return plan
    plan = SavePlan(flat, leaves, rules)
    _kept[:] = [(signature, plan), *_kept[: _PLANS_KEPT - 1]]
    return plan


def _described(value: object, given: object) -> ArraySpec | tuple[type, bool]:
    arg = given if isinstance(given, ocp.SaveArgs) else USUAL_ARGUMENTS
    if not isinstance(value, jax.Array) or arg.shard_axes or arg.aggregate:
        return type(value), arg.aggregate
    if arg.dtype is not None and arg.dtype != value.dtype:
        return type(value), False
    return ArraySpec(value.shape, value.dtype, value.sharding, arg.chunk_byte_size)


def _distinct_names(paths: Sequence[KeyPath]) -> list[str]:
    """Orbax joins a leaf's keys with dots, so {"a.b": x} and {"a": {"b": y}} would share chunks."""
    names = [param_name_from_keypath(path) for path in paths]
    taken: dict[str, KeyPath] = {}
    for name, path in zip(names, paths, strict=True):
        if (other := taken.setdefault(key_prefix(name), path)) is not path:
            first, second = map(jax.tree_util.keystr, (other, path))
            raise ValueError(
                f"the leaves {first} and {second} would both be stored as {name!r}. Rename one."
            )
    return names
