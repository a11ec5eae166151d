"""Restores plain arrays without Orbax's bookkeeping for each leaf.

That bookkeeping takes as long for a thousand leaves as reading a gigabyte. It has nothing to decide
where the target has the stored structure, and asks for one of our arrays in its stored shape and
type, on a given sharding. Orbax restores the other leaves, as a flat tree of their names.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import msgspec
from orbax.checkpoint._src.metadata.tree import InternalTreeMetadata, KeyMetadataEntry
from orbax.checkpoint._src.tree.utils import is_empty_or_leaf

from hpcckpt.direct import catalogue, file_checksums
from hpcckpt.direct.metadata import TREE_METADATA
from hpcckpt.direct.restoring import Target, restore, target_if_readable
from hpcckpt.direct.stores import SavedTree
from hpcckpt.direct.tree_handler import DirectTreeHandler
from hpcckpt.direct.type_handlers import DirectArrayHandler, is_local


class _Key(msgspec.Struct, frozen=True):
    key: str
    key_type: int


class _Entry(msgspec.Struct):
    key_metadata: tuple[_Key, ...]
    value_metadata: msgspec.Raw


class _Stored(msgspec.Struct):
    """What is needed here of Orbax's _METADATA."""

    tree_metadata: dict[str, _Entry]


@dataclasses.dataclass
class _FixedMetadata:
    """Stands in for Orbax's reader of _METADATA."""

    metadata: InternalTreeMetadata

    async def read_metadata_file(self, _: object) -> InternalTreeMetadata:
        return self.metadata


def restore_tree(
    handler: DirectTreeHandler, directory: Any, target: Any, arguments: Callable[[Any], object]
) -> Any:
    """`arguments` makes Orbax's arguments for a target."""
    structure: Any
    flat, structure = jax.tree.flatten_with_path(target, is_leaf=is_empty_or_leaf)
    entries = _entries_of(handler, directory, [path for path, _ in flat])
    if not entries:
        return handler.restore(directory, arguments(target))

    file_checksums.verify(Path(directory))
    tree, limit = SavedTree(Path(directory)), handler._restore_concurrent_bytes
    names = [".".join([key.key for key in entry.key_metadata]) for entry in entries]
    ours: dict[str, Target] = {}
    others, stored = {}, {}
    for name, (_, leaf), entry in zip(names, flat, entries, strict=True):
        kind = tree.catalogue.kind_of_leaf.get(name)
        if kind is not None and isinstance(leaf, jax.ShapeDtypeStruct | jax.Array):
            array = tree.catalogue.kinds[kind].array(name)
            if own := target_if_readable(array, leaf.shape, leaf.dtype, leaf.sharding, True, limit):
                ours[name] = own
                continue
        others[name], stored[name] = leaf, msgspec.json.decode(entry.value_metadata)

    found = {}
    if others:
        of_others = copy.copy(handler)
        of_others._metadata_manager = _FixedMetadata(_flat_metadata(stored))  # type: ignore[assignment]
        found = of_others.restore(directory, arguments(others))
    found |= zip(ours, restore(tree, [*ours.values()], handler.options, limit), strict=True)
    return structure.unflatten([found[name] for name in names])


def _entries_of(
    handler: DirectTreeHandler, directory: Any, paths: list[Any]
) -> list[_Entry] | None:
    """The stored entry of each path, if the fast path is safe and the tree has just these paths."""
    is_plain = isinstance(handler.arrays, DirectArrayHandler) and handler.arrays.reads_plainly
    if not is_plain or handler._pytree_metadata_options.support_rich_types:
        return None
    ours = (directory / name for name in (catalogue.FILE, file_checksums.FILE))
    if not (all(paths) and is_local(directory) and all(file.exists() for file in ours)):
        return None
    try:
        stored = msgspec.json.decode((directory / TREE_METADATA).read_bytes(), type=_Stored)
    except (OSError, ValueError):
        return None  # The usual way names the damage.
    entries = {entry.key_metadata: entry for entry in stored.tree_metadata.values()}
    as_stored = functools.cache(_as_stored)
    keys = [tuple(map(as_stored, path)) for path in paths]
    is_same = len(keys) == len(entries) and entries.keys() == set(keys)
    return [entries[key] for key in keys] if is_same else None


def _as_stored(key: object) -> _Key:
    return _Key(**KeyMetadataEntry.build((key,)).to_json()[0])


def _flat_metadata(values: dict[str, object]) -> InternalTreeMetadata:
    entries = {
        name: {
            "key_metadata": KeyMetadataEntry.build((jax.tree_util.DictKey(name),)).to_json(),
            "value_metadata": value,
        }
        for name, value in values.items()
    }
    layout = ("use_ocdbt", "use_zarr3", "store_array_data_equal_to_fill_value")
    return InternalTreeMetadata.from_json({"tree_metadata": entries} | dict.fromkeys(layout, True))
