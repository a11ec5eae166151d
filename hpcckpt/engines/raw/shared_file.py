"""One file for all ranks, in which a rank's part begins at its number times a stride.

The stride is in the file's name, so a reader needs neither the folder's layout nor a header, which
would have to be read before the probes. The space between two parts is a hole.
"""

import errno
import math
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from hpcckpt.engines.options import BLOCK_UNIT
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import mount_of
from hpcckpt.storage.memory import round_up
from hpcckpt.workload.layout import Layout
from hpcckpt.workload.tensors import ITEM_SIZES

_NAME = re.compile(r"shared-stride-(\d+)\.bin")
_alignments: dict[Path, int] = {}  # By the folder that holds a variant's checkpoints.


class SharedFile(NamedTuple):
    path: Path
    stride: int

    @classmethod
    def create(cls, folder: Path, parts: int, part_bytes: int) -> "SharedFile":
        """Makes the folder and the file, at full size: writes that extend a file take turns."""
        folder.mkdir()
        stride = round_up(part_bytes, _alignment_in(folder))
        path = folder / f"shared-stride-{stride}.bin"
        with path.open("xb") as file:
            try:
                file.truncate(parts * stride)
            except OSError as error:
                cause = f"{error.strerror}, for a file of {parts * stride:,} bytes"
                raise OSError(error.errno, cause, str(path)) from None
        return cls(path, stride)

    @classmethod
    def find(cls, folder: Path) -> "SharedFile":
        named = [match for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))]
        if len(named) != 1:
            cause = f"holds {len(named)} files named shared-stride-*.bin, not 1"
            raise OSError(errno.EIO, cause, str(folder))
        return cls(folder / named[0][0], int(named[0][1]))

    def start_of(self, rank: int) -> int:
        return rank * self.stride


def most_part_bytes(written: Layout, replicas_share_writing: bool) -> int:
    """An upper bound on a rank's part. It visits no rank, so it is quick at any scale."""
    writers, of_device = written.replicas if replicas_share_writing else 1, 0
    for leaf in written.leaves:
        rows, *rest = written.shard_shape(leaf) or (1,)
        of_device += round_up(-(-rows // writers) * math.prod(rest) * ITEM_SIZES[leaf.dtype])
    return of_device * written.devices_per_rank


def _alignment_in(folder: Path) -> int:
    """Asks a new file for its stripe unit. It is cached, so only the warm-up save pays."""
    if folder.parent not in _alignments:
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            unit = kind_of(mount_of(folder)).stripe_unit(Path(file.name))
        _alignments[folder.parent] = math.lcm(BLOCK_UNIT, unit)
    return _alignments[folder.parent]
