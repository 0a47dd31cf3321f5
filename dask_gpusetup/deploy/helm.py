"""Values for Dask's Helm chart, ``dask/dask``."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import dask

from dask_gpusetup.deploy import _pods, _worker_flags
from dask_gpusetup.deploy._job_shape import count, size_job
from dask_gpusetup.deploy._pods import GPUSelector, Spec
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup

__all__ = ["values", "with_group"]

_GROUPS = "additional_worker_groups"
_INHERITED = ("resources", "tolerations", "nodeSelector", "env", "extraArgs")


def values(
    setup: GPUSetup,
    own: Mapping[str, Any] | None = None,
    /,
    *,
    release: str,
    gpus: int | None = None,
    mig: str | None = None,
    gpu_type: str | None = None,
    node_selector: Mapping[str, str] | None = None,
    threads_per_worker: int | None = None,
) -> Spec:
    """Your ``own`` values, with GPUs and the set-up for the chart's main workers.

    ``release`` is the name that you give ``helm install``, from which the workers know
    their scheduler. The other arguments are those of `deploy.kubernetes.worker_spec`.
    """
    result = _copy(own or {})
    worker = result.setdefault("worker", {})
    _pods.remove_setup(worker, "extraArgs")
    _call_dask_worker(worker, _scheduler_address(result, release))
    selector = GPUSelector(mig, gpu_type, node_selector)
    _add_setup(worker, setup, gpus, selector, threads_per_worker)
    return result


def with_group(
    setup: GPUSetup,
    own: Mapping[str, Any],
    name: str,
    /,
    *,
    replicas: int = 1,
    gpus: int | None = None,
    mig: str | None = None,
    gpu_type: str | None = None,
    node_selector: Mapping[str, str] | None = None,
    threads_per_worker: int | None = None,
    **group: Any,
) -> Spec:
    """What `values` returned, with one more of ``additional_worker_groups``.

    The group is like the main workers, but has its own GPUs and set-up. Further
    keywords are the chart's values for it, such as ``resources``; ``env`` and
    ``extraArgs`` add to the main workers'.
    """
    result = _copy(own)
    main, groups = result.get("worker", {}), result.setdefault(_GROUPS, [])
    if _pods.checked_name("name", name) in [other.get("name") for other in groups]:
        raise ConfigError(f"There is a group {name!r} already. Choose another name.")
    if not count("replicas", replicas):
        raise ConfigError(
            "The chart ignores replicas=0 in a group, and takes the main workers' "
            "number. Leave the group out, or scale it with kubectl."
        )
    group = _pods.plain(group)
    inherited = _pods.plain({key: main.get(key) for key in _INHERITED})
    _pods.drop_gpus(inherited, inherited)
    _pods.remove_setup(inherited, "extraArgs")
    # The chart merges a group's mappings with the main workers', but not its lists.
    for key in ("env", "extraArgs"):
        group[key] = _pods.listed(inherited, key) + _pods.listed(group, key)
    group = {"name": name, "replicas": replicas, **dask.config.merge(inherited, group)}
    selector = GPUSelector(mig, gpu_type, node_selector)
    _add_setup(group, setup, gpus, selector, threads_per_worker, main)
    _cancel_inherited_gpus(group, main)
    groups.append(group)
    return result


def _copy(own: Mapping[str, Any]) -> Spec:
    if not isinstance(own, Mapping):
        raise ConfigError(
            f"{own!r:.60} is not a mapping of values. Load the YAML first."
        )
    # Keep the nulls outside the workers' values: each deletes a default of the chart.
    return {
        key: _pods.plain(value) if key in ("worker", _GROUPS) else copy.deepcopy(value)
        for key, value in own.items()
        if value is not None or key not in ("worker", _GROUPS)
    }


def _scheduler_address(own: Spec, release: str) -> str:
    chart = own.get("nameOverride") or "dask"
    release = _pods.checked_name("release", release)
    full = release if chart in release else f"{release}-{chart}"
    full = (own.get("fullnameOverride") or full)[:63].removesuffix("-")
    port = (own.get("scheduler") or {}).get("servicePort", 8786)
    return f"{full}-scheduler:{port}"


def _call_dask_worker(worker: Spec, address: str) -> None:
    """Make the chart run ``dask worker``: distributed 2026.6 dropped ``dask-worker``.

    The chart has room for a one-word command, and puts the address after it. So
    ``worker`` goes where the address would, and the address among the extra arguments.
    """
    image = worker.setdefault("image", {})
    given = image.get("dask_worker", "dask-worker")
    if worker.get("custom_scheduler_url") == "worker":
        return
    if not _worker_flags.is_stock_worker([given]):
        raise _worker_flags.not_stock_worker(given)
    image["dask_worker"] = given.removesuffix("-worker")
    address = worker.get("custom_scheduler_url") or address
    worker["custom_scheduler_url"] = "worker"
    worker["extraArgs"] = [address, *_pods.listed(worker, "extraArgs")]


def _add_setup(
    worker: Spec,
    setup: GPUSetup,
    gpus: int | None,
    selector: GPUSelector,
    threads_per_worker: int | None,
    main: Spec | None = None,
) -> None:
    shape = size_job(setup, gpus, _pods.requested(worker))
    selector.apply(worker, worker, shape.gpus)
    _pods.set_env(worker, shape.env)
    if threads_per_worker is None:
        threads_per_worker = {**(main or {}), **worker}.get("threads_per_worker")
    # extraArgs come after the chart's own flags, and so override them.
    worker["extraArgs"] = _worker_flags.with_setup(
        worker.get("extraArgs", []), shape, threads_per_worker, _pods.memory(worker)
    )


def _cancel_inherited_gpus(group: Spec, main: Spec) -> None:
    stuck = main.get("nodeSelector", {}).keys() - group.get("nodeSelector", {}).keys()
    if stuck:
        raise ConfigError(
            f"The chart would give group {group['name']!r} the main workers' node "
            f"selector {min(stuck)}. Give the group a gpu_type, or make the main "
            "workers the CPU workers and put each kind of GPU in a group."
        )
    wanted = _pods.gpu_resources(group)
    for section in ("limits", "requests"):
        inherited = main.get("resources", {}).get(section, {})
        for name in _pods.gpu_resources(main).keys() & inherited:
            # Write text: the chart's merge takes the number 0 for "not given".
            group["resources"][section][name] = str(wanted.get(name, 0))
