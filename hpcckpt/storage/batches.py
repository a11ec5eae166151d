"""Batches of a limited number of bytes."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar


class HasBytes(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=HasBytes)


def batched_by_bytes(items: Iterable[T], most_bytes: float) -> Iterator[list[T]]:
    """Keeps the items' order. An item that exceeds the limit is a batch of its own."""
    batch: list[T] = []
    filled = 0
    for item in items:
        nbytes = item.nbytes
        if batch and filled + nbytes > most_bytes:
            yield batch
            batch, filled = [], 0
        batch.append(item)
        filled += nbytes
    if batch:
        yield batch
