import re
import sys

import pytest

from dask_gpusetup import visible_devices
from dask_gpusetup.hardware.cuda.probe import has_driver
from tests.harness import Command

DEMO = (sys.executable, "-m", "dask", "gpusetup", "demo")


def test_the_demo_shows_a_gpu_for_each_worker(tmp_path):
    demo = Command(DEMO, tmp_path / "log")
    try:
        assert demo.process.wait() == 0, demo.output
    finally:
        demo.kill()
    real = len(visible_devices())
    assert ("simulates" in demo.output) == (not real)
    count = real or 4
    assert len(set(re.findall(r"(?:GPU|MIG)-[0-9a-f-]{36}", demo.output))) == count
    assert f"{2 * count} of {2 * count} tasks" in demo.output


@pytest.mark.skipif(has_driver(), reason="this host has an NVIDIA driver")
def test_a_demo_that_cannot_simulate_says_why_without_a_traceback(tmp_path):
    env = {"CC": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)}
    demo = Command(DEMO, tmp_path / "log", env)
    assert demo.failure().startswith("Error: The GPU simulator needs a C compiler")
    assert "Traceback" not in demo.output
