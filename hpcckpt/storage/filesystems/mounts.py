"""Finds the mount that holds a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from hpcckpt.masking import mask_passwords

RAM_DISKS = ("/dev/ram", "/dev/zram")
LOOP_DEVICES = ("/dev/loop",)
_BLOCK_DEVICES = Path("/sys/class/block")


class Mount(msgspec.Struct, frozen=True):
    type: str = "unknown"
    source: str = ""  # A RAM disk or loop device, where one lies anywhere below the mounted device.
    point: str = ""
    caches_on_disk: bool = False  # FS-Cache (the `fsc` option) keeps copies on a local disk.

    def is_a(self, kind: str) -> bool:
        """`daos` matches `fuse.daos`, and `nfs` matches `nfs4`."""
        return kind.lower() in (self.type, *self.type.rstrip("4").split("."))


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def mount_of(path: Path) -> Mount:
    import psutil  # Slow to import, and most commands need no mount.

    target, found = nearest_existing(path).resolve(), Mount()
    for mounted in psutil.disk_partitions(all=True):
        # A later mount hides the earlier ones below its point. Only the root may be listed late.
        is_late_root = mounted.mountpoint == "/" and found.point not in ("", "/")
        if target.is_relative_to(mounted.mountpoint) and not is_late_root:
            options = [option.partition("=")[0] for option in mounted.opts.split(",")]
            source = mask_passwords(mounted.device)
            found = Mount(mounted.fstype, source, mounted.mountpoint, "fsc" in options)
    for device in _devices_in(found.source):
        if device.startswith(RAM_DISKS + LOOP_DEVICES):
            return Mount(found.type, device, found.point)
    return found


def options_of(mount: Mount) -> str:
    import psutil

    found = [each for each in psutil.disk_partitions(all=True) if each.mountpoint == mount.point]
    return mask_passwords(found[-1].opts) if found else ""


def _devices_in(source: str) -> Iterator[str]:
    """The device, and those that LVM, RAID or encryption has built it from."""
    if source.startswith("/dev/"):
        device = os.path.realpath(source)
        yield device
        block = _BLOCK_DEVICES / os.path.basename(device)
        disk = block.resolve().parent if (block / "partition").exists() else block
        for below in disk.glob("slaves/*"):
            yield from _devices_in(f"/dev/{below.name}")
