"""Spilled bytes lie in page-locked memory. benchmarks/spilling.py has their speed."""

import ctypes

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from tests.harness import MiB
from tests.store.arrays import Cached
from tests.store.simulated import put


def _which_parts_are_pinned():
    store = DeviceStore({}, Limit(0), pinned_limit=2 * MiB)
    for key in range(3):
        put(store, key, Cached.filled(key))
    addresses = [
        ctypes.addressof(ctypes.c_ubyte.from_buffer(part.view))
        for part in store.host.values()
    ]
    with driver.current_context():
        return [not driver.api().cuMemHostGetFlags(at)[0] for at in addresses]


def test_the_driver_knows_buffers_as_pinned_up_to_the_limit(machine):
    assert machine(_which_parts_are_pinned) == [True, True, False]
