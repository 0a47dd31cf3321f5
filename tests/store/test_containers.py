"""Containers come back with their aliases, untouched by their own hooks, or stay."""

import collections
import dataclasses
import functools
import gc
import operator
import threading
import weakref

import numpy as np
import pytest

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.allocators import release_caches
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from tests.store.arrays import (
    MiB,
    checksum,
    expected,
    numba_array,
    pattern,
    synchronize,
    to_host,
)
from tests.store.simulated import logged, on_gpu, put, round_trip, sent
from tests.transfer import values


class Plain:
    def __init__(self, items):
        self.items = items

    def give(self):
        return self.items


def with_a_parent(items):
    parent = Plain(Plain(items))
    parent.items.parent, parent.items.weak = parent, weakref.ref(parent)
    parent.hook = functools.partial(Plain.give, parent.items)
    return parent


def in_an_object_array(items):
    holder = np.empty((2, 1), object)
    holder[1, 0] = items
    return holder


def nested(items):
    for _ in range(3000):
        items = (Plain(items),)
    return items


def unnested(value):
    for _ in range(3000):
        value = value[0].items
    return value


#: These cannot all be pickled.
ONLY_SPILLED = {
    "plain class": (Plain, Plain.give),
    "bound method": (lambda items: Plain(items).give, operator.call),
    "default": (lambda items: lambda given=items: given, operator.call),
    "deque": (lambda items: collections.deque(items, 3), list),
    "object array": (in_an_object_array, lambda v: v[1, 0]),
    "with a parent": (with_a_parent, lambda v: v.items.weak().items.parent.hook()),
    "nested": (nested, unnested),
}
KINDS = {**values.CONTAINERS, **ONLY_SPILLED}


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


@pytest.mark.parametrize("kind", KINDS)
@on_gpu
def test_spilling_frees_the_memory_and_keeps_aliases(kind):
    make, unpack = KINDS[kind]
    store = DeviceStore({}, Limit(None))
    put(store, "x", make([WithHead(numba_array(1, 8 * MiB))]))
    release_caches()
    free = driver.free_memory()
    gc.disable()  # a cycle must be freed by the store, not by luck
    try:
        assert store.spill_on_demand(1)
        assert driver.free_memory() - free == 8 * MiB
    finally:
        gc.enable()
    assert store.statistics().device_bytes == 0
    # Only a worker, or a want of room, has a value searched to such a depth.
    others = [round_trip(make([WithHead(numba_array(1))]))] if kind != "nested" else []
    if kind in values.CONTAINERS:
        others.append(sent(store, "x"))
    for back in (store["x"], *others):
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
    def make(array):
        ordered = collections.OrderedDict({array: "first", "other": frozenset([array])})
        ordered.note = array
        return ordered

    back = round_trip(make(numba_array(1)))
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
def test_no_hook_runs():
    def make():
        inner, value = list.__new__(HostileList), dict.__new__(HostileDict)
        list.extend(inner, [*range(100), numba_array(1)])
        dict.update(value, inner=inner)
        return value

    back = round_trip(make())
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


WATCHED = weakref.WeakValueDictionary()
#: Each with what the report says of it.
UNSAFE = {
    "compiled": (lambda array: iter([array]), "a list_iterator cannot be rebuilt"),
    "finalizer": (Closing, "a tests.Closing cannot be rebuilt"),
    "weakly referred to": (
        lambda array: WATCHED.setdefault(0, WithHead(array)),
        "weak reference to a tests.WithHead",
    ),
    "in a key": (lambda array: {(array, 1): 2}, "a tuple that holds arrays is in a"),
    "by its id": (
        lambda array: {id(holder := Plain(array)): holder},
        "tests.Plain of a result, or its id",
    ),
}


@pytest.mark.parametrize("kind", UNSAFE)
@on_gpu
def test_what_cannot_be_rebuilt_stays_and_is_counted_while_the_rest_spills(kind):
    def make(array):
        return [Plain({"a": hold(array)}), array[:4], numba_array(2), threading.Lock()]

    store, (hold, cause) = DeviceStore({}, Limit(0)), UNSAFE[kind]
    with logged():
        put(store, "x", make(numba_array(1)))
    now = store.statistics()
    assert (now.device_bytes, now.host_bytes) == (MiB, MiB)
    ((nbytes, said, _),) = store.staying()
    assert (nbytes, cause in said, "dict" in said) == (MiB, True, kind == "in a key")
    _, head, other, _ = store["x"]
    assert (checksum(other), list(to_host(head))) == (expected(2), list(pattern(1)[:4]))
    del store["x"]
    assert (store.statistics().device_bytes, store.staying()) == (0, [])


class Wrapper:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.cupy
@on_gpu
def test_a_type_whose_pickle_keeps_an_address_stays():
    import cupy

    store = DeviceStore({}, Limit(0))
    with logged() as messages:
        put(store, "x", Wrapper(cupy.asarray(np.arange(4))))
    assert "keeps the address" in messages[0]
    assert "keeps the address" in store.staying()[0].cause
    assert store.statistics().spill_count == 0


@pytest.mark.cupy
@on_gpu
def test_two_libraries_over_the_same_memory_stay():
    import cupy

    def make(array):
        return [array, cupy.asarray(array)[:4]]

    store = DeviceStore({}, Limit(0))
    with logged() as messages:
        put(store, "x", make(numba_array(1)))
    assert "over the same memory" in messages[0]
    assert store.statistics().spill_count == 0
    assert_alias(*store["x"])
    assert_alias(*sent(store, "x"))


def assert_stays_and_can_be_sent(value):
    store = DeviceStore({}, Limit(0))
    put(store, "x", [value, numba_array(1)])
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


@pytest.mark.cupy
@on_gpu
def test_a_spilled_tree_whose_getattr_looks_at_its_arrays_can_be_sent():
    import cupy
    import xarray

    def make():
        group = xarray.Dataset({"a": ("x", cupy.asarray([1, 2]))})
        return xarray.DataTree.from_dict({"/group": group})

    store = DeviceStore({}, Limit(0))
    put(store, "x", make())
    assert store.statistics().device_bytes == 0
    assert sent(store, "x")["group"].a.data.get().tolist() == [1, 2]
