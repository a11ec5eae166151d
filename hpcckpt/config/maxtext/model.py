"""Names the model of a MaxText run as --model takes it: maxtext:NAME,KEY=VALUE,..."""

import re

from hpcckpt.config.maxtext.config import IN_A_FREE_TABLE, MaxTextConfig
from hpcckpt.config.settings import SPELLINGS
from hpcckpt.workload.maxtext.models import (
    DEFAULTS,
    PUBLISHED,
    SHAPING,
    UNSUPPORTED,
    MaxTextModel,
    model_with,
)

# Keys that are known not to shape a model. Any other may, so MaxText is given it.
_SHAPES_NO_MODEL = re.compile(
    r"run_name|model_name|override_model_config|hardware|attention|remat_policy|num_slices"
    r"|(ici|dcn|hf|grain|dataset|train|eval|log|jax|dump|compile|adam|sa|sft|teacher)_.*"
    r"|.*(checkpoint|tokeniz|batch_size|steps|profil|goodput|wandb|tensorboard|diagnostics).*"
    r"|.*(_path|_dir|_directory|_file|_token|_axes|_axis_rules|data_sharding|prompt|template)"
    r"|learning_rate.*|w[io]_tile_.*|packing|num_epoch|use_sft|use_dpo|max_target_length"
    r"|skip_jax_distributed_system|(rl|vllm|student_overrides)\..*|" + IN_A_FREE_TABLE
)
# Planning reads these from the model's name, even where MaxText gives the arrays.
_READ_BY_PLANNING = (
    *("decoder_block", "param_scan_axis", "shard_optimizer_over_data", "opt_type"),
    *("lora.enable_lora", *UNSUPPORTED),
)


def model_of(config: MaxTextConfig) -> str | None:
    """None if the run says nothing of a model.

    A model that cannot be planned is refused only later, since --model may replace it.
    """
    shaping = {key: value for key in SHAPING if (value := config.get_text(key))}
    if shaping.pop("opt_type", "").lower().replace("-", "_") == "adam_pax":
        shaping["opt_type"] = "adam_pax"  # Any other optimizer is a setting of hpcckpt's.
    if "decoder_block" in shaping:
        shaping["decoder_block"] = shaping["decoder_block"].lower()
    mapped = model_with(config.model_name, shaping)
    is_named = config.model_name != "default"
    if (is_named and not config.of_model) or mapped.why_unmapped():
        return _for_maxtext_to_build(config, shaping).name
    is_shaped = mapped.changes or shaping.keys() & DEFAULTS
    return mapped.name if config.file or is_named or is_shaped else None


def _for_maxtext_to_build(config: MaxTextConfig, shaping: dict[str, str]) -> MaxTextModel:
    """The installed MaxText never sees the user's files, so it is told how they differ."""
    built_in = SHAPING | PUBLISHED.get(config.model_name, {})
    changes = {key: value for key, value in shaping.items() if value != built_in[key]}
    packaged = config.files.packaged_defaults(config.model_name)
    if not packaged:  # Without MaxText it will be refused, and these keys say why.
        return MaxTextModel(config.model_name, changes)
    changes = {key: value for key, value in changes.items() if key in _READ_BY_PLANNING}
    for key, entry in config.entries.items():
        differs = entry.text != (packaged[key].text if key in packaged else "")
        if differs and _may_shape(key):
            changes.setdefault(key, config.get_text(key) or "''")
    return MaxTextModel(config.model_name, changes)


def _may_shape(key: str) -> bool:
    is_a_setting = key in SPELLINGS and key not in UNSUPPORTED
    return not is_a_setting and (key in SHAPING or not _SHAPES_NO_MODEL.fullmatch(key))
