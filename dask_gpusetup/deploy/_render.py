"""``dask gpusetup plan --for MANAGER``: a job script, manifest or options, as text."""

from __future__ import annotations

import shlex
import warnings
from typing import Any

import dask
import yaml

from dask_gpusetup.deploy import (
    cloudprovider,
    gateway,
    helm,
    jobqueue,
    kubernetes,
    yarn,
)
from dask_gpusetup.deploy._job_shape import (
    host_memory,
    manager_module,
    mebibytes,
    size_job,
    word,
)
from dask_gpusetup.deploy._pods import checked_name
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup

Given = dict[str, Any]

_JOB_CLASSES = {
    "slurm": "SLURMCluster",
    "pbs": "PBSCluster",
    "lsf": "LSFCluster",
    "sge": "SGECluster",
    "htcondor": "HTCondorCluster",
}
# EC2 sells GPUs only with an instance type. These have A10Gs.
_INSTANCE_TYPES = {1: "g5.xlarge", 4: "g5.12xlarge", 8: "g5.48xlarge"}


def render(setup: GPUSetup, manager: str, flags: Given) -> str:
    """The text for ``--for manager``. ``flags`` has the job's flags that were given."""
    write, accepted = MANAGERS[manager]
    for name in flags:
        if name not in ("gpus", *accepted):
            flag = name.replace("_", "-")
            raise ConfigError(f"--{flag} means nothing for {manager}. Drop it.")
    gpus = size_job(setup, flags.get("gpus")).gpus
    return write(setup, {**flags, "gpus": gpus, "manager": manager}).rstrip("\n")


def _pick(given: Given, *names: str) -> Given:
    return {name: given[name] for name in names if name in given}


class _ScriptsAsBlocks(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: Any = None) -> Any:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _yaml(data: Given) -> str:
    return yaml.dump(data, Dumper=_ScriptsAsBlocks, sort_keys=False, width=2**20)


def _memory(given: Given) -> int:
    default = f"{16 * max(given['gpus'], 1)}GiB"
    return host_memory("--memory ", given.get("memory", default))


def _job_script(setup: GPUSetup, given: Given) -> str:
    manager = given["manager"]
    module = manager_module("dask_jobqueue", "dask-jobqueue")
    cluster_class = getattr(module, _JOB_CLASSES[manager])
    own = _pick(given, "gpus", "gpu_type", "cores")
    configured = dask.config.get(f"jobqueue.{manager}")
    if "memory" in given or not configured.get("memory"):
        own["memory"] = _memory(given)
    if "queue" in given:
        own["queue"] = word("--queue", given["queue"], "gpu")
    if manager == "htcondor" and not configured.get("disk"):
        own["disk"] = "10GB"
    options = jobqueue.options(setup, cluster_class, **own)
    address = '"${DASK_SCHEDULER_ADDRESS:?}"'
    if "scheduler" in given:
        address = shlex.quote(_address(given["scheduler"]))
    # Unlike Slurm and LSF, the others give a job only the variables that it names.
    elif manager == "htcondor":
        options["job_extra_directives"].setdefault("getenv", "DASK_SCHEDULER_ADDRESS")
    elif manager in ("pbs", "sge"):
        options["job_extra_directives"].append("-v DASK_SCHEDULER_ADDRESS")
    script: str = cluster_class.job_cls(address, name="NAME", **options).job_script()
    # Drop the name: the script may be submitted many times, and names must be unique.
    return script.replace(" --name NAME", "").replace("batch_name = NAME\n", "")


def _address(text: str) -> str:
    if not text or not all(c.isalnum() or c in ".:/_-[]" for c in text):
        raise ConfigError(f"--scheduler {text!r} is not like tcp://10.0.0.5:8786.")
    return text


def _resources(given: Given) -> Given:
    limits = {"memory": f"{mebibytes(_memory(given))}Mi"}
    if "cores" in given:
        limits["cpu"] = str(given["cores"])
    return {"limits": limits}


def _kubernetes(setup: GPUSetup, given: Given) -> str:
    operator = manager_module("dask_kubernetes.operator", "dask-kubernetes")
    name = checked_name("--name", given.get("name", "dask"))
    own = operator.make_cluster_spec(name, n_workers=1, **_pick(given, "image"))
    own["spec"]["worker"]["spec"]["containers"][0]["resources"] = _resources(given)
    kind = _pick(given, "gpus", "gpu_type", "mig")
    _warn_without_image(given)
    return _yaml(kubernetes.cluster_spec(setup, own, **kind))


