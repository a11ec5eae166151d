"""The options that every entry point takes. docs/orbax-direct.md describes them."""

from collections.abc import Callable
from dataclasses import dataclass

from hpcckpt.storage.memory import PAGE
from hpcckpt.storage.stages import BeginStage
from hpcckpt.storage.transfer import IoOptions, Transfer

_LEAST_BYTES_IN_FLIGHT = 2**20
_USUAL_IO = IoOptions()


@dataclass(frozen=True, kw_only=True)
class DirectOptions:
    checksums: bool = True
    replica_parallel: bool = False
    bytes_in_flight: int = 0
    io_threads: int = _USUAL_IO.threads
    io_block: int = _USUAL_IO.block
    buffered: bool = False
    insist_on_direct: bool = False
    # For the benchmark. A restore may make several transfers.
    on_stage: BeginStage = lambda _: None
    on_transfer: Callable[[Transfer], None] = lambda _: None

    def __post_init__(self) -> None:
        if self.io_threads < 1 or self.io_block < PAGE or self.io_block % PAGE:
            raise ValueError(f"io_threads must be positive, and io_block a multiple of {PAGE}.")
        if self.buffered and self.insist_on_direct:
            raise ValueError("buffered contradicts insist_on_direct. Keep one.")
        if self.bytes_in_flight and self.bytes_in_flight < _LEAST_BYTES_IN_FLIGHT:
            raise ValueError(
                f"bytes_in_flight={self.bytes_in_flight} is below 1 MiB. It counts bytes: write "
                "8 * 2**30 for 8 GiB, or 0 for Orbax's own limit."
            )

    @property
    def io(self) -> IoOptions:
        return IoOptions(self.io_threads, self.io_block, self.buffered, self.insist_on_direct)

    def limit(self, *of_orbax: int | None) -> int:
        """The strictest limit on bytes in flight; 0 if there is none."""
        return int(min(filter(None, [self.bytes_in_flight, *of_orbax]), default=0))
