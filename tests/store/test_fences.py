"""Fences on an old driver, and the graph captures that they must keep clear of."""

import sys
from unittest import mock

import pytest

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill import captures, fences
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.testing import queue_kernel
from tests.simulator.calls import cu, side_stream
from tests.store.arrays import checksum, expected, numba_array, pattern, synchronize
from tests.store.simulated import on_gpu, put


@on_gpu
def test_a_driver_that_cannot_record_a_context_waits_for_it():
    store, arrays = DeviceStore({}, Limit(0)), [numba_array(0)]
    synchronize()
    with driver.current_context():
        address = arrays[0].__cuda_array_interface__["data"][0]
        queue_kernel(0.2, {address: pattern(1)}, stream=side_stream())
    with mock.patch.object(copies.driver, "can_record_contexts", return_value=False):
        put(store, "x", arrays.pop())
    assert store.statistics().spill_count == 1
    assert checksum(store["x"]) == expected(1)


@pytest.mark.cupy
@on_gpu
def test_no_fence_is_recorded_during_a_capture_by_cupy():
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    with captures.watching():
        stream.begin_capture()
        fences.upcoming()
        fences.record(is_alone=False)
        assert captures.is_open()
        stream.end_capture()  # which raises if the capture was voided
        assert not captures.is_open()


@pytest.mark.cupy
@on_gpu
def test_a_capture_that_fails_to_begin_is_not_waited_for():
    import cupy

    with captures.watching():
        with pytest.raises(RuntimeError):
            cupy.cuda.Stream.null.begin_capture()
        assert not captures.is_open()
        with driver.current_context():
            assert cu.cuStreamBeginCapture(0, cu.CUstreamCaptureMode(0))[0]
        assert not captures.is_open()


@pytest.mark.parametrize("library", ["jax", "tensorflow"])
@on_gpu
def test_beside_a_library_that_captures_unseen_only_a_lone_task_records(library):
    with mock.patch.dict(sys.modules, {library: sys}):
        fence = fences.upcoming()
        fences.record(is_alone=False)
        assert fences.upcoming() is fence
        fences.record(is_alone=True)
        assert fences.upcoming() is not fence
