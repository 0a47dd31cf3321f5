"""``plan --for kubernetes`` and ``plan --for helm``."""

from __future__ import annotations

import re
import warnings
from pathlib import PurePosixPath

from dask_gpusetup.deploy import _worker_flags, helm, kubernetes
from dask_gpusetup.deploy._gpu_selector import HINT
from dask_gpusetup.deploy._job_shape import manager_module, mebibytes
from dask_gpusetup.deploy._pods import checked_name, plain, requested
from dask_gpusetup.deploy._render_shared import (
    Given,
    as_yaml,
    image,
    memory,
    pairs,
    pick,
)
from dask_gpusetup.deploy._site_options import SiteOptions, for_pod, refusal
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup

_ADDRESS = "DASK_SCHEDULER_ADDRESS"


def manifests(setup: GPUSetup, given: Given) -> str:
    operator = manager_module("dask_kubernetes.operator", "dask-kubernetes")
    name = checked_name("--name", given.get("name", "dask"))
    named = {"image": found} if (found := image(given)) else {}
    own = operator.make_cluster_spec(name, n_workers=given.get("jobs", 1), **named)
    if namespace := _namespace(given["site"]):
        own["metadata"]["namespace"] = namespace
    own["spec"]["worker"]["spec"]["containers"][0]["resources"] = _resources(given)
    cluster = _with_site(own, given["site"])
    made = [kubernetes.cluster_spec(setup, cluster, **_kind(given))]
    _show_hint(made[0]["spec"]["worker"].get("metadata", {}))
    if "cpu_jobs" in given:
        cpu = {"n_workers": given["cpu_jobs"], "resources": _cpu_resources(given)}
        own = _with_site(own, given["site"].for_cpu_group())
        made += [kubernetes.worker_group(given["cpu_setup"], own, "cpu", gpus=0, **cpu)]
    return as_yaml(*made)


def _with_site(own: Given, site: SiteOptions) -> Given:
    cluster: Given = plain(own)
    pod, scheduler = (cluster["spec"][role]["spec"] for role in ("worker", "scheduler"))
    [container] = pod["containers"]
    flags, env, mounts = _site_parts(site)
    if site.has("tls-"):
        # The operator would start the scheduler on TCP, and send the workers there.
        tls = [flag for flag in flags if flag.startswith("--tls-")]
        _serve_tls(scheduler, tls, mounts)
        if not any(entry["name"] == _ADDRESS for entry in env):
            address = f"tls://{cluster['metadata']['name']}-scheduler:8786"
            env.append({"name": _ADDRESS, "value": address})
    container["args"] = _merged([*container["args"], *flags])
    container["env"] = env
    _mount(pod, mounts)
    return cluster


def _serve_tls(pod: Given, flags: list[str], mounts: Given) -> None:
    """Give the scheduler the workers' TLS files, and the volumes that hold them."""
    paths = [PurePosixPath(flag.partition("=")[2]) for flag in flags]
    needed = [
        mount
        for mount in mounts.get("volumeMounts", ())
        if any(path.is_relative_to(mount["mountPath"]) for path in paths)
    ]
    names = {mount["name"] for mount in needed}
    volumes = [own for own in mounts.get("volumes", ()) if own["name"] in names]
    _mount(pod, {"volumes": volumes, "volumeMounts": needed})
    pod["containers"][0]["args"] += ["--protocol=tls", *flags]


def _mount(pod: Given, mounts: Given) -> None:
    if mounts.get("volumes"):
        pod["volumes"] = mounts["volumes"]
        pod["containers"][0]["volumeMounts"] = mounts["volumeMounts"]


def _site_parts(site: SiteOptions) -> tuple[list[str], list[Given], Given]:
    """A worker's flags, its ``env``, and its ``volumes`` with their mounts."""
    if site.has("name"):
        raise refusal("name would be the same for all Pods. Drop it.")
    known: dict[str, str] = {}
    env: list[Given] = []
    for name, value in site.env.items():
        if isinstance(value, dict):
            known[name] = f"$({name})"
            env.append({"name": name, "valueFrom": value.get("valueFrom", value)})
        else:
            known[name] = for_pod(value, known)
            env.append({"name": name, "value": known[name]})
    mounts = {key: site.pod.get(key, []) for key in ("volumes", "volumeMounts")}
    volumes, mounted = ({entry["name"] for entry in part} for part in mounts.values())
    for name in sorted(volumes ^ mounted):
        raise refusal(f"{name!r} must be in both volumes and volumeMounts. Add it.")
    return site.flags(lambda value: for_pod(value, known)), env, mounts


def _merged(words: list[str]) -> list[str]:
    return [word for own in _worker_flags.once_each(words).values() for word in own]


def _namespace(site: SiteOptions) -> str | None:
    given = site.pod.get("namespace")
    return None if given is None else checked_name("namespace", given)


def chart_values(setup: GPUSetup, given: Given) -> str:
    site = given["site"]
    if site.has("tls-"):
        raise refusal("the chart's scheduler is not on TLS. Use --for kubernetes.")
    flags, env, mounts = _site_parts(site)
    own: Given = {"worker": {"extraArgs": flags, "env": env, "mounts": mounts}}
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
        own["worker"]["extraArgs"] = shared = _site_parts(site.for_cpu_group())[0]
        sizes["extraArgs"] = [flag for flag in flags if flag not in shared]
        values = helm.values(given["cpu_setup"], own, release=release, gpus=0)
        values = helm.with_group(setup, values, "gpu", **sizes, **_kind(given))
        _show_hint(values["additional_worker_groups"][0])
    else:
        own["worker"] |= sizes
        values = helm.values(setup, own, release=release, **_kind(given))
        _show_hint(values["worker"])
    where = f" --namespace {namespace}" if (namespace := _namespace(site)) else ""
    return (
        f"# For: helm install {release} dask/dask{where} -f THIS_FILE\n"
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
