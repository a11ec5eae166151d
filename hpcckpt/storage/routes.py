"""How the bytes of one array get between memory and whole pages of a file."""

from typing import NamedTuple

from hpcckpt.storage.memory import PAGE, Array


class Route(NamedTuple):
    """The bytes from `start` to `stop` move in place. All the others go through `scratch`.

    That holds the `lead` bytes of the first page that come before the array, the array's two ends,
    and what follows it.
    """

    lead: int
    start: int
    stop: int
    middle: Array
    scratch: Array

    @property
    def buffers(self) -> tuple[Array, Array, Array]:
        """In the order of the file."""
        head = self.lead + self.start if self.middle.size else 0
        return self.scratch[:head], self.middle, self.scratch[head:]

    def fill(self, data: Array) -> None:
        """Readies the scratch buffer for a write."""
        lead, start, stop, _, scratch = self
        tail = lead + start
        end = tail + data.size - stop
        if lead:
            scratch[:lead], scratch[lead:tail] = 0, data[:start]
        scratch[tail:end], scratch[end:] = data[stop:], 0


def in_place(offset: int, data: Array, must_be_aligned: bool) -> tuple[int, int]:
    """The start and stop of the bytes that are whole pages of the file, and need no copy."""
    start = -offset % PAGE
    pages = (data.size - start) // PAGE
    if pages <= 0 or (must_be_aligned and (data.ctypes.data + start) % PAGE):
        return 0, 0
    return start, start + pages * PAGE
