"""Finds the model that --model names: a built-in one, one of MaxText's, files, or a hub id."""

import json
import os
import re
from pathlib import Path

import msgspec

from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing.keys import plain_key
from hpcckpt.workload import hugging_face, stored_models
from hpcckpt.workload.maxtext import models as maxtext_models
from hpcckpt.workload.models import MODELS, FoundModel
from hpcckpt.workload.orbax_checkpoints import trees_in

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def find_model(name: str) -> tuple[str, FoundModel]:
    """The name or absolute path to record for the model, and the model."""
    known = plain_key(name).replace("_", "-")
    if known in MODELS:
        return known, FoundModel(MODELS[known])
    if name.startswith(maxtext_models.PREFIX):
        return name, FoundModel(maxtext_models.MaxTextModel.named(name))
    path = Path(name).expanduser().absolute()
    if name and path.exists():
        name = str(path)
    elif _is_hub_id(name):
        path = hugging_face.config_from_hub(name)
    elif known in maxtext_models.PUBLISHED:
        return find_model(maxtext_models.PREFIX + known)
    elif "/" in name or "." in name:
        raise InputError(f"--model: {path} does not exist. Give a file, a folder or a hub id.")
    else:
        raise InputError(f"{unknown('model', name, MODELS)} A hub id is written ORG/NAME.")
    try:
        return name, _read(path)
    except OSError as error:
        raise InputError(f"--model: {error.filename}: {error.strerror}.") from None
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        msgspec.DecodeError,
    ) as error:
        raise InputError(
            f"{path}: cannot read a model's shapes from it ({type(error).__name__}: "
            f"{str(error)[:200]}). Give a config.json, safetensors or an Orbax checkpoint."
        ) from None


def _is_hub_id(name: str) -> bool:
    """A mistyped path must not go to the network."""
    is_like_a_file = name.lower().endswith((".json", ".safetensors"))
    return bool(_HUB_ID.fullmatch(name)) and not (
        is_like_a_file or os.path.isdir(Path(name).parent)
    )


def _read(path: Path) -> FoundModel:
    if path.is_file() and path.suffix.lower() == ".safetensors":
        return stored_models.read_safetensors([path])
    if path.is_file():
        return hugging_face.read_config(path)
    if trees := trees_in(path):
        return stored_models.read_orbax(path, trees)
    # An index tells the model's shards from other copies beside them, and names missing ones.
    for index in sorted(path.glob("*.safetensors.index.json"))[:1]:
        parts = set(json.loads(index.read_bytes())["weight_map"].values())
        return stored_models.read_safetensors([path / part for part in sorted(parts)])
    if files := sorted(path.glob("*.safetensors")):
        stored_models.check_is_one_model(files)
        return stored_models.read_safetensors(files)
    if (path / "config.json").is_file():
        return hugging_face.read_config(path / "config.json")
    raise InputError(
        f"{path} holds no config.json, safetensors or Orbax checkpoint. "
        "For a training run, name one step's folder."
    )
