"""Where the arrays of one tree lie: packed in OCDBT's large files, or a file for each chunk."""

import abc
import errno
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import tensorstore

from hpcckpt.storage import durable, ocdbt
from hpcckpt.storage.memory import Array
from hpcckpt.storage.ocdbt import Stretch, Value
from hpcckpt.storage.reads import CHECKSUM_BYTES
from hpcckpt.storage.transfer import Transfer, in_parallel
from hpcckpt.storage.zarr import HEADER_NAMES, ZarrArray, key_prefix

_VALUES_FILE = "d/values"


class Store(abc.ABC):
    """One process's view of a tree's folder."""

    driver: str

    def __init__(self, folder: Path, process: int) -> None:
        self.folder, self._process = folder, process

    @abc.abstractmethod
    def add(self, chunks: Mapping[str, Array], transfer: Transfer, checksums: bool) -> None:
        """Writes some of this process's chunks. Their memory is free once it returns."""

    @abc.abstractmethod
    def finish(self, headers: Sequence[ZarrArray], transfer: Transfer) -> None:
        """Writes this process's share of the headers, and makes all of its part durable."""

    @abc.abstractmethod
    def locate(self, lengths: Mapping[str, int]) -> dict[str, Value]:
        """Where each of these chunks is, given the length that each should have."""

    def arrays(self, names: Sequence[str]) -> list[ZarrArray | None]:
        """None for a name that has no header."""
        spec: dict[str, object] = {"driver": "file", "path": f"{self.folder}/"}
        if self.driver == "ocdbt":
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
        return [found.get(name) for name in names]


class PackedStore(Store):
    """Each process writes three files, which Orbax then merges into the tree's own index."""

    driver = "ocdbt"

    def __init__(self, folder: Path, process: int) -> None:
        super().__init__(folder, process)
        self._index: dict[str, Value] = {}  # Of what this process has written so far.
        self._size = 0

    @property
    def _own_folder(self) -> Path:
        # Not ocdbt.process_N, where stock handlers keep the leaves that are no jax.Array.
        return self.folder / f"ocdbt.process_direct{self._process}"

    def add(self, chunks: Mapping[str, Array], transfer: Transfer, checksums: bool) -> None:
        path = self._own_folder / _VALUES_FILE
        path.parent.mkdir(parents=True, exist_ok=True)
        offsets = transfer.append(path, self._size, list(chunks.values()), checksums)
        for (key, data), offset in zip(chunks.items(), offsets, strict=True):
            length = data.nbytes + (CHECKSUM_BYTES if checksums else 0)
            self._index[key], self._size = Stretch(_VALUES_FILE, offset, length), offset + length

    def finish(self, headers: Sequence[ZarrArray], transfer: Transfer) -> None:
        if self._size:
            transfer.sync({self._own_folder / _VALUES_FILE: self._size})
        self._index |= {key_prefix(a.name) + HEADER_NAMES[0]: a.header() for a in headers}
        if self._index:
            (self._own_folder / _VALUES_FILE).parent.mkdir(parents=True, exist_ok=True)
            ocdbt.write_index(self._own_folder, self._index)

    def locate(self, lengths: Mapping[str, int]) -> dict[str, Value]:
        # The tree's index grows with the job. One that reads what it wrote needs only its own.
        found = self._look_up_own(lengths)
        if missing := lengths.keys() - found.keys():
            found |= ocdbt.look_up(self.folder, missing)
        for key, expected in lengths.items():
            value = found.get(key)
            length = value.length if isinstance(value, Stretch) else len(value or b"")
            if length != expected:
                problem = f"chunk {key} holds {length} bytes, not {expected}"
                raise OSError(errno.EIO, problem, str(self.folder))
        return found

    def _look_up_own(self, keys: Collection[str]) -> dict[str, Value]:
        if not (self._own_folder / ocdbt.MANIFEST).exists():
            return {}
        return {
            key: value._replace(file=f"{self._own_folder.name}/{value.file}")
            for key, value in ocdbt.look_up(self._own_folder, keys).items()
            if isinstance(value, Stretch)
        }


class FolderStore(Store):
    """A folder for each leaf and a file for each chunk: Orbax's layout without OCDBT."""

    driver = "file"

    def add(self, chunks: Mapping[str, Array], transfer: Transfer, checksums: bool) -> None:
        files = {self.folder / key: [data] for key, data in chunks.items()}
        folders = _make_parents(files)
        transfer.write(files, checksums)
        in_parallel(durable.fsync, folders)

    def finish(self, headers: Sequence[ZarrArray], transfer: Transfer) -> None:
        files = {self.folder / array.name / HEADER_NAMES[0]: array.header() for array in headers}
        folders = _make_parents(files)
        for path, header in files.items():
            path.write_bytes(header)
        in_parallel(durable.fsync, [*files, *folders])

    def locate(self, lengths: Mapping[str, int]) -> dict[str, Value]:
        return {key: Stretch(key, 0, length) for key, length in lengths.items()}


def _make_parents(files: Iterable[Path]) -> set[Path]:
    folders = {path.parent for path in files}
    in_parallel(lambda folder: folder.mkdir(parents=True, exist_ok=True), folders)
    return folders


def store_in(folder: Path, process: int) -> Store:
    """The store of a tree that has been saved."""
    is_packed = (folder / ocdbt.MANIFEST).exists()
    return (PackedStore if is_packed else FolderStore)(folder, process)
