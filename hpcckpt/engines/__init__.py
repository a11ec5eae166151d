"""The engines: the ways to save and restore a state.

An engine is a folder here with two files. `spec.py` holds what the login node must know of it, as
a class `SPEC`; `run.py` holds the code that moves bytes, as a class `ENGINE`. Nothing lists them.
"""

import importlib
from pathlib import Path

from hpcckpt.engines.spec import EngineSpec

DEFAULT_ENGINE = "orbax"


def _find_engines() -> dict[str, type[EngineSpec]]:
    folders = [path.parent.name for path in Path(__file__).parent.glob("*/spec.py")]
    specs = [importlib.import_module(f"{__name__}.{folder}.spec").SPEC for folder in folders]
    specs.sort(key=lambda spec: (not spec.name.startswith(DEFAULT_ENGINE), spec.name))
    return {spec.name: spec for spec in specs}


ENGINES = _find_engines()
CEILING = next(name for name, spec in ENGINES.items() if spec.is_ceiling)
