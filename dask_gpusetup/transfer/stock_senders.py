"""Fetching, without a GPU, from a worker that sends device values as Dask does.

What cannot be rebuilt here is put in parcels as it is read, and sealed when it is
stored. From then on it is like a value from a sender that has this package.
"""

from __future__ import annotations

import functools
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from dask_gpusetup.compat.store import wrap_deserializers
from dask_gpusetup.spill import containers
from dask_gpusetup.transfer.envelope import Sealed, letter_of
from dask_gpusetup.transfer.parcel import Parcel

#: How the name of each array type ends, and the module that rebuilds it.
_ARRAYS = {"cupy.ndarray": "cupy", ".DeviceNDArray": "numba.cuda"}
_Loads = Callable[[dict[str, Any], list[Any]], Any]


@dataclass
class _Fetch:
    # Tasks that are started during a fetch inherit its context, and outlive it.
    is_on: bool = True


_fetch: ContextVar[_Fetch | None] = ContextVar("fetch", default=None)
#: The parcels not yet sealed, each with the name of its type if it will not open here.
_unsealed: weakref.WeakKeyDictionary[Parcel, str | None] = weakref.WeakKeyDictionary()


@contextmanager
def deserializing_leniently() -> Iterator[None]:
    """In this context, deserializing does not fail. Pass each value to `sealed`."""
    _install()
    fetch = _Fetch()
    token = _fetch.set(fetch)
    try:
        yield
    finally:
        fetch.is_on = False
        _fetch.reset(token)


def sealed(value: Any) -> Any:
    """``value`` itself, unless a part of it was left in a parcel."""
    names: list[str | None] = []

    def note(item: Any) -> Any:
        if type(item) is Parcel and item in _unsealed:
            names.append(_unsealed.pop(item))
        return item

    if _unsealed and type(value) in (Parcel, dict, list, set, tuple):
        containers.substitute(value, note)
    if not names:
        return value
    name = next(filter(None, names), "device array")
    return Sealed(letter_of(value, name, True))


@functools.cache
def _install() -> None:
    wrap_deserializers(lambda loads: functools.partial(_load, loads))


def _load(loads: _Loads, header: dict[str, Any], frames: list[Any]) -> Any:
    fetch = _fetch.get()
    if fetch is None or not fetch.is_on:
        return loads(header, frames)
    token = _fetch.set(None)  # half an object is no use: the whole one fails
    name = header.get("type", "value")
    module = next((m for end, m in _ARRAYS.items() if name.endswith(end)), None)
    try:
        if module is None:
            return loads(header, frames)
        parcel = Parcel("array", module, _host_array(header["sub-header"], *frames))
        _unsealed[parcel] = None
    except Exception:
        buffers = list(map(pickle.PickleBuffer, frames))
        parcel = Parcel("deserialized", pickle.dumps(header), buffers)
        _unsealed[parcel] = name
    finally:
        _fetch.reset(token)
    return parcel


def _host_array(interface: dict[str, Any], frame: Any) -> Any:
    import numpy

    shape, typestr, strides = (interface[k] for k in ("shape", "typestr", "strides"))
    return numpy.ndarray(shape, typestr, frame, 0, strides)
