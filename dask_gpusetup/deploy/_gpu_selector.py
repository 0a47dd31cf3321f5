"""Which kind of GPU a Pod asks for, and on which nodes.

NVIDIA's device plugin and GKE each have their own labels, and there are three ways to
ask for a MIG instance. A Pod that asks in the wrong way is accepted, and stays Pending.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from dask_gpusetup.deploy import _pods
from dask_gpusetup.deploy._job_shape import JobShape, count, word
from dask_gpusetup.deploy._pods import Spec
from dask_gpusetup.errors import ConfigError

GPU = "nvidia.com/gpu"
#: The annotation that says what to check if the Pod stays Pending.
HINT = "dask-gpusetup/if-pending"
_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
_PRODUCT = "nvidia.com/gpu.product"
_GKE = "cloud.google.com/"
_GKE_TYPE, _GKE_MIG = f"{_GKE}gke-accelerator", f"{_GKE}gke-gpu-partition-size"
# Labels whose value is the number of Pods that a node puts on one GPU.
_SHARES = ("nvidia.com/gpu.replicas", f"{_GKE}gke-max-shared-clients-per-gpu")
_GPU_LABELS = ("nvidia.com/gpu.", _GKE_TYPE, f"{_GKE}gke-gpu-", *_SHARES)


@dataclass(frozen=True)
class GPUSelector:
    mig: str | None = None
    gpu_type: str | None = None
    node_selector: Mapping[str, str] | None = None
    pods_per_gpu: int | None = None

    def __post_init__(self) -> None:
        if self.mig is not None:
            word("mig", self.mig, "1g.10gb")
        if self.gpu_type is not None:
            word("gpu_type", self.gpu_type, "NVIDIA-L4")

    def apply(self, pod: Spec, container: Spec, gpus: int) -> str | None:
        """Change the Pod. Return what to check if it stays Pending, if anything."""
        if not gpus and (self.mig or self.gpu_type):
            raise ConfigError(
                f"{self.mig or self.gpu_type!r} is a kind of GPU, but gpus=0. "
                "Drop one of the two."
            )
        resource, labels = self._request(pod.get("nodeSelector", {}))
        if gpus:
            self._limit(container, resource, gpus)
            tolerations = pod.setdefault("tolerations", [])
            if not any(own.get("key") == GPU for own in tolerations):
                tolerations.append(dict(_TOLERATION))
        for label, value in labels.items():
            own = pod.setdefault("nodeSelector", {}).setdefault(label, value)
            if own != value:
                raise ConfigError(
                    f"The Pod already selects nodes with {label}={own}, so it cannot "
                    f"select {value!r}. Drop one of the two."
                )
        return self._hint(resource, labels)

    def _request(self, own: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        """The resource to ask for, and the nodes' labels."""
        labels, model = dict(self.node_selector or {}), self.gpu_type
        # GKE writes its models in small letters, and NVIDIA does not.
        if model:
            on_gke = model.startswith("nvidia-")
            labels[_GKE_TYPE if on_gke else _PRODUCT] = model
        else:
            on_gke = any(label.startswith(_GKE) for label in (*own, *labels))
        # Under the MIG strategy "single", the product label holds the MIG profile.
        if not self.mig or f"-MIG-{self.mig}" in {**own, **labels}.get(_PRODUCT, ""):
            return GPU, labels
        if on_gke:
            return GPU, {**labels, _GKE_MIG: self.mig}
        return f"nvidia.com/mig-{self.mig}", labels

    def _limit(self, container: Spec, resource: str, gpus: int) -> None:
        own = _pods.gpu_resources(container)
        if own and self.mig and resource not in own:
            raise ConfigError(
                f"mig={self.mig!r} contradicts the Pod's own {own}. Keep one."
            )
        # The operator accepts a request with no limit, and then never makes the Pod.
        limits = container.setdefault("resources", {}).setdefault("limits", {})
        limits |= {name: str(n) for name, n in (own or {resource: gpus}).items()}

    def _hint(self, resource: str, labels: Mapping[str, str]) -> str | None:
        if resource != GPU:
            return (
                f"Nodes offer {resource} only with the MIG strategy mixed. With "
                "single, the GPU Operator's default, give a GPU type like "
                f"NVIDIA-A100-SXM4-80GB-MIG-{self.mig}. On GKE, give one like "
                "nvidia-a100-80gb."
            )
        if _PRODUCT in labels:
            return (
                f"Nodes have the label {_PRODUCT} only with NVIDIA's GPU feature "
                "discovery, which adds -SHARED for time-slicing. On GKE, give a GPU "
                "type like nvidia-l4. To list the types: kubectl get nodes -L "
                f"{_PRODUCT},{_GKE_TYPE}"
            )
        if _GKE_TYPE in labels:
            return f"Only GKE has {_GKE_TYPE}. See: kubectl get nodes -L {_GKE_TYPE}"
        return None

    def divided(self, shape: JobShape, pod: Spec, container: Spec) -> JobShape:
        """``shape``, with slots that leave room for the other Pods on the same GPU."""
        labels = pod.get("nodeSelector", {})
        stated = (self.pods_per_gpu, *map(labels.get, _SHARES))
        given = next((number for number in stated if number is not None), None)
        if not shape.gpus:
            return shape
        shape.check_whole_gpus(has_mig(pod, container), "the Pod's MIG instances")
        asked = f"{[*labels.values(), *_pods.gpu_resources(container)]}".lower()
        is_shared = any(sign in asked for sign in ("shared'", "'time-s", "'mps'"))
        pods = 1 if given is None else count("pods_per_gpu", given, least=1)
        is_unstated = is_shared and given is None
        shape.check_whole_gpus(is_unstated or pods > 1, "GPUs that other Pods share")
        if is_unstated:
            warnings.warn(
                "The Pod shares its GPU with others, but its workers would take "
                "all of the memory. Give pods_per_gpu (--pods-per-gpu).",
                stacklevel=3,
            )
        if given is None:
            return shape
        if pods > 1 and shape.gpus > 1:
            raise ConfigError(
                f"gpus={shape.gpus} on GPUs that {pods} Pods share may all be one GPU. "
                "Ask for one, and start more Pods."
            )
        own = shape.setup._assignment
        smaller = dataclasses.replace(own, workers_per_gpu=own.workers_per_gpu * pods)
        return dataclasses.replace(shape, setup=shape.setup | smaller)


def has_mig(pod: Spec, container: Spec) -> bool:
    labels = pod.get("nodeSelector", {})
    names = [*_pods.gpu_resources(container), labels.get(_PRODUCT, "").lower()]
    return _GKE_MIG in labels or any("mig-" in name for name in names)


def drop_gpus(pod: Spec, container: Spec) -> None:
    """Take out the GPUs, and what keeps the Pod on nodes that have some."""
    for section in container.get("resources", {}).values():
        for name in [key for key in section if _pods.is_gpu_resource(key)]:
            del section[name]
    if "tolerations" in pod:
        pod["tolerations"] = [
            own for own in pod["tolerations"] if own.get("key") != GPU
        ]
    labels = pod.get("nodeSelector", {})
    for label in [name for name in labels if name.startswith(_GPU_LABELS)]:
        del labels[label]
