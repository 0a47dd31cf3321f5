"""A cluster on this host, with a worker for each slot."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from inspect import signature
from typing import Any, ParamSpec, TypeVar

from distributed import Scheduler, Security
from distributed.comm.registry import get_backend

from dask_gpusetup.compat import launch
from dask_gpusetup.errors import ConfigError, suggestion
from dask_gpusetup.hooks import call_hook
from dask_gpusetup.launch.host_options import SetupLike, host_options, take_setup
from dask_gpusetup.launch.slot_cluster import SlotCluster
from dask_gpusetup.pieces.ucx_config import comms
from dask_gpusetup.settings.setup import GPUSetup
from dask_gpusetup.values import checked, whole_number

P = ParamSpec("P")
T = TypeVar("T")


class LocalGPUCluster(SlotCluster):
    """A ``SpecCluster`` on this host, with one worker for each GPU, named after it.

    It takes the keywords of dask-cuda's ``LocalCUDACluster`` and of ``LocalCluster``.
    If a worker cannot start, the cluster is closed and that worker's error is raised.

    Parameters
    ----------
    setup
        The workers' `GPUSetup`. By default the one in the settings.
    n_workers
        By default one for each slot, or none if there are ``groups`` and no ``setup``.
    groups
        Further workers, each `WorkerGroup` with a set-up and a size of its own.
    **options
        Each flag of the preload as a keyword, such as ``rmm_pool_size=0.5``, which
        overrides ``setup``. ``CUDA_VISIBLE_DEVICES`` overrides that variable.
        ``start_method="forkserver"`` starts workers faster. ``memory_limit`` is by
        default the host's memory divided among the workers. The rest go to ``Nanny``.

    Examples
    --------
    >>> with LocalGPUCluster(rmm_pool_size=0.5) as cluster:  # doctest: +SKIP
    ...     client = cluster.get_client()
    """

    def __init__(
        self,
        setup: SetupLike = None,
        *,
        n_workers: int | None = None,
        threads_per_worker: int = 1,
        groups: Iterable[Any] = (),
        protocol: str | None = None,
        host: str | None = None,
        interface: str | None = None,
        security: Security | bool | None = None,
        scheduler_port: int = 0,
        dashboard_address: str | None = ":8787",
        worker_dashboard_address: str | None = None,
        silence_logs: int = logging.WARNING,
        asynchronous: bool = False,
        **options: Any,
    ) -> None:
        (groups,) = call_hook("check_groups", groups) if groups else [[]]
        if n_workers is not None:
            n_workers = checked("n_workers", n_workers, whole_number(0, 2**20))
        elif groups and setup is None:
            n_workers = 0
        if options.pop("processes", True) is False:
            raise ConfigError(
                "processes=False cannot work: a GPU is chosen per process."
            )
        if str(options.get("start_method")).strip().lower() == "fork":
            raise ConfigError(
                "start_method='fork' would copy this process without its threads, and "
                "workers can hang. Use 'forkserver'."
            )
        options.pop("log_spilling", None)  # dask-cuda 26.10 takes it, and logs nothing.
        host = options.pop("ip", None) or host
        setup = take_setup(setup, options)
        security = _security(security)
        protocol = _protocol(protocol, host, security, setup)
        shared = {
            "host": host or (None if interface else "127.0.0.1"),
            "interface": interface,
            "protocol": f"{protocol}://",
            "security": security,
        }
        scheduler = {
            **shared,
            **_take(options, "services", "service_kwargs", "blocked_handlers"),
            "port": scheduler_port,
            "dashboard": dashboard_address is not None,
            "dashboard_address": dashboard_address,
            **(options.pop("scheduler_kwargs", None) or {}),
        }
        cluster_options = _take(options, "name", "loop", "scheduler_sync_interval")
        worker = {
            **shared,
            "nthreads": threads_per_worker,
            "services": options.pop("worker_services", None),
            "dashboard": worker_dashboard_address is not None,
            "dashboard_address": worker_dashboard_address,
            "silence_logs": silence_logs,
        }
        sharers = n_workers and n_workers + sum(group.count for group in groups)
        super().__init__(
            host_options(setup, worker | options, sharers),
            n_workers,
            groups,
            scheduler={"cls": Scheduler, "options": scheduler},
            security=security,
            silence_logs=silence_logs,
            asynchronous=asynchronous,
            **cluster_options,
        )


def _typed_like(cls: Callable[P, T]) -> Callable[[Callable[..., T]], Callable[P, T]]:
    """Give a function the signature of ``cls``, for ``help`` and for type checkers."""

    def decorate(function: Callable[..., T]) -> Callable[P, T]:
        own = signature(cls).replace(return_annotation=cls)
        vars(function)["__signature__"] = own
        return function

    return decorate


@_typed_like(LocalGPUCluster)
def local_cluster(*args: Any, **options: Any) -> LocalGPUCluster:
    """Start a `LocalGPUCluster`, which describes the arguments."""
    return LocalGPUCluster(*args, **options)


def _take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _security(security: Security | bool | None) -> Security:
    if isinstance(security, Security):
        return security
    if security not in (None, False, True):
        raise ConfigError(f"security={security!r} is no Security. Give one, or True.")
    made: Security = Security.temporary() if security else Security()
    return made


def _protocol(
    given: str | None, host: str | None, security: Security, setup: GPUSetup
) -> str:
    if given is not None:
        protocol = given.removesuffix("://")
    elif host and "://" in host:
        protocol = host.partition("://")[0]
    elif security.require_encryption:
        protocol = "tls"
    else:
        protocol = comms.default_protocol(setup)
    if not launch.is_ucx(protocol) and not _works_between_processes(protocol):
        hint = suggestion(protocol, ["tcp", "tls", "ucx"])
        raise ConfigError(f"Workers cannot talk {protocol}://. {hint}")
    comms.check_protocol(setup, protocol)
    return protocol


def _works_between_processes(protocol: str) -> bool:
    try:
        get_backend(protocol)
    except ValueError:
        return False
    return protocol != "inproc"
