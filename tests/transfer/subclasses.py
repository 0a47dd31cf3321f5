"""Subclasses of device arrays. This module does not need the package."""

import functools
from types import SimpleNamespace

import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize

from tests.transfer.recipes import as_array


@functools.cache
def define(library, own):
    """``own`` is what the class has of its own to keep its tag."""

    class Tagged(type(as_array(library, np.zeros(1, "u1")))):
        pass

    Tagged.__qualname__ = name = f"Tagged_{library}_{own}"
    globals()[name] = Tagged
    if own == "pickling":
        Tagged.__reduce__ = lambda a: (tagged, (library, own, to_bytes(a), a.tag))
    else:
        dask_serialize.register(Tagged, lambda a: ({"tag": a.tag}, [to_bytes(a)]))
        dask_deserialize.register(
            Tagged, lambda header, frames: tagged(library, own, *frames, header["tag"])
        )
    return Tagged


def tagged(library, own, data, tag):
    flat, cls = (
        as_array(library, np.frombuffer(data, "u1").copy()),
        define(library, own),
    )
    if library == "cupy":
        array = cls(flat.shape, flat.dtype, flat.data)
    else:
        array = cls(flat.shape, flat.strides, flat.dtype, gpu_data=flat.gpu_data)
    array.tag = tag
    return array


def to_bytes(array):
    return (array.get() if hasattr(array, "get") else array.copy_to_host()).tobytes()


def make(library, own):
    """Stock Dask uses pickle inside an object, and its serializers outside."""
    array = tagged(library, own, bytes(range(8)), "kept")
    return SimpleNamespace(array=array) if own == "pickling" else array


def describe(value):
    array = getattr(value, "array", value)
    return type(array).__name__, getattr(array, "tag", None), to_bytes(array)
