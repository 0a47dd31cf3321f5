"""Fetching, without a GPU, from a worker that sends device values as Dask does."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dask_gpusetup._dask_private.store import wrap_deserializers
from dask_gpusetup.store.parcel import load, own_arrival

_ARRAYS = ("cupy.ndarray", ".DeviceNDArray")
_Loads = Callable[[dict[str, Any], list[Any]], Any]

_lenient = ContextVar("lenient", default=False)


@contextmanager
def deserializing_leniently() -> Iterator[None]:
    """In this context, an array becomes NumPy's, and a failure a placeholder."""
    _install()
    token = _lenient.set(True)
    try:
        yield
    finally:
        _lenient.reset(token)


@functools.cache
def _install() -> None:
    wrap_deserializers(lambda loads: functools.partial(_load, loads))


def _load(loads: _Loads, header: dict[str, Any], frames: list[Any]) -> Any:
    if not _lenient.get():
        return loads(header, frames)
    token = _lenient.set(False)  # half a value is no use: the whole one fails
    name = header.get("type", "value")
    try:
        if name.endswith(_ARRAYS):
            return _host_array(header["sub-header"], *frames)
        return loads(header, frames)
    except Exception as error:
        letter = *own_arrival(), name, True, pickle.dumps(header), list(frames)
        arrival = load(*own_arrival())
        return arrival.Undeliverable(letter, arrival.why_not(name, error))
    finally:
        _lenient.reset(token)


def _host_array(interface: dict[str, Any], frame: Any) -> Any:
    import numpy

    shape, typestr, strides = (interface[k] for k in ("shape", "typestr", "strides"))
    return numpy.ndarray(shape, typestr, frame, 0, strides)
