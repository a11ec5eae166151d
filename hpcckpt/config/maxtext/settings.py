"""Turns the keys of a MaxText run into settings, and says which of them have no effect."""

from collections.abc import Collection, Sequence

from hpcckpt import text
from hpcckpt.config.maxtext.command import UNRELEASED_KEYS, MaxTextCommand, key_of, masked
from hpcckpt.config.maxtext.config import STUDENT, MaxTextConfig
from hpcckpt.config.maxtext.files import known_keys
from hpcckpt.config.maxtext.mesh import AXIS_KEY, DATA_AXES, TENSOR_AXES, hardware
from hpcckpt.config.maxtext.model import model_of
from hpcckpt.config.settings import DTYPE, KEYS, OPTIMIZER, SPELLINGS, Settings
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import Table, located, parse_table
from hpcckpt.workload.maxtext.models import DEFAULTS

_MOST_CHECKPOINTS = 10
_DEFAULT_PERIOD, _DEFAULT_STEPS = 10_000, 150_001
# The keys of MaxText's own checkpoint benchmark. No trainer reads them.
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
    "custom_mesh_and_rule": "\"''\"",  # MaxText refuses a word that ends in its equals sign.
}
# The setting that a key decides, besides one that has the key's own name.
_DECIDES = {
    "base_output_directory": "checkpoint_folder",
    "checkpoint_period": "checkpoints",
    "weight_dtype": "optimizer_dtype",
    "hardware": "platform",
    **_STANDALONE,
    **{key: "model" for key in ("model_name", *DEFAULTS) if key != "opt_type"},
}


def settings_of(config: MaxTextConfig) -> Table:
    """All but the mesh, which depends on the number of nodes."""
    _check_way_of_saving(config)
    found = _precision(config)
    if saves := _saves(config):
        found["checkpoints"] = min(saves, _MOST_CHECKPOINTS)
    if (platform := hardware(config)) != "tpu":
        found["platform"] = platform
    for key, name in _STANDALONE.items():
        config.used.add(key)
        if key in config.entries and not config.entries[key].is_default:
            found[name] = config.read(key, KEYS[name], None)
    if model := model_of(config):
        found["model"] = model
    if folder := config.get_name("base_output_directory", parsers.path):
        found["checkpoint_folder"] = folder
    return found | _named_settings(config, found)


def _named_settings(config: MaxTextConfig, derived: Table) -> Table:
    """The keys that have not been read yet, and that are the name or an alias of a setting."""
    found, defaults, overridden = {}, Settings(), settings_decided_by(config.overrides)
    for key, entry in config.entries.items():
        if key not in SPELLINGS or key in config.used or AXIS_KEY.fullmatch(key):
            continue
        config.used.add(key)
        with located(entry.origin):
            [(name, value)] = parse_table(KEYS, {key: entry.value}).items()
        # base.yml sets every key, and one that it leaves at its default was not chosen.
        is_default = key in known_keys() and value in (None, getattr(defaults, name))
        # A null under our own name does not take back what a key of MaxText's has decided.
        is_decided = name in overridden or (value is None and name in derived)
        if key in config.overrides or not (is_default or is_decided):
            found[name] = value
    return found


def settings_decided_by(keys: Collection[str]) -> set[str]:
    found = {names[key] for names in (SPELLINGS, _DECIDES) for key in keys if key in names}
    axes = {axis[2] for axis in map(AXIS_KEY.fullmatch, keys) if axis}
    if axes & DATA_AXES:
        found.add("replicas")
    if axes & TENSOR_AXES:
        found.add("tensor_parallel")
    return found


def stated_settings(config: MaxTextConfig) -> set[str]:
    """The settings that the user has asked for by name: in a word, or in a key of hpcckpt's own."""
    keys = (config.overrides.keys() - {"steps"}) | (config.entries.keys() - known_keys())
    return {SPELLINGS[key] for key in keys if key in SPELLINGS}


