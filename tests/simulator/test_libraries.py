"""The real GPU libraries, unchanged, on the simulated driver."""

import socket
import sys
from contextlib import contextmanager

import pytest

from dask_gpusetup.testing import SimulatedGPU
from tests.harness import LOOPBACK
from tests.simulator.calls import MiB, allocate, cu, ok, require, use_gpu
from tests.simulator.netns import run_loopback_only


def test_numba_arrays_and_an_rmm_pool(simulator):
    def check():
        import numpy as np
        from numba import cuda

        values = np.arange(1000.0)
        stream = cuda.stream()
        array = cuda.to_device(values, stream=stream)
        pinned = cuda.pinned_array(500)
        cuda.as_cuda_array(array)[500:].copy_to_host(pinned, stream=stream)
        stream.synchronize()
        assert (pinned == values[500:]).all()

        import rmm

        use_gpu()
        free = ok(cu.cuMemGetInfo())[0]
        upstream = rmm.mr.CallbackMemoryResource(
            lambda size, stream: allocate(size),
            lambda pointer, size, stream: ok(cu.cuMemFree(pointer)),
        )
        pool = rmm.mr.PoolMemoryResource(upstream, initial_pool_size=64 * MiB)
        assert ok(cu.cuMemGetAddressRange(pool.allocate(MiB)))[1] == 64 * MiB
        assert free - ok(cu.cuMemGetInfo())[0] == 64 * MiB
        return cuda.get_current_device().uuid

    assert simulator.run(check, env={"CUDA_VISIBLE_DEVICES": "2"}) == simulator.uuids[2]
    copies = simulator.copies()
    assert (copies.bytes_to_device, copies.bytes_to_host) == (8000, 4000)


def make(value):
    import numpy as np
    from numba import cuda

    return cuda.to_device(np.full(MiB, value, "u1"))


def own_gpu(dask_worker):
    from numba import cuda

    return cuda.get_current_device().uuid, dask_worker.monitor.gpu_memory_total


@contextmanager
def dask_cuda_client(**options):
    from dask_cuda import LocalCUDACluster
    from distributed import Client

    with LocalCUDACluster(**LOOPBACK, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.slow
def test_dask_cuda_talks_over_ucx(simulate_gpus):
    require("dask_cuda", "distributed_ucxx")
    sim = simulate_gpus([SimulatedGPU(), SimulatedGPU("2GiB")])

    def check():
        assert "eth0" not in dict(socket.if_nameindex()).values()
        with dask_cuda_client(protocol="ucx") as client:
            gpus = client.run(own_gpu)
            assert all(address.startswith("ucx://") for address in gpus)
            one, other = gpus
            array = client.submit(make, 7, workers=[one])
            hosted = client.submit(lambda a: a.copy_to_host(), array, workers=[one])
            total = client.submit(lambda a: int(a.sum()), hosted, workers=[other])
            assert total.result() == 7 * MiB
            return dict(gpus.values())

    small, large = sim.uuids
    assert run_loopback_only(sim, check) == {small: 1024 * MiB, large: 2048 * MiB}


@pytest.mark.slow
def test_dask_cuda_spills(simulate_gpus, tmp_path):
    require("dask_cuda")
    sim = simulate_gpus(1)
    # Where RMM is installed, Dask unspills through the CUDA runtime.
    (tmp_path / "rmm.py").write_text("raise ImportError")

    def check():
        sys.path.insert(0, str(tmp_path))
        with dask_cuda_client(device_memory_limit="2.5MiB") as client:
            arrays = client.map(make, range(6))
            client.gather(client.map(len, arrays))
            return client.gather(client.map(lambda a: a.copy_to_host().sum(), arrays))

    assert sim.run(check) == [value * MiB for value in range(6)]
    # Beyond those that made the arrays, and read them.
    assert min(sim.copies().to_device, sim.copies().to_host) >= 6 + 4
