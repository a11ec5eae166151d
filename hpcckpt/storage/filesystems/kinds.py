"""The one table of file systems. The login node, the ranks and the collector all read it."""

from dataclasses import replace

from hpcckpt.storage.filesystems.base import FileSystem
from hpcckpt.storage.filesystems.lustre import LUSTRE
from hpcckpt.storage.filesystems.mounts import LOOP_DEVICES, RAM_DISKS, Mount
from hpcckpt.storage.filesystems.nfs import NFS

_MEMORY = FileSystem("memory", ("tmpfs", "ramfs", "devtmpfs", "rootfs"), in_memory=True)

# Not overlayfs or bindfs: what lies below them may be cached on this node, unseen by the probes.
FILE_SYSTEMS = (
    FileSystem(
        "ext2/3/4, XFS", ("ext2", "ext3", "ext4", "xfs"), page_cache_only=True, counts_fetches=True
    ),
    # They may compress, so fewer bytes are fetched than are read.
    FileSystem("Btrfs, F2FS", ("btrfs", "f2fs"), page_cache_only=True),
    NFS,
    LUSTRE,
    FileSystem("DAOS (dfuse)", ("fuse.daos",), page_cache_only=True, remote=True),
    FileSystem("GPFS", ("gpfs",), own_cache=True, remote=True),
    FileSystem(
        "CephFS (kernel client)",
        ("ceph",),
        page_cache_only=True,
        direct_bypasses_cache=True,
        remote=True,
        cache_per_mount=True,
    ),
    FileSystem(
        "CephFS (ceph-fuse)",
        ("fuse.ceph-fuse",),
        own_cache=True,
        direct_bypasses_cache=True,
        remote=True,
        cache_per_mount=True,
    ),
    FileSystem("BeeGFS, DVS, PanFS, WekaFS", ("beegfs", "dvs", "panfs", "wekafs"), remote=True),
    FileSystem("ZFS", ("zfs",), own_cache=True),
    _MEMORY,
)


def kind_of(mount: Mount) -> FileSystem:
    if mount.source.startswith(RAM_DISKS):
        return _MEMORY
    if mount.source.startswith(LOOP_DEVICES):  # The backing file has a page cache of its own.
        return FileSystem(f"{mount.type} on a loop device")
    known = (kind for kind in FILE_SYSTEMS if mount.type in kind.mount_types)
    kind = next(known, FileSystem(mount.type))
    # Eviction does not reach a cache on disk, and only a counter of bytes sees past it.
    if mount.caches_on_disk:
        own_cache = not kind.counts_fetches
        return replace(kind, page_cache_only=False, own_cache=own_cache, cache_per_mount=False)
    return kind


def kinds_named(word: str) -> list[FileSystem]:
    """The kinds that `--expect-filesystem WORD` would accept."""
    return [k for k in FILE_SYSTEMS if any(Mount(each).is_a(word) for each in k.mount_types)]
