"""``plan --for kubernetes`` and ``plan --for helm``."""

from __future__ import annotations

import re
import warnings

from dask_gpusetup.deploy import helm, kubernetes
from dask_gpusetup.deploy._gpu_selector import HINT
from dask_gpusetup.deploy._job_shape import manager_module, mebibytes
from dask_gpusetup.deploy._pods import checked_name, requested
from dask_gpusetup.deploy._render_shared import (
    Given,
    as_yaml,
    image,
    memory,
    pairs,
    pick,
)
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup


def manifests(setup: GPUSetup, given: Given) -> str:
    operator = manager_module("dask_kubernetes.operator", "dask-kubernetes")
    name = checked_name("--name", given.get("name", "dask"))
    named = {"image": found} if (found := image(given)) else {}
    own = operator.make_cluster_spec(name, n_workers=given.get("jobs", 1), **named)
    own["spec"]["worker"]["spec"]["containers"][0]["resources"] = _resources(given)
    made = [kubernetes.cluster_spec(setup, own, **_kind(given))]
    _show_hint(made[0]["spec"]["worker"].get("metadata", {}))
    if "cpu_jobs" in given:
        cpu = {"n_workers": given["cpu_jobs"], "resources": _cpu_resources(given)}
        made += [kubernetes.worker_group(given["cpu_setup"], own, "cpu", gpus=0, **cpu)]
    return as_yaml(*made)


def chart_values(setup: GPUSetup, given: Given) -> str:
    own: Given = {"worker": {}}
    if named := image(given):
        repository, _, tag = named.rpartition(":")
        if not repository or "/" in tag:
            repository, tag = named, "latest"
        # A scheduler must run the same Dask as its workers.
        for role in ("worker", "scheduler"):
            own.setdefault(role, {})["image"] = {"repository": repository, "tag": tag}
    release = checked_name("--name", given.get("name", "dask"))
    sizes = {"replicas": given.get("jobs", 1), "resources": _resources(given)}
    if "cpu_jobs" in given:
        # The CPU workers are the main ones, since a group inherits their nodes.
        own["worker"]["replicas"] = given["cpu_jobs"]
        own["worker"]["resources"] = _cpu_resources(given)
        values = helm.values(given["cpu_setup"], own, release=release, gpus=0)
        values = helm.with_group(setup, values, "gpu", **sizes, **_kind(given))
        _show_hint(values["additional_worker_groups"][0])
    else:
        own["worker"] |= sizes
        values = helm.values(setup, own, release=release, **_kind(given))
        _show_hint(values["worker"])
    return (
        f"# For: helm install {release} dask/dask -f THIS_FILE\n"
        "# The scheduler's image needs `dask-scheduler`, which distributed 2026.6 "
        f"dropped.\n{as_yaml(values)}"
    )


def requested_gpus(given: Given) -> int | None:
    return requested({"resources": _resources(given)})


def _kind(given: Given) -> Given:
    labels = pairs("--node-selector", given.get("node_selector", ()), "pool=gpu")
    return pick(given, "gpus", "gpu_type", "mig", "pods_per_gpu") | {
        "node_selector": labels
    }


def _resources(given: Given) -> Given:
    limits = {"memory": f"{mebibytes(memory(given))}Mi"}
    if "cores" in given:
        limits["cpu"] = str(given["cores"])
    for name, amount in pairs("--limit", given.get("limit", ()), "rdma/hca=1").items():
        if name in ("memory", "cpu"):
            raise ConfigError(f"--limit has {name}. Use --memory or --cores for that.")
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?([KMGTPE]i|[kMGTPE])?", amount):
            raise ConfigError(
                f"--limit {name!r} is {amount!r}, not a quantity. Write one like 1 or "
                "100Gi."
            )
        limits[name] = amount
    return {"limits": limits}


def _cpu_resources(given: Given) -> Given:
    return _resources({"gpus": 0, **pick(given, "memory", "cores")})


def _show_hint(metadata: Given) -> None:
    if hint := metadata.get("annotations", {}).get(HINT):
        warnings.warn(f"If the Pods stay Pending: {hint}", stacklevel=1)
