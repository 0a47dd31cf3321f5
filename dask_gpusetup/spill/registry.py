"""Which types hold device memory, and how each is handled."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from distributed.protocol import cuda_serialize

from dask_gpusetup.runtime import allocators
from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.device_type import DeviceType, HostCopy
from dask_gpusetup.spill.libraries import cudf, cupy, jax, numba, rmm, torch
from dask_gpusetup.spill.serialized_types import CudaSerialized, InterfaceOnly

_LIBRARIES: dict[str, Callable[[type], DeviceType | None]] = {
    "cudf": lambda cls: cudf.device_type_of(cls, frame_type),
    "cupy": cupy.device_type_of,
    "jax": jax.device_type_of,
    "jaxlib": jax.device_type_of,
    "numba": lambda cls: numba.device_type_of(cls, frame_type),
    "rmm": rmm.device_type_of,
    "torch": torch.device_type_of,
}
#: Where the class of each library's arrays of bytes is.
_FRAME_CLASSES = {
    "cupy": ("cupy", "ndarray"),
    "numba.cuda": ("numba.cuda.cudadrv.devicearray", "DeviceNDArray"),
    "rmm": ("rmm", "DeviceBuffer"),
    "torch": ("torch", "Tensor"),
}
_HOST_PACKAGES = ("builtins", "datetime", "numpy", "pandas", "pyarrow")

_UNKNOWN_FRAME = DeviceType()
_known: dict[type, DeviceType] = {HostCopy: _UNKNOWN_FRAME}
_registered: dict[type, _Registered] = {}
_never: set[type] = set()
_INTERFACE_ONLY = InterfaceOnly()


def device_type(value: object) -> DeviceType | None:
    """How to handle ``value``, or None if it holds no device memory itself."""
    cls = type(value)
    if cls in _never:
        return None
    if cls not in _known:
        if package_of(cls) in _HOST_PACKAGES:
            _never.add(cls)
            return None
        found = _look_up(cls)
        if found is None:
            # Not remembered: a serializer may be registered later.
            is_tensor = torch.is_tensor_class(cls)
            return (torch.PICKLED_TENSOR if is_tensor else _INTERFACE_ONLY).of(value)
        _known[cls] = found
    return _known[cls].of(value)


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def frame_type(frame: object) -> DeviceType:
    """The `DeviceType` whose allocator is used to unspill this device buffer."""
    found = device_type(frame)
    return _UNKNOWN_FRAME if found is None else found


def frame_type_in(module: str) -> DeviceType | None:
    """The `DeviceType` that allocates with ``module``; None if that is not in use."""
    if module not in stored_modules() or module not in _FRAME_CLASSES:
        return None
    if module == "torch" and not sys.modules["torch"].cuda.is_initialized():
        return None
    where, name = _FRAME_CLASSES[module]
    cls = getattr(sys.modules.get(where), name, None)
    return cls and (_known.get(cls) or _look_up(cls))


def stored_modules() -> set[str | None]:
    """Name the libraries from whose allocators a stored value may have come."""
    met = {kind.module for kind in _known.copy().values()}
    # Any library's arrays may be in RMM's pool.
    return met | {"rmm", "jax" if jax.has_met_an_array() else None}


def register_device_type(
    cls: type,
    *,
    allocate: Callable[[int], Any] | None = None,
    allocation: Callable[[Any], tuple[int, int]] | None = None,
    release_cache: Callable[[], object] | None = None,
) -> None:
    """Tell spilling more about a type than Dask's ``cuda`` serializer for it does.

    Any type with such a serializer spills without this. Call it where the type is
    defined, so that it runs on every worker. A frame must be contiguous, and comes back
    as a flat array of bytes, so put shapes and types in the serializer's header.

    Parameters
    ----------
    cls
        The type. Its subclasses are covered too.
    allocate
        For a type that is used as a frame: ``allocate(nbytes)`` returns a new array
        of that many bytes, on the current GPU. If the type can be sliced, overlapping
        frames return as slices of one array.
    allocation
        For such a type: ``allocation(array)`` returns the address and the size of the
        whole allocation that the array keeps alive.
    release_cache
        Frees the memory that the allocator holds and does not use.

    Raises
    ------
    TypeError
        If the type has no ``cuda`` serializer.
    """
    if not isinstance(cls, type):
        raise TypeError(f"Expected a class, not {cls!r}: pass type(value) instead")
    functions = {
        "allocate": allocate,
        "allocation": allocation,
        "release_cache": release_cache,
    }
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name}={function!r} cannot be called: pass a function")
    if not _has_cuda_serializer(cls):
        raise TypeError(
            f"{cls.__qualname__} has no cuda serializer. Register one first, with "
            "cuda_serialize and cuda_deserialize from distributed.protocol"
        )
    allocators.registered[cls] = release_cache
    found = _registered[cls] = _Registered(allocate, allocation)
    found.has_views = allocate is None or hasattr(cls, "__getitem__")
    for seen in [seen for seen in _known.copy() if issubclass(seen, cls)]:
        del _known[seen]
    _never.discard(cls)
    _known[cls] = found


class _Registered(CudaSerialized):
    def __init__(
        self,
        allocate: Callable[[int], Any] | None,
        allocation: Callable[[Any], Span] | None,
    ) -> None:
        super().__init__(frame_type)
        self._allocate = allocate
        self._allocation = allocation

    def allocation(self, frame: Any) -> Span:
        address, nbytes = (self._allocation or super().allocation)(frame)
        return address, nbytes

    def allocate(self, nbytes: int) -> Any:
        if self._allocate is None:
            return super().allocate(nbytes)
        return self._allocate(nbytes)


def _look_up(cls: type) -> DeviceType | None:
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
    library = _LIBRARIES.get(package_of(cls))
    if library and (found := library(cls)):
        return found
    if not _has_cuda_serializer(cls):
        return None
    found = CudaSerialized(frame_type)
    # The serializer of an array library would return a subclass as a plain array.
    found.spills = not any(
        package_of(base) in ("cupy", "numba")
        and _has_cuda_serializer(base)
        and cuda_serialize.dispatch(base) is cuda_serialize.dispatch(cls)
        for base in cls.__mro__[1:]
    )
    return found


def _has_cuda_serializer(cls: type) -> bool:
    try:
        cuda_serialize.dispatch(cls)
    except (TypeError, ImportError):  # Dask's serializers for CuPy need Numba
        return False
    return True
