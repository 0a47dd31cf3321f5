"""Values for Dask's Helm chart, ``dask/dask``."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import dask

from dask_gpusetup.deploy import _other_commands, _pods, _worker_flags
from dask_gpusetup.deploy._gpu_selector import HINT, GPUSelector, drop_gpus
from dask_gpusetup.deploy._job_shape import count, host_memory, size_job
from dask_gpusetup.deploy._pods import Spec
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup

__all__ = ["values", "with_group"]

_GROUPS = "additional_worker_groups"
_INHERITED = ("resources", "tolerations", "nodeSelector", "env", "extraArgs", "mounts")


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
    pods_per_gpu: int | None = None,
) -> Spec:
    """Give the chart's main workers GPUs and a set-up.

    The chart gives 4 GiB to the worker of any Pod with a limit, even of GPUs alone. So
    the result states a GPU worker's memory: its part of the Pod's, or else of
    ``default_resources.memory``, or else, with a warning, of the node's.

    Parameters
    ----------
    setup
        The workers' set-up.
    own
        Your values, which are not changed.
    release
        The name that you give ``helm install``. Workers find their scheduler by it.
    gpus, mig, gpu_type, node_selector, threads_per_worker, pods_per_gpu
        As for `deploy.kubernetes.worker_spec`.

    Returns
    -------
    dict
        The values, to write as YAML.

    Raises
    ------
    ConfigError
        If the arguments contradict `own`, or its command is not a Dask worker's.

    Examples
    --------
    >>> from dask_gpusetup import GPUSetup, deploy
    >>> own = {"worker": {"resources": {"limits": {"memory": "32Gi"}}}}
    >>> setup = GPUSetup.from_profile("default")
    >>> made = deploy.helm.values(setup, own, release="demo", gpus=1)
    >>> made["worker"]["resources"]["limits"]
    {'memory': '32Gi', 'nvidia.com/gpu': '1'}
    """
    result = _copy(own or {})
    worker = result.setdefault("worker", {})
    _pods.remove_setup(worker, "extraArgs")
    setup = _call_dask_worker(worker, setup, _scheduler_address(result, release))
    selector = GPUSelector(mig, gpu_type, node_selector, pods_per_gpu)
    _add_setup(worker, setup, gpus, selector, threads_per_worker)
    if (scheduler := result.setdefault("scheduler", {})) is not None:
        sized = _pods.plain({"resources": scheduler.get("resources")})
        _pods.request_cpus(sized)
        scheduler |= sized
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
    pods_per_gpu: int | None = None,
    **group: Any,
) -> Spec:
    """Add a group of Pods like the main workers', with their own GPUs and set-up.

    Parameters
    ----------
    setup
        The group's set-up.
    own
        What `values` or this function returned.
    name
        The group's name.
    replicas
        How many Pods. The chart ignores 0 in a group, so that is refused.
    gpus, mig, gpu_type, node_selector, threads_per_worker, pods_per_gpu
        As for `deploy.kubernetes.worker_spec`.
    **group
        The chart's values for the group, such as ``resources``. ``env`` and
        ``extraArgs`` add to the main workers'.

    Returns
    -------
    dict
        A copy of `own`, with one more of ``additional_worker_groups``.

    Raises
    ------
    ConfigError
        If the name is taken, or the group would inherit a selector of GPU nodes.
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
    _pods.drop_cpu_request(inherited, "extraArgs")
    drop_gpus(inherited, inherited)
    _pods.remove_setup(inherited, "extraArgs")
    # The chart merges a group's mappings with the main workers', but not its lists.
    for key in ("env", "extraArgs"):
        group[key] = _pods.listed(inherited, key) + _pods.listed(group, key)
    group = {"name": name, "replicas": replicas, **dask.config.merge(inherited, group)}
    _pods.remove_setup(group, "extraArgs")
    selector = GPUSelector(mig, gpu_type, node_selector, pods_per_gpu)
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


def _call_dask_worker(worker: Spec, setup: GPUSetup, address: str) -> GPUSetup:
    """Make the chart run ``dask worker``: distributed 2026.6 dropped ``dask-worker``.

    The chart has room for a one-word command, and puts the address after it. So
    ``worker`` goes where the address would, and the address among the extra arguments.
    Returns the set-up, with the flags of ``dask-cuda-worker`` if that was the command.
    """
    image = worker.setdefault("image", {})
    given = image.get("dask_worker", "dask-worker")
    if worker.get("custom_scheduler_url") == "worker":
        return setup
    command, flags, setup, env = _other_commands.convert(
        setup, [given, *_pods.listed(worker, "extraArgs")]
    )
    if len(command) != 2:
        raise _other_commands.not_a_worker(given)
    image["dask_worker"] = command[0]
    _pods.set_env(worker, env)
    address = worker.get("custom_scheduler_url") or address
    worker["custom_scheduler_url"] = "worker"
    worker["extraArgs"] = [address, *flags]
    return setup


def _add_setup(
    worker: Spec,
    setup: GPUSetup,
    gpus: int | None,
    selector: GPUSelector,
    threads_per_worker: int | None,
    main: Spec | None = None,
) -> None:
    shape = size_job(setup, gpus, _pods.requested(worker))
    main = main or {}
    inherited, flags = {**main, **worker}, worker.get("extraArgs", [])
    _pods.check_protocol(setup, worker, flags)
    had_limits = bool(worker.get("resources", {}).get("limits"))
    hint = selector.apply(worker, worker, shape.gpus)
    if hint or HINT in main.get("annotations", {}):
        # A group inherits the main workers' annotation, unless it has its own.
        worker.setdefault("annotations", {})[HINT] = hint or "See the Pod's events."
    shape = selector.divided(shape, worker, worker)
    _pods.set_env(worker, shape.env(quoted=True))
    mounts = worker.setdefault("mounts", {})
    _pods.add_volumes(mounts, mounts, worker, flags)

    # With any limit, even of no GPUs, the chart passes 1 thread and 4 GiB by default.
    is_limited_here = shape.gpus or (_pods.requested(main) and not had_limits)
    memory: float | None = _pods.memory(worker)
    if not memory and is_limited_here:
        default = inherited.get("default_resources", {}).get("memory")
        label = "default_resources.memory="
        memory = host_memory(label, default) if default else _pods.all_memory(flags)
    if threads_per_worker is None:
        threads_per_worker = inherited.get("threads_per_worker")
    # extraArgs come after the chart's own flags, and so override them.
    flags = _worker_flags.with_setup(flags, shape, threads_per_worker, memory)
    if is_limited_here and _worker_flags.value_of("--nthreads", flags) is None:
        threads = inherited.get("default_resources", {}).get("cpu", 0)  # 0 is all
        flags.append(f"--nthreads={threads}")
    worker["extraArgs"] = flags
    _pods.request_cpus(worker, flags)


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
