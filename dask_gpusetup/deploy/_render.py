"""``dask gpusetup plan --for MANAGER``: a job script, manifest or options, as text.

``--cpu-jobs`` adds jobs without GPUs, with the same size, time limit, account and
directives. ``--resources``, ``--limit``, ``--node-selector`` and the worker sizes in
``--worker-options`` are for the GPU jobs alone.
"""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections.abc import Callable

from dask_gpusetup.deploy import (
    _protocols,
    _render_jobs,
    _render_pods,
    _site_options,
    cloudprovider,
    gateway,
    yarn,
)
from dask_gpusetup.deploy._job_shape import size_job
from dask_gpusetup.deploy._render_shared import (
    Given,
    as_yaml,
    image,
    memory,
    pairs,
    pick,
)
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.pieces.resource_tags import ResourceTags
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import variables

# EC2 sells GPUs only with an instance type. These have A10Gs.
_INSTANCE_TYPES = {1: "g5.xlarge", 4: "g5.12xlarge", 8: "g5.48xlarge"}


def render(setup: GPUSetup, manager: str, flags: Given) -> str:
    """The text for ``--for manager``. ``flags`` has the job's flags that were given."""
    write, accepted = MANAGERS[manager]
    for name in flags:
        if name not in ("gpus", "resources", *accepted):
            raise ConfigError(
                f"{flag_name(name)} means nothing for {manager}. Drop it."
            )
    if "cpu_queue" in flags and "cpu_jobs" not in flags:
        raise ConfigError("--cpu-queue is for CPU jobs. Add --cpu-jobs, or drop it.")
    site = _site_options.SiteOptions()
    if "worker_options" in flags:
        site = _site_options.read(flags["worker_options"])
    flags = {**flags, "site": site}
    shape = size_job(setup, flags.get("gpus"), _requested_gpus(manager, flags))
    given = {**flags, "gpus": shape.gpus}
    if "cpu_jobs" in flags:
        if not given["gpus"]:
            raise ConfigError("With no GPUs, all jobs are CPU jobs. Use --jobs alone.")
        any_host = dataclasses.replace(setup._assignment, require_gpu=False)
        given["cpu_setup"] = setup | any_host
    if extra := pairs("--resources", flags.get("resources", ()), "FAST=1"):
        tags = setup.get(ResourceTags) or ResourceTags()
        both: Given = {**(tags.extra or {}), **extra}  # The piece parses the numbers.
        setup |= dataclasses.replace(tags, extra=both)
    return _with_comments(write(setup, {**given, "manager": manager}).rstrip("\n"))


def _requested_gpus(manager: str, flags: Given) -> int | None:
    """How many GPUs the user's own directives or limits ask for."""
    given = {**flags, "manager": manager, "gpus": 1}
    if manager in _render_jobs.SYSTEMS:
        return _render_jobs.requested_gpus(given)
    return _render_pods.requested_gpus(given) if "limit" in flags else None


def flag_name(keyword: str) -> str:
    name = keyword.replace("_", "-")
    return f"--no-{name}" if keyword == "request_gpus" else f"--{name}"


def _with_comments(text: str) -> str:
    """Put a comment above each encoded setting (``v1.*``) that says what it holds."""
    lines: list[str] = []
    for line in text.split("\n"):
        if (comment := variables.comment_on(line)) and [comment] != lines[-1:]:
            lines.append(re.split(r"\S", line)[0] + comment)
        lines.append(line)
    return "\n".join(lines)


def _gateway(setup: GPUSetup, given: Given) -> str:
    own = {"worker_cores": given["cores"]} if "cores" in given else {}
    if "memory" in given:
        own["worker_memory"] = memory(given)
    gpus, each = given["gpus"], setup._assignment.gpus_per_worker
    if gpus > each:
        on = "one GPU" if each == 1 else f"{each} GPUs"
        warnings.warn(
            f"A gateway's job runs one worker, on {on}. Scale the cluster to "
            f"{gpus // each} to use {gpus}.",
            stacklevel=1,
        )
    options = gateway.options(setup, gpus=min(gpus, each), **own)
    environment = [f"    {k!r}: {v!r}," for k, v in options.pop("environment").items()]
    lines = [f"c.ClusterConfig.{name} = {value!r}" for name, value in options.items()]
    what = f"{each} GPUs" if gpus and each > 1 else "the GPU"
    heading = f"# For dask_gateway_config.py. Ask for {what} in the backend's settings."
    return "\n".join(
        [heading, *lines, "c.ClusterConfig.environment = {", *environment, "}"]
    )


