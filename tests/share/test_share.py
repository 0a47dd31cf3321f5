"""The size of the share, and what draws on it. CuPy stands for the libraries."""

import importlib
import os
import pickle
import sys

import pytest

from dask_gpusetup import (
    ConfigError,
    Device,
    DeviceAssignment,
    GPUSetup,
    MemoryShare,
    RMMPool,
    SetupError,
    Slot,
    SpillPolicy,
)
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.settings import travel
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, MiB, wait_until
from tests.on_worker import UPSTREAM, allocate, free
from tests.share.work import imported, keep, on_worker, room, status

HALF = DeviceAssignment(workers_per_gpu=2)


def test_a_size_is_of_the_slot_and_within_it():
    slot = Slot(Device(0, "GPU-0", "H100", 900 * MiB), workers_per_gpu=3)
    sizes = [MemoryShare(s).plan(slot).figures["size"] for s in (None, 0.5, "8MiB")]
    assert sizes == [300 * MiB, 150 * MiB, 8 * MiB]
    with pytest.raises(SetupError, match=r"301\.00 MiB, is above the 300\.00 MiB"):
        MemoryShare("301MiB").plan(slot)
    with pytest.raises(ConfigError, match="size=50 is ambiguous"):
        MemoryShare(50)


def test_it_travels_as_settings():
    setup = GPUSetup.from_profile("{extends: deep-learning, Memory_Share: {size: 50%}}")
    assert setup.get(MemoryShare) == MemoryShare(0.5)
    assert GPUSetup.from_config(travel.decode(travel.encode(setup))) == setup
    assert pickle.loads(pickle.dumps(setup)) == setup


@pytest.mark.parametrize(
    ("gpu", "options", "share"),
    [
        (SimulatedGPU(mig=["640MiB"], context_memory="20MiB"), {}, 290),
        (SimulatedGPU("640MiB", unified_memory=True), {}, 310),
        (
            SimulatedGPU("640MiB", context_memory="20MiB"),
            {"unsupported": ["nvmlDeviceGetComputeRunningProcesses"]},
            290,
        ),
    ],
    ids=["mig", "unified", "no-process-list"],
)
def test_the_share_is_the_slot_less_the_context(simulate_gpus, gpu, options, share):
    async def scenario(client, worker):
        assert not imported()
        return WorkerRuntime.of(worker).memory.share

    sim = simulate_gpus([gpu], **options)
    assert on_worker(sim, scenario, GPUSetup(HALF, MemoryShare())) == share * MiB


def test_a_fixed_spill_limit_is_lowered_to_the_share_while_there_is_one(simulator):
    async def scenario(client, worker):
        limits = [status(worker, "spill-policy")["limit"]]
        await client.register_plugin(MemoryShare("100MiB"), name="share")
        limits.append(status(worker, "spill-policy")["limit"])
        await client.unregister_worker_plugin("share")
        return [*limits, status(worker, "spill-policy")["limit"]]

    limits = on_worker(simulator, scenario, SpillPolicy("500MiB"))
    assert limits == [500 * MiB, 100 * MiB, 500 * MiB]


def test_a_slot_that_the_context_fills_is_refused(simulate_gpus):
    async def scenario(client, worker):
        setup = GPUSetup(DeviceAssignment(workers_per_gpu=8), MemoryShare())
        with pytest.raises(SetupError, match=r"takes 200\.00 MiB of .* 128\.00 MiB"):
            await client.register_plugin(setup)

    on_worker(simulate_gpus([SimulatedGPU(context_memory="200MiB")]), scenario)


@pytest.mark.cupy
def test_replacing_undoing_coming_late_and_the_users_own_cap(simulate_gpus):
    async def scenario(client, worker):
        import cupy

        pool = cupy.get_default_memory_pool()
        await client.task(keep, "cupy", 150)
        assert await client.task(room, "cupy") == 850
        # The cache is given back, and neither it nor the array is taken for context.
        await client.register_plugin(MemoryShare("300MiB"), name="share")
        assert status(worker)["context"] == 20 * MiB
        assert await client.task(room, "cupy") == 150

        with pytest.raises(SetupError, match=r"too late: CuPy holds 150\.00 MiB"):
            await client.register_plugin(MemoryShare("100MiB"), name="other")
        assert pool.get_limit() == WorkerRuntime.of(worker).memory.share == 300 * MiB

        await client.register_plugin(MemoryShare("200MiB"), name="share")
        assert await client.task(room, "cupy") == 50
        await client.unregister_worker_plugin("share")
        assert (pool.get_limit(), WorkerRuntime.of(worker).memory.share) == (0, None)

        await client.register_plugin(MemoryShare("200MiB"), name="share")
        pool.set_limit(400 * MiB)
        assert await client.task(room, "cupy") == 250
        assert status(worker)["libraries"]["cupy"]["state"] == "user"
        await client.register_plugin(MemoryShare("100MiB"), name="share")
        await client.unregister_worker_plugin("share")
        assert pool.get_limit() == 400 * MiB

        pool.set_limit(0)
        os.environ["CUPY_GPU_MEMORY_LIMIT"] = "0"
        await client.register_plugin(MemoryShare("100MiB"), name="share")
        assert pool.get_limit() == 0

    sim = simulate_gpus([SimulatedGPU(context_memory="20MiB")])
    on_worker(sim, scenario, DeviceAssignment())


