"""JAX arrays. The simulator cannot carry its CUDA plugin, so its CPU stands in."""

import asyncio
import importlib.metadata
import os
import weakref
from unittest import mock

import numpy as np
import pytest
from distributed import wait

from dask_gpusetup import SpillPolicy
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.libraries import jax as jax_arrays
from dask_gpusetup.spill.limits import Limit
from tests.conftest import Machine
from tests.harness import MiB, in_process, missing
from tests.simulator.calls import require
from tests.store.simulated import disk_store, logged, on_gpu, round_trip, sent

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def _jax():
    require("jax")


def cpu_as_device():
    return mock.patch.object(jax_arrays, "PLATFORMS", {"cpu"})


@pytest.fixture(scope="module", autouse=True)
def _two_cpus(gpu_process):
    gpu_process.submit(_configure).result()


def _configure():
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


def describe(array):
    host = np.asarray(array)
    placement = array.devices(), array.committed
    return (
        type(array),
        array.weak_type,
        placement,
        host.dtype,
        host.shape,
        host.tobytes(),
    )


def check_round_trips():
    import jax
    from jax import numpy as jnp

    with jax.enable_x64(True):
        wide = jnp.asarray([1 + 2**-40, 2])
    arrays = [
        jnp.arange(12.0).reshape(3, 4).T,
        jnp.asarray(2.0),  # weakly typed
        jnp.arange(4, dtype=jnp.bfloat16),
        jnp.arange(4) > 1,
        jax.device_put(np.arange(3), jax.devices()[0]),
        wide,
    ]
    for array in arrays:
        store = DeviceStore({}, Limit(0))
        store["x"] = array
        assert describe(sent(store, "x")) == describe(array)
        assert store.statistics().device_bytes == 0
        back = round_trip(array)
        assert back is not array
        assert describe(back) == describe(array)

    key = jax.random.key(7, impl="rbg")
    back = round_trip({"key": key, "twice": [wide, wide], "empty": jnp.zeros((0, 2))})
    assert back["twice"][0] is back["twice"][1]
    assert back["empty"].shape == (0, 2)
    assert jax.random.uniform(back["key"]) == jax.random.uniform(key)


@on_gpu
def test_arrays_come_back_as_they_were():
    with cpu_as_device():
        check_round_trips()


@on_gpu
def test_arrays_are_counted_and_let_go():
    from jax import numpy as jnp

    # On the CPU, a host copy is a view that keeps its array, until it goes to disk.
    with cpu_as_device(), logged() as messages, disk_store(target=1) as (host, _):
        store, alive = DeviceStore(host, Limit(2 * MiB)), []
        for i in range(5):
            store[i] = array = jnp.full(MiB, i, "u1")
            alive.append(weakref.ref(array))
        assert [ref() is not None for ref in alive] == [False] * 3 + [True] * 2
        assert store.statistics().device_bytes == 2 * MiB
        assert [int(store[i][-1]) for i in range(5)] == list(range(5))
        assert int(sent(store, 4)[0]) == 4
    assert messages == []


@on_gpu
def test_only_whole_arrays_on_the_workers_own_device_spill():
    import jax

    mesh = jax.sharding.Mesh(jax.devices(), "i")
    halves = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("i"))
    places = [jax.devices()[0], jax.devices()[0], jax.devices()[1], halves]
    arrays = [jax.device_put(np.ones(MiB, "u1"), place) for place in places]
    arrays[1].delete()  # as a donated argument is
    with cpu_as_device():
        store = DeviceStore({}, Limit(0))
        store["x"] = arrays
        now = store.statistics()
        assert (now.device_bytes, now.host_bytes // MiB) == (MiB // 2, 1)
        kept = [a is b for a, b in zip(store["x"], arrays, strict=True)]
    assert kept == [False, True, True, True]


def test_on_two_gpus_each_array_returns_to_its_own(simulate_gpus):
    def main():
        _configure()
        import jax

        devices = jax.devices()
        mesh = jax.sharding.Mesh(devices, "i")
        halves = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("i"))
        arrays = [jax.device_put(np.ones(MiB, "u1"), at) for at in (*devices, halves)]
        driver.set_own_count(2)
        with cpu_as_device():
            store = DeviceStore({}, [Limit(0), Limit(0)])
            store["x"] = arrays
            now = store.statistics()
            assert [gpu.device_bytes for gpu in now.by_device] == [MiB // 2] * 2
            assert list(map(describe, store["x"])) == list(map(describe, arrays))
        return now.host_bytes // MiB

    assert simulate_gpus(2).run(main) == 2


@on_gpu
def test_an_array_on_the_cpu_is_a_host_value():
    from jax import numpy as jnp

    store = DeviceStore({}, Limit(0))
    store["x"] = array = jnp.ones(4)
    assert store.host["x"] is array


def _filled(value, nbytes):
    from jax import numpy as jnp

    return jnp.full(nbytes // 4, value, "i4") + 1


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_four_times_jaxs_pool_spills_on_a_gpu():
    names = {dist.name.replace("_", "-") for dist in importlib.metadata.distributions()}
    if not any(name.startswith("jax-cuda") for name in names):
        missing("needs JAX's CUDA plugin: pip install 'jax[cuda13]'")

    async def main():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.05"
        import jax

        check_round_trips()
        pool = jax.devices("gpu")[0].memory_stats()["bytes_limit"]
        async with in_process(plugins=[SpillPolicy()], memory_limit=0) as (
            client,
            worker,
        ):
            arrays = client.map(_filled, range(128), nbytes=pool // 32)
            await wait(arrays)
            last = await client.gather(client.map(lambda a: int(a[-1]), arrays))
            assert last == list(range(1, 129))
            assert worker.data.statistics().device_bytes > pool // 2

    Machine()(lambda: asyncio.run(main()))
