"""The index of an OCDBT store, which maps keys to locations in large files.

The format is that of TensorStore's `ocdbt` driver. TensorStore reads it for us, but it cannot
write an index for files that it has not written itself.
"""

import bisect
import errno
import re
import struct
import time
import uuid
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tensorstore
from fastcrc import crc32

MANIFEST = "manifest.ocdbt"
_NODE_FILE = "d/index"
_MANIFEST_MAGIC, _NODE_MAGIC = 0x0CDB3A2A, 0x0CDB20DE
# Orbax's configuration of a process's store.
_MOST_INLINE_BYTES, _MOST_NODE_BYTES, _VERSION_TREE_ARITY_LOG2 = 1024, 100_000_000, 4
_SINGLE_MANIFEST, _ZSTD, _ZSTD_LEVEL = 0, 1, 0
# With Orbax's 100 MB, a reader of one key would decode the entries of thousands of writers.
_MOST_MERGED_NODE_BYTES = 2**20
_TAG, _TAG_OFFSET = struct.Struct("<I"), 14  # The id follows the frame of the manifest.
PROCESS_PREFIX = "ocdbt.process_"  # Of the folder of a process's own store.


class Location(NamedTuple):
    """Where a value lies."""

    file: str  # Relative to the store's folder.
    offset: int
    length: int


Value = Location | bytes  # The index holds small values itself.


def write_index(folder: Path, values: Mapping[str, Value], tag: int = 0) -> list[Path]:
    """Writes a store of one node, whose files are in `folder/d`. Returns what to fsync.

    `tag` is any 32 bits. They become the start of the store's id, which is otherwise random.
    """
    node = _leaf_node({key.encode(): value for key, value in values.items()})
    locations = [value for value in values.values() if isinstance(value, Location)]
    config = (
        _TAG.pack(tag)
        + uuid.uuid4().bytes[_TAG.size :]
        + _varints([_SINGLE_MANIFEST, _MOST_INLINE_BYTES, _MOST_NODE_BYTES])
        + bytes([_VERSION_TREE_ARITY_LOG2])
        + _varints([_ZSTD])
        + struct.pack("<i", _ZSTD_LEVEL)
    )
    versions, generation, root_height, file_number, offset, older_versions = 1, 1, 0, 0, 0, 0
    only_version = (
        _varints([versions, generation, root_height, file_number, offset, len(node)])
        + _varints([len(values), len(node), sum(location.length for location in locations)])
        + struct.pack("<Q", time.time_ns())
    )
    manifest = config + _file_table([_NODE_FILE]) + only_version + _varints([older_versions])
    (folder / _NODE_FILE).write_bytes(node)
    (folder / MANIFEST).write_bytes(_framed(_MANIFEST_MAGIC, manifest))
    return [folder / _NODE_FILE, folder / MANIFEST, folder / "d", folder]


def tag_of(folder: Path) -> int:
    """The `tag` that `write_index` was given for this store."""
    return int(_TAG.unpack_from((folder / MANIFEST).read_bytes(), _TAG_OFFSET)[0])


def merge(folder: Path) -> None:
    """Makes the folder's own index from those of its processes. It copies no large value."""
    context = tensorstore.Context()  # Only stores that share one can be merged.

    def begin_opening(path: Path, **config: object) -> tensorstore.Future:
        spec = {"driver": "ocdbt", "base": files_in(path)}
        known = {"config": config, "assume_config": True} if config else {}
        return tensorstore.KvStore.open(spec | known, context=context)

    merged = begin_opening(
        folder,
        max_inline_value_bytes=_MOST_INLINE_BYTES,
        max_decoded_node_bytes=_MOST_MERGED_NODE_BYTES,
        manifest_kind="single",
    )
    stores = [begin_opening(path) for path in sorted(folder.glob(f"{PROCESS_PREFIX}*"))]
    with tensorstore.Transaction(atomic=True) as transaction:
        into = merged.result().with_transaction(transaction)
        for copy in [store.result().experimental_copy_range_to(into) for store in stores]:
            copy.result()


