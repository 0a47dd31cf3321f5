"""The ways by which a list of tables, which ``make`` returns, leaves and returns."""

from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from tests.store.simulated import put, round_trip, sent

PEER = {"who": "a peer", "has_gpu": True}


def stored(value, limit=None):
    store, box = DeviceStore({}, Limit(limit)), [value]
    del value
    put(store, "x", box.pop())
    return store


def beside_a_sibling(make):
    """Taken apart, but kept on the device by another value over the same buffers."""
    value = make()
    sibling = [table.copy(deep=False) for table in value]
    store = DeviceStore({}, Limit(0))
    store["x"], store["sibling"] = value, sibling
    del value
    put(store, "other", None)
    assert not store.tier.entries["x"].is_whole
    return store["x"]


WAYS = {
    "spill": lambda make: round_trip(make()),
    "beside a sibling": beside_a_sibling,
    "send": lambda make: sent(stored(make()), "x", **PEER),
    "send spilled": lambda make: sent(stored(make(), 0), "x", **PEER),
}