def _yarn(setup: GPUSetup, given: Given) -> str:
    own = pick(given, "gpus", "cores", "name", "queue")
    made = yarn.application(
        setup, memory=memory(given), instances=given.get("jobs", 1), **own
    )
    if "cpu_jobs" in given:
        cpu = {"gpus": 0, "instances": given["cpu_jobs"], **pick(given, "cores")}
        size = memory({**given, "gpus": 0})
        services = yarn.application(given["cpu_setup"], memory=size, **cpu)["services"]
        made["services"]["dask.cpu-worker"] = services["dask.worker"]
    return as_yaml(made)


def _gcp(setup: GPUSetup, given: Given) -> str:
    cores = 4 * 2 ** max(given["gpus"] - 1, 0).bit_length()
    options = cloudprovider.gcp_options(
        setup,
        gpus=given["gpus"],
        worker_gpu_type=given.get("gpu_type", "nvidia-tesla-t4"),
        worker_machine_type=given.get("machine_type", f"n1-standard-{cores}"),
        **_for_machines(setup, given),
    )
    return f"# Keyword arguments for GCPCluster\n{as_yaml(options)}"


def _ec2(setup: GPUSetup, given: Given) -> str:
    gpus = given["gpus"]
    if gpus == setup._assignment.gpus_per_worker:
        # No type may be as small as one worker: take the first that workers fill.
        gpus = next((n for n in _INSTANCE_TYPES if n % gpus == 0), gpus)
    instance_type = given.get("machine_type") or _INSTANCE_TYPES.get(gpus)
    if not instance_type:
        raise ConfigError(
            f"There is no default instance type with {gpus} GPUs. "
            "Name one with --machine-type."
        )
    options = cloudprovider.ec2_options(
        setup,
        worker_instance_type=instance_type,
        scheduler_instance_type="m5.large",
        **_for_machines(setup, given),
    )
    return f"# Keyword arguments for EC2Cluster\n{as_yaml(options)}"


def _for_machines(setup: GPUSetup, given: Given) -> Given:
    _protocols.check_command(setup, ["tls"])
    own = {"docker_image": image(given), "n_workers": given.get("jobs")}
    own = {name: value for name, value in own.items() if value}
    return own | cloudprovider._newer_image(given["manager"], {})


_SIZE = ("cores", "memory")
_GROUPS = (*_SIZE, "jobs", "cpu_jobs")
_JOB: tuple[str, ...] = (
    *_GROUPS,
    "gpu_type",
    "scheduler",
    "walltime",
    "account",
    "directive",
)
_JOB += ("request_gpus", "worker_options")
_POD: tuple[str, ...] = (
    *_GROUPS,
    "gpu_type",
    "mig",
    "name",
    "image",
    "limit",
    "node_selector",
)
_POD += ("pods_per_gpu", "worker_options")
#: What writes each manager's text, and its flags besides --gpus and --resources.
MANAGERS: dict[str, tuple[Callable[[GPUSetup, Given], str], tuple[str, ...]]] = {
    **dict.fromkeys(
        _render_jobs.SYSTEMS, (_render_jobs.job_scripts, (*_JOB, "queue", "cpu_queue"))
    ),
    "htcondor": (_render_jobs.job_scripts, _JOB),
    "kubernetes": (_render_pods.manifests, _POD),
    "helm": (_render_pods.chart_values, _POD),
    "gateway": (_gateway, _SIZE),
    "yarn": (_yarn, (*_GROUPS, "name", "queue")),
    "gcp": (_gcp, ("gpu_type", "machine_type", "image", "jobs")),
    "ec2": (_ec2, ("machine_type", "image", "jobs")),
}
