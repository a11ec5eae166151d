"""Reads the shapes and dtypes in safetensors files and in Orbax checkpoints."""

import math
import re
from pathlib import Path

import msgspec

from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing import parsers
from hpcckpt.workload.models import FoundModel, TensorModel
from hpcckpt.workload.orbax_checkpoints import arrays_in
from hpcckpt.workload.tensors import ITEM_SIZES, Tensor, with_experts_fused

MAX_TENSORS = 250_000
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_MOST_AXES, _MOST_ELEMENTS = 16, 2**48
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
} | {
    f"{letter}{bits}": f"{kind}{bits}"
    for letter, kind in (("F", "float"), ("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}
# The stored bits of an element, for types that not every engine has. Bytes stand in for them.
# Safetensors packs those of under a byte, and Orbax gives each a byte of its own.
_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "C64": 64, "complex64": 64, "complex128": 128}
_OF_ONE_BYTE = re.compile(r"F8_\w+|u?int[24]|float[468]_\w+")
_BUFFER = re.compile(r"(masked_bias|inv_freq|position_ids|running_(mean|var)|num_batches_tracked)$")
_ATTENTION_MASK = re.compile(r"(attn|attention)\.(bias|causal_mask)$")
_PART_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+)?$")


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]


def read_safetensors(files: list[Path]) -> FoundModel:
    where = files[0].parent if files[1:] else files[0]
    tensors: list[Tensor] = []
    for path in files:
        tensors += _tensors_in(path, room=MAX_TENSORS - len(tensors))
    tensors = _checked(where, tensors)
    notes = []
    if buffers := sum(math.prod(tensor.shape) for tensor in tensors if not tensor.trained):
        notes.append(
            f"{buffers:,} stored values are masks or tables. They are saved, but are no "
            "parameters, and have no optimizer state."
        )
    return FoundModel(TensorModel(with_experts_fused(tensors)), tuple(notes))


def check_is_one_model(files: list[Path]) -> None:
    """Checks a folder with no index. Mistral's hold the model twice, under other tensor names."""
    families = {_PART_NUMBER.sub("", path.stem).lower() for path in files}
    if len(families) > 1 and ("consolidated" in families or {"model", "pytorch_model"} <= families):
        raise InputError(
            f"{files[0].parent} holds the model more than once ({', '.join(sorted(families))}). "
            "Name one file, or the folder's config.json."
        )


def _tensors_in(path: Path, room: int) -> list[Tensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise InputError(f"{path} is not a safetensors file. Is it a Git LFS pointer?")
        content = file.read(length)
    if content.count(b'"shape"') > room:  # Counted first, since parsing takes long.
        raise InputError(f"{path}: over {MAX_TENSORS:,} tensors. Give the model's config.json.")
    header = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    tensors = []
    for name, raw in header.items():
        entry = msgspec.json.decode(raw, type=_Entry)
        is_buffer = _BUFFER.search(name) or (_ATTENTION_MASK.search(name) and len(entry.shape) > 2)
        dtype = _SAFETENSORS_DTYPES.get(entry.dtype, entry.dtype)
        tensors.append(Tensor(name, tuple(entry.shape), dtype, trained=not is_buffer))
    return tensors


def read_orbax(checkpoint: Path, trees: list[Path]) -> FoundModel:
    tensors = [
        Tensor(f"{tree.name}.{array.name}", array.shape, array.dtype)
        for tree in trees
        for array in arrays_in(tree)
    ]
    return FoundModel(TensorModel(_checked(checkpoint, tensors), is_whole_state=True))


def _checked(path: Path, tensors: list[Tensor]) -> list[Tensor]:
    by_name: dict[str, Tensor] = {}
    for tensor in tensors:
        name, shape = parsers.line(tensor.name).replace("/", "."), tensor.shape
        if (
            len(shape) > _MOST_AXES
            or min(shape, default=0) < 0
            or math.prod(shape) > _MOST_ELEMENTS
        ):
            raise InputError(f"{path}: {name}: no tensor has such a shape. Is the file damaged?")
        if name in by_name:
            raise InputError(
                f"{path}: {name}: is in two files. Name one file, or a folder with one model."
            )
        if math.prod(shape):  # Orbax cannot save an empty array.
            known = tensor if tensor.dtype in ITEM_SIZES else _as_bytes(path, tensor)
            by_name[name] = known._replace(name=name)
    if not by_name:
        raise InputError(f"{path} holds no tensors.")
    return list(by_name.values())


def _as_bytes(path: Path, tensor: Tensor) -> Tensor:
    bits = 8 if _OF_ONE_BYTE.fullmatch(tensor.dtype) else _BITS.get(tensor.dtype)
    if bits is None:
        raise InputError(f"{path}: {tensor.name}: {unknown('dtype', tensor.dtype, ITEM_SIZES)}")
    *rows, last = tensor.shape or (1,)
    return tensor._replace(shape=(*rows, math.ceil(last * bits / 8)), dtype="uint8")
