"""NVIDIA's runtime follows a task's GPU, and kernels can combine its inputs."""

import pytest

from dask_gpusetup import SpillPolicy, visible_devices
from tests.pieces.test_task_gpus import ONE, gpu, play, upload
from tests.simulator.calls import require
from tests.store.arrays import gpu_of, pattern, to_host

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


def add(first, second):
    total = first + second
    return gpu(), gpu_of(total), bytes(to_host(total))


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_arrays_from_two_gpus_are_added(on_host, library):
    require(library)
    if len(visible_devices()) < 2:
        pytest.skip("needs two GPUs")

    async def scenario(it):
        assert [await it.start(n, ONE, upload, n, library) for n in (0, 1)] == [0, 1]
        arrays = [await it.end(n) for n in (0, 1)]
        assert [await it.run(gpu_of, array) for array in arrays] == [0, 1]
        assert await it.start("busy") == 0
        return await it.run(add, *arrays, resources=ONE)

    found = play(on_host, scenario, SpillPolicy())
    assert found == (1, 1, bytes(pattern(0) + pattern(1)))
