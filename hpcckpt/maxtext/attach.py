"""Puts hpcckpt.direct under MaxText. All that the launcher knows of MaxText's insides is here."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from hpcckpt.config.maxtext.command import TRAINER
from hpcckpt.errors import InputError

_RELEASES = ("0.2.4", "0.2.5", "0.2.7")
_USE_THE_COMMON_MANAGER = (
    TRAINER,
    "maxtext.trainers.post_train.sft.train_sft_native",
    "maxtext.utils.standalone_checkpointer",
)
_CHECKPOINT_BY_THEMSELVES = ("maxtext.trainers.post_train.", "maxtext.experimental.maxtext_engine.")
# The keys that need stock Orbax, each with the value at which it does.
_NEEDS_STOCK = {
    "enable_checkpointing": False,
    "enable_emergency_checkpoint": True,
    "enable_multi_tier_checkpointing": True,
    "enable_single_controller": True,
    "checkpoint_storage_use_ocdbt": False,
    "checkpoint_storage_use_zarr3": False,
}
_LOAD_PATHS = ("load_parameters_path", "load_full_state_path")
_WITHOUT_LAUNCHER = "Leave out `hpcckpt.maxtext` to run on stock Orbax."


@dataclass
class _Factory:
    """The function of MaxText's that makes its handler (Orbax's v0 API) or its Context (v1)."""

    module: Any
    name: str
    is_v0: bool
    is_used: bool = False

    def __post_init__(self) -> None:
        self.stock = getattr(self.module, self.name)

    def make_direct(self, **of_maxtext: Any) -> Any:
        from hpcckpt.direct import handlers
        from hpcckpt.direct.context import direct_context
        from hpcckpt.direct.options import DirectOptions

        self.is_used = True
        replica_parallel = handlers.stock_is_replica_parallel()
        if self.is_v0:
            options = DirectOptions(replica_parallel=replica_parallel)
            return handlers.pytree_handler_with(options, **of_maxtext)
        with self.stock(**of_maxtext):
            return direct_context(replica_parallel=replica_parallel)


def attach(module: str) -> None:
    """Prepares MaxText for a run of `module`, or says why its checkpoints stay with stock Orbax."""
    if module not in _USE_THE_COMMON_MANAGER and module.startswith(_CHECKPOINT_BY_THEMSELVES):
        _say(f"is off: {module} checkpoints by itself, with stock Orbax.")
        return
    release = getattr(import_module("maxtext"), "__version__", "of unknown version")
    with contextlib.suppress(ImportError):
        import_module("triton")  # As in MaxText's trainer: it crashes if loaded after TensorFlow.
    try:
        train_utils: Any = import_module("maxtext.utils.train_utils")
        create = train_utils.create_checkpoint_manager
        factory = _find_factory()
    except (ImportError, AttributeError) as error:
        if isinstance(error, ImportError) and not (error.name or "").startswith("maxtext"):
            raise InputError(f"MaxText does not load: {error}. Check its dependencies.") from error
        raise _cannot_attach(release, error) from error
    if module not in _USE_THE_COMMON_MANAGER or release not in _RELEASES:
        _say(
            f"does not know {module} of MaxText {release}. "
            "Its checkpoints stay with stock Orbax unless a later line says otherwise."
        )
    train_utils.create_checkpoint_manager = _on_direct(create, factory, release)


def _find_factory() -> _Factory:
    """The v0 name comes first, since 0.2.4 has a build_context that it never calls."""
    checkpointing = import_module("maxtext.common.checkpointing")
    if hasattr(checkpointing, "PyTreeCheckpointHandler"):
        return _Factory(checkpointing, "PyTreeCheckpointHandler", is_v0=True)
    contexts = import_module("maxtext.common.checkpoint_context")
    return _Factory(contexts, "build_context", is_v0=False)


def _on_direct(create: Callable[..., Any], factory: _Factory, release: str) -> Callable[..., Any]:
    """Wraps the making of the manager: by then the configuration is read, and JAX has started."""

    def create_checkpoint_manager(config: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            setting = _setting_that_needs_stock(config, factory.is_v0)
            by_stock = _read_by_stock(config, factory.is_v0)
        except AttributeError as error:
            raise _cannot_attach(release, error) from error
        setattr(factory.module, factory.name, factory.stock if setting else factory.make_direct)
        factory.is_used = False
        manager = create(config, *args, **kwargs)
        if setting:
            _say(f"is off because of {setting}. MaxText runs on stock Orbax.")
        elif factory.is_used:
            others = f" Stock Orbax reads {' and '.join(by_stock)}." if by_stock else ""
            _say(f"is on: MaxText {release} checkpoints to {config.checkpoint_dir}.{others}")
        else:
            raise _cannot_attach(release, f"it made its manager without {factory.name}")
        return manager

    return create_checkpoint_manager


def _setting_that_needs_stock(config: Any, is_v0: bool) -> str | None:
    # On v0, MaxText broadcasts through Orbax's global handlers, of which ours holds an older copy.
    keys = _NEEDS_STOCK | ({"enable_single_replica_ckpt_restoring": True} if is_v0 else {})
    for key, value in keys.items():
        if bool(getattr(config, key)) == value:
            return f"{key}={str(value).lower()}"
    return f"the object store {config.checkpoint_dir}" if "://" in config.checkpoint_dir else None


def _read_by_stock(config: Any, is_v0: bool) -> list[str]:
    """The keys that name another checkpoint to start from, where the direct path cannot read it."""
    reads_none = is_v0 or config.enable_single_replica_ckpt_restoring
    paths = {key: path for key in _LOAD_PATHS if (path := getattr(config, key))}
    keys = [key for key, path in paths.items() if reads_none or "://" in path]
    return [*keys, "lora.lora_restore_path"] if config.lora.lora_restore_path else keys


def _cannot_attach(release: str, cause: object) -> InputError:
    return InputError(
        f"hpcckpt.direct cannot attach to MaxText {release}: {cause}. "
        f"It knows the releases {', '.join(_RELEASES)}. {_WITHOUT_LAUNCHER}"
    )


def _say(words: str) -> None:
    print(f"hpcckpt.direct {words}", file=sys.stderr, flush=True)
