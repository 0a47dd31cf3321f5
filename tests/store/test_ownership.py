"""Only what the store alone holds may move."""

import asyncio
import ctypes
import gc
import importlib
import threading
from unittest import mock

import numpy as np
import pytest

from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from tests.harness import wait_until
from tests.store.arrays import (
    Cached,
    Labelled,
    MiB,
    checksum,
    expected,
    numba_array,
    pattern,
)
from tests.store.simulated import logged, on_gpu, put, sent


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


def cupy_array(seed):
    import cupy

    return cupy.asarray(pattern(seed))


def torch_array(seed):
    import torch

    return torch.from_numpy(pattern(seed)).cuda()


def address_of(array):
    return array.__cuda_array_interface__["data"][0]


MAKERS = {"numba": numba_array, "cupy": cupy_array, "torch": torch_array}
LIBRARIES = [
    "numba",
    pytest.param("cupy", marks=pytest.mark.cupy),
    pytest.param("torch", marks=pytest.mark.torch),
]
#: From an array: the value to store, and what other code keeps.
SHARED = {
    "the array": lambda a: (a, a),
    "a view": lambda a: (a, a[8:]),
    "the base of a view": lambda a: (a[:], a),
    "the container": lambda a: [Box(a=a)] * 2,
    "an item": lambda a: (Box(a=a), a),
    "what a serializer hands out": lambda a: (Labelled("a", a), a),
}


def array_in(value):
    return getattr(value, "a", getattr(value, "array", value))


@pytest.mark.parametrize("kept", SHARED)
@pytest.mark.parametrize("library", LIBRARIES)
@on_gpu
def test_memory_stays_for_as_long_as_other_code_holds_it(library, kept):
    store = DeviceStore({}, Limit(0))
    pair = list(SHARED[kept](MAKERS[library](1)))
    address = address_of(array_in(pair[0]))
    put(store, "x", pair.pop(0))
    assert store.statistics().device_bytes == MiB
    assert [(n, "other code" in why) for n, why, _ in store.staying()] == [(MiB, True)]
    assert store.needs_context("x")
    assert address_of(array_in(store["x"])) == address

    pair.clear()
    assert store.spill_on_demand(1)
    assert (store.statistics().device_bytes, store.staying()) == (0, [])
    assert not store.needs_context("x")
    for _ in range(2):  # what has returned can leave again
        assert checksum(array_in(store["x"])) == expected(1)
        assert store.spill_on_demand(1)


@pytest.mark.parametrize("library", LIBRARIES)
@on_gpu
def test_views_and_repeats_in_the_store_itself_are_no_obstacle(library):
    store = DeviceStore({}, Limit(None))
    store["x"] = MAKERS[library](1)
    store["same"], store["view"] = store["x"], store["x"][8:]
    store["both"] = Box(whole=store["x"], head=store["x"][:8])
    for _ in range(2):
        assert store.spill_on_demand(MiB)
        assert (store.statistics().device_bytes, store.staying()) == (0, [])
        assert address_of(store["view"]) == address_of(store["both"].head) + 8
        assert checksum(store["same"]) == expected(1)


@on_gpu
def test_the_rest_of_a_value_spills_and_only_the_culprit_is_named():
    store, cached = DeviceStore({}, Limit(0)), Box(a={"w": [numba_array(1)]})
    put(store, "x", [{"cached": cached, "own": numba_array(2, 2 * MiB)}])
    now = store.statistics()
    assert (now.device_bytes, now.host_bytes) == (MiB, 2 * MiB)
    assert store.staying()[0][:2] == (
        MiB,
        "other code also holds a tests.Box of a result",
    )
    assert store["x"][0]["cached"] is cached


@on_gpu
def test_values_that_share_objects_go_on_sharing_them():
    store = DeviceStore({}, Limit(None))
    store["batch"] = [Box(n=n, a=Cached.filled(n)) for n in range(3)]
    store["same"], store[0], store[1] = store["batch"], *store["batch"][:2]
    assert store.spill_on_demand(3 * MiB)
    assert (store.statistics().device_bytes, store.staying()) == (0, [])
    assert checksum(sent(store, 1).a) == expected(1)

    del store["batch"]
    store[1].n = "changed"
    assert [box.n for box in store["same"]] == [0, "changed", 2]
    assert store["same"][0] is store[0]
    assert [checksum(box.a) for box in store["same"]] == list(map(expected, range(3)))
    store.clear()
    assert store.statistics().host_bytes == store.statistics().device_bytes == 0


@on_gpu
def test_a_part_returns_without_the_values_that_it_shares_a_small_object_with():
    store, shared = DeviceStore({}, Limit(None)), [{"scale": numba_array(9, 1024)}]
    store["batch"] = [Box(a=numba_array(n), shared=shared[0]) for n in range(4)]
    for n in range(4):
        store[n] = store["batch"][n]
    assert store.spill_on_demand(5 * MiB)
    assert store.statistics().device_bytes == 1024

    shared.clear()
    assert store.spill_on_demand(1)
    assert store.statistics().device_bytes == 0
    store[2].shared["note"] = "changed"
    assert store.statistics().device_bytes == MiB + 1024
    assert store.spill_on_demand(2 * MiB)
    assert store[0].shared is store["batch"][3].shared
    assert (store[1].shared["note"], store["batch"][2] is store[2]) == ("changed", True)
    assert checksum(store[3].shared["scale"]) == expected(9, 1024)
    store.clear()
    assert (store.tier.entries, store.host) == ({}, {})


