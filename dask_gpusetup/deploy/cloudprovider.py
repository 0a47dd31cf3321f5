"""Options for dask-cloudprovider's clusters of virtual machines.

Nothing here looks up credentials or contacts a cloud.
"""

from __future__ import annotations

import importlib.util
import json
import re
import warnings
from typing import Any

import dask

from dask_gpusetup.deploy import _ec2_user_data, _nanny_options, _protocols
from dask_gpusetup.deploy._job_shape import (
    check_multiple,
    checked_setup,
    count,
    requiring_gpu,
    size_job,
)
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import variables

__all__ = ["ec2_options", "gcp_options"]

# All machines run the same commands, so each checks whether it has a GPU.
_HAS_NVIDIA_CARD = "grep -qsx 0x10de /sys/bus/pci/devices/*/vendor"
_GPUS_IF_ANY = "$(nvidia-smi -L >/dev/null 2>&1 && echo --gpus=all)"
# The GPUs in each size of the families g4dn, g5, g6 and g6e.
_EC2_GPUS = {"xlarge": 1, "12xlarge": 4, "24xlarge": 4, "48xlarge": 8, "metal": 8}
_EC2_GPUS |= {f"{size}xlarge": 1 for size in (2, 4, 8, 16)}
# Ubuntu 22.04: on later ones, dask-cloudprovider finds no NVIDIA packages for Docker.
_IMAGES = {
    "gcp": {
        "source_image": "projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts"
    },
    "ec2": {
        "ami": "resolve:ssm:/aws/service/canonical/ubuntu/server/22.04/stable/current"
        "/amd64/hvm/ebs-gp2/ami-id"
    },
}


def gcp_options(
    setup: GPUSetup, /, *, gpus: int | None = None, **own: Any
) -> dict[str, Any]:
    """Make the arguments of a ``GCPCluster`` whose workers have GPUs.

    Parameters
    ----------
    setup
        The workers' set-up.
    gpus
        For each worker machine. By default ``worker_ngpus``, or what one worker takes.
    **own
        ``GCPCluster``'s own. Give ``worker_gpu_type`` and ``worker_machine_type``, and
        ``scheduler_machine_type`` and ``scheduler_ngpus``. ``env_vars`` is added to,
        and ``worker_options`` go to `GPUWorkers`.

    Returns
    -------
    dict
        For ``GCPCluster(**...)``, whose ``n_workers`` counts machines.

    Raises
    ------
    ConfigError
        If there is no GPU or no GPU type, or Dask's config contradicts the arguments.

    Examples
    --------
    >>> from dask_gpusetup import GPUSetup, deploy
    >>> deploy.cloudprovider.gcp_options(
    ...     GPUSetup.from_profile("default"),
    ...     gpus=4,
    ...     worker_gpu_type="nvidia-tesla-t4",
    ...     scheduler_ngpus=1,
    ...     source_image="my-image",
    ... )["worker_ngpus"]
    4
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
    return _with_gpu_workers(setup, "gcp", own)


def ec2_options(setup: GPUSetup, /, **own: Any) -> dict[str, Any]:
    """Make the arguments of an ``EC2Cluster`` whose workers have GPUs.

    ``EC2Cluster`` installs a driver and gives Docker the GPUs only if both roles have
    one instance type. With two, commands are added that do so wherever there is a GPU.

    Parameters
    ----------
    setup
        The workers' set-up. Its ``gpus_per_worker`` must divide an instance's GPUs,
        which is checked here only for ``g4dn``, ``g5``, ``g6`` and ``g6e``.
    **own
        ``EC2Cluster``'s own. Give ``worker_instance_type`` and
        ``scheduler_instance_type``, or one ``instance_type``. ``env_vars``,
        ``docker_args`` and ``extra_bootstrap`` are added to, and ``worker_options`` go
        to `GPUWorkers`.

    Returns
    -------
    dict
        For ``EC2Cluster(**...)``, whose ``n_workers`` counts instances.

    Raises
    ------
    ConfigError
        If the workers' type has no GPU, or their user data would exceed EC2's 16 KiB.
    SetupError
        If dask-cloudprovider is needed to write those commands, and is missing.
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
    family, _, size = str(worker).partition(".")
    if family in ("g4dn", "g5", "g6", "g6e") and size in _EC2_GPUS:
        each = checked_setup(setup)._assignment.gpus_per_worker
        check_multiple(_EC2_GPUS[size], each, f"The instance type {worker}")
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
    options = _with_gpu_workers(setup, "ec2", own)
    if importlib.util.find_spec("dask_cloudprovider"):
        _ec2_user_data.check_size(options, worker == scheduler or _has_gpu(configured))
    return options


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
        # One line, to save user data. JSON is valid YAML: the template quotes nothing.
        commands = "; ".join(_ec2_user_data.driver_commands())
        install = json.dumps(f"if {_HAS_NVIDIA_CARD}; then {commands}; fi")
        own["extra_bootstrap"] = [install, *(own.get("extra_bootstrap") or [])]


def _newer_image(cloud: str, own: dict[str, Any]) -> dict[str, str]:
    """The argument that selects Ubuntu 22.04, if the image is the default or older."""
    [name] = _IMAGES[cloud]
    image = own.get(name) or _configured(cloud, name)
    return (
        _IMAGES[cloud]
        if not image or re.search("ubuntu-(minimal-)?(18|20)04", image)
        else {}
    )


def _with_gpu_workers(
    setup: GPUSetup, cloud: str, own: dict[str, Any]
) -> dict[str, Any]:
    worker = _nanny_options.for_gpu_workers(
        own.get("worker_class"), own.get("worker_options") or {}
    )
    _nanny_options.check_survives_quoting(worker, "dask-cloudprovider")
    settings = variables.to_variables(requiring_gpu(setup))
    _protocols.check_options(setup, own)
    for name, newer in _newer_image(cloud, own).items():
        warnings.warn(
            "The machines would run Ubuntu 20.04 or older, whose NVIDIA driver may be "
            f"too old for the Docker image's CUDA. Pass {name}={newer!r}.",
            stacklevel=3,
        )
    return {
        **own,
        "worker_class": _nanny_options.GPU_WORKERS,
        "worker_options": worker,
        "env_vars": variables.without_setup(own.get("env_vars") or {}) | settings,
    }
