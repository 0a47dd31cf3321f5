"""What storing a small device value costs the event loop."""

from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.eviction import UnknownSchedule
from dask_gpusetup.spill.limits import Limit
from tests.harness import wait_until
from tests.store.arrays import numba_array
from tests.store.simulated import on_gpu


@on_gpu
def test_the_spill_thread_is_asked_only_for_a_value_that_does_not_fit():
    store = DeviceStore({}, Limit(1024))
    store.serve(UnknownSchedule())
    try:
        store["fits"] = numba_array(0, 1024)
        assert "spill" not in store.tier.background._lanes
        store["more"] = numba_array(1, 1024)
        wait_until(lambda: store.is_spilled("fits"), "the older value to spill")
    finally:
        store.stop_serving()
