"""Where the arrays of one tree lie: packed in OCDBT's large files, or a file for each chunk."""

import contextlib
import errno
from collections.abc import Mapping, Sequence
from pathlib import Path

import tensorstore

from hpcckpt.direct.catalogue import Catalogue
from hpcckpt.storage import ocdbt
from hpcckpt.storage.batches import batched_by_bytes
from hpcckpt.storage.checksums import CHECKSUM_BYTES
from hpcckpt.storage.memory import Array
from hpcckpt.storage.ocdbt import Location, Value
from hpcckpt.storage.transfer import Transfer, in_parallel
from hpcckpt.storage.zarr import HEADER_NAMES, ZarrArray, key_prefix

_VALUES_FILE = "d/values"


def own_folder_name(process: int) -> str:
    # Not ocdbt.process_N, where stock Orbax keeps the leaves that it writes.
    return f"{ocdbt.PROCESS_PREFIX}direct{process}"


class OwnStore:
    """What one process writes: its values, their index and its manifest."""

    def __init__(self, tree: Path, process: int, checksums: bool, most_file_bytes: int) -> None:
        self._folder = tree / own_folder_name(process)
        self._checksums, self._most_file_bytes = checksums, most_file_bytes or float("inf")
        self._index: dict[str, Value] = {}
        self._sizes: dict[str, int] = {}

    def add(self, chunks: Mapping[str, Array], transfer: Transfer) -> None:
        """Writes the chunks. Their memory may be reused once it returns."""
        keys, trailer = iter(chunks), CHECKSUM_BYTES if self._checksums else 0
        (self._folder / _VALUES_FILE).parent.mkdir(parents=True, exist_ok=True)
        for batch in batched_by_bytes(chunks.values(), self._most_file_bytes):
            file = self._file_with_room(sum(chunk.nbytes for chunk in batch))
            offsets, self._sizes[file] = transfer.append(
                self._folder / file, self._sizes.get(file, 0), batch, self._checksums
            )
            for chunk, offset in zip(batch, offsets, strict=True):
                self._index[next(keys)] = Location(file, offset, chunk.nbytes + trailer)

    def finish(self, headers: dict[str, bytes], fingerprint: int, transfer: Transfer) -> None:
        """Writes the index, and fsyncs everything."""
        if self._index or headers:
            (self._folder / _VALUES_FILE).parent.mkdir(parents=True, exist_ok=True)
            index = ocdbt.write_index(self._folder, self._index | headers, fingerprint)
            transfer.sync({self._folder / file: size for file, size in self._sizes.items()}, index)

    def _file_with_room(self, nbytes: int) -> str:
        if not self._sizes:
            return _VALUES_FILE
        file, size = next(reversed(self._sizes.items()))
        fits = size + nbytes <= self._most_file_bytes
        return file if fits else f"{_VALUES_FILE}.{len(self._sizes)}"


def check_writers(tree: Path, primary: int) -> None:
    """Checks before the commit that every writer has saved its part of this same tree."""

    def fingerprint(process: int) -> int:
        try:
            return ocdbt.tag_of(tree / own_folder_name(process))
        except FileNotFoundError:
            raise ValueError(
                f"process {process} has written none of its arrays to {tree}. Every process must "
                "save the same tree to the same folder, on a file system that they all share."
            ) from None

    writers = sorted({primary}.union(*Catalogue.read(tree).writer_lists))
    found = dict(zip(writers, in_parallel(fingerprint, writers), strict=True))
    for process in writers:
        if found[process] != found[primary]:
            raise ValueError(
                f"processes {primary} and {process} have saved different arrays to {tree}. Their "
                "names, shapes, types and options must be the same on every process."
            )


class SavedTree:
    """A tree's folder, whoever wrote it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.catalogue = Catalogue.read(folder)
        self._is_packed = bool(self.catalogue.kinds) or (folder / ocdbt.MANIFEST).exists()

    def arrays(self, names: Sequence[str]) -> list[ZarrArray | None]:
        """How each named array is stored. None for a name that is no array."""
        kinds, listed = self.catalogue.kinds, self.catalogue.kind_of_leaf
        others = [name for name in names if name not in listed]
        found = self._from_headers(others) if others else {}
        return [kinds[listed[n]].array(n) if n in listed else found.get(n) for n in names]

    def locate(
        self, lengths: Mapping[str, int], writers: Mapping[int, list[str]]
    ) -> dict[str, Value]:
        """Finds each chunk, and checks its length. `writers` lists the keys of known writers."""
        if not self._is_packed:
            return {key: Location(key, 0, length) for key, length in lengths.items()}
        found: dict[str, Value] = {}
        for own in in_parallel(lambda writer: self._look_up_own(writer, writers[writer]), writers):
            found |= own
        if missing := lengths.keys() - found.keys():
            found |= ocdbt.look_up(self.folder, missing)
        for key, expected in lengths.items():
            value = found.get(key)
            length = value.length if isinstance(value, Location) else len(value or b"")
            if length != expected:
                problem = f"chunk {key} holds {length} bytes, not {expected}"
                raise OSError(errno.EIO, problem, str(self.folder / ocdbt.MANIFEST))
        return found

    def _look_up_own(self, writer: int, keys: list[str]) -> dict[str, Value]:
        name = own_folder_name(writer)
        with contextlib.suppress(OSError):  # The merged index has the same entries.
            return ocdbt.look_up(self.folder / name, keys, f"{name}/")
        return {}

    def _from_headers(self, names: Sequence[str]) -> dict[str, ZarrArray]:
        spec = ocdbt.files_in(self.folder)
        if self._is_packed:
            spec = {"driver": "ocdbt", "base": spec}
        # With a cache, the index is read once, and not once for each leaf.
        context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 2**28}})
        store = tensorstore.KvStore.open(spec, context=context).result()
        found: dict[str, ZarrArray] = {}
        for header_name in HEADER_NAMES:
            with tensorstore.Batch() as batch:
                reads = {
                    name: store.read(key_prefix(name) + header_name, batch=batch)
                    for name in names
                    if name not in found
                }
            for name, read in reads.items():
                if read.result().state == "value":
                    found[name] = ZarrArray.parse(name, read.result().value)
        return found
