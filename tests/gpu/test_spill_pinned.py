"""Spilled bytes lie in page-locked memory, and so move at the speed of the bus."""

import ctypes
import time

import pytest

from dask_gpusetup.hardware import copies, driver
from dask_gpusetup.store.device_store import DeviceStore
from dask_gpusetup.store.limits import Limit
from tests.harness import MiB
from tests.store.arrays import Cached


def _which_parts_are_pinned():
    store = DeviceStore({}, Limit(0), pinned_limit=2 * MiB)
    for key in range(3):
        store[key] = Cached.filled(key)
    addresses = [
        ctypes.addressof(ctypes.c_ubyte.from_buffer(part.view))
        for part in store.host.values()
    ]
    with driver.current_context():
        return [not driver.api().cuMemHostGetFlags(at)[0] for at in addresses]


def test_the_driver_knows_buffers_as_pinned_up_to_the_limit(machine):
    assert machine(_which_parts_are_pinned) == [True, True, False]


def _seconds_beside_a_bare_copy(nbytes):
    store = DeviceStore({}, Limit(None), pinned_limit=2 * nbytes)
    store["x"] = Cached.empty(nbytes)
    host, device = copies.allocate_pinned(nbytes), copies.allocate_device(nbytes)
    steps = {
        "spill": lambda: store.spill_on_demand(nbytes),
        "unspill": lambda: store["x"],
        "out": lambda: driver.call(
            "cuMemcpyDtoH", host.address, device.address, nbytes
        ),
        "in": lambda: driver.call("cuMemcpyHtoD", device.address, host.address, nbytes),
    }
    best = dict.fromkeys(steps, float("inf"))
    with driver.current_context():
        for _ in range(10):
            for name, step in steps.items():
                began = time.perf_counter()
                step()
                best[name] = min(best[name], time.perf_counter() - began)
    assert store.statistics().spill_count == store.statistics().unspill_count == 10
    return best


@pytest.mark.gpu
def test_spilling_keeps_up_with_a_bare_pinned_copy(on_host):
    # A wide margin, which only a second copy or pinning each time would exceed.
    best = on_host(_seconds_beside_a_bare_copy, 512 * MiB)
    assert best["spill"] < 2 * best["out"]
    assert best["unspill"] < 2 * best["in"]