def command_of(config: MaxTextConfig, words: Sequence[str]) -> MaxTextCommand:
    """The run as MaxText would be started, without the words that only hpcckpt takes."""
    only_ours = SPELLINGS.keys() - known_keys() - set(UNRELEASED_KEYS)
    words = [masked(word) for word in words if "=" in word and key_of(word) not in only_ours]
    needs = {}
    if not config.is_on("enable_checkpointing", default=True):
        needs["enable_checkpointing"] = "True"
    if any(config.entries[key].text != entry.text for key, entry in config.of_model.items()):
        needs["override_model_config"] = "True"
    return MaxTextCommand(
        words=(config.file, *words) if config.file else tuple(words),
        needs=needs,
        is_post_training=_is_post_training(config),
    )


def notes_on(config: MaxTextConfig, taken: Table) -> list[str]:
    """`taken` holds the settings of the run that came from MaxText's keys."""
    notes = _note_on_saves(config, taken["checkpoints"]) if taken.get("checkpoints") else []
    for key in ("shard_optimizer_over_data", "lora.enable_lora"):
        if "model" not in taken and config.is_on(key):
            notes.append(f"MaxText's {key} has no effect: --model replaces the state.")
    if config.get_text("dataset_type") == "grain":
        notes.append("Grain's iterator, a small file for each process, is not saved.")
    if _is_post_training(config):
        notes.append(
            "MaxText's post-training saves through Tunix. This run saves the model as pre-training "
            "would."
        )
    chosen = [key for key, entry in config.entries.items() if not entry.is_default]
    if unused := [key for key in chosen if key not in config.used]:
        unused.sort(key=lambda key: key not in config.overrides)
        notes.append(f"Ignored, as not affecting the checkpoint: MaxText's {text.some(unused, 3)}.")
    return notes + config.notes


def _check_way_of_saving(config: MaxTextConfig) -> None:
    for key, off in _NOT_MEASURED.items():
        if config.get_text(key).lower() not in ("", "false", "0", "no", "off"):
            raise InputError(
                f"{config.entries[key].origin}: with {key}, MaxText saves in a way that "
                f"hpcckpt does not measure. Add {key}={off} to measure its usual saves."
            )


def _is_post_training(config: MaxTextConfig) -> bool:
    has_its_tables = any(key.startswith((STUDENT, "rl.")) for key in config.entries)
    return has_its_tables or config.is_on("use_sft") or config.is_on("use_dpo")


def _precision(config: MaxTextConfig) -> Table:
    """MaxText keeps no master copy, and its moments have the weights' dtype."""
    dtype = config.get("weight_dtype", DTYPE, "float32")
    return {
        "weight_dtype": dtype,
        "optimizer_dtype": dtype,
        "master_weights": False,
        "mu_dtype": config.get("mu_dtype", DTYPE, ""),
        "optimizer": config.get("opt_type", OPTIMIZER, "adam"),
    }


def _saves(config: MaxTextConfig) -> int:
    """How many checkpoints MaxText would write with checkpointing on. 0 if that is not known."""
    period = config.get("checkpoint_period", parsers.whole(1, 10**15), _DEFAULT_PERIOD)
    steps = config.get("steps", parsers.whole(-1, 10**15), _DEFAULT_STEPS if config.file else 0)
    on_start = config.is_on("save_checkpoint_on_start", default=True)
    at_end = config.is_on("save_checkpoint_on_completion", default=True)
    if steps < 1:
        return 0
    periods, steps_after = divmod(steps - 1, period)
    return on_start + periods + (at_end and steps_after > 0)


def _note_on_saves(config: MaxTextConfig, checkpoints: int) -> list[str]:
    ours = f"This run saves {text.count(checkpoints, 'time')}; --checkpoints changes that."
    if not config.is_on("enable_checkpointing", default=True):
        return [f"With enable_checkpointing off, MaxText would not save. {ours}"]
    if not (saves := _saves(config)) or 1 < saves == checkpoints:
        return []
    times = text.count(saves, "time")
    return [f"By its steps and checkpoint_period, MaxText would save {times}. {ours}"]
