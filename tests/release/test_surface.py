import json
import subprocess
import sys
from pathlib import Path

import dask_gpusetup
from tests.conftest import ROOT
from tests.release.public_api import surface


def test_the_public_surface_is_as_released():
    released = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    now = list(surface())
    assert [line for line in released if line not in now] == [], "this breaks users"
    assert [line for line in now if line not in released] == [], "see public_api.py"


IMPORT = """
import json, os, sys
import dask, distributed
def state():
    return [dict(os.environ), repr(dask.config.config), "libcuda.so" in open("/proc/self/maps").read()]
before, modules = state(), set(sys.modules)
import dask_gpusetup
print(json.dumps([state() == before, sorted(set(sys.modules) - modules)]))
"""  # noqa: E501


def test_a_client_loads_nothing_that_only_workers_run():
    script = (
        "import sys; from dask_gpusetup import GPUSetup; GPUSetup.from_profile()\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "dask_gpusetup.pieces.spill_policy.piece" in loaded
    for part in ("spill.", "transfer.", "pieces.health_check.supervisor"):
        assert f"dask_gpusetup.{part}" not in loaded


def test_importing_the_package_changes_nothing(simulator):
    output = subprocess.check_output([sys.executable, "-c", IMPORT])
    assert json.loads(output) == [True, ["dask_gpusetup"]]


def test_the_changelog_has_this_version():
    assert f"## To {dask_gpusetup.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
