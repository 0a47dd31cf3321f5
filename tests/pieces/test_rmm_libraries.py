"""Which allocator each library is given. tests/gpu shows that they then use it."""

import asyncio
import importlib.util
import sys
import threading

import pytest

from dask_gpusetup import GPUSetup, RMMPool, SetupError, SpillPolicy
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.import_hook import ImportWatch
from tests.harness import MiB, in_process
from tests.on_worker import UPSTREAM

# By default PyTorch asks the CUDA runtime whether there is a GPU.
ASK_NVML = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def routing(libraries):
    from dask_gpusetup.pieces.rmm_pool.rmm_libraries import routing

    return routing(libraries)


def numba_manager():
    from numba import cuda

    return type(cuda.current_context().memory_manager).__name__


def test_a_task_that_imports_numba_finds_it_routed(simulator):
    async def main():
        async with in_process(plugins=[RMMPool(upstream=UPSTREAM)]) as (client, _):
            assert not {"cupy", "numba", "torch"} & set(sys.modules)
            return await client.submit(numba_manager)

    assert simulator.run(lambda: asyncio.run(main())) == "RMMNumbaManager"


def test_numba_changes_allocator_only_while_it_holds_nothing(simulator, capfd):
    def check():
        from numba import cuda

        with routing(["numba"]) as routed:
            assert routed == {"numba"}
        assert numba_manager() == "NumbaCUDAMemoryManager"

        array = cuda.device_array(MiB, "u1")
        with pytest.raises(SetupError, match="Numba holds memory"), routing(["numba"]):
            pass
        with routing("auto") as routed:
            assert not routed
        del array
        assert driver.free_memory() == 1023 * MiB
        with routing("auto") as routed:
            assert (routed, numba_manager()) == ({"numba"}, "RMMNumbaManager")
        assert driver.free_memory() == 1024 * MiB

    simulator.run(check)
    assert capfd.readouterr().err.count("numba cannot be routed to the pool") == 1


def test_a_named_library_must_be_there(simulator):
    def check():
        sys.modules["cupy"] = None
        with routing(["cupy"]):
            pass

    with pytest.raises(SetupError, match=r"cupy cannot be routed.*Install it"):
        simulator.run(check)


@pytest.mark.cupy
@pytest.mark.parametrize("first", ["cupy", "rmm.allocators.cupy"])
def test_cupy_is_routed_on_import_and_put_back(simulator, first):
    def check():
        with routing("auto") as routed:
            importlib.import_module(first)
            cupy = sys.modules["cupy"]
            assert routed == {"cupy"}
            assert cupy.cuda.get_allocator().__name__ == "rmm_cupy_allocator"
        assert cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc

    simulator.run(check)


@pytest.mark.torch
def test_torch_is_routed_when_listed_and_for_the_next_pool(simulator):
    def check():
        with routing(["torch"]) as routed:
            assert routed == {"torch"}
        with routing(["torch"]):
            return sys.modules["torch"].cuda.get_allocator_backend()

    assert simulator.run(check, env=ASK_NVML) == "pluggable"


def peak_of_torch():
    import torch

    torch.empty(MiB, dtype=torch.uint8, device="cuda")
    return torch.cuda.max_memory_allocated()


def route_torch():
    import torch
    from rmm.allocators.torch import rmm_torch_allocator

    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    torch.cuda.init()
    return torch.cuda.get_allocator_backend()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("task", "result"), [(peak_of_torch, MiB), (route_torch, "pluggable")]
)
def test_torch_that_is_not_listed_is_left_to_the_program(simulator, task, result):
    async def main():
        setup = GPUSetup(RMMPool(0.5, upstream=UPSTREAM), SpillPolicy())
        async with in_process(plugins=[setup]) as (client, _):
            return await client.submit(task)

    assert simulator.run(lambda: asyncio.run(main()), env=ASK_NVML) == result


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    names = []

    def write(name, code=""):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(f"{code}\nwhole = True")
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name in names:
        sys.modules.pop(name, None)


def test_the_watch_waits_for_the_outer_module_and_leaves_no_trace(write_module):
    write_module("inner")
    write_module("outer", "import inner")
    seen, finders = [], list(sys.meta_path)
    with ImportWatch(
        ["inner", "outer"], lambda: seen.append(sys.modules["outer"].whole)
    ):
        outer = importlib.import_module("outer")
    assert seen == [True]
    assert sys.meta_path == finders
    assert type(outer.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_another_thread_gets_the_module_only_after_the_callback(write_module):
    write_module("library")
    other = threading.Thread(target=importlib.import_module, args=["library"])

    def callback():
        other.start()
        other.join(0.1)
        assert other.is_alive()

    with ImportWatch(["library"], callback):
        importlib.import_module("library")
    other.join()


def test_no_callback_for_a_failed_import_or_after_the_block(write_module):
    write_module("broken", "raise ValueError")
    write_module("lazy")
    with ImportWatch(["absent", "broken", "lazy"], pytest.fail):
        assert importlib.util.find_spec("absent") is None
        with pytest.raises(ValueError, match=r"^$"):
            importlib.import_module("broken")
        spec = importlib.util.find_spec("lazy")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.whole
