"""GPUs and a set-up for a Pod, as both the operator and the Helm chart describe one.

The functions change the dictionaries that they are given, so give them a `plain` copy.
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from dask.utils import parse_bytes

from dask_gpusetup.deploy import _protocols, _worker_flags
from dask_gpusetup.deploy._job_shape import count
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings.travel import SETTINGS_VARIABLE
from dask_gpusetup.settings.variables import without_setup

Spec = dict[str, Any]
# Dask's folder within a worker's local directory.
_SCRATCH = "dask-scratch-space"


def plain(value: Any) -> Any:
    """A deep copy, without the keys whose value is ``None``."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def checked_name(argument: str, value: object) -> str:
    if isinstance(value, str) and re.fullmatch("[a-z0-9]([a-z0-9-]*[a-z0-9])?", value):
        return value
    raise ConfigError(
        f"{argument}={value!r} is not a Kubernetes name. "
        "Use small letters, digits and -."
    )


def _resources(container: Spec) -> Spec:
    resources = container.get("resources", {})
    return {**resources.get("requests", {}), **resources.get("limits", {})}


def is_gpu_resource(name: object) -> bool:
    return str(name).startswith(("nvidia.com/gpu", "nvidia.com/mig-"))


def gpu_resources(container: Spec) -> dict[str, int]:
    """The GPUs and MIG instances that a container asks for, by resource name."""
    given = _resources(container)
    found = {k: count(k, n) for k, n in given.items() if is_gpu_resource(k)}
    return {name: number for name, number in found.items() if number}


def requested(container: Spec) -> int | None:
    return sum(gpu_resources(container).values()) or None


def memory(container: Spec) -> int | None:
    if not (text := str(_resources(container).get("memory", ""))):
        return None
    try:
        # To Kubernetes a small m is a thousandth.
        return int(text[:-1]) // 1000 if text.endswith("m") else parse_bytes(text)
    except (ValueError, OverflowError):
        raise ConfigError(
            f"The Pod's memory, {text!r}, is not a quantity. Write one like '32Gi'."
        ) from None


def request_cpus(container: Spec, flags: Sequence[str] = ()) -> None:
    """Request CPUs unless the container does, or a busy node would starve it."""
    requests = container.setdefault("resources", {}).setdefault("requests", {})
    requests.setdefault("cpu", _cpus(container, flags))


def drop_cpu_request(container: Spec, flags: str) -> None:
    """Undo `request_cpus`. ``flags`` is ``"args"``, or Helm's ``"extraArgs"``."""
    resources = container.get("resources", {})
    ours = _cpus(container, listed(container, flags))
    if resources.get("requests", {}).get("cpu") == ours:
        del resources["requests"]["cpu"]


def _cpus(container: Spec, flags: Sequence[str]) -> str:
    """The container's limit, or else a core for each thread or GPU."""
    if limit := container.get("resources", {}).get("limits", {}).get("cpu"):
        return str(limit)
    given = (_worker_flags.value_of(f, flags) for f in ("--nworkers", "--nthreads"))
    threads = math.prod(max(int(n), 1) for n in given if n and n.isdecimal())
    return str(max(threads, requested(container) or 1))


def listed(container: Spec, key: str) -> list[Any]:
    """The list under ``key``, such as ``env`` or ``args``."""
    own = container.get(key, [])
    if not isinstance(own, list):
        like = [{"name": "A", "value": "b"}] if key == "env" else ["--flag", "value"]
        raise ConfigError(f"{key}={own!r} is not a list. Write it like {like}.")
    return own


def set_env(container: Spec, variables: Mapping[str, str]) -> None:
    if not isinstance(variables, Mapping) or not all(
        isinstance(value, str) for value in variables.values()
    ):
        raise ConfigError(
            f"env={variables!r} does not map names to text. Write it like {{'A': '1'}}."
        )
    own = listed(container, "env")
    container["env"] = [entry for entry in own if entry.get("name") not in variables]
    container["env"] += [{"name": k, "value": v} for k, v in variables.items()]


def remove_setup(container: Spec, flags: str) -> None:
    """Undo any earlier set-up. ``flags`` is ``"args"``, or Helm's ``"extraArgs"``."""
    env = listed(container, "env")
    names = [own.get("name", "") for own in env]
    if SETTINGS_VARIABLE in names:
        container[flags] = _worker_flags.without_setup(listed(container, flags))
    kept = without_setup(dict.fromkeys(names))
    if env:
        container["env"] = [own for own in env if own.get("name", "") in kept]


def all_memory(flags: Sequence[str]) -> float:
    """For a Pod with no memory limit: warn, and return 1.0 for all of the node's."""
    if _worker_flags.value_of("--memory-limit", flags) is None:
        warnings.warn(
            "The Pod has no memory limit, so its workers will count on all of the "
            "node's memory, and spill to disk too late if other Pods use some. "
            "Give resources={'limits': {'memory': '32Gi'}}, or the like.",
            stacklevel=3,
        )
    return 1.0


def check_protocol(setup: GPUSetup, container: Spec, flags: Sequence[str]) -> None:
    """Refuse UCX transports, unless the Pod names UCX or may learn of it elsewhere."""
    env = {own.get("name"): own.get("value") for own in listed(container, "env")}
    from_elsewhere = [f"$({name})" for name, value in env.items() if value is None]
    if not (
        "envFrom" in container
        or any(reference in str(flags) for reference in from_elsewhere)
        or env.get("DASK_SCHEDULER_ADDRESS", "") is None
        or _worker_flags.value_of("--scheduler-file", flags)
    ):
        _protocols.check_command(setup, [*flags, *env.values()])


def add_volumes(pod: Spec, mounter: Spec, container: Spec, flags: list[str]) -> None:
    """Give ``pod`` volumes, and ``mounter`` their mounts, where it has none of its own.

    A container's own ``/dev/shm`` has 64 MiB, which is too little for UCX and NCCL. Its
    own file system is a slow overlay, to which Dask would spill.
    """
    env = {own.get("name"): own.get("value") for own in listed(container, "env")}
    scratch = (
        _worker_flags.value_of("--local-directory", flags)
        or env.get("DASK_TEMPORARY_DIRECTORY")
        or env.get("TMPDIR")
        or "/tmp"
    )
    if _SCRATCH not in scratch:
        scratch = f"{scratch.rstrip('/')}/{_SCRATCH}"
    wanted = {
        "dask-shm": ("/dev/shm", {"medium": "Memory"}),
        "dask-spill": (scratch, {}),
    }
    for name, (path, source) in wanted.items():
        mounts, volumes = listed(mounter, "volumeMounts"), listed(pod, "volumes")
        if (
            re.fullmatch(r"/[\w./-]+", path)  # Not a path that holds a variable.
            and not any(own.get("name") == name for own in volumes)
            and not any(
                PurePosixPath(path).is_relative_to(own.get("mountPath", ""))
                for own in mounts
            )
        ):
            pod["volumes"] = [*volumes, {"name": name, "emptyDir": source}]
            mounter["volumeMounts"] = [*mounts, {"name": name, "mountPath": path}]
