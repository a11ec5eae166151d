"""Takes from a MaxText run's keys all that shapes a checkpoint, as settings of hpcckpt."""

import math
import re
from collections.abc import Collection
from typing import TypeVar, cast

from hpcckpt import text
from hpcckpt.config.maxtext_files import Config, Entries, Entry, known_keys, load
from hpcckpt.config.settings import DTYPE, KEYS, OPTIMIZER, Settings
from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import NULLS, Key, Table, located, parse_table, spellings
from hpcckpt.workload import maxtext_models

T = TypeVar("T")
ORIGIN = "MaxText"
_MOST_CHECKPOINTS = 10
_USUAL_PERIOD, _USUAL_STEPS = 10_000, 150_001
_AXIS = re.compile(r"(ici|dcn)_(\w+)_parallelism")
# Weights are copied along the first kind of axis. Along all others but the second, they are sharded
# as FSDP shards them.
_DATA_AXES, _TENSOR_AXES = ("data", "diloco"), ("tensor", "tensor_sequence", "autoregressive")
_USUAL_AXES = {"dcn_data_parallelism": -1, "ici_fsdp_parallelism": -1}
# The settings that MaxText's keys decide, beyond those that have the key's own name.
_DECIDES = {
    "base_output_directory": ["checkpoint_folder"],
    "checkpoint_period": ["checkpoints"],
    "weight_dtype": ["optimizer_dtype"],
    **{key: ["model"] for key in ("model_name", *maxtext_models.DEFAULTS)},
}


def settings_decided_by(keys: Collection[str]) -> set[str]:
    ours = spellings(KEYS)
    found = {ours[key] for key in keys if key in ours}
    found.update(name for key in keys for name in _DECIDES.get(key, ()))
    for axis in filter(None, map(_AXIS.fullmatch, keys)):
        found |= {"replicas"} if axis[2] in _DATA_AXES else set()
        found |= {"tensor_parallel"} if axis[2] in _TENSOR_AXES else set()
    return found


