"""Options for dask-mpi."""

from __future__ import annotations

from typing import Any

from dask_gpusetup.deploy import _rank
from dask_gpusetup.routes.setup import GPUSetup

__all__ = ["options"]


def options(setup: GPUSetup, /, **own: Any) -> dict[str, Any]:
    """Keyword arguments for ``dask_mpi.initialize``: each worker rank takes a slot.

    Your own ``worker_class`` and ``worker_options`` are kept. The scheduler's rank and
    the client's take no GPU, so start two more ranks than there are slots.

    Examples
    --------
    >>> dask_mpi.initialize(**options(setup, interface="ib0"))  # doctest: +SKIP
    """
    return _rank.options(setup, own)
