"""What spills, how it is counted, and that it comes back as it was."""

import collections
import dataclasses
import subprocess
import sys
import threading

import numpy as np
import pytest

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.runtime.allocators import release_caches
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import AutoLimit, Limit
from dask_gpusetup.spill.registry import register_device_type
from tests.store.arrays import (
    Cached,
    Labelled,
    MiB,
    checksum,
    expected,
    numba_array,
    pattern,
    to_host,
)
from tests.store.simulated import GPU_MEMORY, disk_store, on_gpu, put, round_trip

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    name: str
    array: object


class OnlyInterface:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__

    def __reduce__(self):
        return _load_only_interface, (to_host(self.array),)


def _load_only_interface(host):
    from numba import cuda

    return OnlyInterface(cuda.to_device(host))


@on_gpu
def test_arrays_keep_shape_strides_and_type():
    from numba import cuda

    def square():
        return cuda.to_device(np.arange(4096, dtype="f4").reshape(64, 64))

    records = np.array([(1, 2.5), (3, 4.5)], dtype=[("a", "i4"), ("b", "f8")])
    for make in [
        square,
        lambda: square()[3:9],
        lambda: square()[:, 5:20:3],
        lambda: square()[7, :][::-1],
        lambda: square()[0:0],
        lambda: cuda.to_device(np.asfortranarray(np.arange(12).reshape(3, 4))),
        lambda: cuda.to_device(np.array(["2020-01-01"], "M8[D]")),
        lambda: cuda.to_device(records),
    ]:
        array, back = make(), round_trip(make())
        assert (type(back), back.dtype) == (type(array), array.dtype)
        assert (back.shape, back.strides) == (array.shape, array.strides)
        np.testing.assert_array_equal(to_host(back), to_host(array))


@on_gpu
def test_containers_and_users_types():
    back = round_trip(
        {
            "pair": Pair(numba_array(0), np.arange(3)),
            "record": Record("r", numba_array(1)),
            "default": collections.defaultdict(list, {("a", 1): numba_array(2)}),
            "nested": [1, (2, {Labelled("label", numba_array(3))})],
            "own allocator": Cached.filled(4),
            "interface": OnlyInterface(numba_array(5)),
        }
    )
    (labelled,) = back["nested"][1][1]
    arrays = [
        back["pair"].left,
        back["record"].array,
        back["default"]["a", 1],
        labelled.array,
        back["own allocator"],
        back["interface"],
    ]
    assert list(map(checksum, arrays)) == list(map(expected, range(6)))
    assert not any(isinstance(array, np.ndarray) for array in arrays)
    assert (labelled.label, back["record"].name) == ("label", "r")
    assert back["default"].default_factory is list
    assert list(back["pair"].right) == [0, 1, 2]


