"""Real PyTorch on the simulator, and the CPU builds of JAX and TensorFlow."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest
from distributed import wait

from dask_gpusetup import (
    DeviceAssignment,
    GPUSetup,
    MemoryShare,
    RMMPool,
    SetupError,
    SpillPolicy,
)
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.pieces.health_check.leaks import LeakWatch
from dask_gpusetup.pieces.memory_share.caps import Caps
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from tests.harness import MiB
from tests.on_worker import UPSTREAM
from tests.share.work import (
    drop,
    fill,
    keep,
    on_worker,
    room,
    seed_of,
    status,
    upload,
)
from tests.simulator.calls import require

pytestmark = pytest.mark.torch

# Two GPUs of 1 GiB, with two more in sight.
PAIR = DeviceAssignment(gpus_per_worker=2)


def state(worker, library):
    return status(worker)["libraries"][library]["state"]


def take(mib):
    """Hold memory that no allocator knows of, as a pool of JAX's or TensorFlow's is."""
    with driver.current_context():
        driver.call("cuMemAlloc", mib * MiB)


async def leak_of(worker):
    runtime = WorkerRuntime.of(worker)
    watch = LeakWatch(runtime, runtime.slot.devices, 100 * MiB)
    for _ in range(4):
        await watch.look()
    return watch.problem and watch.problem.cause


def test_torch_is_capped_at_its_first_use_and_the_users_cap_wins(simulator):
    async def scenario(client, worker):
        await client.register_plugin(MemoryShare("500MiB"), name="share")
        import torch

        assert not torch.cuda.is_initialized()
        # The first piece's call is still in PyTorch's queue.
        await client.register_plugin(MemoryShare("200MiB"), name="share")
        assert [await client.task(room, "torch", gpu) for gpu in (0, 1)] == [200, 200]
        assert torch.cuda.current_device() == 0

        await client.task(keep, "torch", 150)
        with pytest.raises(SetupError, match=r"too late: PyTorch holds 150\.00 MiB"):
            await client.register_plugin(MemoryShare("100MiB"), name="other")
        assert await client.task(room, "torch") == 50

        torch.cuda.set_per_process_memory_fraction(0.5, 1)
        assert [await client.task(room, "torch", gpu) for gpu in (0, 1)] == [50, 510]
        await client.unregister_worker_plugin("share")
        found = [torch.cuda.get_per_process_memory_fraction(gpu) for gpu in (0, 1)]
        assert found == [1, 0.5]

    on_worker(simulator, scenario, PAIR)


def test_no_thread_can_come_between_torchs_start_and_its_cap(simulator):
    """It would hold the caps' lock and wait for PyTorch's, which is a deadlock."""

    async def scenario(client, worker):
        import torch

        make_room, could_enter = Caps._make_room, []

        def try_lock(lock):
            could_enter.append(lock.acquire(blocking=False))
            if could_enter[-1]:
                lock.release()

        def interrupted(caps):
            other = threading.Thread(target=try_lock, args=[caps._lock])
            other.start()
            other.join()
            make_room(caps)

        Caps._make_room = interrupted
        torch.cuda.init()
        return could_enter

    assert on_worker(simulator, scenario, MemoryShare()) == [False]


def test_torch_can_still_be_routed_to_a_pool(simulator):
    async def scenario(client, worker):
        import torch

        torch.cuda.init()
        assert torch.cuda.get_allocator_backend() == "pluggable"
        assert state(worker, "torch") == "other allocator"

    pool = RMMPool(libraries=["torch"], upstream=UPSTREAM)
    on_worker(simulator, scenario, GPUSetup(MemoryShare(), pool))


@pytest.mark.cupy
def test_torch_and_cupy_divide_one_share(simulator):
    async def scenario(client, worker):
        await client.task(keep, "torch", 120)
        assert await client.task(room, "torch") == 80
        assert (await client.task(fill, "cupy"))[0] == 80
        assert driver.free_memory() == (1024 - 200) * MiB
        drop("cupy")
        # CuPy's cache is full, and must give way.
        assert await client.task(room, "torch") == 80
        # Freeing, as a spill does, raises the other's cap with no task between.
        drop()
        WorkerRuntime.of(worker).memory.release_caches()
        assert room("cupy") == 200

        # Each library's data is twice the share, and takes the other's place.
        wanted = [(name, seed) for name in ("torch", "cupy") for seed in range(40)]
        arrays = []
        for name, seed in wanted:
            arrays.append(client.submit(upload, name, seed))
            await wait(arrays[-1])
        assert [await client.task(seed_of, array) for array in arrays] == wanted

        # Without PyTorch's figures CuPy's cap is too high, which must be reported.
        sys.modules["torch"].cuda.memory_stats_as_nested_dict = lambda ordinal: {}
        await client.task(drop)
        assert state(worker, "torch") == "failed"

    on_worker(simulator, scenario, GPUSetup(MemoryShare("200MiB"), SpillPolicy()))


def jax_options():
    """Return what JAX would start its CUDA back end with."""
    from jax._src import xla_bridge
    from jax._src.lib import xla_client

    options = xla_client.generate_pjrt_gpu_plugin_options()
    options |= xla_bridge._options_from_jax_configs("cuda")
    return options.get("memory_fraction"), options.get("visible_devices")


def test_jax_takes_the_cap_and_the_workers_own_gpus(simulator):
    require("jax")

    async def scenario(client, worker):
        await client.register_plugin(MemoryShare(0.25), name="share")
        # JAX would keep a cap that this idle cache held down.
        assert await client.task(room, "torch") == 250
        assert await client.task(jax_options) == (0.25, [0, 1])
        # JAX's own default is not raised.
        await client.register_plugin(MemoryShare(), name="share")
        assert jax_options() == (0.75, [0, 1])
        await client.unregister_worker_plugin("share")
        assert jax_options() == (None, None)

        jax = sys.modules["jax"]
        jax.config.update("jax_cuda_visible_devices", "3")
        for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
            await client.register_plugin(MemoryShare(0.25), name="share")
            os.environ[name] = ".5"
            assert jax_options() == (0.5, [3])
            await client.register_plugin(MemoryShare(0.125), name="share")
            assert (jax_options(), state(worker, "jax")) == ((0.5, [3]), "user")
            await client.unregister_worker_plugin("share")
            assert os.environ.pop(name) == ".5"

        pool = RMMPool(maximum=0.125, upstream=UPSTREAM)
        await client.register_plugin(GPUSetup(MemoryShare(0.5), pool), name="share")
        assert jax_options()[0] == 0.375
        assert jax.numpy.arange(4).sum() == 6
        await client.unregister_worker_plugin("share")

        # The CPU's back end stands in for one that has started on the GPU.
        backends = sys.modules["jax._src.xla_bridge"]._backends
        backends["cuda"] = backends["cpu"]
        with pytest.raises(SetupError, match="too late: JAX has started"):
            await client.register_plugin(MemoryShare(0.25), name="share")
        assert jax_options()[0] is None

        del backends["cuda"]
        await client.register_plugin(MemoryShare(0.25), name="share")
        backends["cuda"] = backends["cpu"]
        with pytest.raises(SetupError, match="JAX keeps its cap"):
            await client.register_plugin(MemoryShare(0.5), name="share")
        with pytest.raises(SetupError, match=r"outside the pool hold 256\.00 MiB"):
            await client.register_plugin(pool)

        # This allocator takes the fraction for what to keep, and not for a limit.
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
        assert state(worker, "jax") == "other allocator"

        # The CPU's devices have no statistics. These are those of a GPU's pool.
        stats = {"pool_bytes": 256 * MiB, "bytes_in_use": 0}
        gpu = SimpleNamespace(local_hardware_id=0, memory_stats=lambda: stats)
        backends["cuda"] = SimpleNamespace(local_devices=lambda: [gpu])
        take(256)
        assert await leak_of(worker) is None
        stats["bytes_in_use"] = 200 * MiB
        assert "holds 200.00 MiB" in await leak_of(worker)

    on_worker(simulator, scenario, PAIR)


def tensorflow_options():
    """Return what TensorFlow would start its GPUs with."""
    import tensorflow  # noqa: F401
    from tensorflow.python.eager import context

    options = context.get_config().gpu_options
    fraction = options.per_process_gpu_memory_fraction
    limits = [list(d.memory_limit_mb) for d in options.experimental.virtual_devices]
    assert not (fraction and limits), "a GPU build refuses to start with both"
    return limits or fraction, options.visible_device_list


def test_tensorflow_takes_the_cap_and_the_workers_own_gpus(simulator):
    require("tensorflow")

    async def scenario(client, worker):
        await client.register_plugin(MemoryShare(0.25), name="share")
        assert await client.task(tensorflow_options) == (0.25, "")
        await client.unregister_worker_plugin("share")

        import tensorflow as tf
        from tensorflow.python.eager import context

        # The CPU build finds no GPU, so it is told of four.
        found = [b"/physical_device:CPU:0"]
        found += [b"/physical_device:GPU:%d" % gpu for gpu in range(4)]
        context.pywrap_tfe.TF_ListPhysicalDevices = lambda: found
        context.context()._initialize_physical_devices(reinitialize=True)
        gpus = tf.config.list_physical_devices("GPU")

        await client.register_plugin(MemoryShare(0.5), name="share")
        assert tensorflow_options() == (0.5, "0,1")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        assert await client.task(tensorflow_options) == (0.5, "0,1")
        await client.unregister_worker_plugin("share")
        assert tensorflow_options() == (0, "0,1,2,3")

        # Logical devices, even the CPU's, and no other task before TensorFlow starts.
        await client.register_plugin(MemoryShare(0.5), name="share")
        (cpu,) = tf.config.list_physical_devices("CPU")
        logical = tf.config.LogicalDeviceConfiguration
        tf.config.set_logical_device_configuration(cpu, [logical(), logical()])
        assert tensorflow_options() == ([[512], [512]], "0,1")
        tf.config.set_logical_device_configuration(gpus[0], [logical(700)])
        assert tensorflow_options() == ([[700], [512]], "0,1")
        await client.unregister_worker_plugin("share")
        assert tensorflow_options() == ([[700], [], [], []], "0,1,2,3")
        context.context()._virtual_device_map.clear()

        tf.config.set_visible_devices(gpus[1], "GPU")
        await client.register_plugin(MemoryShare(0.5), name="share")
        assert tensorflow_options() == (0.5, "1")
        take(512)
        assert "holds 512.00 MiB" in await leak_of(worker)
        assert int(tf.reduce_sum(tf.range(4))) == 6
        # Now that TensorFlow has started, those bytes may be its pool.
        assert await leak_of(worker) is None
        with pytest.raises(SetupError, match="TensorFlow keeps its cap"):
            await client.register_plugin(MemoryShare(0.25), name="share")

        assert state(worker, "tensorflow") == "capped"
        os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc_async"
        assert state(worker, "tensorflow") == "other allocator"

    on_worker(simulator, scenario, PAIR)