def _helm(setup: GPUSetup, given: Given) -> str:
    own: Given = {"worker": {"replicas": 1, "resources": _resources(given)}}
    if image := given.get("image"):
        repository, _, tag = image.rpartition(":")
        if not repository or "/" in tag:
            repository, tag = image, "latest"
        # A scheduler must run the same Dask as its workers.
        for role in ("worker", "scheduler"):
            own.setdefault(role, {})["image"] = {"repository": repository, "tag": tag}
    _warn_without_image(given)
    release = checked_name("--name", given.get("name", "dask"))
    kind = _pick(given, "gpus", "gpu_type", "mig")
    values = helm.values(setup, own, release=release, **kind)
    return (
        f"# For: helm install {release} dask/dask -f THIS_FILE\n"
        "# The scheduler's image needs `dask-scheduler`, which distributed 2026.6 "
        f"dropped.\n{_yaml(values)}"
    )


def _warn_without_image(given: Given) -> None:
    if "image" not in given:
        warnings.warn(
            "Dask's own image lacks dask-gpusetup. Name yours with --image.",
            stacklevel=1,
        )


def _gateway(setup: GPUSetup, given: Given) -> str:
    own = {"worker_cores": given["cores"]} if "cores" in given else {}
    if "memory" in given:
        own["worker_memory"] = _memory(given)
    if given["gpus"] > 1:
        warnings.warn(
            "A gateway's job runs one worker, on one GPU. Scale the cluster to "
            f"{given['gpus']} to use that many.",
            stacklevel=1,
        )
    options = gateway.options(setup, gpus=min(given["gpus"], 1), **own)
    lines = [f"c.ClusterConfig.{name} = {value!r}" for name, value in options.items()]
    heading = "# For dask_gateway_config.py. Ask for the GPU in the backend's settings."
    return "\n".join([heading, *lines])


def _yarn(setup: GPUSetup, given: Given) -> str:
    own = _pick(given, "gpus", "cores", "name", "queue")
    return _yaml(yarn.application(setup, memory=_memory(given), **own))


def _gcp(setup: GPUSetup, given: Given) -> str:
    cores = 4 * 2 ** max(given["gpus"] - 1, 0).bit_length()
    options = cloudprovider.gcp_options(
        setup,
        gpus=given["gpus"],
        worker_gpu_type=given.get("gpu_type", "nvidia-tesla-t4"),
        worker_machine_type=given.get("machine_type", f"n1-standard-{cores}"),
        **_docker_image(given),
    )
    return f"# Keyword arguments for GCPCluster\n{_yaml(options)}"


def _ec2(setup: GPUSetup, given: Given) -> str:
    instance_type = given.get("machine_type") or _INSTANCE_TYPES.get(given["gpus"])
    if not instance_type:
        raise ConfigError(
            f"There is no default instance type with {given['gpus']} GPUs. "
            "Name one with --machine-type."
        )
    options = cloudprovider.ec2_options(
        setup,
        worker_instance_type=instance_type,
        scheduler_instance_type="m5.large",
        **_docker_image(given),
    )
    return f"# Keyword arguments for EC2Cluster\n{_yaml(options)}"


def _docker_image(given: Given) -> Given:
    _warn_without_image(given)
    return {"docker_image": given["image"]} if "image" in given else {}


_JOB = ("gpu_type", "cores", "memory", "scheduler")
_POD = ("gpu_type", "mig", "cores", "memory", "name", "image")
#: What writes each manager's text, and the flags that it takes besides --gpus.
MANAGERS = {
    **dict.fromkeys(_JOB_CLASSES, (_job_script, (*_JOB, "queue"))),
    "htcondor": (_job_script, _JOB),
    "kubernetes": (_kubernetes, _POD),
    "helm": (_helm, _POD),
    "gateway": (_gateway, ("cores", "memory")),
    "yarn": (_yarn, ("cores", "memory", "name", "queue")),
    "gcp": (_gcp, ("gpu_type", "machine_type", "image")),
    "ec2": (_ec2, ("machine_type", "image")),
}
