"""Options for dask-mpi."""

from __future__ import annotations

from typing import Any

from dask_gpusetup.deploy import _rank
from dask_gpusetup.routes.setup import GPUSetup

__all__ = ["options"]


def options(setup: GPUSetup, /, **own: Any) -> dict[str, Any]:
    """Make the arguments of ``dask_mpi.initialize``: each worker rank takes a slot.

    The scheduler's rank and the client's take no GPU, so start two more ranks than
    there are slots, and put those two on the first node.

    Parameters
    ----------
    setup
        The workers' set-up. A rank that sees no GPU fails only if a batch system has
        granted the job some, or with ``DeviceAssignment(require_gpu=True)``.
    **own
        ``initialize``'s own. ``worker_class`` and ``worker_options`` still apply.

    Returns
    -------
    dict
        For ``initialize(**...)``.

    Examples
    --------
    >>> from dask_gpusetup import GPUSetup, deploy
    >>> sorted(deploy.mpi.options(GPUSetup.from_profile("default"), interface="ib0"))
    ['interface', 'worker_class', 'worker_options']
    """
    return _rank.options(setup, own)
