"""JAX arrays. The simulator cannot carry its CUDA plugin, so its CPU stands in."""

import asyncio
import functools
import importlib.metadata
import os
import weakref
from unittest import mock

import numpy as np
import pytest
from distributed import wait

from dask_gpusetup import SpillPolicy, visible_devices
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill import fences
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.libraries import jax as jax_arrays
from dask_gpusetup.spill.limits import Limit
from tests.conftest import Machine
from tests.harness import MiB, in_process, missing
from tests.simulator.calls import require
from tests.store.simulated import disk_store, logged, on_gpu, put, round_trip, sent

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
    placement = array.sharding, array.committed, array.aval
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

    def wide():
        with jax.enable_x64(True):
            return jnp.asarray([1 + 2**-40, 2])

    for make in [
        lambda: jnp.arange(12.0).reshape(3, 4).T,
        lambda: jnp.asarray(2.0),  # weakly typed
        lambda: jnp.arange(4, dtype=jnp.bfloat16),
        lambda: jnp.arange(4) > 1,
        lambda: jax.device_put(np.arange(3), jax.devices()[0]),
        wide,
    ]:
        store = DeviceStore({}, Limit(0))
        put(store, "x", make())
        assert describe(sent(store, "x")) == describe(make())
        assert store.statistics().device_bytes == 0
        assert describe(round_trip(make())) == describe(make())

    key = functools.partial(jax.random.key, 7, impl="rbg")
    back = round_trip({"key": key(), "twice": [wide()] * 2, "empty": jnp.zeros((0, 2))})
    assert back["twice"][0] is back["twice"][1]
    assert back["empty"].shape == (0, 2)
    assert jax.random.uniform(back["key"]) == jax.random.uniform(key())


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
def test_only_arrays_that_are_all_on_the_workers_own_device_spill():
    import jax

    mesh = jax.sharding.Mesh(jax.devices(), "i")
    halves = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("i"))
    places = [jax.devices()[0], jax.devices()[0], jax.devices()[1], halves]
    arrays = [jax.device_put(np.ones(MiB, "u1"), place) for place in places]
    arrays[1].delete()  # as a donated argument is
    with cpu_as_device():
        store = DeviceStore({}, Limit(0))
        put(store, "x", [arrays.pop(0), *arrays])
        now = store.statistics()
        assert (now.device_bytes, now.host_bytes // MiB) == (MiB // 2, 1)
        kept = [a is b for a, b in zip(store["x"][1:], arrays, strict=True)]
    assert kept == [True, True, True]


def two_gpus(limit):
    """A store on two devices, and the shardings that halve and that repeat an array."""
    import jax

    driver.set_own_count(2)
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    specs = jax.sharding.PartitionSpec("i"), jax.sharding.PartitionSpec()
    shardings = [jax.sharding.NamedSharding(mesh, spec) for spec in specs]
    return DeviceStore({}, [Limit(limit), Limit(limit)]), *shardings


def check_round_trips_on_two_gpus():
    store, halves, repeated = two_gpus(0)
    import jax
    from jax import numpy as jnp

    explicit = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))
    columns = jax.NamedSharding(explicit, jax.P(None, "i"))
    data = np.arange(24, dtype=jnp.bfloat16).reshape(4, 6)
    places = *jax.devices(), halves, repeated, columns

    def make():
        arrays = [jax.device_put(data, place) for place in places]
        arrays.append(jax.device_put(jnp.asarray(2.0), repeated))  # weakly typed
        with jax.default_device(jax.devices()[1]):
            arrays.append(jnp.arange(3))  # not committed
        return arrays, jax.device_put(jax.random.split(jax.random.key(7), 4), halves)

    arrays, keys = make()
    put(store, "x", make())
    assert store.statistics().device_bytes == 0
    assert [a.tolist() for a in sent(store, "x")[0]] == [a.tolist() for a in arrays]
    back, keys_back = store["x"]
    assert list(map(describe, back)) == list(map(describe, arrays))
    assert keys_back.sharding.is_equivalent_to(halves, 1)
    assert (keys_back == keys).all()


