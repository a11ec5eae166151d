"""Batches of a limited number of bytes."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar


class HasBytes(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=HasBytes)


def batched_by_bytes(items: Iterable[T], most_bytes: float) -> Iterator[list[T]]:
    """In their order. An item that is larger than that is a group of its own."""
    group: list[T] = []
    filled = 0
    for item in items:
        nbytes = item.nbytes
        if group and filled + nbytes > most_bytes:
            yield group
            group, filled = [], 0
        group.append(item)
        filled += nbytes
    if group:
        yield group
