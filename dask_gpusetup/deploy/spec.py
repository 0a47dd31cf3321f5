"""Options for ``distributed.SpecCluster``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from distributed import Nanny

from dask_gpusetup.compat.monitor import guard_gpu_monitor
from dask_gpusetup.deploy import _nanny_options, _protocols
from dask_gpusetup.deploy._job_shape import JobShape, checked_setup, size_job
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup

__all__ = ["options"]


def options(
    setup: GPUSetup,
    /,
    *,
    gpus: int | None = None,
    worker: Mapping[str, Any] | None = None,
    workers: Mapping[Any, Mapping[str, Any]] | None = None,
    **own: Any,
) -> dict[str, Any]:
    """Make the arguments of a ``SpecCluster`` with a nanny for each slot.

    Use it to put GPU workers beside specs of your own. Otherwise `local_cluster` does
    more, such as raising a worker's error after ``scale()``.

    Parameters
    ----------
    setup
        The GPU workers' set-up.
    gpus
        By default all that are visible.
    worker
        The spec from which they, and those that ``scale()`` adds, are made. Without a
        ``memory_limit`` in it, the host's memory is divided among the first ones.
    workers
        Your own specs, which start as they are, with no set-up.
    **own
        The cluster's other arguments.

    Returns
    -------
    dict
        For ``SpecCluster(**...)``.

    Raises
    ------
    ConfigError
        If `worker` is not a nanny's spec, or `workers` has a name like ``gpu-0``.

    Examples
    --------
    >>> from dask_gpusetup import GPUSetup, deploy
    >>> list(deploy.spec.options(GPUSetup.from_profile("default"), gpus=2)["workers"])
    ['gpu-0', 'gpu-1']
    """
    slots = checked_setup(setup).slots() if gpus is None else []
    if devices := {device for slot in slots for device in slot.devices}:
        shape = JobShape(setup, len(devices), len(slots))
    else:
        # A host without a GPU gets one worker, which says why it has none.
        shape = size_job(setup, gpus, must_see_gpu=gpus is not None)
    scheduler = (own.get("scheduler") or {}).get("options")
    _protocols.check_options(setup, {"scheduler_options": scheduler})
    template = {"cls": Nanny, **(worker or {})}
    _nanny_options.check_is_nanny(template["cls"])
    template["options"] = _nanny_options.with_setup(
        shape, template.get("options") or {}, shape.workers
    )
    ours = {f"gpu-{number}": dict(template) for number in range(shape.workers)}
    if taken := ours.keys() & (workers or {}):
        raise ConfigError(f"The name {min(taken)!r} is needed. Rename your worker.")
    guard_gpu_monitor()  # The scheduler and the nannies will be built in this process.
    return {**own, "worker": template, "workers": {**(workers or {}), **ours}}
