"""Configuration for a dask-gateway server, for its administrator."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dask_gpusetup.deploy import _other_commands, _protocols, _worker_flags
from dask_gpusetup.deploy._job_shape import checked_setup, manager_module, size_job
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import travel, variables

__all__ = ["options", "profile_option"]


def options(
    setup: GPUSetup, /, *, gpus: int | None = None, **own: Any
) -> dict[str, Any]:
    """Values of ``c.ClusterConfig``, or what a ``cluster_options`` handler returns.

    A gateway knows its workers by name, so each of its jobs or Pods runs one worker.
    ``gpus`` is that worker's, or 0 for CPU workers. Ask for them in your backend's own
    settings, among ``own``; ``worker_cmd`` and ``environment`` there are added to.
    """
    command, flags, setup, env = _other_commands.convert(
        setup, _command(own.get("worker_cmd"), "worker")
    )
    shape = size_job(setup, gpus)
    _protocols.check_command(setup, ["tls"])  # A gateway has no other protocol.
    if shape.gpus > shape.gpus_per_worker:
        raise ConfigError(
            f"A gateway's job runs one worker, which cannot use {shape.gpus} GPUs. "
            f"Pass gpus={shape.gpus_per_worker} and scale the cluster, or set "
            f"gpus_per_worker={shape.gpus}."
        )
    worker = [*command, *flags]
    environment = own.get("environment") or {}
    if travel.SETTINGS_VARIABLE in environment:
        worker = _worker_flags.without_setup(worker)
    return {
        **({"worker_threads": 1} if shape.gpus else {}),
        **own,
        "scheduler_cmd": _command(own.get("scheduler_cmd"), "scheduler"),
        "worker_cmd": [*worker, _worker_flags.setup_flag(worker, workers=1)],
        "environment": variables.without_setup(environment) | env | shape.env(),
    }


def profile_option(
    profiles: Mapping[str, GPUSetup] | Iterable[str],
    /,
    field: str = "gpu_profile",
    label: str = "GPU profile",
) -> Any:
    """A ``Select`` for ``Options``, whose handler then gets the chosen `GPUSetup`.

    ``profiles`` has set-ups by name, or the names of profiles. The first is the
    default. Users can only choose among them.

    Examples
    --------
    >>> c.Backend.cluster_options = Options(  # doctest: +SKIP
    ...     profile_option(["default", "pool", "cpu"]),
    ...     handler=lambda chosen: options(chosen.gpu_profile),
    ... )
    """
    if isinstance(profiles, str):
        profiles = [profiles]
    if not isinstance(profiles, Mapping):
        profiles = {name: GPUSetup.from_profile(name) for name in profiles}
    if not profiles:
        raise ConfigError("There is no profile to choose. Name one, like ['default'].")
    choices = [(name, checked_setup(setup)) for name, setup in profiles.items()]
    fields = manager_module("dask_gateway_server.options", "dask-gateway-server")
    return fields.Select(field, choices, label=label)


def _command(given: str | Sequence[str] | None, role: str) -> list[str]:
    words = shlex.split(given) if isinstance(given, str) else given
    return _worker_flags.respelled(words or ["dask", role], role)
