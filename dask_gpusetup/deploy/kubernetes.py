"""Manifests for the dask-kubernetes operator.

Each function takes a manifest of yours, and returns a new one. They have been tested
with the real operator, but not with a kubelet, a device plugin or GKE.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from dask_gpusetup.deploy import _other_commands, _pods, _worker_flags
from dask_gpusetup.deploy._gpu_selector import HINT, GPUSelector, drop_gpus, has_mig
from dask_gpusetup.deploy._job_shape import count, size_job
from dask_gpusetup.deploy._pods import Spec
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup

__all__ = ["cluster_spec", "worker_group", "worker_spec"]

# An annotation that lists the node labels added for GPUs, which a group then drops.
_ADDED_LABELS = "dask-gpusetup/node-selector"


def cluster_spec(
    setup: GPUSetup,
    cluster: Mapping[str, Any],
    /,
    *,
    scheduler_gpus: int | None = None,
    **options: Any,
) -> Spec:
    """Give a ``DaskCluster``'s default workers GPUs and a set-up.

    Parameters
    ----------
    setup
        The workers' set-up.
    cluster
        A ``DaskCluster`` manifest, as ``make_cluster_spec`` returns.
    scheduler_gpus
        GPUs for the scheduler, of the workers' kind. By default it gets what the
        manifest gives it. On a MIG instance, its GPU monitor is turned off.
    **options
        Those of `worker_spec`.

    Returns
    -------
    dict
        For ``KubeCluster(custom_cluster_spec=...)`` or ``kubectl apply``.

    Raises
    ------
    ConfigError
        If `cluster` is no such manifest, or contradicts the arguments.

    Examples
    --------
    >>> from dask_kubernetes.operator import make_cluster_spec
    >>> from dask_gpusetup import GPUSetup, deploy
    >>> own = make_cluster_spec("demo", resources={"limits": {"memory": "32Gi"}})
    >>> made = deploy.kubernetes.cluster_spec(GPUSetup.from_profile(), own, gpus=1)
    >>> made["spec"]["worker"]["spec"]["containers"][0]["resources"]["limits"]
    {'memory': '32Gi', 'nvidia.com/gpu': '1'}
    """
    manifest = _cluster(cluster)
    spec = manifest["spec"]
    spec["worker"] = worker_spec(setup, spec["worker"], **options)
    _place_scheduler(spec["scheduler"], scheduler_gpus, options)
    return manifest


def worker_spec(
    setup: GPUSetup,
    worker: Mapping[str, Any],
    /,
    *,
    gpus: int | None = None,
    mig: str | None = None,
    gpu_type: str | None = None,
    node_selector: Mapping[str, str] | None = None,
    threads_per_worker: int | None = None,
    pods_per_gpu: int | None = None,
) -> Spec:
    """Give the ``worker`` part of a manifest GPUs and a set-up.

    Parameters
    ----------
    setup
        The workers' set-up.
    worker
        Such a part, as ``make_worker_spec`` returns. ``dask cuda worker`` or ``dask
        gpusetup worker`` in it becomes ``dask worker``, and its GPU flags override
        `setup`.
    gpus
        For each Pod. By default what `worker` asks for, or else what one worker takes.
        ``0`` makes CPU workers.
    mig
        Ask for MIG instances of this profile, like ``"1g.10gb"``, not whole GPUs.
    gpu_type
        The value of the nodes' ``nvidia.com/gpu.product`` label, or GKE's name for the
        model, like ``"nvidia-l4"``.
    node_selector
        Further labels that the nodes must have.
    threads_per_worker
        One for a GPU worker by default.
    pods_per_gpu
        How many Pods share a GPU's memory, by time-slicing or MPS. By default the value
        of a selector on ``nvidia.com/gpu.replicas``, or on GKE's equivalent.

    Returns
    -------
    dict
        For ``KubeCluster.add_worker_group(custom_spec=...)``.

    Raises
    ------
    ConfigError
        If `worker` contradicts the arguments, or its command is inside ``sh -c``.

    Notes
    -----
    - Unless it has mounts there, the Pod gets an ``emptyDir`` for ``/dev/shm``, which
      counts against its memory limit, and one for Dask's scratch directory.
    - On GKE the image needs ``/usr/local/nvidia/lib64`` in ``LD_LIBRARY_PATH``.
    """
    spec: Spec = _pods.plain(worker)
    container, pod = _worker_container(spec), spec["spec"]
    _pods.remove_setup(container, "args")
    entrypoint = container.get("command", [])
    command, flags, setup, env = _other_commands.convert(
        setup, [*entrypoint, *container.get("args", [])]
    )
    shape = size_job(setup, gpus, _pods.requested(container))
    _pods.check_protocol(setup, container, flags)

    selector = GPUSelector(mig, gpu_type, node_selector, pods_per_gpu)
    own_labels = set(pod.get("nodeSelector", {}))
    _annotate(spec, HINT, selector.apply(pod, container, shape.gpus))
    if shape.gpus:
        added = pod.get("nodeSelector", {}).keys() - own_labels
        _annotate(spec, _ADDED_LABELS, ",".join(sorted(added)))
    shape = selector.divided(shape, pod, container)
    _pods.set_env(container, env | shape.env(quoted=True))
    _pods.add_volumes(pod, container, container, flags)

    memory = _pods.memory(container) or (shape.gpus and _pods.all_memory(flags))
    flags = _worker_flags.with_setup(flags, shape, threads_per_worker, memory)
    _pods.request_cpus(container, flags)
    # Without a command of its own, the container keeps its image's entrypoint.
    if entrypoint:
        container["command"] = command
    container["args"] = flags if entrypoint else [*command, *flags]
    if (workers := _worker_flags.value_of("--nworkers", flags)) not in (None, "1"):
        warnings.warn(
            f"Each Pod runs {workers or 'several'} workers, and the operator can only "
            "scale down Pods that run one. To scale down, use one slot for each Pod.",
            stacklevel=2,
        )
    return spec


def worker_group(
    setup: GPUSetup,
    cluster: Mapping[str, Any],
    name: str,
    /,
    *,
    n_workers: int = 1,
    image: str | None = None,
    resources: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
    **options: Any,
) -> Spec:
    """Make a group of Pods like the cluster's, with their own GPUs and set-up.

    Parameters
    ----------
    setup
        The group's set-up.
    cluster
        The ``DaskCluster`` manifest. The group takes its workers' image, command,
        environment and volumes, but not their GPUs.
    name
        The group's name, as for ``KubeCluster.scale(n, worker_group=name)``.
    n_workers
        How many Pods to start.
    image, resources, env
        Where the group's container differs. `resources` has ``limits`` and
        ``requests``, and replaces the cluster's; `env` adds to the cluster's.
    **options
        Those of `worker_spec`.

    Returns
    -------
    dict
        A ``DaskWorkerGroup`` manifest.

    Raises
    ------
    ConfigError
        If `name` is ``"default"`` or no Kubernetes name, and as `cluster_spec` does.
    """
    manifest = _cluster(cluster)
    if _pods.checked_name("name", name) == "default":
        raise ConfigError(
            "The group 'default' is the cluster's own workers. Choose another name."
        )
    worker = manifest["spec"]["worker"]
    container = _worker_container(worker)
    _pods.drop_cpu_request(container, "args")
    drop_gpus(worker["spec"], container)
    annotations = worker.get("metadata", {}).get("annotations", {})
    annotations.pop(HINT, None)
    for label in annotations.pop(_ADDED_LABELS, "").split(","):
        worker["spec"].get("nodeSelector", {}).pop(label, None)
    worker["replicas"] = count("n_workers", n_workers)
    container |= _pods.plain({"image": image, "resources": resources})
    _pods.remove_setup(container, "args")
    _pods.set_env(container, env or {})

    metadata = manifest["metadata"]
    namespace = {"namespace": metadata["namespace"]} if "namespace" in metadata else {}
    return {
        "apiVersion": manifest["apiVersion"],
        "kind": "DaskWorkerGroup",
        "metadata": {"name": f"{metadata['name']}-{name}", **namespace},
        "spec": {
            "cluster": metadata["name"],
            "worker": worker_spec(setup, worker, **options),
        },
    }


def _annotate(part: Spec, name: str, text: str | None) -> None:
    if text:
        part.setdefault("metadata", {}).setdefault("annotations", {})[name] = text


def _cluster(cluster: Mapping[str, Any]) -> Spec:
    if not isinstance(cluster, Mapping) or cluster.get("kind") != "DaskCluster":
        raise ConfigError(
            f"{cluster!r:.60} is not a DaskCluster manifest. Make one with "
            "dask_kubernetes.operator.make_cluster_spec(name, image=...)."
        )
    manifest: Spec = _pods.plain(cluster)
    for section, key in (
        ("metadata", "name"),
        ("spec", "worker"),
        ("spec", "scheduler"),
    ):
        if key not in manifest.get(section, {}):
            raise ConfigError(f"The DaskCluster has no {section}.{key}. Add that.")
    return manifest


def _containers(part: Spec) -> list[Spec]:
    containers = (
        part.get("spec", {}).get("containers") if isinstance(part, dict) else []
    )
    if not containers:
        raise ConfigError(
            f"{part!r:.60} has no spec.containers. Start from what "
            "dask_kubernetes.operator.make_worker_spec or make_cluster_spec returns."
        )
    return list(containers)


def _worker_container(worker: Spec) -> Spec:
    containers = _containers(worker)
    commands = [[*c.get("command", []), *c.get("args", [])] for c in containers]
    for container, command in zip(containers, commands, strict=True):
        if _other_commands.split(command):
            return container
    raise _other_commands.not_a_worker(commands[0])


def _respell_scheduler(container: Spec) -> None:
    for key in ("command", "args"):
        if key in container:
            before = container[key]
            container[key] = _worker_flags.respelled(before, "scheduler")
            if len(container[key]) > len(before):
                return


def _place_scheduler(
    scheduler: Spec, gpus: int | None, options: Mapping[str, Any]
) -> None:
    containers = _containers(scheduler)
    named = (c for c in containers if c.get("name") == "scheduler")
    container = next(named, containers[0])
    _respell_scheduler(container)
    own = _pods.requested(container)
    gpus = own if gpus is None else count("scheduler_gpus", gpus)
    if own not in (None, gpus):
        raise ConfigError(
            f"scheduler_gpus={gpus} contradicts the {own} that the manifest gives the "
            "scheduler, as make_cluster_spec(resources=...) does. Take the GPUs out of "
            "those resources, and use gpus= for the workers."
        )
    if gpus:
        kind = {k: options.get(k) for k in ("mig", "gpu_type", "node_selector")}
        selector = GPUSelector() if own else GPUSelector(**kind)
        _annotate(scheduler, HINT, selector.apply(scheduler["spec"], container, gpus))
        if has_mig(scheduler["spec"], container):
            # Dask's GPU monitor would ask about the whole card, be refused, and crash.
            _pods.set_env(container, {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"})
    _pods.request_cpus(container)
