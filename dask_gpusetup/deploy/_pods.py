"""GPUs and a set-up for a Pod, as both the operator and the Helm chart describe one.

The functions change the dictionaries that they are given, so give them a `plain` copy.
"""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from dask.utils import parse_bytes

from dask_gpusetup.deploy import _worker_flags
from dask_gpusetup.deploy._job_shape import count, word
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.settings.travel import SETTINGS_VARIABLE

Spec = dict[str, Any]
GPU = "nvidia.com/gpu"
_PRODUCT_LABEL = "nvidia.com/gpu.product"
_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-).*")
_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}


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


def gpu_resources(container: Spec) -> dict[str, int]:
    """The GPUs and MIG instances that a container asks for, by resource name."""
    given = _resources(container)
    found = {k: count(k, n) for k, n in given.items() if _GPU_RESOURCE.fullmatch(k)}
    return {name: number for name, number in found.items() if number}


def requested(container: Spec) -> int | None:
    return sum(gpu_resources(container).values()) or None


def memory(container: Spec) -> int | None:
    if not (text := str(_resources(container).get("memory", ""))):
        return None
    try:
        # To Kubernetes a small m is a thousandth.
        return int(text[:-1]) // 1000 if text.endswith("m") else parse_bytes(text)
    except ValueError:
        raise ConfigError(
            f"The Pod's memory, {text!r}, is not a quantity. Write one like '32Gi'."
        ) from None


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
    container["env"] = _env_without(container, variables)
    container["env"] += [{"name": k, "value": v} for k, v in variables.items()]


def remove_setup(container: Spec, flags: str) -> None:
    """Undo an earlier set-up, if there is one. ``flags`` is the key of the flags."""
    env = _env_without(container, [SETTINGS_VARIABLE])
    if env != listed(container, "env"):
        container["env"] = env
        container[flags] = _worker_flags.without_setup(listed(container, flags))


def _env_without(container: Spec, names: Container[str]) -> list[Spec]:
    return [own for own in listed(container, "env") if own.get("name") not in names]


@dataclass(frozen=True)
class GPUSelector:
    """Which kind of GPU a Pod gets, and on which nodes."""

    mig: str | None = None
    gpu_type: str | None = None
    node_selector: Mapping[str, str] | None = None

    @property
    def resource(self) -> str:
        if self.mig is None:
            return GPU
        return f"nvidia.com/mig-{word('mig', self.mig, '1g.10gb')}"

    @property
    def labels(self) -> dict[str, str]:
        labels = dict(self.node_selector or {})
        if self.gpu_type is not None:
            labels[_PRODUCT_LABEL] = word("gpu_type", self.gpu_type, "NVIDIA-L4")
        return labels

    def apply(self, pod: Spec, container: Spec, gpus: int) -> None:
        if gpus:
            self._limit(container, gpus)
            tolerations = pod.setdefault("tolerations", [])
            if not any(own.get("key") == GPU for own in tolerations):
                tolerations.append(dict(_TOLERATION))
        elif self.mig or self.gpu_type:
            raise ConfigError(
                f"{self.mig or self.gpu_type!r} is a kind of GPU, but gpus=0. "
                "Drop one of the two."
            )
        for label, value in self.labels.items():
            own = pod.setdefault("nodeSelector", {}).setdefault(label, value)
            if own != value:
                raise ConfigError(
                    f"The Pod already selects nodes with {label}={own}, so it cannot "
                    f"select {value!r}. Drop one of the two."
                )

    def _limit(self, container: Spec, gpus: int) -> None:
        own = gpu_resources(container)
        if own and self.mig and self.resource not in own:
            raise ConfigError(
                f"mig={self.mig!r} contradicts the Pod's own {own}. Keep one."
            )
        # The operator accepts a request with no limit, and then never makes the Pod.
        limits = container.setdefault("resources", {}).setdefault("limits", {})
        limits |= {name: str(n) for name, n in (own or {self.resource: gpus}).items()}


def drop_gpus(pod: Spec, container: Spec) -> None:
    """Take out the GPUs, and what keeps the Pod on nodes that have some."""
    for section in container.get("resources", {}).values():
        for name in [key for key in section if _GPU_RESOURCE.fullmatch(str(key))]:
            del section[name]
    if "tolerations" in pod:
        pod["tolerations"] = [
            own for own in pod["tolerations"] if own.get("key") != GPU
        ]
    pod.get("nodeSelector", {}).pop(_PRODUCT_LABEL, None)
