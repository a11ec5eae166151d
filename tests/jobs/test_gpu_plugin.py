"""JAX's GPU plugin is looked for on the login node, where it cannot be imported."""

import importlib.metadata
from pathlib import Path

import pytest

from hpcckpt.errors import InputError
from hpcckpt.jobs.gpu_plugin import check_gpu_plugin
from hpcckpt.jobs.interpreter import check_interpreter, inspect_interpreter
from tests.support import plan_of, python_seeing


def checked(site, plugins):
    plan = plan_of(f"site={site}", "account=X", "platform=gpu", "size=1MiB")
    return check_gpu_plugin(plan, plugins, "0.11.1")


@pytest.mark.parametrize(
    ("site", "plugins", "words"),
    [
        ("local", {}, r"no cuda plugin.*jax-cuda12-plugin.*jax\[cuda12\]==0.11.1"),
        ("alcf-polaris", {}, r"jax-cuda13-plugin.*jax\[cuda13\]==0.11.1"),
        ("olcf-frontier", {}, r"jax-rocm7-plugin.*jax\[rocm7-local\]==0.10.2"),
        ("local", {"jax-rocm7-plugin": "0.11.1"}, "It has jax-rocm7-plugin 0.11.1.*gpu_backend"),
        ("local", {"jax-cuda12-plugin": "0.11.1", "jax-cuda12-pjrt": "0.9.0"}, "pjrt 0.9.0 beside"),
    ],
)
def test_a_missing_or_mismatched_plugin_is_refused_with_its_cure(site, plugins, words):
    with pytest.raises(InputError, match=words):
        checked(site, plugins)


@pytest.mark.parametrize(
    ("site", "plugin", "version", "doubt"),
    [
        ("local", "jax-cuda13-plugin", "0.11.1.dev20260101", ""),
        ("olcf-frontier", "jax-rocm7-plugin", "0.11.1", ": the site's lines install 0.10.2"),
        ("olcf-frontier", "jax-rocm7-plugin", "0.10.2.post1", " with jaxlib 0.11.1"),
    ],
)
def test_a_plugin_that_jax_would_load_passes(site, plugin, version, doubt):
    found, _, said = checked(site, {plugin: version}).partition(", which may not work")
    assert (found, said) == (f"JAX has {plugin} {version}", doubt)


def test_the_plugin_is_found_by_its_entry_point_and_not_imported():
    folder = Path("site/jax_cuda14_pjrt-0.1.0.dist-info")
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Name: jax_cuda14_pjrt\nVersion: 0.1.0")
    (folder / "entry_points.txt").write_text("[jax_plugins]\nxla_cuda14 = no_such_module")
    plan = plan_of("platform=gpu", f"python={python_seeing('site')}")
    jaxlib = importlib.metadata.version("jaxlib")
    with pytest.raises(InputError, match=f"jax-cuda14-pjrt 0.1.0 beside jaxlib {jaxlib}"):
        check_interpreter(plan, inspect_interpreter(plan, really_import=False))
