import functools
import os
import re
from pathlib import Path

import pytest

from dask_gpusetup import visible_devices
from dask_gpusetup.testing import SimulatedGPU, Simulator
from dask_gpusetup.testing._call import call_in_process
from dask_gpusetup.testing._cupy import cupy_is_built
from tests.harness import Cluster, missing
from tests.simulator.calls import require

pytest_plugins = ["dask_gpusetup.testing.fixtures"]

ROOT = Path(__file__).parent.parent
# Starting CUDA takes seconds on a large host, and compiling a first kernel longer.
_TIMEOUT = 900
_NO_JOB = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SLURM_JOB_ID"])

# The product relies on Python's cycle collector in what these test.
_OF_FREEING = re.compile(r"/store/|/share/|test_leaks|test_rmm_pool|out_of_memory")


@functools.cache
def _has_gpu():
    return bool(visible_devices())


def pytest_configure():
    """Let child processes import `tests`, on a shared simulator too, and start fast."""
    path = [str(ROOT), os.environ.get("PYTHONPATH"), str(ROOT / "tests/startup")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))


def pytest_collection_modifyitems(items):
    """A case that is marked `gpu` has no run on the simulated `machine`.

    The longest tests go first, so that no core waits for one at the end.
    """

    def is_void(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("machine") == "simulator" and item.get_closest_marker("gpu")

    def is_long(item):
        return all(map(item.get_closest_marker, ["slow", "timeout"]))

    items[:] = [item for item in items if not is_void(item)]
    items.sort(key=is_long, reverse=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a real GPU")
    require(*filter(item.get_closest_marker, ["cupy", "torch"]))
    simulated = not item.get_closest_marker("gpu")
    if item.get_closest_marker("cupy") and simulated and not cupy_is_built():
        missing("needs `dask gpusetup simulate --build-cupy`")


@pytest.fixture(autouse=True, scope="module")
def _fast_imports(request):
    """Turn on `tests/startup/sitecustomize.py` in child processes."""
    with pytest.MonkeyPatch.context() as patch:
        if not _OF_FREEING.search(request.path.as_posix()):
            patch.setenv("TESTS_FREEZE_IMPORTS", "1")
        yield


@pytest.fixture(autouse=True)
def _child_environment(request, monkeypatch, tmp_path):
    """Keep child processes from the user's settings."""
    for name in list(os.environ):
        if name.startswith(("DASK_GPUSETUP", "GPUSETUP_SETTINGS")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("DASK_GPUSETUP__CLAIMS_DIRECTORY", str(tmp_path / "claims"))
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", str(tmp_path))
    if "machine" in request.fixturenames:
        for name, value in getattr(
            request.getfixturevalue("machine"), "env", {}
        ).items():
            if value is None:
                monkeypatch.delenv(name, raising=False)
            else:
                monkeypatch.setenv(name, value)


class Machine:
    """This host's GPUs or, given a `simulator`, its GPUs."""

    def __init__(self, simulator=None):
        self.simulator = simulator
        self.env = {**simulator.env, **_NO_JOB} if simulator else {}

    def __call__(self, function, *args):
        if self.simulator:
            return self.simulator.run(function, *args, env=_NO_JOB, timeout=_TIMEOUT)
        return call_in_process(function, args, {}, _TIMEOUT)


@pytest.fixture(
    scope="module", params=["simulator", pytest.param("host", marks=pytest.mark.gpu)]
)
def machine(request):
    """Run a test on the simulator, and again on real GPUs where there are any.

    ``machine(function, *args)`` calls it in a fresh process there. Every other process
    that the test starts, such as a worker of `cluster`, runs there too.
    """
    if request.param == "host":
        yield Machine()
    else:
        with Simulator([SimulatedGPU(), SimulatedGPU("2GiB", "Other", speed=2)]) as sim:
            yield Machine(sim)


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as started:
        yield started
