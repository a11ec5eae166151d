"""Checks that the jobs' interpreter has the plugin through which JAX uses the site's GPUs."""

import re

from hpcckpt.errors import InputError
from hpcckpt.plan.plan import Plan

_USUAL_EXTRA = {"cuda": "cuda12", "rocm": "rocm7-local"}


def check_gpu_plugin(plan: Plan, plugins: dict[str, str], jaxlib: str) -> str:
    """Returns what it found. `plugins` and `jaxlib` give the installed versions."""
    python, backend = plan.settings.python, plan.site.gpu_backend
    if backend not in _USUAL_EXTRA:  # The plan is refused for that.
        return "the site has no GPUs that JAX can use"
    of_site = re.search(r"jax\[([\w-]+)\](?:==([\d.]+))?", "\n".join(plan.site.install))
    extra, pinned = of_site.groups() if of_site else (_USUAL_EXTRA[backend], None)
    release = pinned or _release(jaxlib)
    requirement = f"jax[{extra}]=={release}" if release else f"jax[{extra}]"
    cure = f'Run pip install "{requirement}" there'

    own = {name: version for name, version in plugins.items() if backend in name}
    if not own:
        lacking = f"jax-{extra.removesuffix('-local')}-plugin"
        hint = f" It has {_listed(plugins)}; is the profile's gpu_backend right?" if plugins else ""
        raise InputError(
            f"--platform gpu, but {python} has no {backend} plugin for JAX, such as {lacking}. "
            f"{cure}, or use --platform cpu.{hint}"
        )
    unlike = {name: each for name, each in own.items() if _release(each) != _release(jaxlib)}
    if unlike and jaxlib and backend == "cuda":
        raise InputError(
            f"{python} has {_listed(unlike)} beside jaxlib {jaxlib}, and JAX takes a CUDA plugin "
            f"only of its own version. {cure}."
        )
    # JAX loads any ROCm plugin, so only a job shows whether another one works.
    if pinned and any(_release(each) != pinned for each in own.values()):
        return f"JAX has {_listed(own)}, which may not work: the site's lines install {pinned}"
    if unlike and jaxlib:
        return f"JAX has {_listed(own)}, which may not work with jaxlib {jaxlib}"
    return f"JAX has {_listed(own)}"


def _release(version: str) -> str:
    return found[0] if (found := re.match(r"\d+(\.\d+){0,2}", version)) else ""


def _listed(plugins: dict[str, str]) -> str:
    return " and ".join(f"{name} {version}" for name, version in plugins.items())
