"""JAX's arrays, which are copied by JAX itself and not through the driver."""

from __future__ import annotations

import math
import sys
from typing import Any

from dask.utils import apply
from distributed.protocol import serialize

from dask_gpusetup.compat.remote import FunctionSource
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.libraries.jax_rebuild import rebuild
from dask_gpusetup.spill.undecoded import out_of_band

#: JAX's names for the back ends whose arrays are device data.
PLATFORMS = {"gpu"}
#: JAX's device objects by ordinal, collected from arrays. Asking JAX for its devices
#: would start it, and it then takes most of their memory.
_seen: dict[int, Any] = {}
_ORDINAL_BITS = 16


class JaxArray(DeviceType):
    """JAX queues work from threads of its own, so only it can order a copy."""

    returns_as_allocated = True

    def of(self, value: Any) -> DeviceType | None:
        value = _data_of(value)
        if value.is_deleted() or "host" in (value.sharding.memory_kind or ""):
            return None
        devices = value.sharding.addressable_devices
        if not any(device.platform in PLATFORMS for device in devices):
            return None
        own = _own_devices(value)
        _seen.update(own)
        # An unreduced array has a different partial sum on each GPU, and no one value.
        is_partial = getattr(getattr(value.sharding, "spec", None), "unreduced", None)
        is_own = len(own) == len(value.sharding.device_set)
        return self if is_own and not is_partial else _KEPT

    def allocations(self, value: Any) -> list[Span]:
        # The address is known only once the array is computed, and asking may wait for
        # that. So make one up that is unique to the array, and above all real ones.
        data = _data_of(value)
        nbytes = math.prod(data.sharding.shard_shape(data.shape)) * data.dtype.itemsize
        return [
            ((id(value) << _ORDINAL_BITS | ordinal) << 64, nbytes)
            for ordinal in _own_devices(data)
        ]

    def ordinal(self, value: Any, span: Span) -> int:
        return (span[0] >> 64) % (1 << _ORDINAL_BITS)

    def is_pickled(self, value: Any) -> bool:
        return True

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        array = _data_of(value)
        key = None if array is value else sys.modules["jax"].random.key_impl(value)
        form = array.dtype, array.shape, array.weak_type, array.committed, key
        host = sys.modules["numpy"].asarray(array)
        _check_replicas(array, host)
        data = _bytes_of(host)
        # The frames are a pickle, so that a spilled array can be sent as it is.
        header, frames = serialize(_OnHost(data, form), ["pickle"], on_error="raise")
        sharding = array.sharding if array.committed else None
        return (type(value), header, form, sharding), list(frames)

    def join(self, description: Any, frames: list[Any]) -> Any:
        *_, form, sharding = description
        with sys.modules["jax"].default_device(_seen[driver.current_ordinal()]):
            return rebuild(frames[-1], form, sharding)


#: For an array that could not be put back as it is.
_KEPT = JaxArray()
_KEPT.spills = False


def _own_devices(array: Any) -> dict[int, Any]:
    found = {d.local_hardware_id: d for d in array.sharding.addressable_devices}
    return {n: found[n] for n in driver.own_ordinals() if n in found}


def _bytes_of(array: Any) -> Any:
    """Return an array as bytes: bfloat16 has no buffer, and a NaN equals nothing."""
    return sys.modules["numpy"].asarray(array).ravel().view("u1")


def _check_replicas(array: Any, host: Any) -> None:
    """Raise unless every replica equals ``host``, which JAX copies from just one."""
    if len(array.sharding.device_set) == 1:
        return
    shards, equal = array.addressable_shards, sys.modules["numpy"].array_equal
    if any(shard.replica_id for shard in shards) and not all(
        equal(_bytes_of(shard.data), _bytes_of(host[shard.index])) for shard in shards
    ):
        raise TypeError(
            "it has a JAX array whose replicas differ, as an unchecked shard_map can "
            "leave them, and they would come back equal"
        )


class _OnHost:
    """Unpickles as a copy of a JAX array, also where this package is not installed."""

    def __init__(self, data: Any, form: tuple[Any, ...]) -> None:
        self._arguments = out_of_band(data), form

    def __reduce__(self) -> tuple[Any, ...]:
        return apply, (FunctionSource(rebuild), self._arguments)


def _data_of(value: Any) -> Any:
    """Return an array itself, or the integers behind an array of random keys."""
    return getattr(value, "_base_array", value)


def has_met_an_array() -> bool:
    """Whether a JAX array has been seen on one of the worker's GPUs."""
    return bool(_seen)


def device_type_of(cls: type) -> DeviceType | None:
    return JaxArray() if cls.__name__ in ("ArrayImpl", "PRNGKeyArray") else None
