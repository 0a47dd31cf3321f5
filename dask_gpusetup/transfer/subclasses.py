"""Subclasses of CuPy's and Numba's arrays that say how they are to be sent.

The ``cuda`` serializer that they inherit would rebuild a plain array.
"""

from __future__ import annotations

import copyreg
from contextlib import suppress
from typing import Literal

from distributed.protocol import cuda_serialize, dask_serialize

from dask_gpusetup.spill.registry import package_of

_HOOKS = "__reduce__", "__reduce_ex__", "__getstate__"


def own_family(cls: type) -> Literal["dask", "pickle"] | None:
    """Whether a subclass has its own "dask" serializer, or own "pickle" hooks."""
    base = next((c for c in cls.__mro__ if package_of(c) in ("cupy", "numba")), cls)
    if base is cls:
        return None
    with suppress(TypeError, ImportError):  # Dask has no serializer for it
        if cuda_serialize.dispatch(cls) is not cuda_serialize.dispatch(base):
            return None
        if dask_serialize.dispatch(cls) is not dask_serialize.dispatch(base):
            return "dask"
    has_hooks = any(getattr(cls, name) is not getattr(base, name) for name in _HOOKS)
    return "pickle" if has_hooks or cls in copyreg.dispatch_table else None