class MaxTextRun:
    """`entries` are the keys typed beside the YAML file, which win over it."""

    def __init__(self, config: Config | None, entries: Entries) -> None:
        self._is_whole = config is not None  # Words alone leave the rest to hpcckpt's defaults.
        self._config = config = config or Config({}, [], set())
        self._used: set[str] = set()
        self._notes: list[str] = []
        self._entries = config.entries | entries
        self._typed = entries.keys()
        self._refuse_unknown(known_keys() | config.declared | spellings(KEYS).keys())
        self._model_name = self._get_text("model_name", parsers.name, "default").lower()
        self._model_file = config.model_file(self._model_name)
        of_model = load(self._model_file).entries if self._model_file else self._built_in_model()
        self._entries = config.entries | of_model | entries

    def settings(self) -> Table:
        found = self._precision() | self._model() | self._checkpoints()
        if folder := self._get_text("base_output_directory", parsers.path, ""):
            found["checkpoint_folder"] = folder
        usual, typed = Settings(), settings_decided_by(self._typed)
        for key, entry in self._entries.items():
            if key in spellings(KEYS) and key not in self._used and not _AXIS.fullmatch(key):
                self._used.add(key)
                with located(entry.origin):
                    [(name, value)] = parse_table(KEYS, {entry.typed_key: entry.value}).items()
                # base.yml sets every key, and one that it leaves at its default was not chosen.
                is_default = key in known_keys() and value in (None, getattr(usual, name))
                # A null under our name leaves what MaxText's own keys have decided.
                is_decided = name in typed or (value is None and name in found)
                if key in self._typed or not (is_default or is_decided):
                    found[name] = value
        return found

    def mesh(self, nodes: int, devices_per_node: int) -> Table:
        """The replicas and the tensor axis, on these nodes."""
        keys = [key for key in self._entries if _AXIS.fullmatch(key)]
        if not (keys or self._is_whole or "hardware" in self._entries):
            return {}
        sizes = _USUAL_AXES | {key: self._get(key, parsers.whole(-1, 10**6), 1) for key in keys}
        between = {key: size for key, size in sizes.items() if key.startswith("dcn")}
        within = {key: size for key, size in sizes.items() if key.startswith("ici")}
        # On GPUs each node is a slice of its own. Elsewhere, only the dcn axes say how many.
        on_gpus = self._get("hardware", parsers.name, "tpu").startswith("gpu")
        slices = nodes if on_gpus else math.prod(size for size in between.values() if size > 0)
        sizes = _filled(between, slices) | _filled(within, nodes * devices_per_node // slices)
        if (wanted := math.prod(sizes.values())) != nodes * devices_per_node:
            self._notes.append(
                f"MaxText's parallelism is for {wanted:,} devices, and this run has "
                f"{nodes * devices_per_node:,}. FSDP takes up the difference."
            )

        def size_of(kinds: Collection[str]) -> int:
            axes = [f"{level}_{kind}_parallelism" for level in ("ici", "dcn") for kind in kinds]
            return math.prod(sizes.get(axis, 1) for axis in axes)

        return {"replicas": size_of(_DATA_AXES), "tensor_parallel": size_of(_TENSOR_AXES)}

    def stated(self) -> set[str]:
        """The settings that a word gives, or a key that MaxText does not have."""
        ours = spellings(KEYS)
        keys = self._typed | (self._entries.keys() - known_keys())
        return {ours[key] for key in keys if key in ours}

    def notes(self, checkpoints: int | None) -> list[str]:
        """`checkpoints` is the run's number of them, unless a later source has given that."""
        notes = self._note_on_steps(checkpoints) if checkpoints else []
        if passed := [key for key in reversed(self._entries) if key not in self._used]:
            passed.sort(key=lambda key: key not in self._typed)
            notes.append(
                f"Passed over, as shaping no checkpoint: MaxText's {text.some(passed, 3)}."
            )
        return notes + self._notes

    def _refuse_unknown(self, known: Collection[str]) -> None:
        for key, entry in self._entries.items():
            if key not in known:
                raise InputError(f"{entry.origin}: {unknown('key', entry.typed_key, known)}")

    def _get(self, key: str, parse: parsers.Parser[T], default: T) -> T:
        """An empty value is MaxText's way to leave a key unset."""
        return self._read(key, Key(parse, nulls=(*NULLS, "")), default)

    def _read(self, key: str, reader: Key, default: T) -> T:
        self._used.add(key)
        if (entry := self._entries.get(key)) is None:
            return default
        with located(f"{entry.origin}: {entry.typed_key}"):
            value = reader.read(entry.value)
        return default if value is None else cast(T, value)

    def _get_text(self, key: str, parse: parsers.Parser[str], default: str) -> str:
        """A file may leave it empty, as base.yml does. In a word, that shows an unset variable."""
        reader = Key(parse, needs_text=key in self._typed)
        return self._read(key, reader, default) or default

    def _built_in_model(self) -> Entries:
        shape = maxtext_models.PUBLISHED.get(self._model_name, {})
        shape = {} if self._model_name == "default" else shape
        return {key: Entry(value, ORIGIN, key) for key, value in shape.items()}

    def _model(self) -> Table:
        shaping = [
            key for key in maxtext_models.DEFAULTS | maxtext_models.UNMAPPED if key in self._entries
        ]
        keys = {key: self._get(key, _plain_value, "") for key in shaping}
        if not (self._model_file or self._model_name in maxtext_models.PUBLISHED):
            # It is refused only if --model does not replace it.
            return {"model": maxtext_models.PREFIX + self._model_name}
        if not (keys or self._is_whole):
            return {}
        return {
            "model": maxtext_models.name_of(self._model_name, {k: v for k, v in keys.items() if v})
        }

    def _precision(self) -> Table:
        """MaxText keeps no master copy, and its moments have the weights' type."""
        dtype = self._get("weight_dtype", DTYPE, "float32")
        lora = self._entries.get("lora")
        uses_lora = (
            lora
            and isinstance(lora.value, dict)
            and _plain_value(lora.value.get("enable_lora")) == "true"
        )
        if uses_lora or self._get("trainable_parameters_mask", _plain_value, "0") != "0":
            self._notes.append(
                "All weights are taken to be trained, though MaxText would freeze some."
            )
        return {
            "weight_dtype": dtype,
            "optimizer_dtype": dtype,
            "master_weights": False,
            "mu_dtype": self._get("mu_dtype", DTYPE, ""),
            "optimizer": self._get("opt_type", OPTIMIZER, "adam"),
        }

    def _checkpoints(self) -> Table:
        saves = self._saves()
        return {"checkpoints": min(saves, _MOST_CHECKPOINTS)} if saves else {}

    def _saves(self) -> int:
        """How many checkpoints MaxText would write, or 0 if nothing says so."""
        period = self._get("checkpoint_period", parsers.whole(1, 10**15), _USUAL_PERIOD)
        steps = self._get("steps", parsers.whole(-1, 10**15), _USUAL_STEPS if self._is_whole else 0)
        return max(0, math.ceil(steps / period))

    def _note_on_steps(self, checkpoints: int) -> list[str]:
        if not (saves := self._saves()) or 1 < saves == checkpoints:
            return []
        return [
            f"By its steps and checkpoint_period, MaxText would save {text.count(saves, 'time')}. "
            f"This run saves {text.count(checkpoints, 'time')}; --checkpoints changes that."
        ]


def _plain_value(value: object) -> str:
    """As the models' table has it. A list, which a word gives in brackets, counts by its length."""
    if isinstance(value, str) and value.strip().startswith("["):
        value = re.findall(r"[^\s,\[\]]+", value)
    if isinstance(value, list):
        return str(len(value))
    word = parsers.name(str(value).strip().lower().removeprefix("-"))
    word = f"-{word}" if str(value).strip().startswith("-") else word
    return word.replace("_", "") if word[:1].isdigit() else word


def _filled(axes: dict[str, int], total: int) -> dict[str, int]:
    """An axis of -1 takes what the others leave."""
    fixed = math.prod(size for size in axes.values() if size > 0)
    open_axes = [key for key, size in axes.items() if size <= 0]
    if len(open_axes) > 1:
        raise InputError(f"{' and '.join(open_axes)} are both -1. Give one of them a size.")
    return axes | dict.fromkeys(open_axes, max(1, total // fixed))
