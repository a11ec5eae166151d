"""A kind of file system: what is known to hold on it, and what can be asked of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from hpcckpt.errors import InputError
from hpcckpt.storage.byte_ranges import WHOLE_FILE, Ranges
from hpcckpt.storage.filesystems.mounts import Mount
from hpcckpt.storage.filesystems.room import Room, free_room
from hpcckpt.storage.filesystems.striping import FileLayout, StoredFile, Striping


class TargetCounters(NamedTuple):
    """A client's traffic with one storage target, in both directions."""

    bytes: int
    request_seconds: float  # Summed over the requests, of which several are under way at once.


class Traffic(NamedTuple):
    """A client's counters, which cover all programs on the node. Only differences mean anything."""

    fetched_bytes: int  # Over the network.
    is_exact: bool = True  # Else `fetched_bytes` is an upper bound.
    read_bytes: int = 0  # By programs, whether from the cache or not.
    targets: Mapping[int, TargetCounters] = {}  # By index.


class DirectAbove(NamedTuple):
    """The sizes from which a client turns a buffered call into direct I/O."""

    write: int
    read: int


@dataclass(frozen=True)
class FileSystem:
    """A trait is true only if it is known to hold. A kind that can do more overrides methods."""

    name: str
    mount_types: tuple[str, ...] = ()
    in_memory: bool = False
    page_cache_only: bool = False  # Its only client cache is the page cache, which mincore sees.
    own_cache: bool = False  # It has a client cache that eviction does not reach.
    # Any user can count the bytes that storage delivers: those of the process on a local disk, and
    # those of the whole node on a remote one.
    counts_fetches: bool = False
    direct_bypasses_cache: bool = False  # O_DIRECT bypasses every client cache in memory.
    remote: bool = False  # A node caches only what it has itself written or read.
    cache_per_mount: bool = False  # Two mounts in one kernel share no cache.

    stripes: ClassVar[bool] = False  # Its files lie on targets, and users choose how.
    counts_traffic: ClassVar[bool] = False  # `traffic` may have an answer.
    tool_timeout: ClassVar[float] = 0  # The longest wait for one of its tools, in seconds.
    mount_for_locks: ClassVar[str] = "a mount with locks"

    @property
    def can_prove_cold(self) -> bool:
        return any(
            (self.page_cache_only, self.counts_fetches, self.direct_bypasses_cache, self.remote)
        )

    def rooms(self, folder: Path, layout: FileLayout, file_sizes: Sequence[int]) -> list[Room]:
        """Every limit on new files in the folder, which will have this layout and these sizes."""
        return [free_room(folder)]

    def traffic(self, mount: Mount) -> Traffic | None:
        """The client's counters. None where this user cannot read them."""
        return None

    def is_on_node_disk(self, path: Path) -> bool | None:
        """Whether the client keeps a copy of this file on a disk of its own. None: unknown."""
        return False

    def direct_above(self, mount: Mount) -> DirectAbove | None:
        return None

    def check_striping(self, asked: Striping) -> None:
        """Raises InputError for what no file system of this kind would take."""

    def stripe(self, folder: Path, asked: Striping) -> str:
        """Sets what is asked for, and returns the folder's layout as its own tool prints it.

        Raises InputError if that is refused. If the tool does not answer, the layout is unknown.
        """
        if any(asked):
            raise InputError(
                f"{self.name} has no stripes or pools. Leave out --stripe-count, --stripe-size and "
                "--ost-pool, or give another --checkpoint-folder."
            )
        return ""

    def layout_in(self, striping: str) -> FileLayout:
        """Parses the text that `stripe` has returned."""
        return ()

    def command_to_stripe(self, folder: str, striping: str) -> list[str]:
        """The command that gives another folder the plain layout that `stripe` has returned."""
        return []

    def stripe_unit(self, path: Path) -> int:
        """Writers of this file share no stripe or block if they split it at multiples of this."""
        return path.stat().st_blksize

    def stored_file(self, path: Path, wanted: Ranges = WHOLE_FILE) -> StoredFile | None:
        """Where those bytes of a file lie. None if that is unknown."""
        return None
