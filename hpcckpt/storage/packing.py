"""Lays chunks out one after another in a file, as system calls that O_DIRECT accepts.

A large chunk begins as far into a page as it does in memory, so that its whole pages are written
from where they lie. Its two ends, the checksums and the small chunks are copied to one buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hpcckpt.storage import checksums
from hpcckpt.storage.memory import JAX_ALIGNMENT, PAGE, Array, allocate, as_bytes, round_up

_WORTH_A_PAGE = 16 * PAGE  # From this size, a page of padding costs less than a copy.
_MOST_BUFFERS = 1000  # Linux allows 1,024 in a call.


@dataclass
class Call:
    """One pwritev, of whole pages. It ends on a multiple of the block size where it can."""

    offset: int
    buffers: list[memoryview] = field(default_factory=list)
    data_bytes: int = 0  # The size of the chunks that end in it.
    to_checksum: list[tuple[memoryview, memoryview]] = field(default_factory=list)

    def add_checksums(self) -> None:
        """Left to the thread that writes it, so that several threads share the work."""
        for chunk, place in self.to_checksum:
            place[:] = checksums.of(chunk)


class Packing:
    """The layout of chunks that are appended to a file of `size` bytes."""

    def __init__(self, chunks: Sequence[Array], size: int, block: int, checksummed: bool) -> None:
        self.size = round_up(size)
        self.offsets: list[int] = []
        self.calls = [Call(self.size)]
        self._block = block
        lengths = [chunk.nbytes for chunk in chunks]
        trailers = [checksums.length(n, checksums.block_bytes(n)) * checksummed for n in lengths]
        most = sum(n if n < _WORTH_A_PAGE else 2 * PAGE for n in lengths) + sum(trailers)
        self._copies = allocate(most + 2 * PAGE * (len(chunks) + 1)).data
        self._taken = self._copied = 0  # Offsets in `_copies`. No call has what is between them.
        for chunk, trailer in zip(chunks, trailers, strict=True):
            self._add(as_bytes(chunk), trailer)
        self._take_copies()
        self.calls = [call for call in self.calls if call.buffers]

    def _add(self, chunk: Array, trailer: int) -> None:
        data = rest = chunk.data
        if len(data) < _WORTH_A_PAGE:
            if self.size + len(data) - self.calls[-1].offset > self._block:
                self._skip(-self.size % PAGE)
                self._take_copies()
                self.calls.append(Call(self.size))
            self._skip(-self.size % JAX_ALIGNMENT)
            self.offsets.append(self.size)
        else:
            address = chunk.ctypes.data
            self._skip((address - self.size) % PAGE)
            self.offsets.append(self.size)
            start = -address % PAGE
            stop = len(data) - (len(data) - start) % PAGE
            self._copy(data[:start])
            self._take_copies()
            self._take_in_place(data[start:stop])
            rest = data[stop:]
        self._copy(rest)
        call = self.calls[-1]
        call.data_bytes += len(data)
        if trailer:
            call.to_checksum.append((data, self._copies[self._copied : self._copied + trailer]))
            self._skip(trailer)

    def _skip(self, nbytes: int) -> None:
        self._copied += nbytes
        self.size += nbytes

    def _copy(self, data: memoryview) -> None:
        self._copies[self._copied : self._copied + len(data)] = data
        self._skip(len(data))

    def _take_copies(self) -> None:
        if self._copied > self._taken:
            self.calls[-1].buffers.append(self._copies[self._taken : round_up(self._copied)])
            self._taken = self._copied

    def _take_in_place(self, pages: memoryview) -> None:
        while len(pages):
            call = self.calls[-1]
            room = round_up(call.offset + 1, self._block) - self.size
            if room <= 0 or len(call.buffers) >= _MOST_BUFFERS:
                self.calls.append(Call(self.size))
            else:
                call.buffers.append(pages[:room])
                self.size += len(call.buffers[-1])
                pages = pages[room:]