@on_gpu
def test_repeats_and_views_count_once_and_come_back_no_larger():
    store = DeviceStore({}, Limit(None))
    array = numba_array(1)
    put(store, "repeats", [array] * 4)
    put(store, "views", [array[16:], array[: MiB // 2]])
    del array
    assert store.statistics().device_bytes == MiB

    assert store.spill_on_demand(MiB)
    now = store.statistics()
    assert (now.device_bytes, now.host_bytes, now.spill_count) == (0, MiB, 1)

    repeats, (tail, head) = store["repeats"], store["views"]
    assert store.statistics().device_bytes == MiB
    assert all(item is repeats[0] for item in repeats)
    assert checksum(repeats[0]) == expected(1)
    assert checksum(tail) == checksum(pattern(1)[16:])
    assert checksum(head) == checksum(pattern(1)[: MiB // 2])


@on_gpu
def test_tiny_slices_count_as_the_arrays_that_they_keep_alive():
    store = DeviceStore({}, Limit(16 * MiB))
    for i in range(64):  # twice the GPU
        put(store, i, numba_array(i, 4 * MiB)[80:160])
        assert store.statistics().device_bytes == min(i + 1, 4) * 4 * MiB
    assert store.statistics().host_bytes == 60 * 80
    for i in range(64):
        assert checksum(store[i]) == checksum(pattern(i, 160)[80:])


@on_gpu
def test_a_change_in_place_survives_unless_values_were_promised_immutable():
    for immutable, seed, spills in [(False, 2, 2), (True, 1, 1)]:
        store = DeviceStore({}, Limit(None), immutable=immutable)
        put(store, "x", numba_array(1))
        store.spill_on_demand(MiB)
        store["x"].copy_to_device(pattern(2))
        store.spill_on_demand(MiB)
        assert store.statistics().spill_count == spills
        assert checksum(store["x"]) == expected(seed)


@on_gpu
def test_an_array_hidden_in_a_long_list_is_found_when_memory_is_short():
    store = DeviceStore({}, Limit(None))
    put(store, "x", [0, numba_array(1), *range(10_000)])
    assert store.spill_on_demand(1)
    assert store.statistics().host_bytes == MiB
    assert checksum(store["x"][1]) == expected(1)


@on_gpu
def test_a_caching_allocator_survives_data_four_times_the_gpu():
    limit = AutoLimit(0.8, GPU_MEMORY, DeviceMemory())
    store = DeviceStore({}, limit)
    size = GPU_MEMORY // 16
    for i in range(64):
        put(store, i, Cached.filled(i, size))
    for i in range(64):
        assert checksum(store[i]) == expected(i, size)
        assert type(store[i]) is Cached


@on_gpu
def test_one_librarys_cache_gives_way_to_anothers_value():
    store = DeviceStore({}, Limit(0))
    put(store, "x", numba_array(1, 32 * MiB))
    release_caches()
    Cached.empty(GPU_MEMORY - 8 * MiB)
    assert driver.free_memory() < 32 * MiB
    assert checksum(store["x"]) == expected(1, 32 * MiB)


@on_gpu
def test_a_read_that_cannot_fit_fails_and_loses_nothing():
    store = DeviceStore({}, Limit(0))
    put(store, "x", [numba_array(i, 8 * MiB) for i in range(2)])
    release_caches()
    neighbour = copies.allocate_device(driver.free_memory() - 12 * MiB)
    with pytest.raises(Exception, match=r"(?i)out.of.memory"):
        store["x"]
    del neighbour
    assert list(map(checksum, store["x"])) == [expected(i, 8 * MiB) for i in range(2)]


@on_gpu
def test_host_buffers_are_pinned_up_to_a_bound_and_used_again():
    store = DeviceStore({}, Limit(0), pinned_limit=2 * MiB)
    assert store.statistics().pinned_bytes == 0
    for i in range(5):
        put(store, i, numba_array(i))
        del store[i]
    assert store.statistics().pinned_bytes == MiB
    for i in range(5):
        put(store, i, numba_array(i))
    assert store.statistics().pinned_bytes == 2 * MiB
    assert [checksum(store[i]) for i in range(5)] == list(map(expected, range(5)))


@on_gpu
def test_idle_buffers_count_against_the_host_target():
    with disk_store(target=5 * MiB) as (host, _):
        store = DeviceStore(host, Limit(0))
        for i in range(4):
            put(store, i, numba_array(i))
        store.clear()
        assert store.statistics().pinned_bytes == 4 * MiB
        put(store, "host", np.ones(3 * MiB, "u1"))
        assert store.statistics().pinned_bytes == 2 * MiB
        assert not host.disk


@on_gpu
def test_asking_for_a_key_does_not_wait_for_a_spill():
    started, go_on = threading.Event(), threading.Event()

    class Slow(dict):
        def __setitem__(self, key, value):
            started.set()
            assert go_on.wait(120)
            super().__setitem__(key, value)

    store = DeviceStore(Slow(), Limit(None))
    put(store, "x", numba_array(1))
    spill = threading.Thread(target=store.spill_on_demand, args=[1])
    spill.start()
    assert started.wait(120)
    assert ("x" in store, list(store), store.statistics().host_bytes) == (
        True,
        ["x"],
        0,
    )
    go_on.set()
    spill.join()
    assert store.statistics().host_bytes == MiB


def test_registering_refuses_what_cannot_work():
    with pytest.raises(TypeError, match="pass type"):
        register_device_type(3)
    with pytest.raises(TypeError, match="Record has no cuda serializer"):
        register_device_type(Record)
    with pytest.raises(TypeError, match="allocate=3 cannot be called"):
        register_device_type(Labelled, allocate=3)


def test_the_store_imports_no_gpu_library():
    script = (
        "import sys, dask_gpusetup.pieces.spill_policy.install\n"
        "print({'cupy', 'cudf', 'numba', 'rmm', 'torch', 'nvtx'} & set(sys.modules))"
    )
    hidden = "import sys, distributed; sys.modules.pop('rmm', None)\n"
    output = subprocess.check_output([sys.executable, "-c", hidden + script], text=True)
    assert output.strip() == "set()"
