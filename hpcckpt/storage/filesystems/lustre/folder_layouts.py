"""The layout that a folder gives to new files, through `lfs getstripe` and `lfs setstripe`."""

import re
from pathlib import Path

from msgspec.structs import replace

from hpcckpt.errors import InputError
from hpcckpt.storage.filesystems.lustre.quotas import free_kib_of_osts
from hpcckpt.storage.filesystems.lustre.tools import run_tool
from hpcckpt.storage.filesystems.striping import UNKNOWN, Component, FileLayout, Striping, describe

_SIZE_UNIT, _SIZE_LIMIT = 2**16, 2**32
_LONGEST_POOL_NAME = 15
_RESERVED_POOL_NAMES = ("none", "inherit", "ignore")


def check(asked: Striping) -> None:
    if asked.stripe_size % _SIZE_UNIT or asked.stripe_size >= _SIZE_LIMIT:
        raise InputError("--stripe-size: Lustre takes multiples of 64KiB, below 4GiB.")
    pool = asked.ost_pool.rpartition(".")[2]
    if len(pool) > _LONGEST_POOL_NAME or pool in _RESERVED_POOL_NAMES:
        raise InputError(
            f"--ost-pool: no pool of Lustre can be named {pool}. `lfs pool_list` shows the names."
        )


def stripe(folder: Path, asked: Striping) -> str:
    striping = _striping_of(folder)
    if not any(asked):
        return striping
    wanted = _with_the_rest_kept(asked, parse(striping))
    if wanted is None:
        return UNKNOWN
    # Lustre takes the name of an empty pool, and then puts the files on any OST.
    if asked.ost_pool and free_kib_of_osts(folder, asked.ost_pool) == []:
        raise InputError(
            f"--ost-pool: Lustre has no OST in a pool named {asked.ost_pool}. "
            "`lfs pool_list` shows the pools."
        )
    reply = run_tool("lfs", *_setstripe(wanted, str(folder)))
    if reply.code is None:
        return UNKNOWN
    if not reply.ok:
        raise InputError(
            f"lfs refuses that layout ({reply.complaint}). Change --stripe-count, --stripe-size or "
            "--ost-pool."
        )
    return _striping_of(folder)


def parse(striping: str) -> FileLayout:
    """Parses what `lfs getstripe` prints. Empty for a mirrored layout, or for an unknown format."""
    layout: list[Component] = []
    for part in striping.split("lcme_extent.e_end:")[1:] or [f"EOF {striping}"]:
        fields = dict(re.findall(r"(\w+): +([^\s:]+)(?!\S)", part))
        end = part.split()[0]
        try:
            # The component before a self-extending one grows into its range.
            if "extension_size" in fields and layout:
                layout[-1] = replace(layout[-1], end=None if end == "EOF" else int(end))
                continue
            component = Component(
                count=int(fields["stripe_count"]),
                size=int(fields["stripe_size"]),
                pool=fields.get("pool", ""),
                end=None if end == "EOF" else int(end),
                on_metadata_server="mdt" in fields.get("pattern", ""),
                is_overstriped="overstriped" in fields.get("pattern", ""),
                is_compressed="compress" in fields.get("pattern", ""),
            )
        except (KeyError, ValueError):
            return ()
        layout.append(component)
    return tuple(layout) if sum(each.end is None for each in layout) <= 1 else ()


def command_to_repeat(folder: str, striping: str) -> list[str]:
    layout = parse(striping)
    return ["lfs", *_setstripe(layout[0], folder)] if len(layout) == 1 else []


def _striping_of(folder: Path) -> str:
    reply = run_tool("lfs", "getstripe", "-d", str(folder))
    striping = " ".join(reply.out.split())
    return striping if reply.ok and "stripe_count:" in striping else UNKNOWN


def _with_the_rest_kept(asked: Striping, layout: FileLayout) -> Component | None:
    """`lfs setstripe` replaces the whole layout, so what is to stay must be given again.

    None if the count should stay, and is unknown.
    """
    if not asked.stripe_count and len(layout) > 1:
        raise InputError(
            f"the folder has a progressive layout ({describe(layout)}), which --stripe-size or "
            "--ost-pool would replace with a plain one. Give --stripe-count too, or leave them out."
        )
    if not asked.stripe_count and not layout:
        return None
    usual = layout[-1] if layout else Component()  # It holds the bulk of a large file.
    return Component(
        count=asked.stripe_count or usual.count,
        size=asked.stripe_size or usual.size,
        pool=asked.ost_pool or usual.pool,
        is_overstriped=usual.is_overstriped and not asked.stripe_count,
    )


def _setstripe(component: Component, folder: str) -> list[str]:
    count = "-C" if component.is_overstriped else "-c"
    options = {count: component.count, "-S": component.size, "-p": component.pool}
    words = [word for flag, value in options.items() if value for word in (flag, str(value))]
    return ["setstripe", *words, folder]
