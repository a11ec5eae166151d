"""Finds a model by name, or reads its shapes and dtypes from the user's files."""

import json
import math
from pathlib import Path
from typing import TypeVar

from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing import parsers
from hpcckpt.parsing.files import read_text
from hpcckpt.parsing.keys import located, plain_key
from hpcckpt.workload.models import ITEM_SIZES, MODELS, Llama, StoredModel, Tensor

T = TypeVar("T")
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_LLAMA_TYPES = ("llama", "mistral", "qwen2", "qwen3")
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


def find_model(name: str) -> tuple[str, Llama | StoredModel]:
    """The model, under the name or absolute path to record."""
    known = plain_key(name).replace("_", "-")
    if known in MODELS:
        return known, MODELS[known]
    path = Path(name).expanduser().absolute()
    if not name or not path.exists():
        if "/" in name or "." in name:
            raise InputError(f"--model: {path} does not exist. Give a local file or folder.")
        raise unknown("model", name, MODELS)
    try:
        return str(path), _read(path)
    except OSError as error:
        raise InputError(f"--model: {error.filename}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path}: cannot read a model's shapes from it ({type(error).__name__}: "
            f"{str(error)[:200]}). Give a config.json, safetensors or an Orbax checkpoint."
        ) from None


def _read(path: Path) -> Llama | StoredModel:
    if path.is_file():
        return _safetensors([path]) if path.suffix.lower() == ".safetensors" else _config(path)
    if trees := sorted([*path.glob("_METADATA"), *path.glob("*/_METADATA")]):
        tensors = [tensor for tree in trees for tensor in _orbax_tensors(tree.parent)]
        return StoredModel(_checked(path, tensors), whole_state=True)
    for index in sorted(path.glob("*.safetensors.index.json"))[:1]:
        # The index tells the model's shards from other copies beside them, and names missing ones.
        parts = set(json.loads(index.read_bytes())["weight_map"].values())
        return _safetensors([path / part for part in sorted(parts)])
    if files := sorted(path.glob("*.safetensors")):
        return _safetensors(files)
    if (path / "config.json").is_file():
        return _config(path / "config.json")
    raise InputError(
        f"{path} holds no config.json, safetensors or Orbax checkpoint. "
        "For a training run, name one step's folder."
    )


def _config(path: Path) -> Llama:
    config = {plain_key(key): value for key, value in json.loads(read_text(path)).items()}

    def get(key: str, parse: parsers.Parser[T], default: T | None = None) -> T:
        with located(f"{path}: {key}"):
            if config.get(key) is not None:
                return parse(config[key])
            if default is None:
                raise InputError("missing. Add it, or give the model's safetensors instead.")
            return default

    kind = get("model_type", parsers.line).strip().lower()
    experts = any("expert" in key and value for key, value in config.items())
    if kind not in _LLAMA_TYPES or experts or config.get("quantization_config"):
        raise InputError(
            f"{path}: only dense, unquantized {', '.join(_LLAMA_TYPES)} configs can be mapped, "
            f"and this {kind!r} config is not one. Give the model's safetensors instead."
        )
    length = parsers.whole(1, 10**7)
    hidden, heads = get("hidden_size", length), get("num_attention_heads", length)
    # Only Llama's own defaults are the plain ones; for its kin, a missing key is not guessed.
    head = get("head_dim", length, None if kind == "qwen3" else hidden // heads or None)
    kv_heads = get("num_key_value_heads", length, heads if kind == "llama" else None)
    biased: tuple[str, ...] = ("query", "key", "value") if kind == "qwen2" else ()
    if kind in ("llama", "qwen3") and get("attention_bias", parsers.switch, False):
        biased = ("query", "key", "value", "out")
    if kind == "llama" and get("mlp_bias", parsers.switch, False):
        biased += ("gate", "up", "down")
    return Llama(
        hidden=hidden,
        ffn=get("intermediate_size", length),
        layers=get("num_hidden_layers", parsers.whole(1, 2000)),
        query_width=heads * head,
        kv_width=kv_heads * head,
        vocab=get("vocab_size", length),
        tied=get("tie_word_embeddings", parsers.switch, False),
        biased=biased,
        head_norm=head if kind == "qwen3" else 0,
    )


def _safetensors(files: list[Path]) -> StoredModel:
    tensors = []
    for path in files:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if not 0 < length <= _MAX_HEADER_BYTES:
                raise InputError(f"{path} is not a safetensors file. Is it a Git LFS pointer?")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors += [
            Tensor(name, tuple(t["shape"]), _SAFETENSORS_DTYPES.get(t["dtype"], t["dtype"]))
            for name, t in header.items()
        ]
    return StoredModel(
        _checked(files[0].parent if files[1:] else files[0], tensors), whole_state=False
    )


def _orbax_tensors(tree: Path) -> list[Tensor]:
    """Reads zarr headers with TensorStore alone, since login nodes must not load JAX."""
    import tensorstore

    metadata = json.loads((tree / "_METADATA").read_bytes())
    spec: dict[str, object] = {"driver": "file", "path": f"{tree}/"}
    if (tree / "manifest.ocdbt").exists():
        spec = {"driver": "ocdbt", "base": spec}
    few_threads = {"file_io_concurrency": {"limit": 2}, "data_copy_concurrency": {"limit": 2}}
    store = tensorstore.KvStore.open(spec, context=tensorstore.Context(few_threads)).result()
    driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
    tensors = []
    for entry in metadata["tree_metadata"].values():
        if entry["value_metadata"]["value_type"] in ("jax.Array", "np.ndarray", "scalar"):
            name = ".".join(str(part["key"]) for part in entry["key_metadata"])
            array = tensorstore.open({"driver": driver}, kvstore=store / f"{name}/").result()
            tensors.append(Tensor(f"{tree.name}.{name}", tuple(array.shape), array.dtype.name))
    return tensors


def _checked(path: Path, tensors: list[Tensor]) -> list[Tensor]:
    by_name: dict[str, Tensor] = {}
    for tensor in tensors:
        name = parsers.line(tensor.name).replace("/", ".")
        with located(f"{path}: {name}"):
            if tensor.dtype not in ITEM_SIZES:
                raise unknown("dtype", tensor.dtype, ITEM_SIZES)
            if name in by_name:
                raise InputError("stands in two files. Name one file, or a folder with one model.")
            shape = tuple(map(parsers.whole(0, 2**48), tensor.shape))
        if math.prod(shape):  # Orbax cannot save an empty array.
            by_name[name] = tensor._replace(name=name, shape=shape)
    if not by_name:
        raise InputError(f"{path} holds no tensors.")
    return list(by_name.values())
