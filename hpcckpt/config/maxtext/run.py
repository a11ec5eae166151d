"""Takes from a MaxText run's keys all that shapes a checkpoint, as settings of hpcckpt."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar, cast

from hpcckpt import text
from hpcckpt.config.maxtext import files as maxtext_files
from hpcckpt.config.maxtext.command import UNRELEASED_KEYS, MaxTextCommand, masked
from hpcckpt.config.maxtext.files import Config, Entries, Entry, known_keys
from hpcckpt.config.settings import DTYPE, KEYS, OPTIMIZER, Settings
from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import NULLS, Key, Table, located, parse_table, plain_key, spellings
from hpcckpt.workload.maxtext import models as maxtext_models
from hpcckpt.workload.maxtext.models import DEFAULTS, PUBLISHED, SHAPING, MaxTextModel

T = TypeVar("T")
ORIGIN = "MaxText"
_MOST_CHECKPOINTS = 10
_USUAL_PERIOD, _USUAL_STEPS = 10_000, 150_001
_AXIS = re.compile(r"(ici|dcn)_(\w+)_parallelism")
# Under MaxText's usual rules, weights are copied along the first kind of axis. Along all others
# but the second, they are sharded as FSDP shards them.
_DATA_AXES = {"data", "diloco", "context_autoregressive"}
_TENSOR_AXES = {"tensor", "tensor_sequence", "autoregressive"}
_RULES = "logical_axis_rules"
# What those rules call the dimensions of the large weights. The last is for the tensor axes.
_DENSE = (("embed", "mlp"), ("embed_attn", "q_heads"), ("embed_vocab", "vocab"))
_EXPERTS = ("exp", "embed_moe", "mlp_moe")
_USUAL_AXES = {"dcn_data_parallelism": -1, "ici_fsdp_parallelism": -1}
_HARDWARE = parsers.choice("hardware", "tpu", "gpu", "gpu-multiprocess", "cpu")
_STUDENT = "student_overrides."
# Of MaxText's checkpoint benchmark, which no trainer heeds.
_STANDALONE = {
    "standalone_checkpointer_per_step_interval": "per_step_interval",
    "standalone_checkpointer_drop_page_cache_before_restore": "drop_page_cache_before_restore",
    "standalone_checkpointer_enable_restore_in_loop": "restore_in_loop",
}
# With one of these on, MaxText holds or saves its state in a way that hpcckpt does not measure.
_NOT_MEASURED = {  # Each has the value that turns it off.
    **dict.fromkeys(("enable_emergency_checkpoint", "enable_multi_tier_checkpointing"), "false"),
    **dict.fromkeys(("enable_single_controller", "enable_continuous_checkpointing"), "false"),
    **dict.fromkeys(("optimizer_memory_host_offload", "parameter_memory_host_offload"), "false"),
    **dict.fromkeys(("shard_exp_on_fsdp", "use_2d_fsdp_sharding"), "false"),
    "custom_mesh_and_rule": "\"''\"",  # MaxText refuses a word that ends at the sign.
}
# MaxText's tables whose keys the user names.
_IN_A_FREE_TABLE = r"(generation_configs|formatting_func_kwargs|vllm_\w+|distill_\w+_map)\..*"
# Keys that shape no model, and so stay out of the name of one that only MaxText can build.
_SHAPES_NO_MODEL = re.compile(
    r"run_name|model_name|override_model_config|hardware|attention|remat_policy|num_slices"
    r"|(ici|dcn|hf|grain|dataset|eval|log|jax|dump|compile|adam|learning_rate|teacher)_.*"
    r"|.*(checkpoint|tokeniz|batch_size|steps|profil|goodput|wandb|tensorboard|diagnostics).*"
    r"|.*(_path|_dir|_directory|_file|_token|_axes|_axis_rules|data_sharding)"
    r"|max_target_length|skip_jax_distributed_system|(rl|vllm)\..*|" + _IN_A_FREE_TABLE
)
# The settings that MaxText's keys decide, beyond those that have the key's own name.
_DECIDES = {
    "base_output_directory": ["checkpoint_folder"],
    "checkpoint_period": ["checkpoints"],
    "weight_dtype": ["optimizer_dtype"],
    "hardware": ["platform"],
    **{key: [name] for key, name in _STANDALONE.items()},
    **{key: ["model"] for key in ("model_name", *DEFAULTS) if key != "opt_type"},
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
    """`entries` are the keys typed beside the YAML file, which win over it.

    Without such a file the run is not `is_whole`: words alone leave the rest to hpcckpt's defaults.
    """

    def __init__(self, config: Config, entries: Entries, is_whole: bool) -> None:
        self._is_whole = is_whole
        self._used: set[str] = set()
        self._notes: list[str] = []
        entries = maxtext_files.dotted(entries)
        self._entries = config.entries | entries
        self._refuse_unknown(known_keys() | config.declared | spellings(KEYS).keys())
        entries |= self._variables(known_keys() | config.declared, entries)
        for key, entry in list(self._entries.items()):
            if key.startswith(_STUDENT):  # Its checkpoints are the run's, and it wins over all.
                self._used.add(key)
                entries[key.removeprefix(_STUDENT)] = entry
        self._entries, self._typed = config.entries | entries, entries.keys()
        name = self._get_text("model_name", parsers.name, "default")
        self._model_name = name.lower().replace("-instruct", "")
        self._model_file = config.model_file(self._model_name)
        self._of_model = self._model_keys()
        self._used |= self._of_model.keys()
        self._entries = config.entries | self._of_model | entries
        self._rules = [layer.get(_RULES) for layer in (config.entries, self._of_model, entries)]

    def settings(self) -> Table:
        self._check_way_to_save()
        found = self._precision() | self._checkpoints() | self._platform() | self._standalone()
        found |= self._model()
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
        if not (keys or self._is_whole or self._entries.keys() & {"hardware", _RULES}):
            return {}
        sizes = _USUAL_AXES | {key: self._get(key, parsers.whole(-1, 10**6), 1) for key in keys}
        between = {key: size for key, size in sizes.items() if key.startswith("dcn")}
        within = {key: size for key, size in sizes.items() if key.startswith("ici")}
        # On GPUs each node is a slice of its own. Elsewhere, only the dcn axes say how many.
        on_gpus = self._get("hardware", _HARDWARE, "tpu").startswith("gpu")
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

        axes = {axis[2] for axis in map(_AXIS.fullmatch, sizes) if axis}
        self._check_rules({axis for axis in axes if size_of([axis]) > 1})
        return {"replicas": size_of(_DATA_AXES), "tensor_parallel": size_of(_TENSOR_AXES)}

    def _check_rules(self, axes: set[str]) -> None:
        """The plan holds if each large weight is sharded along all but the data `axes`."""
        own, *later = self._rules
        last = self._entries.get(_RULES)
        if last is None or last.is_default or self._get(_RULES, _as_word, "[]") == "[]":
            return
        sharded = axes - _DATA_AXES
        has_experts = self._get("num_experts", parsers.whole(1, 10**5), 1) > 1
        weights = (*_DENSE, _EXPERTS) if has_experts else _DENSE
        rules = {names[-2]: sharded - _TENSOR_AXES for names in weights}
        rules |= {names[-1]: _TENSOR_AXES for names in weights}
        if own and not own.is_default:  # A list in the run's file replaces base.yml's.
            rules = maxtext_files.axis_rules(own)
        replaces = self._get("override_logical_axis_rules", parsers.switch, False)
        for entry in filter(None, later):
            rules = ({} if replaces else rules) | maxtext_files.axis_rules(entry)
        for names in weights:
            along = {axis for name in names for axis in rules.get(name, ())}
            if other := sorted(along & axes ^ sharded):
                origins = [entry.origin for entry in self._rules if entry and not entry.is_default]
                raise InputError(
                    f"{' and '.join(origins)}: {_RULES} shards the weights of {' by '.join(names)} "
                    f"along {' and '.join(other)} in a way that hpcckpt does not measure. "
                    f"Add '{_RULES}=[]' to measure MaxText's usual sharding."
                )

    def line(self, file: str | None, words: Sequence[str]) -> MaxTextCommand:
        """Of those of the `words` that MaxText itself takes."""
        only_ours = spellings(KEYS).keys() - known_keys() - set(UNRELEASED_KEYS)
        words = [w for w in words if "=" in w and plain_key(w.partition("=")[0]) not in only_ours]
        needs = {}
        if not self._get("enable_checkpointing", parsers.switch, True):
            needs["enable_checkpointing"] = "True"
        for key, entry in self._of_model.items():
            if _as_word(self._entries[key].value) != _as_word(entry.value):
                needs["override_model_config"] = "True"
        return MaxTextCommand(
            words=(*filter(None, [file]), *map(masked, words)),
            needs=needs,
            is_post_training=self._is_post_training(),
        )

    def _is_post_training(self) -> bool:
        has_table = any(key.startswith((_STUDENT, "rl.")) for key in self._entries)
        return has_table or any(self._get(k, parsers.switch, False) for k in ("use_sft", "use_dpo"))

    def stated(self) -> set[str]:
        """The settings that a word gives, or a key that MaxText does not have."""
        ours = spellings(KEYS)
        keys = (self._typed - {"steps"}) | (self._entries.keys() - known_keys())
        return {ours[key] for key in keys if key in ours}

    def notes(self, checkpoints: int | None, keeps_model: bool) -> list[str]:
        """`checkpoints` is the run's number of them, unless a later source has given that."""
        notes = self._note_on_steps(checkpoints) if checkpoints else []
        for key in () if keeps_model else ("shard_optimizer_over_data", "lora.enable_lora"):
            if self._get(key, parsers.switch, False):
                notes.append(f"MaxText's {key} is not followed: --model replaces its state.")
        if passed := [key for key in reversed(self._entries) if key not in self._used]:
            passed.sort(key=lambda key: key not in self._typed)
            notes.append(
                f"Passed over, as shaping no checkpoint: MaxText's {text.some(passed, 3)}."
            )
        return notes + self._notes

    def _refuse_unknown(self, known: Collection[str]) -> None:
        for key, entry in self._entries.items():
            table, _, name = key.rpartition(".")
            is_known = name in known or re.fullmatch(_IN_A_FREE_TABLE, key)
            if key not in known and not (table.partition(".")[0] in known and is_known):
                typed = name if table in known else entry.typed_key
                raise InputError(f"{entry.origin}: {unknown('key', typed, known)}")
            if key in ("lora", _STUDENT[:-1]) and _as_word(entry.value) not in ("", "{}"):
                raise InputError(f"{entry.origin}: give each key of {key} as {key}.KEY=VALUE.")

    def _variables(self, keys: Collection[str], typed: Entries) -> Entries:
        found = maxtext_files.variables(keys)
        for key in found.keys() & typed.keys():
            raise InputError(
                f"{key} is typed, and {found[key].typed_key} is set too. MaxText refuses that; "
                "keep one."
            )
        if found.pop("model_name", None):
            self._notes.append("M_MODEL_NAME changes no shape: MaxText reads it too late for that.")
        if found:
            names = [entry.typed_key for entry in found.values()]
            self._notes.append(f"MaxText's {text.some(names, 3)} came from the environment.")
        return found

    def _check_way_to_save(self) -> None:
        for key, off in _NOT_MEASURED.items():
            if self._get(key, _as_word, "").lower() not in ("", "false", "0", "no", "off"):
                raise InputError(
                    f"{self._entries[key].origin}: with {key}, MaxText saves in a way that "
                    f"hpcckpt does not measure. Add {key}={off} to measure its usual saves."
                )
        if self._get("dataset_type", _as_word, "") == "grain":
            self._notes.append("Grain's iterator, a small file for each process, is left out.")
        if self._is_post_training():
            self._notes.append(
                "MaxText's post-training saves through Tunix. This run saves the same model as its "
                "pre-training would."
            )

    def _platform(self) -> Table:
        hardware = self._get("hardware", _HARDWARE, "tpu")
        return {} if hardware == "tpu" else {"platform": hardware.partition("-")[0]}

    def _standalone(self) -> Table:
        found: Table = {}
        for key, name in _STANDALONE.items():
            self._used.add(key)
            if key in self._entries and not self._entries[key].is_default:
                found[name] = self._read(key, KEYS[name], None)
        return found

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

    def _model_keys(self) -> Entries:
        if self._model_file:
            return maxtext_files.load(self._model_file).entries
        shape = PUBLISHED.get(self._model_name, {})
        return {key: Entry(value, ORIGIN, key) for key, value in shape.items()}

    def _model(self) -> Table:
        """One that cannot be planned is refused only later, since --model may replace it."""
        keys = {key: self._get(key, _as_word, "") for key in SHAPING if key in self._entries}
        keys = {key: value for key, value in keys.items() if value}
        if keys.pop("opt_type", "").lower().replace("-", "_") == "adam_pax":
            keys["opt_type"] = "adam_pax"
        if "decoder_block" in keys:
            keys["decoder_block"] = keys["decoder_block"].lower()
        model = maxtext_models.model_with(self._model_name, keys)
        is_known = self._model_file or self._model_name in PUBLISHED
        if not is_known or model.why_unmapped():
            return {"model": self._model_for_maxtext_to_build(keys).name}
        is_shaped = model.changes or keys.keys() & DEFAULTS
        names_one = self._is_whole or self._model_name != "default" or is_shaped
        return {"model": model.name} if names_one else {}

    def _model_for_maxtext_to_build(self, shaping: Mapping[str, str]) -> MaxTextModel:
        """With each of the run's own keys that may shape it."""
        changes, usual = {}, SHAPING | PUBLISHED.get(self._model_name, {})
        is_of_mapped_kind = shaping.get("decoder_block") in maxtext_models.BLOCKS
        for key, entry in self._entries.items():
            is_own = not (entry.is_default or entry is self._of_model.get(key))
            if key in shaping:
                # Of the model's file, enough for a node without MaxText to say what it lacks.
                counts = entry.is_default or is_of_mapped_kind or key == "decoder_block"
                if is_own or (counts and shaping[key] != usual[key]):
                    changes[key] = shaping[key]
            elif is_own and self._may_shape(key) and (value := self._get(key, _as_word, "")):
                changes[key] = value
        return MaxTextModel(self._model_name, changes)

    def _may_shape(self, key: str) -> bool:
        return not (key in self._used or key in spellings(KEYS) or _SHAPES_NO_MODEL.fullmatch(key))

    def _precision(self) -> Table:
        """MaxText keeps no master copy, and its moments have the weights' type."""
        dtype = self._get("weight_dtype", DTYPE, "float32")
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
        """How many checkpoints MaxText would write with checkpointing on. 0 if nothing says so."""
        period = self._get("checkpoint_period", parsers.whole(1, 10**15), _USUAL_PERIOD)
        steps = self._get("steps", parsers.whole(-1, 10**15), _USUAL_STEPS if self._is_whole else 0)
        on_start = self._get("save_checkpoint_on_start", parsers.switch, True)
        at_end = self._get("save_checkpoint_on_completion", parsers.switch, True)
        if steps < 1:
            return 0
        periods, steps_after = divmod(steps - 1, period)
        return on_start + periods + (at_end and steps_after > 0)

    def _note_on_steps(self, checkpoints: int) -> list[str]:
        would = f"This run saves {text.count(checkpoints, 'time')}; --checkpoints changes that."
        if not self._get("enable_checkpointing", parsers.switch, True):
            return [f"With enable_checkpointing off, MaxText would not save. {would}"]
        if not (saves := self._saves()) or 1 < saves == checkpoints:
            return []
        times = text.count(saves, "time")
        return [f"By its steps and checkpoint_period, MaxText would save {times}. {would}"]


def _as_word(value: object) -> str:
    """As it would stand in a KEY=VALUE word, and in one spelling where it has several."""
    word = "" if value is None else str(value).strip()
    if isinstance(value, list):
        word = json.dumps(value)
    if word.startswith("["):
        return re.sub(r"""['"](\w+)['"]""", r"\1", re.sub(r",\s+", ",", word))
    if word.lower() in (*NULLS, "''", '""'):
        return ""
    if word.lower() in ("true", "false"):
        return word.lower()
    number = re.fullmatch(r"([\d_]+)(\.0*)?", word)
    return number[1].replace("_", "") if number else word


def _filled(axes: dict[str, int], total: int) -> dict[str, int]:
    """An axis of -1 takes what the others leave."""
    fixed = math.prod(size for size in axes.values() if size > 0)
    open_axes = [key for key, size in axes.items() if size <= 0]
    if len(open_axes) > 1:
        raise InputError(f"{' and '.join(open_axes)} are both -1. Give one of them a size.")
    return axes | dict.fromkeys(open_axes, max(1, total // fixed))
