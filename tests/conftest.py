import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from hpcckpt.storage.filesystems.mounts import mount_of

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.slurm_cluster"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a skipped test fails")
    parser.addoption("--rewrite-golden", action="store_true")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    never_cold = mount_of(Path(tempfile.gettempdir())).type in ("tmpfs", "overlay")
    if never_cold and not config.option.basetemp:
        config.option.basetemp = config.rootpath / ".tests_cache"
    for name in [name for name in os.environ if name.startswith(("HPCCKPT_", "SLURM_", "PBS_"))]:
        del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Every rank would compile the package anew.
    os.umask(0o022)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def pytest_collection_finish():
    gc.freeze()  # Else every full collection would walk through all of JAX's modules.
    gc.set_threshold(100_000)  # As the command does.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True, scope="session")
def _no_user_config(tmp_path_factory):
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))  # Chromium writes there.


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _plots_are_drawn_only_to_be_read(request, monkeypatch):
    """Matplotlib's plots are most of the time that a page takes."""
    if not request.node.get_closest_marker("reads_report_html"):
        monkeypatch.setattr("hpcckpt.results.document.html.as_svg", lambda plot: "")


@pytest.fixture(autouse=True)
def _jobs_need_their_mark(request, tmp_path):
    """So that `make quick` stays quick. Only a job's ranks write a launch's log."""
    yield
    if not request.node.get_closest_marker("starts_jobs"):
        logs = [*tmp_path.glob("*/logs/*-write.log"), *tmp_path.glob("*/*/logs/*-write.log")]
        assert not any(b" ranks on " in log.read_bytes() for log in logs), "mark it starts_jobs"
