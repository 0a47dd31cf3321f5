"""Options for ``distributed.SSHCluster``."""

from __future__ import annotations

from typing import Any

from dask_gpusetup.deploy import _nanny_options, _protocols
from dask_gpusetup.deploy._job_shape import count, size_job
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings.variables import portable_settings

__all__ = ["options"]

_NANNY = f"{_nanny_options.__name__}.nanny"


def options(
    setup: GPUSetup, /, *, gpus: int | None = None, **own: Any
) -> dict[str, Any]:
    """Make the arguments of an ``SSHCluster`` whose workers have GPUs.

    Parameters
    ----------
    setup
        The workers' set-up.
    gpus
        For each entry of ``hosts`` after the first, so name a host twice if it has
        twice as many. By default what one worker takes, and a host without a GPU then
        runs a CPU worker.
    **own
        The cluster's own arguments. Pass ``hosts`` here, so that the memory of a host
        that is named twice is divided rightly. ``worker_options`` is added to.

    Returns
    -------
    dict
        For ``SSHCluster(**...)``.

    Raises
    ------
    ConfigError
        If ``worker_class`` is not a ``Nanny``, or ``worker_options`` is not plain data
        without a ``'``, which ``SSHCluster`` cannot quote.

    Examples
    --------
    >>> from dask_gpusetup import GPUSetup, deploy
    >>> setup = GPUSetup.from_profile("default")
    >>> made = deploy.ssh.options(setup, hosts=["head", "big", "big"], gpus=4)
    >>> made["worker_options"]["n_workers"], made["worker_options"]["memory_limit"]
    (4, 0.125)
    """
    shape = size_job(setup, gpus, must_see_gpu=gpus is not None)
    portable_settings(setup)
    _protocols.check_options(setup, own)
    worker = {"n_workers": shape.workers, **(own.get("worker_options") or {})}
    # A host that is named twice has its memory divided among all of its workers.
    hosts = list(own.get("hosts") or [])[1:]
    workers = shape.checked_workers(count("n_workers", worker["n_workers"], least=1))
    workers *= max(map(hosts.count, hosts), default=1)
    if (own_class := own.get("worker_class")) not in (None, _NANNY):
        _nanny_options.check_is_nanny(own_class)
        worker["gpusetup_class"] = own_class
    _nanny_options.check_survives_quoting(worker, "SSHCluster")
    worker = _nanny_options.with_setup(shape, worker, workers)
    return {**own, "worker_class": _NANNY, "worker_options": worker}
