"""What goes on the wire for a value, and what that costs."""

import datetime
import gc
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import protocol

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill.array_interface import extent, is_device_frame
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.host_buffers import HostBytes
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.transfer.delivery import ONLY_ARRAYS
from dask_gpusetup.transfer.encoder import Recipient, encode
from dask_gpusetup.transfer.sending import outgoing
from tests.gpu.kernels import queue_kernel
from tests.simulator.calls import side_stream
from tests.store.arrays import (
    Labelled,
    MiB,
    checksum,
    expected,
    numba_array,
    pattern,
    synchronize,
)
from tests.store.simulated import gpu_process, on_gpu, on_the_wire, put, sent
from tests.transfer.values import AttributeDict, Detached, Handle, Lost

__all__ = ["gpu_process"]

OVER_UCX = {"has_gpu": True, "direct": True, "serializers": ("cuda", "dask", "pickle")}


def holding(value, limit=None):
    store = DeviceStore({}, Limit(limit))
    box = [value]
    del value
    put(store, "x", box.pop())
    return store


def size_of(frames):
    return sum(memoryview(frame).nbytes for frame in frames)


@on_gpu
def test_a_host_value_is_sent_byte_for_byte_as_dask_sends_it():
    other = SimpleNamespace(a=1)
    for value in [
        -1,
        datetime.date(2020, 1, 1),
        list(range(100)),
        {"data": Handle(1)},
        (0, Handle(2)),
        (other, memoryview(np.arange(4))),
        (other, np.broadcast_to(1.0, (3000, 3000))),
        Detached(),
        AttributeDict(a=[other] * 5000),
    ]:
        message = [protocol.to_serialize(value)]
        stock = protocol.dumps(message, context={"compression": None})
        assert list(map(bytes, on_the_wire(holding(value), "x"))) == list(
            map(bytes, stock)
        )


@pytest.mark.parametrize("limit", [None, 0], ids=["on the device", "spilled"])
@on_gpu
def test_the_host_parts_of_a_mixed_value_go_through_dasks_serializers(limit):
    wide = np.broadcast_to(1.0, (3000, 3000))
    parts = [Handle(1), memoryview(np.arange(4)), wide, SimpleNamespace(h=Handle(2))]
    for count in (3, 4):  # only the last part makes pickling fail
        store = holding({"a": (numba_array(1), *parts[:count]), "b": parts[0]}, limit)
        assert size_of(on_the_wire(store, "x")) < 1.1 * MiB
        back = sent(store, "x")
        array, handle, view, broadcast, *rest = back["a"]
        assert (checksum(array), handle.number, back["b"]) == (expected(1), 1, handle)
        assert (type(view), view.tolist()) == (memoryview, [0, 1, 2, 3])
        assert (broadcast.shape, broadcast.strides) == (wide.shape, (0, 0))
        assert [item.h.number for item in rest] == [2] * (count - 3)


@on_gpu
def test_a_family_that_the_receiver_puts_first_gets_the_host_parts():
    def dumps(value):
        if type(value) is not range:
            raise NotImplementedError
        return {"stop": value.stop}, []

    protocol.register_serialization_family("ranges", dumps, lambda h, f: h["stop"])
    store = holding([numba_array(1), range(7)])
    array, stop = sent(store, "x", serializers=("ranges", "dask", "pickle"))
    assert (checksum(array), stop) == (expected(1), 7)


@pytest.mark.parametrize("limit", [None, 0], ids=["on the device", "spilled"])
@on_gpu
def test_only_arrays_in_built_in_containers_are_trusted_without_decoding(limit):
    for other, is_trusted in [
        ({"a": (1, "text", b"x", np.ones(3), numba_array(2))}, True),
        (np.array([Lost()]), False),
        (Lost(), False),
        (Handle(1), False),
        (Labelled("a", numba_array(2)), False),
    ]:
        store = holding([numba_array(1), other], limit)
        encoded = outgoing(store, Recipient(), "x").encoded
        assert pickle.loads(encoded.header)[ONLY_ARRAYS] is is_trusted


class Pointer:
    """Its pickle would hold an address, so it has a Dask serializer."""

    def __init__(self, array):
        self.__cuda_array_interface__ = array.__cuda_array_interface__
        OWNERS[extent(array)] = array


OWNERS = {}
protocol.dask_serialize.register(
    Pointer, lambda pointer: ({}, [OWNERS[extent(pointer)].copy_to_host().data])
)
protocol.dask_deserialize.register(Pointer, lambda _, frames: np.asarray(frames[0]))


@pytest.mark.parametrize("limit", [None, 0], ids=["on the device", "spilled"])
@on_gpu
def test_a_device_type_with_a_dask_serializer_goes_through_it(limit):
    (back,) = sent(holding([Pointer(numba_array(1))], limit), "x")
    OWNERS.clear()
    assert (type(back), checksum(back)) == (np.ndarray, expected(1))


