"""Options for dask-cloudprovider's clusters of virtual machines.

Nothing here looks up credentials or contacts a cloud.
"""

from __future__ import annotations

import json
import warnings
from types import SimpleNamespace
from typing import Any

import dask
import yaml

from dask_gpusetup.deploy import _nanny_options
from dask_gpusetup.deploy._job_shape import (
    checked_setup,
    count,
    manager_module,
    size_job,
)
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import travel

__all__ = ["ec2_options", "gcp_options"]

# All machines run the same commands, so each checks whether it has a GPU.
_HAS_NVIDIA_CARD = "grep -qsx 0x10de /sys/bus/pci/devices/*/vendor"
_GPUS_IF_ANY = "$(nvidia-smi -L >/dev/null 2>&1 && echo --gpus=all)"


def gcp_options(
    setup: GPUSetup, /, *, gpus: int | None = None, **own: Any
) -> dict[str, Any]:
    """Keyword arguments for ``GCPCluster``: a worker for each slot of each machine.

    ``gpus`` is for each worker machine. The other arguments are ``GCPCluster``'s own:
    give ``worker_gpu_type`` and ``worker_machine_type``, and for the scheduler
    ``scheduler_machine_type``, ``scheduler_ngpus`` and ``scheduler_gpu_type``.
    """
    for name in ("ngpus", "gpu_type"):
        _split(own, "gcp", name)
    requested = own.get("worker_ngpus")
    gpus = size_job(setup, gpus, requested and count("worker_ngpus", requested)).gpus
    if not gpus:
        raise ConfigError("gpus=0 makes no GPU workers. Use GCPCluster as it is.")
    own["worker_ngpus"] = gpus
    # GCPCluster compares this with 0, and its own default is "".
    own["scheduler_ngpus"] = count("scheduler_ngpus", own.get("scheduler_ngpus") or 0)
    if not own.get("worker_gpu_type"):
        raise ConfigError(
            "The GPUs have no type. Pass one like worker_gpu_type='nvidia-tesla-t4'."
        )
    if own["scheduler_ngpus"]:
        own.setdefault("scheduler_gpu_type", own["worker_gpu_type"])
    else:
        _warn_of_scheduler("scheduler_ngpus=1")
    # GCPCluster refuses the separate forms while the shared ones are configured.
    for name in ("ngpus", "gpu_type"):
        if shared := _configured("gcp", name):
            if {own.pop(f"{r}_{name}", shared) for r in ("scheduler", "worker")} != {
                shared
            }:
                raise ConfigError(
                    f"cloudprovider.gcp.{name} is {shared!r} in Dask's config, which "
                    f"rules out other values. Set worker_{name} there instead."
                )
            own[name] = shared
    return _with_gpu_workers(setup, own)


def ec2_options(setup: GPUSetup, /, **own: Any) -> dict[str, Any]:
    """Keyword arguments for ``EC2Cluster``: a worker for each slot of each instance.

    The arguments are ``EC2Cluster``'s own. Give ``worker_instance_type`` and
    ``scheduler_instance_type``, or one ``instance_type`` for both.
    """
    configured = _configured("ec2", "instance_type")
    _split(own, "ec2", "instance_type")
    worker, scheduler = (
        own.get("worker_instance_type"),
        own.get("scheduler_instance_type"),
    )
    if not _has_gpu(worker):
        raise ConfigError(
            f"worker_instance_type={worker!r} has no GPU. Pass one like 'g5.12xlarge'."
        )
    if not _has_gpu(scheduler):
        _warn_of_scheduler("scheduler_instance_type='g4dn.xlarge'")
    # EC2Cluster goes by instance_type alone in giving machines a driver and GPUs, and
    # refuses that argument beside the separate ones.
    if worker == scheduler:
        del own["worker_instance_type"], own["scheduler_instance_type"]
        own["instance_type"] = worker
    elif not _has_gpu(configured):
        _use_gpus_where_present(own)
    elif not _has_gpu(scheduler):
        raise ConfigError(
            f"cloudprovider.ec2.instance_type is {configured!r} in Dask's config, so "
            f"Docker would ask for a GPU on the scheduler's {scheduler!r} too, and "
            "fail. Set worker_instance_type there instead."
        )
    return _with_gpu_workers(setup, own)


def _configured(cloud: str, name: str) -> Any:
    return dask.config.get(f"cloudprovider.{cloud}.{name}", None) or None


def _split(own: dict[str, Any], cloud: str, name: str) -> None:
    """Replace ``NAME`` in ``own`` by ``scheduler_NAME`` and ``worker_NAME``."""
    shared = own.pop(name, None)
    for key in (f"scheduler_{name}", f"worker_{name}"):
        found = (own.pop(key, None), shared, _configured(cloud, key))
        values = [v for v in (*found, _configured(cloud, name)) if v is not None]
        if values:
            own[key] = values[0]


def _has_gpu(instance_type: object) -> bool:
    return str(instance_type).startswith(("p", "g"))


def _warn_of_scheduler(fix: str) -> None:
    warnings.warn(
        "The scheduler's machine has no GPU, so it will fail on a graph that holds GPU "
        f"objects. To give it a small one, pass {fix}.",
        stacklevel=3,
    )


def _use_gpus_where_present(own: dict[str, Any]) -> None:
    docker_args = own.get("docker_args") or ""
    if _GPUS_IF_ANY in docker_args:
        return
    own["docker_args"] = f"{docker_args} {_GPUS_IF_ANY}".strip()
    bootstrap = own.get("bootstrap")
    if bootstrap is None:
        bootstrap = dask.config.get("cloudprovider.ec2.bootstrap", True)
    if bootstrap:
        # Quote each command as JSON, which is valid YAML: the template quotes nothing.
        install = [
            json.dumps(f"if {_HAS_NVIDIA_CARD}; then {command}; fi")
            for command in _driver_commands()
        ]
        own["extra_bootstrap"] = [*install, *(own.get("extra_bootstrap") or [])]


def _driver_commands() -> list[str]:
    """The commands with which dask-cloudprovider installs NVIDIA's driver."""
    module = manager_module(
        "dask_cloudprovider.generic.vmcluster", "dask-cloudprovider"
    )

    def commands(gpu_instance: bool) -> list[str]:
        text = module.VMCluster.render_cloud_init(
            SimpleNamespace(debug=False), bootstrap=True, gpu_instance=gpu_instance
        )
        return list(yaml.safe_load(text)["runcmd"][:-1])  # the last starts Dask

    return commands(True)[len(commands(False)) :]


def _with_gpu_workers(setup: GPUSetup, own: dict[str, Any]) -> dict[str, Any]:
    worker = _nanny_options.for_gpu_workers(
        own.get("worker_class"), own.get("worker_options") or {}
    )
    _nanny_options.check_survives_quoting(worker, "dask-cloudprovider")
    settings = {travel.SETTINGS_VARIABLE: travel.encode(checked_setup(setup))}
    return {
        **own,
        "worker_class": _nanny_options.GPU_WORKERS,
        "worker_options": worker,
        "env_vars": {**(own.get("env_vars") or {}), **settings},
    }
