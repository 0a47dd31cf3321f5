"""Logging the errors that the store survives, and recognising out-of-memory errors."""

from __future__ import annotations

from dask_gpusetup.errors import logger
from dask_gpusetup.spill.registry import package_of
from dask_gpusetup.spill.stays import Stay

_GPU_PACKAGES = {"cupy", "cupy_backends", "dask_gpusetup", "numba", "torch"}
_GPU_PACKAGES |= {"jax", "jaxlib", "tensorflow"}
_CUDA_OUT_OF_MEMORY = 2


class FaultLog:
    """Logs each cause the first time that it is met."""

    def __init__(self) -> None:
        self._seen: set[tuple[object, ...]] = set()
        #: How many spills have failed, to the host or to disk.
        self.failed_spills = 0

    def report_spill(
        self, consequence: str, error: BaseException, key: object = None
    ) -> str:
        """Report and count a spill that failed. Return its cause as text."""
        self.failed_spills += 1
        self.report(consequence, error, key)
        root = _root(error)
        return f"{consequence} ({type(root).__name__}: {root})"

    def report_stay(self, stay: Stay) -> None:
        if (stay,) not in self._seen:
            self._seen.add((stay,))
            logger.warning("Device data stays on the GPU, since %s. %s.", *stay[:2])

    def report(
        self, consequence: str, error: BaseException, key: object = None
    ) -> None:
        root = _root(error)
        cause = (consequence, type(root), getattr(root, "errno", None))
        if cause not in self._seen:
            self._seen.add(cause)
            # Text only: a record that held the error would hold its frames' arrays.
            logger.warning(
                "%s. Cause%s: %s: %s. This is logged once.",
                consequence,
                "" if key is None else f", for {key!r}",
                type(root).__name__,
                str(root),
            )


def _root(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def is_out_of_memory(error: BaseException | None, *, or_host: bool = True) -> bool:
    """Whether an allocator ran out, by the class and the code of an error or its cause.

    RMM raises a plain `MemoryError`, which counts only with ``or_host``.
    """
    while error is not None:
        if (or_host and isinstance(error, MemoryError)) or _is_of_a_gpu(error):
            return True
        error = error.__cause__
    return False


def _is_of_a_gpu(error: BaseException) -> bool:
    cls = type(error)
    if package_of(cls) not in _GPU_PACKAGES:
        return False
    if cls.__name__ in ("OutOfMemoryError", "ResourceExhaustedError"):
        return True
    if cls.__name__ in ("JaxRuntimeError", "XlaRuntimeError"):
        return str(error).partition(":")[0] == "RESOURCE_EXHAUSTED"  # XLA's status code
    codes = (getattr(error, name, None) for name in ("status", "code", "error_code"))
    return _CUDA_OUT_OF_MEMORY in codes
