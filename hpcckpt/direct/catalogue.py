"""A tree's file that says how each of our arrays is stored, and who wrote each piece of it.

A reader then needs only the indexes of those writers, and not the merged one, which grows with
the job. Stock Orbax ignores the file.
"""

from pathlib import Path

import msgspec

from hpcckpt.direct.json_files import read_or_empty
from hpcckpt.storage.boxes import Box
from hpcckpt.storage.zarr import Trailer, ZarrArray

FILE = "_hpcckpt_catalogue.json"


class StoredKind(msgspec.Struct, frozen=True):
    """What the leaves of one shape, type and sharding have in common."""

    shape: tuple[int, ...]
    dtype: str
    piece_shape: tuple[int, ...]  # What one device writes. It is one chunk, or several.
    chunk_shape: tuple[int, ...]
    has_checksums: bool

    def array(self, name: str) -> ZarrArray:
        trailer = Trailer.CHECKSUM if self.has_checksums else Trailer.NONE
        return ZarrArray(name, self.shape, self.chunk_shape, self.dtype, trailer)

    def piece_number(self, part: Box) -> int:
        """The number, in C order, of the piece that holds this part."""
        number = 0
        for (start, _), length, piece in zip(part, self.shape, self.piece_shape, strict=True):
            number = number * (length // piece) + start // piece
        return number


class Catalogue(msgspec.Struct):
    kinds: list[StoredKind] = []
    writer_lists: list[tuple[int, ...]] = []  # In each, the process that wrote each piece.
    writer_list_of_kind: list[int] = []
    kind_of_leaf: dict[str, int] = {}

    @classmethod
    def read(cls, folder: Path) -> "Catalogue":
        return read_or_empty(folder / FILE, cls)

    def writer(self, name: str, part: Box) -> int | None:
        if (kind := self.kind_of_leaf.get(name)) is None:
            return None
        writers = self.writer_lists[self.writer_list_of_kind[kind]]
        return writers[self.kinds[kind].piece_number(part)]
