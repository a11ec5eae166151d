"""The notes of a plan. Most tell of an option that was given, but has no effect in this run."""

from collections.abc import Collection, Iterator, Sequence

from hpcckpt import text
from hpcckpt.config.settings import ENGINE_KEYS, Settings, flag
from hpcckpt.errors import InputError
from hpcckpt.plan.request import Request
from hpcckpt.plan.state import PlannedState
from hpcckpt.plan.variants import Variant
from hpcckpt.workload.maxtext.models import MaxTextModel
from hpcckpt.workload.models import Model, TensorModel
from hpcckpt.workload.train_state import Precision

Unused = Iterator[tuple[str, str]]  # Settings, each with the reason why it has no effect.
_PRECISION = ("weights_only", *Precision._fields)


def without_precision(request: Request) -> Request:
    """No precision applies to an Orbax checkpoint, since nothing marks which arrays are weights.

    A precision that the user has stated is refused. One from the site or from MaxText gets a note,
    and loses its origin so that it stays out of the command that repeats the run.
    """
    usual = {name: getattr(Settings(), name) for name in _PRECISION}
    changed = [name for name in usual if getattr(request.settings, name) != usual[name]]
    for name in filter(request.stated, changed):
        raise InputError(
            f"{name} (from {request.origins[name]}) cannot apply to an Orbax checkpoint, whose "
            "arrays are taken as they are stored. Leave it out, or give --model the model's "
            "config.json or safetensors."
        )
    origins = sorted({request.origins[name] for name in changed})
    note = f"The precision from {' and '.join(origins)} has no effect on an Orbax checkpoint."
    return request._replace(
        origins={name: origin for name, origin in request.origins.items() if name not in changed},
        notes=(*request.notes, note) if changed else request.notes,
    )


def notes_on_unused_options(
    request: Request,
    model: Model | None,
    variants: Sequence[Variant],
    swept: Collection[str],
) -> list[str]:
    settings = request.settings
    unused = (
        *(_of_state(settings, model) if model else ()),
        *_of_jobs(request),
        *_of_loop(settings, variants),
        *_of_engines(settings, variants),
    )
    reasons: dict[str, str] = {}
    for name, reason in unused:
        reasons.setdefault(name, reason)
    notes = [
        f"{flag(name)} has no effect: {reason}."
        for name, reason in reasons.items()
        if request.stated(name)
    ]
    for name in swept:
        if why := _why_engines_ignore(name, settings, variants):
            notes.append(f"--sweep {name} has no effect: {why}.")
    return notes


def notes_on_engines_and_rules(
    request: Request, variants: Sequence[Variant], state: PlannedState
) -> list[str]:
    settings, specs = request.settings, [variant.spec for variant in variants]
    notes = [note for spec in specs for note in spec.notes(state.write, state.read)]
    direct = sorted({spec.name for spec in specs if spec.uses_o_direct})
    if direct and state.source and state.source.is_compressed:
        notes.append(f"The checkpoint is compressed, so {direct[0]} leaves it to stock Orbax.")
    if settings.division and settings.hpc:
        notes.append(
            f"MLPerf's {settings.division} division has no HPC exemption, and this run has one "
            f"(hpc, from {request.origins['hpc']}). To be held to the 30 s gap, add "
            "--no-hpc --one-job."
        )
    on_host = sorted({spec.name for spec in specs if not spec.can_use_gpus})
    if on_host and settings.platform == "gpu":
        notes.append(f"The state is in host memory, not on the GPUs, for {' and '.join(on_host)}.")
    return list(dict.fromkeys(notes))


def _of_state(settings: Settings, model: Model) -> Unused:
    if isinstance(model, TensorModel):
        if not model.may_stack:
            yield "stacked", "a file's tensors are taken as they are stored"
        if model.is_whole_state:
            yield from ((name, "an Orbax checkpoint is taken as stored") for name in _PRECISION)
        if not any(map(Precision.applies_to, model.tensors)):
            yield from ((name, "the model has no floating-point weights") for name in _PRECISION)
    if settings.weights_only:
        for name in ("optimizer", "optimizer_dtype", "mu_dtype", "master_weights"):
            yield name, "--weights-only saves nothing but the weights"
    if settings.optimizer == "sgd":
        yield from ((name, "sgd has no moments") for name in ("optimizer_dtype", "mu_dtype"))
    if isinstance(model, MaxTextModel) and model.is_adam_pax(settings.optimizer):
        yield "mu_dtype", "adam_pax gives both moments one type"
    if settings.master_weights and settings.weight_dtype == "float32":
        yield "master_weights", "float32 weights need no copy"


def _of_jobs(request: Request) -> Unused:
    settings, site = request.settings, request.site
    if site.is_local:
        yield from ((name, f"site {site.name} has no scheduler") for name in ("account", "queue"))
    if settings.reservation and site.traits.reservation_is_a_queue:
        yield "queue", f"on {site.traits.title}, the reservation is the queue"
    if not settings.elastic:
        yield "relaunches", "only --elastic relaunches a write"


def _of_loop(settings: Settings, variants: Sequence[Variant]) -> Unused:
    if settings.keep_last >= settings.checkpoints > 0:
        yield "keep_last", f"the run writes only {text.count(settings.checkpoints, 'checkpoint')}"
    if settings.checkpoints == len(variants) == 1:
        yield "per_step_interval", "the run saves only once"
    if settings.drop_page_cache_before_restore and settings.evict != "drop-caches":
        yield "evict", "drop_page_cache_before_restore means --evict drop-caches"


def _of_engines(settings: Settings, variants: Sequence[Variant]) -> Unused:
    if not any(variant.engine in settings.engine for variant in variants):
        yield "engine", "--sweep names other engines"
    for name in ENGINE_KEYS:
        if reason := _why_engines_ignore(name, settings, variants):
            yield name, reason
        elif all(variant.options.get(name) != getattr(settings, name) for variant in variants):
            yield name, "--sweep gives it other values"


def _why_engines_ignore(name: str, settings: Settings, variants: Sequence[Variant]) -> str | None:
    if not any(name in variant.options for variant in variants):
        return "no engine of this run has that option"
    if ENGINE_KEYS[name].needs_gpus and settings.platform != "gpu":
        return "it is for --platform gpu"
    return None
