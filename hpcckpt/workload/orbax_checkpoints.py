"""What a real Orbax checkpoint holds, from its metadata alone. Login nodes load no JAX for it."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from hpcckpt.errors import InputError
from hpcckpt.storage.zarr import ZarrArray
from hpcckpt.workload.tensors import Shape

TREE_METADATA = "_METADATA"
ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP = re.compile(r"(?:.*[_-])?(\d+)")


class StoredArray(NamedTuple):
    name: str
    shape: Shape
    dtype: str
    chunk_shape: Shape
    has_checksums: bool
    is_bare: bool  # Its chunks are its bytes, with no compression.


def trees_in(checkpoint: Path) -> list[Path]:
    """The folders that hold a tree: the checkpoint's own, or one for each of its items."""
    files = [*checkpoint.glob(TREE_METADATA), *checkpoint.glob(f"*/{TREE_METADATA}")]
    return sorted(file.parent for file in files)


def newest_step(folder: Path) -> tuple[Path, list[str]]:
    """The folder if it is one checkpoint, and else its newest step that is finished.

    The list names the newer steps whose saves never finished.
    """
    if (folder / "checkpoints").is_dir() and not trees_in(folder):  # MaxText's folder of a run.
        folder = folder / "checkpoints"
    named = {
        path: _STEP.fullmatch(path.name.partition(_UNFINISHED)[0]) for path in folder.iterdir()
    }
    steps = {path: int(number[1]) for path, number in named.items() if number and path.is_dir()}
    is_one = any((folder / name).exists() for name in (TREE_METADATA, "_CHECKPOINT_METADATA"))
    passed_over: list[str] = []
    for step in [folder] if is_one or not steps else sorted(steps, key=steps.__getitem__)[::-1]:
        if not _is_finished(step):
            passed_over.append(step.name)
        elif trees_in(step):
            return step, passed_over
        else:
            raise InputError(
                f"{step} has no {TREE_METADATA}, nor has any folder in it. Give an Orbax "
                "checkpoint, a CheckpointManager's folder, or a run of hpcckpt's."
            )
    raise InputError(f"the save of {folder / passed_over[0]} never finished. Give another step.")


def _is_finished(step: Path) -> bool:
    file = step / "_CHECKPOINT_METADATA"
    has_no_commit = file.exists() and not json.loads(file.read_bytes()).get(
        "commit_timestamp_nsecs", 1
    )
    return not (has_no_commit or any(_UNFINISHED in part for part in step.parts[-2:]))


def tree_metadata(tree: Path) -> dict[str, Any]:
    metadata: dict[str, Any] = json.loads((tree / TREE_METADATA).read_bytes())
    return metadata


def name_of(entry: dict[str, Any]) -> str:
    """The name of a leaf, from its entry in the tree's metadata."""
    return ".".join(str(part["key"]) for part in entry["key_metadata"])


def arrays_in(tree: Path) -> list[StoredArray]:
    import tensorstore

    metadata = tree_metadata(tree)
    spec: dict[str, object] = {"driver": "file", "path": f"{tree}/"}
    if metadata.get("use_ocdbt", (tree / "manifest.ocdbt").exists()):
        (tree / "manifest.ocdbt").stat()  # TensorStore would take its absence for an empty store.
        spec = {"driver": "ocdbt", "base": spec}
    few_threads = {"file_io_concurrency": {"limit": 2}, "data_copy_concurrency": {"limit": 2}}
    context = tensorstore.Context(few_threads | {"cache_pool": {"total_bytes_limit": 2**27}})
    store = tensorstore.KvStore.open(spec, context=context).result()
    driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
    opening = {
        name_of(entry): tensorstore.open({"driver": driver}, kvstore=store / f"{name_of(entry)}/")
        for entry in metadata["tree_metadata"].values()
        if entry["value_metadata"]["value_type"] in ARRAY_TYPES
    }
    arrays = []
    for name, future in opening.items():
        array = future.result()
        header = array.spec().to_json(include_defaults=True)["metadata"]
        zarr = ZarrArray.parse(name, json.dumps(header).encode())
        is_bare = zarr.trailer is not None
        found = zarr.shape, array.dtype.name, zarr.chunk_shape, _has_checksums(header), is_bare
        arrays.append(StoredArray(name, *found))
    return arrays


def _has_checksums(header: dict[str, Any]) -> bool:
    """Whether the data has checksums. The one that stock Orbax writes covers only an index."""
    for codec in header.get("codecs", ()):
        settings = codec.get("configuration", {})
        if (
            codec["name"] in ("crc32c", "gzip")
            or settings.get("checksum")
            or _has_checksums(settings)
        ):
            return True
    return (header.get("compressor") or {}).get("id") in ("zlib", "gzip")