def test_on_two_gpus_each_array_and_shard_returns_to_its_own(simulate_gpus):
    def main():
        _configure()
        with cpu_as_device():
            check_round_trips_on_two_gpus()

    simulate_gpus(2).run(main)


def test_room_is_made_on_each_gpu_that_an_array_returns_to(simulate_gpus):
    def main():
        _configure()
        store, _, repeated = two_gpus(MiB)
        import jax

        def held():
            return [gpu.device_bytes for gpu in store.statistics().by_device]

        with cpu_as_device():
            put(store, "both", jax.device_put(np.ones(MiB, "u1"), repeated))
            assert held() == [MiB, MiB]
            put(store, "second", jax.device_put(np.ones(MiB, "u1"), jax.devices()[1]))
            assert held() == [0, MiB]
            assert store.statistics().host_bytes // MiB == 1, "one copy of the two"
            assert store["both"].sharding == repeated
            assert held() == [MiB, MiB]
            assert store.is_spilled("second")

    simulate_gpus(2).run(main)


def test_replicas_that_differ_stay_on_their_gpus(simulate_gpus):
    def main():
        _configure()
        store, halves, _ = two_gpus(0)
        import jax

        specs = {"in_specs": halves.spec, "out_specs": jax.P()}
        unchecked = jax.shard_map(abs, mesh=halves.mesh, check_vma=False, **specs)
        with cpu_as_device(), logged() as messages:
            put(store, "x", unchecked(jax.numpy.arange(4)))
            shards = [shard.data.tolist() for shard in store["x"].addressable_shards]
        assert shards == [[0, 1], [2, 3]]
        assert "replicas differ" in messages[0]

    simulate_gpus(2).run(main)


def test_partial_sums_stay_on_their_gpus(simulate_gpus):
    def main():
        _configure()
        store, *_ = two_gpus(0)
        import jax
        from jax import numpy as jnp

        mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))
        with cpu_as_device(), jax.set_mesh(mesh):
            x = jax.device_put(np.ones((2, 2), "f4"), jax.P(None, "i"))
            partial = jnp.dot(x, x.T, out_sharding=jax.P(unreduced={"i"}))
            put(store, "x", partial)
            assert store["x"] is partial

    simulate_gpus(2).run(main)


@on_gpu
def test_an_array_on_the_cpu_is_a_host_value():
    from jax import numpy as jnp

    store = DeviceStore({}, Limit(0))
    store["x"] = array = jnp.ones(4)
    assert store.host["x"] is array


def _filled(value, nbytes):
    from jax import numpy as jnp

    return jnp.full(nbytes // 4, value, "i4") + 1


@pytest.fixture
def cuda_plugin():
    names = {dist.name.replace("_", "-") for dist in importlib.metadata.distributions()}
    if not any(name.startswith("jax-cuda") for name in names):
        missing("needs JAX's CUDA plugin: pip install 'jax[cuda13]'")


@pytest.mark.gpu
def test_shards_return_to_their_real_gpus(cuda_plugin):
    if len(devices := visible_devices()) < 2:
        pytest.skip("needs two GPUs")

    def main():
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(d.uuid for d in devices[:2])
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.05"
        check_round_trips_on_two_gpus()

    Machine()(main)


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_four_times_jaxs_pool_spills_on_a_gpu(cuda_plugin):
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


@on_gpu
def test_no_fence_is_recorded_for_arrays_that_jax_itself_copies():
    from jax import numpy as jnp

    with cpu_as_device(), mock.patch.object(fences, "upcoming") as upcoming:
        store = DeviceStore({}, Limit(0))
        put(store, "x", jnp.arange(3))
        assert store.statistics().device_bytes == 0
        assert store["x"].tolist() == sent(store, "x").tolist() == [0, 1, 2]
    upcoming.assert_not_called()
