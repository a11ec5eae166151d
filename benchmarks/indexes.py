"""The indexes of `orbax-direct` for many writers. They are real, but have no values behind them."""

import asyncio
import multiprocessing
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from orbax.checkpoint._src.serialization import ocdbt_utils, tensorstore_utils

from benchmarks.figures import ratio_row, row
from hpcckpt.direct import catalogue
from hpcckpt.direct.reading import Reader, Shard
from hpcckpt.direct.stores import SavedTree, own_folder_name
from hpcckpt.storage import ocdbt
from hpcckpt.storage.checksums import CHECKSUM_BYTES

_NAMES = [f"{tree}.layers.{n}.w" for tree in ("params", "mu", "nu", "main") for n in range(273)]
_SHARD, _SHARD_BYTES = (256, 1024), 2**20


def measure(scratch: Path, rounds: int) -> list[list[str]]:
    rows, costs = [], []
    for writers in (100, 10_000):
        folder = _indexes(scratch, writers)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            costs.append(list(zip(*pool.map(_find_chunks, [folder] * rounds, 1), strict=True)))
        shutil.rmtree(folder)
        rows.append(row(f"finding chunks among {writers:,} writers, s", costs[-1][0]))
        rows.append(row("and its memory, MiB", costs[-1][1]))
    for name, few, many in zip(("time", "memory"), *costs, strict=True):
        rows.append(ratio_row(f"{name}, 10,000 writers / 100", list(many), list(few), None, 3))

    folder = _indexes(scratch, 1024)
    pairs = [[_merge(folder, by) for by in (ocdbt.merge, _as_orbax)] for _ in range(rounds)]
    own, stock = map(list, zip(*pairs, strict=True))
    rows.append(row("merging 1,024 writers, CPU s", own))
    return [*rows, ratio_row("that / stock Orbax's merge", own, stock, None, 1)]


def _indexes(scratch: Path, writers: int) -> Path:
    folder, length = scratch / f"{writers}-writers", _SHARD_BYTES + CHECKSUM_BYTES
    places = [ocdbt.Location("d/values", n * 2 * _SHARD_BYTES, length) for n in range(len(_NAMES))]
    for writer in range(writers):
        own = folder / own_folder_name(writer)
        (own / "d").mkdir(parents=True)
        keys = (f"{name}/c.{writer}.0" for name in _NAMES)
        ocdbt.write_index(own, dict(zip(keys, places, strict=True)))
    shape = (writers * _SHARD[0], _SHARD[1])
    kind = catalogue.StoredKind(shape, "float32", _SHARD, _SHARD, has_checksums=True)
    listed = catalogue.Catalogue([kind], [tuple(range(writers))], [0], dict.fromkeys(_NAMES, 0))
    (folder / catalogue.FILE).write_bytes(msgspec.json.encode(listed))
    return folder


def _find_chunks(folder: Path) -> tuple[float, float]:
    """In a fresh process, a reader whose shards lie across those of three writers."""
    box = ((50 * _SHARD[0] + 128, 52 * _SHARD[0] + 128), (0, _SHARD[1]))
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    start, before = time.perf_counter(), _peak_mib()
    tree = SavedTree(folder)
    files = Reader(tree, [Shard(array, box) for array in tree.arrays(_NAMES) if array]).files
    seconds = time.perf_counter() - start
    if len(files) != 3:
        raise RuntimeError(f"the chunks were found in {files}")
    return seconds, _peak_mib() - before


def _peak_mib() -> float:
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 2**10


def _merge(folder: Path, by: Callable[[Path], None]) -> float:
    start = time.process_time()
    by(folder)
    seconds = time.process_time() - start
    shutil.rmtree(folder / "d")
    (folder / ocdbt.MANIFEST).unlink()
    return seconds


def _as_orbax(folder: Path) -> None:
    """Its own stores for this tree would have the same entries: one for each leaf and shard."""
    context = tensorstore_utils.get_ts_context(use_ocdbt=True)
    asyncio.run(ocdbt_utils.merge_ocdbt_per_process_files(folder, context, use_zarr3=True))
