"""A skein application for YARN, and options for dask-yarn."""

from __future__ import annotations

import copy
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import dask

from dask_gpusetup.deploy import _nanny_options, _protocols, _worker_flags
from dask_gpusetup.deploy._job_shape import (
    count,
    gpu_worker_sizes,
    host_memory,
    mebibytes,
    size_job,
)
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings.variables import without_setup

__all__ = ["application", "options"]

_READ_ADDRESS = "import json; print(json.load(open('scheduler.json'))['address'])"
# skein imports distutils, which Python 3.12 dropped, only to spot a grpc from 2018.
_SKEIN = """\
skein() {{
    {python} -c '
import sys, types
sys.modules["distutils.version"] = types.SimpleNamespace(LooseVersion=lambda _: "2")
from skein.cli import main
main()' "$@"
}}
"""
# The scheduler leaves its address in the application's store, for the workers.
_SCHEDULER = """\
{python} -m dask scheduler {flags} --scheduler-file scheduler.json &
until address=$({python} -c "{read_address}" 2>/dev/null); do
    kill -0 $! 2>/dev/null || {{ wait $!; exit 1; }}
    sleep 0.5
done
skein kv put current --key dask.scheduler --value "$address" || exit
wait $!
"""
_WORKER = """\
address=$(skein kv get current --key dask.scheduler --wait) || exit
exec {python} -m dask worker "$address" --name "$SKEIN_CONTAINER_ID" {flags}
"""


def application(
    setup: GPUSetup,
    /,
    *,
    memory: str | int,
    gpus: int | None = None,
    cores: int | None = None,
    instances: int = 1,
    threads_per_worker: int | None = None,
    worker_args: Sequence[str] = (),
    scheduler_gpus: int = 0,
    scheduler_memory: str | int = "2GiB",
    scheduler_args: Sequence[str] = (),
    archive: str | None = None,
    python: str = "python",
    env: Mapping[str, str] | None = None,
    files: Mapping[str, Any] | None = None,
    **own: Any,
) -> dict[str, Any]:
    """Make a skein application that runs Dask's scheduler and GPU workers.

    The scheduler's address is then in ``app.kv["dask.scheduler"]``, and
    ``app.scale("dask.worker", n)`` changes the number of containers. This has not been
    tested on a real YARN.

    Parameters
    ----------
    setup
        The workers' set-up.
    memory, gpus, cores
        For each worker container. By default, one worker's GPUs and a core for each.
    instances
        How many such containers to start.
    threads_per_worker
        One for a GPU worker by default, and `cores` for a CPU worker.
    worker_args, scheduler_args
        Further flags for ``dask worker`` and ``dask scheduler``, a word each.
    scheduler_gpus, scheduler_memory
        For the scheduler's container.
    archive
        A packed environment to ship and activate, from conda-pack or venv-pack.
    python
        The interpreter in the containers. It needs skein, too.
    env, files
        For the containers of both services.
    **own
        The application's other fields, such as ``queue``, or more ``services``.

    Returns
    -------
    dict
        For ``skein.ApplicationSpec.from_dict``.

    Raises
    ------
    ConfigError
        If a size is invalid, or one of your ``services`` has the name of one of Dask's.

    Examples
    --------
    >>> from dask_gpusetup import GPUSetup, deploy
    >>> made = deploy.yarn.application(GPUSetup.from_profile(), gpus=2, memory="64GiB")
    >>> made["services"]["dask.worker"]["resources"]
    {'vcores': 2, 'memory': 65536, 'gpus': 2}
    """
    shape = size_job(setup, gpus)
    default_cores = shape.workers * shape.gpus_per_worker
    cores = count("cores", default_cores if cores is None else cores, least=1)
    if threads_per_worker is None and not shape.gpus:
        threads_per_worker = cores
    size = host_memory("memory=", memory)
    worker_flags = _worker_flags.with_setup(
        _words("worker_args", worker_args), shape, threads_per_worker, size
    )
    # Containers share their node's ports.
    scheduler_flags = ["--port=0", "--dashboard-address=:0"]
    scheduler_flags += _words("scheduler_args", scheduler_args)
    _protocols.check_command(setup, scheduler_flags)
    variables = without_setup(env or {}) | shape.env()
    shipped = {**(files or {}), **({"environment": archive} if archive else {})}

    def service(script: str, flags: list[str], **fields: Any) -> dict[str, Any]:
        script = (_SKEIN + script).format(
            python=shlex.quote(python),
            flags=shlex.join(flags),
            read_address=_READ_ADDRESS,
        )
        activate = "source environment/bin/activate\n" if archive else ""
        # The scheduler gets the variables too. Seeing them, our `dask` subcommand keeps
        # Dask's GPU monitor from crashing it.
        fields["env"] = dict(variables)
        return {**fields, "files": copy.deepcopy(shipped), "script": activate + script}

    services = {
        "dask.scheduler": service(
            _SCHEDULER,
            scheduler_flags,
            resources={
                "vcores": 1,
                "memory": mebibytes(host_memory("scheduler_memory=", scheduler_memory)),
                "gpus": count("scheduler_gpus", scheduler_gpus),
            },
        ),
        "dask.worker": service(
            _WORKER,
            worker_flags,
            instances=count("instances", instances),
            depends=["dask.scheduler"],
            # Limit the restarts: a set-up that fails would fail every time.
            max_restarts=3 * max(instances, 1),
            resources={
                "vcores": cores,
                "memory": mebibytes(size),
                "gpus": shape.gpus,
            },
        ),
    }
    if taken := services.keys() & own.get("services", {}):
        raise ConfigError(f"The service {min(taken)!r} is written here. Rename yours.")
    return {"name": "dask", **own, "services": {**own.get("services", {}), **services}}


def options(
    setup: GPUSetup, /, *, gpus: int | None = None, **own: Any
) -> dict[str, Any]:
    """Make the arguments of dask-yarn's ``YarnCluster``.

    Its last release, 0.9, cannot be imported beside a current distributed, so this has
    not been run. Prefer `application`.

    Parameters
    ----------
    setup
        The workers' set-up.
    gpus
        For each container. By default ``worker_gpus``, or else what one worker takes.
    **own
        The cluster's own arguments. ``worker_env`` and ``worker_options`` are added to.

    Returns
    -------
    dict
        For ``YarnCluster(**...)``.

    Raises
    ------
    ConfigError
        If `gpus` contradicts ``worker_gpus``, or the set-up asks for UCX.
    """

    def given(name: str, key: str) -> Any:
        value = own.get(f"worker_{name}")
        return dask.config.get(f"yarn.worker.{key}", None) if value is None else value

    shape = size_job(setup, gpus, given("gpus", "gpus") or None)
    _protocols.check_command(setup, [])  # dask-yarn cannot choose a protocol.
    worker_class = given("class", "worker_class")
    worker = _nanny_options.for_gpu_workers(
        worker_class, given("options", "worker_options") or {}
    )
    if shape.gpus:
        # dask-yarn would give each worker the whole container's cores and memory.
        size = host_memory("worker_memory=", given("memory", "memory") or "2GiB")
        worker = gpu_worker_sizes(shape.workers, size) | worker
    return {
        **own,
        "worker_gpus": shape.gpus,
        "worker_class": _nanny_options.GPU_WORKERS,
        "worker_options": worker,
        "worker_env": without_setup(given("env", "env") or {}) | shape.env(),
    }


def _words(name: str, flags: Sequence[str]) -> list[str]:
    if isinstance(flags, str):
        raise ConfigError(f"{name}={flags!r} must be a list of words.")
    return [str(word) for word in flags]
