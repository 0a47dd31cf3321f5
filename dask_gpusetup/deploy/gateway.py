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
    """Make values for ``c.ClusterConfig``, or a ``cluster_options`` handler's result.

    A gateway knows its workers by name, so each of its jobs or Pods runs one worker.
    Only the local backend has been tested.

    Parameters
    ----------
    setup
        The worker's set-up.
    gpus
        What that one worker takes, which is the default, or ``0`` for a CPU worker.
        **This requests nothing**: ask for the GPUs in `own`, in your backend's words.
    **own
        Other values. ``worker_cmd`` and ``environment`` are added to, and
        ``dask-cuda-worker`` is converted as in `deploy.kubernetes.worker_spec`.

    Returns
    -------
    dict
        `own`, with ``worker_cmd``, ``scheduler_cmd`` and ``environment``, and for a GPU
        worker ``worker_threads``.

    Raises
    ------
    ConfigError
        If `gpus` is more than one worker takes, or the set-up asks for UCX.

    Examples
    --------
    >>> from dask_gpusetup import GPUSetup, deploy
    >>> deploy.gateway.options(GPUSetup.from_profile("default"))["worker_cmd"]
    ['dask', 'worker', '--preload-nanny=dask_gpusetup']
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
    """Make a field with which a gateway's users choose among set-ups.

    Parameters
    ----------
    profiles
        The names of profiles, or set-ups by name. The first is the default, and users
        can name no other.
    field
        The keyword that users pass to ``new_cluster``.
    label
        What the widget shows.

    Returns
    -------
    dask_gateway_server.options.Select
        For ``Options``. Its handler gets the chosen `GPUSetup`, to pass to `options`.

    Raises
    ------
    ConfigError
        If `profiles` is empty, or names an unknown profile.
    SetupError
        If dask-gateway-server is missing.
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