def look_up(folder: Path, keys: Collection[str], file_prefix: str = "") -> dict[str, Value]:
    """The values of those keys that the store has. It reads only the nodes that may hold one."""
    base = tensorstore.KvStore.open(files_in(folder)).result()
    root = _dump(base, None)["versions"][-1]["root"]
    found: dict[str, Value] = {}
    wanted = sorted(key.encode() for key in keys)
    pending = [(root["location"], b"", wanted)] if "location" in root else []
    while pending:
        location, prefix, wanted = pending.pop()
        node = _dump(base, location)
        entries = node["entries"]
        if node["height"] == 0:
            by_key = {prefix + entry["key"]: entry for entry in entries}
            found |= {k.decode(): _value(by_key[k], file_prefix) for k in wanted if k in by_key}
            continue
        # A child holds the keys from its own up to its right neighbour's.
        starts = [bisect.bisect_left(wanted, prefix + entry["key"]) for entry in entries]
        for entry, start, stop in zip(entries, starts, [*starts[1:], len(wanted)], strict=True):
            if start < stop:
                below = prefix + entry["subtree_common_prefix"]
                pending.append((entry["location"], below, wanted[start:stop]))
    return found


def files_in(folder: Path) -> dict[str, object]:
    """TensorStore's spec of a folder. It refuses a path with "..", as in "../checkpoints"."""
    return {"driver": "file", "path": f"{folder.resolve() if '..' in folder.parts else folder}/"}


def reason_of(error: BaseException) -> str:
    """TensorStore's message, without the specs and the places in its source that follow it."""
    return re.split(r" \[[\w ]+='", str(error))[0]


def _dump(base: tensorstore.KvStore, location: str | None) -> Any:
    """Decodes the node at this location, or the manifest for None."""
    try:
        if (dumped := tensorstore.ocdbt.dump(base, location).result()) is not None:
            return dumped
        reason = "it is missing"
    except ValueError as error:  # TensorStore's, which may name no file.
        reason = reason_of(error)
    file = _parse_location(location).file if location else MANIFEST
    raise OSError(errno.EIO, f"the index is damaged ({reason})", base.path + file)


def _value(entry: Mapping[str, Any], file_prefix: str) -> Value:
    if isinstance(inline := entry.get("inline_value"), bytes):
        return inline
    return _parse_location(entry["indirect_value"], file_prefix)


def _parse_location(location: str, file_prefix: str = "") -> Location:
    _, base_path, relative_path, offset, length = location.split(":")
    return Location(file_prefix + base_path + relative_path, int(offset), int(length))


def _leaf_node(values: dict[bytes, Value]) -> bytes:
    """Encodes a B-tree leaf, field by field over all entries, and with no shared prefixes."""
    keys = sorted(values)
    ordered = [values[key] for key in keys]
    locations = [value for value in ordered if isinstance(value, Location)]
    files = sorted({location.file for location in locations})
    numbers = {file: number for number, file in enumerate(files)}
    height = 0
    columns = [
        bytes([height]),
        _file_table(files),
        _varints([len(keys)]),
        _varints(0 for _ in keys[1:]),
        _varints(map(len, keys)),
        *keys,
        _varints(v.length if isinstance(v, Location) else len(v) for v in ordered),
        _varints(isinstance(value, Location) for value in ordered),
        _varints(numbers[location.file] for location in locations),
        _varints(location.offset for location in locations),
        *(value for value in ordered if isinstance(value, bytes)),
    ]
    return _framed(_NODE_MAGIC, b"".join(columns))


def _file_table(files: list[str]) -> bytes:
    paths = [file.encode() for file in files]
    shared_prefixes, base_lengths = [0] * (len(paths) - 1), [0] * len(paths)
    lengths = _varints([len(paths), *shared_prefixes, *map(len, paths), *base_lengths])
    return lengths + b"".join(paths)


def _framed(magic: int, body: bytes) -> bytes:
    version_and_compression = _varints([0, 0])
    length = 4 + 8 + len(version_and_compression) + len(body) + 4
    content = struct.pack(">I", magic) + struct.pack("<Q", length) + version_and_compression + body
    return content + struct.pack("<I", crc32.iscsi(content))


def _varints(numbers: Iterable[int]) -> bytes:
    """Seven bits a byte, lowest first; the top bit says that more follow."""
    encoded = bytearray()
    for number in numbers:
        while number >= 0x80:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)
