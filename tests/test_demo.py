import re
import sys

from dask_gpusetup import visible_devices
from tests.harness import Command


def test_the_demo_shows_a_gpu_for_each_worker(tmp_path):
    demo = Command([sys.executable, "-m", "dask", "gpusetup", "demo"], tmp_path / "log")
    try:
        assert demo.process.wait() == 0, demo.output
    finally:
        demo.kill()
    real = len(visible_devices())
    assert ("simulates" in demo.output) == (not real)
    count = real or 4
    assert len(set(re.findall(r"(?:GPU|MIG)-[0-9a-f-]{36}", demo.output))) == count
    assert f"{2 * count} of {2 * count} tasks" in demo.output