class Sized(tuple):
    def __new__(cls, array, size):
        assert size == array.size
        return super().__new__(cls, [array])

    def __getnewargs__(self):
        return self[0], self[0].size


class NonEmpty(dict):
    def items(self):
        return [item for item in super().items() if getattr(item[1], "size", 0)]


@on_gpu
def test_what_pickle_calls_in_a_spilled_container_sees_its_arrays():
    for value in (Sized(numba_array(1), MiB), NonEmpty({0: numba_array(1)})):
        assert checksum(sent(holding(value, limit=0), "x")[0]) == expected(1)


@on_gpu
def test_a_receiver_that_refuses_pickle_is_sent_none():
    store = holding([numba_array(1), "text"], limit=0)
    frames = on_the_wire(store, "x", serializers=("dask", "msgpack"))
    (reply,) = protocol.loads(frames, deserialize=False)
    families = [header["serializer"] for header in reply.header["sub-headers"]]
    assert (families, checksum(np.asarray(reply.frames[0]))) == (
        ["dask", "msgpack"],
        expected(1),
    )


@on_gpu
def test_a_column_is_sent_without_its_matrix_and_a_broadcast_without_repeats():
    from numba import cuda

    matrix = np.arange(2.0**18).reshape(512, 512)
    row = cuda.to_device(matrix[0])
    wide = type(row)((10_000, 512), (0, 8), row.dtype, gpu_data=row.gpu_data)
    store = holding([cuda.to_device(matrix)[:, 3], wide])
    assert size_of(on_the_wire(store, "x")) < 32 * 1024
    column, back = sent(store, "x")
    np.testing.assert_array_equal(column.copy_to_host(), matrix[:, 3])
    assert (back.shape, back.strides) == (wide.shape, wide.strides)
    np.testing.assert_array_equal(back[9_999].copy_to_host(), matrix[0])


@pytest.mark.parametrize(("limit", "waits"), [(None, 1), (0, 0)])
@on_gpu
def test_the_gpu_is_waited_for_once_at_most_for_any_number_of_arrays(limit, waits):
    store = holding([numba_array(i, 64) for i in range(100)], limit)
    calls, wait = [], copies.ContextEvent.wait
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copies.ContextEvent, "wait", lambda e: calls.append(wait(e)))
        on_the_wire(store, "x")
    assert len(calls) == waits


@on_gpu
def test_over_ucx_dense_arrays_go_from_the_device_once_their_stream_is_done():
    arrays = [numba_array(0) for _ in range(2)]
    synchronize()
    writes = {extent(array)[0]: pattern(i + 1) for i, array in enumerate(arrays)}
    queue_kernel(0.002, writes, stream=side_stream())
    store = holding({"n": 1, "a": [0, arrays[0]], "b": arrays[1]})
    frames = list(filter(is_device_frame, on_the_wire(store, "x", **OVER_UCX)))
    assert list(map(checksum, frames)) == [expected(1), expected(2)]
    back = sent(store, "x", **OVER_UCX)
    assert (back["n"], back["a"][0], checksum(back["a"][1])) == (1, 0, expected(1))


@on_gpu
def test_over_ucx_what_dask_would_change_goes_through_the_host():
    from numba import cuda

    array = numba_array(1)
    cube = type(array)((3, 2, 4), (32, 96, 8), np.dtype("f8"), gpu_data=array.gpu_data)
    records = cuda.to_device(np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")]))
    for value in [
        [cube],
        [records],
        [array[::-1]],
        [array, array],
        [array, array[4:]],
        {(1, Detached): array},
        SimpleNamespace(values=array),
    ]:
        store = holding(value)
        assert not any(map(is_device_frame, on_the_wire(store, "x", **OVER_UCX)))
        if type(value) is list:
            back = sent(store, "x", **OVER_UCX)[0]
            assert (back.dtype, checksum(back)) == (value[0].dtype, checksum(value[0]))


def test_frames_in_a_reference_cycle_do_not_crash_the_collector(simulator):
    """A failed send leaves such a cycle: its error, through the traceback's locals."""

    def main():
        complaints = []
        sys.unraisablehook = lambda unraisable: complaints.append(unraisable.exc_value)
        value = [numba_array(1), Labelled("a", numba_array(2)), pattern(3)]
        value.append(SimpleNamespace(on_gpu=numba_array(4), on_host=np.ones((3, 3))))
        for make in [
            lambda: on_the_wire(holding(value), "x"),
            lambda: on_the_wire(holding(value, limit=0), "x"),
            lambda: encode(value, {}, Recipient(), holding(value), True),
            lambda: protocol.serialize(HostBytes(bytearray(MiB))),
        ]:
            gc.disable()  # so that objects are collected in the order of their making
            cycle = [make()]
            cycle.append(cycle)
            del cycle
            gc.collect()
        return complaints

    assert simulator.run(main) == []
