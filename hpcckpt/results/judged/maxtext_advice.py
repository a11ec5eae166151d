"""A variant as MaxText's settings, and as the user's own command line with those in it."""

from hpcckpt.config.maxtext.command import (
    CHUNK_SIZE,
    LAUNCHER,
    REPLICA_PARALLEL,
    TRAINER,
    UNRELEASED_KEYS,
)
from hpcckpt.engines.spec import EngineSpec, Options
from hpcckpt.masking import HIDDEN
from hpcckpt.results.judged import interval
from hpcckpt.results.measured.asked import Asked
from hpcckpt.results.measured.run import Variant

_NEEDS_A_PATCH = "  # Needs a MaxText that has its checkpoint benchmark flags."


def keys_for(spec: EngineSpec, asked: Asked) -> Options:
    """MaxText's keys for this variant. Empty if the user's MaxText cannot save like that."""
    keys, line = spec.maxtext_settings(asked.layouts["write"]) or {}, asked.maxtext
    if line is None or line.is_patched:
        return keys
    shares_writing = keys.pop(REPLICA_PARALLEL, line.shares_writing)
    is_out_of_reach = CHUNK_SIZE in keys or shares_writing != line.shares_writing
    return {} if is_out_of_reach or line.is_post_training else keys


def settings(spec: EngineSpec, asked: Asked) -> str:
    lines = [f"# Start it as: {LAUNCHER} {TRAINER} ARGS..."] if spec.needs_maxtext_launcher else []
    for key, value in keys_for(spec, asked).items():
        lines.append(f"{key}={value}{_NEEDS_A_PATCH if key in UNRELEASED_KEYS else ''}")
    return "\n".join(lines)


def command(variant: Variant, asked: Asked) -> str | None:
    """The user's own command line with this variant's settings, if the run was given as one."""
    if (line := asked.maxtext) is None:
        return None
    keys, best = keys_for(variant.spec, asked), next(iter(interval.advise(variant, asked)), None)
    if asked.settings.size:
        remark = "checkpoint_period is left as it is, since the state was scaled. Leave out --size."
    elif not (best and best.steps and line.has_real_step):
        remark = "checkpoint_period is left as it is. To get one, give --train-step your step time."
    else:
        step, hours = asked.settings.train_step, interval.mtbfs(asked)[0] / 3600
        keys["checkpoint_period"] = max(1, round(float(f"{best.seconds / step:.2g}")))
        remark = f"checkpoint_period is for steps of {step:g} s and a failure every {hours:,.1f} h."
    words = line.with_keys(keys, variant.spec.needs_maxtext_launcher)
    hidden = f"# Fill in what is hidden as {HIDDEN}.\n" if HIDDEN in words else ""
    return f"# {remark}\n{hidden}{words}"
