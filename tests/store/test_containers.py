"""Containers come back with their aliases, untouched by their own hooks, or stay."""

import collections
import dataclasses
import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.spill.registry import release_caches
from tests.store.arrays import (
    MiB,
    checksum,
    expected,
    numba_array,
    synchronize,
    to_host,
)
from tests.store.simulated import logged, on_gpu, round_trip, sent
from tests.transfer import values

SPILLABLE = sorted(values.CONTAINERS.keys() - values.STAY_ON_THE_GPU)


@dataclasses.dataclass
class WithHead:
    data: object

    def __post_init__(self):
        self.head = self.data[:4]


def assert_alias(whole, head):
    for byte in (1, 2):
        whole[:4].copy_to_device(np.full(4, byte, "u1"))
        synchronize()
        assert list(to_host(head)) == [byte] * 4


@pytest.mark.parametrize("kind", SPILLABLE)
@on_gpu
def test_spilling_frees_the_memory_and_keeps_aliases(kind):
    make, unpack = values.CONTAINERS[kind]
    store = DeviceStore({}, Limit(None))
    store["x"] = make([WithHead(numba_array(1, 8 * MiB))])
    release_caches()
    free = driver.free_memory()
    gc.disable()  # a cycle must be freed by the store, not by luck
    try:
        assert store.spill_on_demand(1)
        assert driver.free_memory() - free == 8 * MiB
    finally:
        gc.enable()
    assert store.statistics().device_bytes == 0
    for back in (store["x"], round_trip(store["x"]), sent(store, "x")):
        assert type(back) is type(make([]))
        (item,) = unpack(back)
        assert_alias(item.data, item.head)


@on_gpu
def test_a_dict_that_is_its_own_attributes_stays_so():
    back = round_trip(values.AttributeDict(a=numba_array(1)))
    back.b = 2
    assert (back["b"], vars(back) is back, checksum(back.a)) == (2, True, expected(1))


@on_gpu
def test_arrays_as_keys_and_in_attributes():
    array = numba_array(1)
    ordered = collections.OrderedDict({array: "first", "other": frozenset([array])})
    ordered.note = array
    back = round_trip(ordered)
    assert list(back.items()) == [(back.note, "first"), ("other", {back.note})]
    assert checksum(back.note) == expected(1)


def _refuse(*args, **kwargs):
    raise SystemExit("a hook of the user's ran")  # which no `except Exception` hides


HOOKS = """__init__ __copy__ __deepcopy__ __setitem__ __getitem__ __iter__ __len__ keys
    __getattr__ __setattr__ __reduce_ex__ __getstate__ __setstate__ __eq__ values"""
ATTRIBUTES = {**dict.fromkeys(HOOKS.split(), _refuse), "lazy": property(_refuse)}
HostileDict = type("HostileDict", (dict,), ATTRIBUTES)
HostileList = type("HostileList", (list,), ATTRIBUTES)
Hostile = type("Hostile", (), {**ATTRIBUTES, "__getattribute__": _refuse})


@on_gpu
def test_no_hook_runs_and_the_original_is_not_changed():
    array, inner = numba_array(1), list.__new__(HostileList)
    value = dict.__new__(HostileDict)
    list.extend(inner, [*range(100), array])
    dict.update(value, inner=inner)
    back = round_trip(value)
    assert list.__getitem__(inner, -1) is array
    assert dict.get(value, "inner") is inner
    assert type(back) is HostileDict
    assert checksum(list.__getitem__(dict.get(back, "inner"), -1)) == expected(1)

    store = DeviceStore({}, Limit(0))
    store["host"] = host = [object.__new__(Hostile), list.__new__(HostileList)]
    store.spill_on_demand(1)  # which searches it in full
    assert store["host"] is host


@dataclasses.dataclass
class Closing:
    array: object

    def __del__(self):
        self.array = None


def in_an_object_array(array):
    holder = np.empty(1, object)
    holder[0] = array
    return holder


def deeply(array):
    for _ in range(150):
        array = [array]
    return array


WATCHED = weakref.WeakValueDictionary()
UNSAFE = {
    "unknown": lambda array: SimpleNamespace(array=array),
    "closure": lambda array: lambda: array,
    "object array": in_an_object_array,
    "finalizer": Closing,
    "weakly referred to": lambda array: WATCHED.setdefault(0, WithHead(array)),
    "in a key": lambda array: {(array, 1): 2},
}


@pytest.mark.parametrize("kind", UNSAFE)
@on_gpu
def test_what_cannot_be_rebuilt_stays_and_is_counted_while_the_rest_spills(kind):
    store, array = DeviceStore({}, Limit(0)), numba_array(1)
    holder = UNSAFE[kind](array)
    with logged() as messages:
        store["alone"] = holder
    assert "stays on the GPU" in messages[0]
    assert (store.statistics().device_bytes, store["alone"] is holder) == (MiB, True)
    del store["alone"]

    store["x"] = [holder, array[:4], numba_array(2), threading.Lock()]
    now = store.statistics()
    assert (now.device_bytes, now.host_bytes) == (MiB, MiB)
    same, head, other, _ = store["x"]
    assert (same is holder, checksum(other)) == (True, expected(2))
    assert_alias(array, head)
    del store["x"]
    assert store.statistics().device_bytes == 0


@on_gpu
def test_a_container_that_an_unknown_object_refers_back_to_stays():
    store = DeviceStore({}, Limit(0))
    value = {"array": numba_array(1)}
    value["child"] = SimpleNamespace(parent=value)
    with logged():
        store["x"], store["deep"] = value, deeply(numba_array(2))
        store.spill_on_demand(2 * MiB)
    assert store["x"] is value
    assert store.statistics().spill_count == 0


class Wrapper:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.cupy
@on_gpu
def test_a_type_whose_pickle_keeps_an_address_stays():
    import cupy

    store, value = DeviceStore({}, Limit(0)), Wrapper(cupy.asarray(np.arange(4)))
    with logged() as messages:
        store["x"] = value
    assert "keeps the address" in messages[0]
    assert store["x"] is value


@pytest.mark.cupy
@on_gpu
def test_two_libraries_over_the_same_memory_stay():
    import cupy

    store, array = DeviceStore({}, Limit(0)), numba_array(1)
    with logged() as messages:
        store["x"] = [array, cupy.asarray(array)[:4]]
    assert "over the same memory" in messages[0]
    assert store.statistics().spill_count == 0
    assert_alias(*store["x"])
    assert_alias(*sent(store, "x"))


def assert_stays_and_can_be_sent(value):
    store = DeviceStore({}, Limit(0))
    store["x"] = [value, numba_array(1)]
    assert store.statistics().spill_count == 1
    assert store["x"][0] is value
    return sent(store, "x")[0]


@pytest.mark.cupy
@on_gpu
def test_a_subclass_of_an_array_does_not_come_back_plain():
    import cupy

    class Special(cupy.ndarray):
        pass

    value = cupy.asarray([1, 2, 3]).view(Special)
    assert assert_stays_and_can_be_sent(value).get().tolist() == [1, 2, 3]


@on_gpu
def test_a_managed_array_does_not_come_back_as_a_numpy_array():
    from numba import cuda

    value = cuda.managed_array(4, "u1")
    value[:] = 7
    assert list(assert_stays_and_can_be_sent(value)) == [7] * 4


@pytest.mark.torch
@on_gpu
def test_a_tensor_keeps_its_hooks():
    import torch

    value = torch.tensor([1.0, 2.0]).cuda().requires_grad_()
    value.register_hook(print)
    assert assert_stays_and_can_be_sent(value).tolist() == [1, 2]