@pytest.mark.cupy
def test_a_pool_and_a_library_cannot_together_exceed_the_share(simulate_gpus):
    def pool(*args, **options):
        return RMMPool(*args, upstream=UPSTREAM, libraries=[], **options)

    async def scenario(client, worker):
        memory = WorkerRuntime.of(worker).memory
        await client.register_plugin(pool(0.25), name="pool")
        with pytest.raises(SetupError, match=r"pool may grow to 921\.60 MiB"):
            await client.register_plugin(MemoryShare("300MiB"), name="share")

        await client.register_plugin(pool("50MiB", "100MiB"), name="pool")
        await client.register_plugin(MemoryShare("300MiB"), name="share")
        assert await client.task(room, "cupy") == 200

        await client.task(keep, "cupy", 120)
        for kind, size in [("pool", 0.8), ("direct", None)]:
            await client.register_plugin(pool(size, kind=kind), name="pool")
            assert status(worker, "rmm-pool")["maximum"] == 180 * MiB
            assert await client.task(room, "cupy") == 0
            with pytest.raises(MemoryError):
                allocate(181 * MiB)
            pointer = allocate(170 * MiB)
            assert driver.free_memory() >= (1024 - 300) * MiB
            free(pointer, 170 * MiB)

        await client.unregister_worker_plugin("pool")
        await client.task(keep, "cupy", 180)
        with pytest.raises(SetupError, match=r"outside the pool hold 300\.00 MiB"):
            await client.register_plugin(pool())
        assert memory.pool is None

    on_worker(simulate_gpus(1), scenario, DeviceAssignment())


@pytest.mark.cupy
def test_each_of_several_gpus_is_capped(simulate_gpus):
    async def scenario(client, worker):
        return [await client.task(room, "cupy", ordinal) for ordinal in (0, 1)]

    gpus = [SimulatedGPU("320MiB", context_memory=mib * MiB) for mib in (20, 50)]
    setup = GPUSetup(DeviceAssignment(gpus_per_worker=2), MemoryShare())
    assert on_worker(simulate_gpus(gpus), scenario, setup) == [290, 260]


@pytest.mark.cupy
def test_a_worker_whose_gpu_is_not_device_0_is_capped_on_it(simulate_gpus, cluster):
    sim, client = simulate_gpus(2), cluster.client
    cluster.worker(*PRELOAD)
    (first,) = cluster.wait_for(1)
    cluster.worker()
    (stock,) = set(cluster.wait_for(2)) - {first}
    wait_until(lambda: client.run(driver.started_on)[stock], "Dask's RMM metric")
    client.register_plugin(GPUSetup(DeviceAssignment(), MemoryShare("100MiB")))

    assert client.run(driver.own_ordinal)[stock] == 1
    assert client.submit(room, "cupy", workers=[stock]).result() == 100
    assert [sim.used_memory(gpu) for gpu in (0, 1)] == [0, 100 * MiB]


def test_a_library_that_cannot_be_capped_does_not_import(simulator, tmp_path, capfd):
    (tmp_path / "jax.py").write_text("version = 'one without a config'")
    refusal = r"cannot cap JAX \(\w+Error\(.*remove MemoryShare"

    async def scenario(client, worker):
        sys.path.insert(0, str(tmp_path))
        for _ in range(2):
            with pytest.raises(SetupError, match=refusal):
                await client.task(lambda: importlib.import_module("jax").version)
        assert await client.task(abs, -1) == 1
        return status(worker)["libraries"]["jax"]

    async def imported_already(client, worker):
        sys.path.insert(0, str(tmp_path))
        importlib.import_module("jax")
        with pytest.raises(SetupError, match=refusal):
            await client.register_plugin(MemoryShare())
        assert WorkerRuntime.of(worker).memory.share is None

    found = on_worker(simulator, scenario, MemoryShare())
    assert (found["state"], found["cap"]) == ("failed", None)
    assert "no attribute 'config'" in found["error"]
    assert capfd.readouterr().err.count("JAX cannot be capped") == 1
    on_worker(simulator, imported_already)


def test_a_library_whose_import_is_blocked_needs_no_cap(simulator):
    async def scenario(client, worker):
        sys.modules["tensorflow"] = None  # Python's way to make an import fail
        await client.register_plugin(MemoryShare())
        return status(worker)["libraries"]

    assert "tensorflow" not in on_worker(simulator, scenario)


@pytest.mark.torch
def test_pytorch_does_not_start_on_the_gpu_without_its_cap(simulator):
    async def scenario(client, worker):
        import torch

        setter = torch.cuda.set_per_process_memory_fraction
        del torch.cuda.set_per_process_memory_fraction  # as another version might
        for _ in range(2):
            with pytest.raises(Exception, match="MemoryShare cannot cap PyTorch"):
                await client.task(keep, "torch", 150)
        assert await client.task(lambda: torch.ones(2).sum().item()) == 2
        torch.cuda.set_per_process_memory_fraction = setter
        assert await client.task(room, "torch") == 100
        return status(worker)["libraries"]["torch"]["state"]

    assert on_worker(simulator, scenario, MemoryShare("100MiB")) == "capped"