@on_gpu
def test_values_that_are_parts_of_each_other_leave_and_return_together():
    store = DeviceStore({}, Limit(None))
    store["parent"] = Box(a=numba_array(1))
    store["child"] = store["parent"].child = Box(parent=store["parent"])
    assert store.spill_on_demand(1)
    assert store.statistics().device_bytes == 0
    assert store["child"].parent.child is store["child"]
    assert checksum(store["parent"].a) == expected(1)


@pytest.mark.torch
@on_gpu
def test_a_tensor_with_history_keeps_only_itself_on_the_gpu():
    import torch

    def make():
        loss = torch.ones(4).cuda().requires_grad_().clone()
        return {"loss": loss, "top": torch.return_types.topk([torch_array(1)] * 2)}

    store = DeviceStore({}, Limit(0))
    put(store, "x", make())
    assert [(n, "autograd history" in why) for n, why, _ in store.staying()] == [
        (16, True)
    ]
    assert checksum(store["x"]["top"].indices) == expected(1)


ADDRESSES = {
    "number": lambda a: address_of(a) + 8,
    "table": lambda a: np.array([0, address_of(a)], "u8"),
    "pointer": lambda a: ctypes.c_void_p(address_of(a)),
}


@pytest.mark.parametrize("kind", ADDRESSES)
@on_gpu
def test_an_array_whose_address_is_kept_stays(kind):
    def make(array):
        return Box(a=array, kept={"at": ADDRESSES[kind](array)})

    store = DeviceStore({}, Limit(0))
    with logged() as messages:
        put(store, "x", make(numba_array(1)))
    assert store.statistics().device_bytes == MiB
    assert "address" in messages[0]
    assert "address" in store.staying()[0].cause


@pytest.mark.cupy
@on_gpu
def test_streams_events_and_host_objects_keep_no_address():
    import cupy
    from numba import cuda

    handles = [cupy.cuda.Stream(), cupy.cuda.Event(), cupy.cuda.Device(), cuda.stream()]
    handles += [np.iinfo(int)]
    handles += [np.random.default_rng(), np.ma.array([1, 2**40], mask=[True, False])]
    store = DeviceStore({}, Limit(0))
    put(store, "x", Box(a=cupy_array(1), handles=handles, function=cupy.add))
    assert store.statistics().device_bytes == 0
    assert store["x"].handles is handles


@pytest.mark.cupy
@on_gpu
def test_two_libraries_over_the_same_memory_stay_under_two_keys_too():
    import cupy

    store = DeviceStore({}, Limit(None))
    store["numba"] = numba_array(1)
    store["cupy"] = cupy.asarray(store["numba"])
    assert not store.spill_on_demand(1)
    assert address_of(store["numba"]) == address_of(store["cupy"])
    del store["numba"]
    assert store.spill_on_demand(1)
    assert checksum(store["cupy"]) == expected(1)


@on_gpu
def test_garbage_that_refers_to_a_value_does_not_keep_it_on_the_gpu():
    store = DeviceStore({}, Limit(None))
    store["x"] = numba_array(1)
    gc.disable()
    try:
        garbage = Box(a=store["x"])
        garbage.cycle = garbage
        del garbage
        assert store.spill_on_demand(1)
    finally:
        gc.enable()
    assert (store.statistics().device_bytes, store.staying()) == (0, [])


@pytest.mark.cupy
@pytest.mark.parametrize(
    "way", ["DLPack", pytest.param("torch", marks=pytest.mark.torch)]
)
@on_gpu
def test_memory_that_is_borrowed_from_an_owner_out_of_sight_stays(way):
    def borrow(array):
        if way == "DLPack":
            return importlib.import_module("cupy").from_dlpack(array)
        return importlib.import_module("torch").as_tensor(array, device="cuda")

    store, owner = DeviceStore({}, Limit(0)), cupy_array(1)
    put(store, "x", borrow(owner))
    assert address_of(store["x"]) == address_of(owner)
    assert "has lent their memory" in store.staying()[0].cause


@pytest.mark.parametrize("kept", ["the container", "a view"])
@on_gpu
def test_a_hold_that_has_ended_is_no_longer_reported(kept):
    store = DeviceStore({}, Limit(None))
    store["x"], held = SHARED[kept](numba_array(1))
    assert not store.spill_on_demand(1)
    assert store.staying()
    del held
    wait_until(lambda: store.maintain() or not store.staying(), "the next check")
    assert store.statistics().spill_count == 0
    assert checksum(array_in(store["x"])) == expected(1)


@pytest.mark.parametrize("role", ["argument", "result"])
@on_gpu
async def test_a_thread_that_has_answered_the_loop_holds_no_value(role):
    store, loop = DeviceStore({}, Limit(None)), asyncio.get_running_loop()
    store["x"] = numba_array(1)
    is_awaited, may_go_on = threading.Event(), threading.Event()
    wake_loop = loop.call_soon_threadsafe

    def wake_and_stall(*args):
        wake_loop(*args)
        may_go_on.wait()

    def job(value):
        is_awaited.wait()  # or the loop may find the job done, and need no waking
        return store["x"] if role == "result" else None

    loop.call_soon(is_awaited.set)
    try:
        with mock.patch.object(loop, "call_soon_threadsafe", wake_and_stall):
            await store.in_thread(job, store["x"] if role == "argument" else None)
        assert store.spill_on_demand(1)
    finally:
        may_go_on.set()
    assert store.is_spilled("x")
    assert checksum(store["x"]) == expected(1)
