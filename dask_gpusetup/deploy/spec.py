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
    """Keyword arguments for ``SpecCluster``: a nanny for each slot of ``gpus`` GPUs.

    By default those are all of this host's. ``worker`` is the spec that they and later
    ones are made from; your own ``workers`` start beside them, as they are.

    Examples
    --------
    >>> SpecCluster(**options(setup))  # doctest: +SKIP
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
