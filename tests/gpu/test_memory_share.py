"""The caps of MemoryShare, as the libraries' GPU builds keep them."""

import pytest

from dask_gpusetup import (
    DeviceAssignment,
    GPUSetup,
    MemoryShare,
    RMMPool,
    visible_devices,
)
from dask_gpusetup.hardware.cuda import driver
from tests.harness import PRELOAD, MiB
from tests.share import work
from tests.simulator.calls import ok, pointer_attribute, require

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

BLOCK = 64 * MiB


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_three_workers_each_stop_at_their_own_share(cluster, library):
    require(library)
    gpu = visible_devices()[0]
    if gpu.unified_memory:
        pytest.skip("this would take all of the host's memory")
    for _ in range(3):
        cluster.worker(
            *(*PRELOAD, "--devices", gpu.uuid, "--workers-per-gpu", "3"),
            *("--gpu-profile", "deep-learning"),
        )
    client = cluster.client
    for worker in cluster.wait_for(3):
        task = client.submit(
            work.fill, library, None, BLOCK, workers=[worker], pure=False
        )
        taken = task.result()[0] * MiB
        share = client.run(work.status)[worker]["share"]
        assert share > gpu.total_memory // 3 - 3 * 2**30
        assert share - BLOCK <= taken <= share


def fill_with_jax():
    import jax
    import numpy as np

    devices, kept = jax.local_devices(), []
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):  # noqa: PT012
        for _ in range(32):
            kept.append(jax.device_put(np.ones(BLOCK, "u1")).block_until_ready())
    return [device.platform for device in devices], len(kept) * BLOCK


def test_jax_keeps_to_its_share_and_to_its_own_gpu(on_host):
    require("jax")

    async def scenario(client, worker):
        platforms, taken = await client.task(fill_with_jax)
        assert platforms == ["gpu"]
        assert 1024 * MiB - 2 * BLOCK <= taken <= 1024 * MiB
        peers = range(1, driver.call("cuDeviceGetCount"))
        assert not any(driver.call("cuDevicePrimaryCtxGetState", n)[1] for n in peers)

    work.on_worker(on_host, scenario, GPUSetup(DeviceAssignment(), MemoryShare("1GiB")))


@pytest.mark.parametrize("kind", ["pool", "async", "arena", "direct"])
def test_each_of_two_gpus_has_a_pool_and_a_log(on_host, tmp_path, kind):
    require("rmm", "cupy")
    if len([gpu for gpu in visible_devices() if not gpu.is_mig]) < 2:
        pytest.skip("needs two GPUs")
    logs = tmp_path / "logs"

    async def scenario(client, worker):
        for ordinal in (0, 1):
            await client.task(fill_pool, ordinal)
        each = work.status(worker, "rmm-pool")["by-device"]
        assert [gpu["allocated"] for gpu in each] == [256 * MiB] * 2

    def fill_pool(ordinal):
        kept = work.KEPT["cupy"]
        kept.append(work.empty("cupy", 256 * MiB, ordinal))
        assert ok(pointer_attribute("DEVICE_ORDINAL", kept[-1].data.ptr)) == ordinal
        with pytest.raises(MemoryError):
            work.empty("cupy", 256 * MiB, ordinal)

    pool = RMMPool(kind=kind, log_directory=logs)
    setup = GPUSetup(DeviceAssignment(gpus_per_worker=2), MemoryShare("384MiB"), pool)
    work.on_worker(on_host, scenario, setup)
    assert sorted(log.suffixes[-2] for log in logs.iterdir()) == [".dev0", ".dev1"]
