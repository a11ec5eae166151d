"""Runs in the jobs' interpreter, and reports what it has: python -c SOURCE find|import PACKAGES

It is passed as text and imports nothing of hpcckpt, which may be missing there. It loads the MPI
library, but starts neither MPI nor any engine's runtime.
"""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import json
import sys


def import_error(module: str, really_import: bool) -> str:
    try:
        if really_import:
            importlib.import_module(module)
        elif not importlib.util.find_spec(module):
            return "not installed"
    except Exception as error:
        return str(error) or type(error).__name__
    return ""


def jax_plugins() -> "dict[str, str]":
    """The version of each GPU plugin. It reads metadata, since ROCm's needs a GPU to import."""
    names = {f"jax-{kind}-plugin" for kind in ("cuda12", "cuda13", "rocm7", "rocm10")}
    with contextlib.suppress(TypeError):  # In a Python that is too old for hpcckpt anyway.
        points = importlib.metadata.entry_points(group="jax_plugins")
        names |= {point.dist.name.replace("_", "-") for point in points if point.dist}
    found = {}
    for name in sorted(names):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def main(really_import: bool, packages: "list[list[str]]") -> None:
    errors = {"hpcckpt": import_error("hpcckpt", really_import=True)}
    versions = {"hpcckpt": getattr(sys.modules.get("hpcckpt"), "__version__", "")}
    for module, distribution, _ in packages:
        errors[module] = import_error(module, really_import)
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[distribution] = importlib.metadata.version(distribution)
    mpi = mpi_error = ""
    try:
        importlib.import_module("mpi4py").rc.initialize = False
        library = importlib.import_module("mpi4py.MPI").Get_library_version()
        mpi = " ".join(library.splitlines()[0].strip("\0").split())
    except Exception as error:
        mpi_error = str(error).partition("\n")[0]
    report = {
        "python": sys.version.split()[0],
        "import_errors": {module: error for module, error in errors.items() if error},
        "versions": versions,
        "jax_plugins": jax_plugins(),
        "mpi": mpi,
        "mpi_error": mpi_error,
    }
    print("\nreport " + json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1] == "import", json.loads(sys.argv[2]))
