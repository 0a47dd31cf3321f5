"""Keyword arguments for managers that build the nannies themselves."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from distributed import Nanny
from distributed.utils import import_term

from dask_gpusetup.compat.monitor import guard_gpu_monitor
from dask_gpusetup.deploy._job_shape import JobShape, gpu_worker_sizes
from dask_gpusetup.errors import ConfigError

#: For managers that start one class on a machine with several GPUs.
GPU_WORKERS = "dask_gpusetup.GPUWorkers"


def with_setup(shape: JobShape, own: Mapping[str, Any], workers: int) -> dict[str, Any]:
    """Options for each of ``workers`` nannies that share a host."""
    sizes = gpu_worker_sizes(workers) if shape.gpus else {}
    return shape.setup.worker_options(**{**sizes, **own})


def nanny(*args: Any, gpusetup_class: str | None = None, **options: Any) -> Any:
    """Build a nanny on another host, and keep Dask's GPU monitor from crashing it."""
    guard_gpu_monitor()
    return (import_term(gpusetup_class) if gpusetup_class else Nanny)(*args, **options)


def for_gpu_workers(worker_class: str | None, own: Mapping[str, Any]) -> dict[str, Any]:
    """Options for `GPU_WORKERS`, which takes the place of ``worker_class``."""
    stock = (None, GPU_WORKERS, "distributed.Nanny", "dask.distributed.Nanny")
    return dict(own) if worker_class in stock else {**own, "worker_class": worker_class}


def check_is_nanny(worker_class: Any) -> None:
    try:
        found = (
            import_term(worker_class) if isinstance(worker_class, str) else worker_class
        )
    except (ImportError, AttributeError):
        return  # It may be installed only where the workers run.
    if found is not None and not (isinstance(found, type) and issubclass(found, Nanny)):
        raise ConfigError(
            f"worker_class={worker_class!r} is not a Nanny, and each worker needs "
            "a process of its own. Put a Worker class in worker_options instead."
        )


def check_survives_quoting(options: Mapping[str, Any], manager: str) -> None:
    """Refuse options that ``manager`` cannot write as JSON between single quotes."""
    for name, value in options.items():
        try:
            fault = "has a ' in it" if "'" in json.dumps(value) else None
        except (TypeError, ValueError):
            fault = "is not plain data"
        if fault:
            raise ConfigError(
                f"{manager} cannot pass on {name}={value!r}, which {fault}. "
                "Set it in Dask's config instead."
            )
