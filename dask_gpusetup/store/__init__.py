"""The device tier: a mapping over a worker's own store."""

from dask_gpusetup.store.device_store import DeviceStore
from dask_gpusetup.store.eviction import Schedule
from dask_gpusetup.store.limits import AutoLimit, Limit
from dask_gpusetup.store.registry import register_device_type
from dask_gpusetup.store.statistics import SpillStatistics

__all__ = [
    "AutoLimit",
    "DeviceStore",
    "Limit",
    "Schedule",
    "SpillStatistics",
    "register_device_type",
]
