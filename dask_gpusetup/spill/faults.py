"""Faults that the store survives, and tells of once."""

from __future__ import annotations

from dask_gpusetup.errors import logger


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


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocator ran out. PyTorch and Numba raise no `MemoryError`."""
    text = str(error).lower().replace("_", " ")
    if isinstance(error, MemoryError) or "out of memory" in text:
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
