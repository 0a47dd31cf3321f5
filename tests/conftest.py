import functools
import os
from pathlib import Path

import pytest

from dask_gpusetup import visible_devices
from tests.harness import Cluster

pytest_plugins = ["dask_gpusetup.testing.fixtures"]

ROOT = Path(__file__).parent.parent


@functools.cache
def _has_gpu():
    return bool(visible_devices())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a real GPU")


@pytest.fixture(autouse=True)
def _child_environment(monkeypatch, tmp_path):
    """Let child processes import `tests`, and keep them from the user's settings."""
    for name in list(os.environ):
        if name.startswith(("DASK_GPUSETUP", "GPUSETUP_SETTINGS")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("DASK_GPUSETUP__CLAIMS_DIRECTORY", str(tmp_path / "claims"))
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", str(tmp_path))


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as started:
        yield started
