"""Turn any stock Dask worker into a well-set-up GPU worker.

Importing this package changes nothing and touches no GPU library.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dask_gpusetup._errors import ConfigError as ConfigError
    from dask_gpusetup._errors import SetupError as SetupError
    from dask_gpusetup._make_worker import make_worker as make_worker
    from dask_gpusetup._setup import GPUSetup as GPUSetup
    from dask_gpusetup.deploy._gpu_workers import GPUWorkers as GPUWorkers
    from dask_gpusetup.deploy._groups import WorkerGroup as WorkerGroup
    from dask_gpusetup.deploy._groups import reserve_workers as reserve_workers
    from dask_gpusetup.deploy._groups import restrict as restrict
    from dask_gpusetup.deploy._groups import worker_groups as worker_groups
    from dask_gpusetup.deploy._local_cluster import local_cluster as local_cluster
    from dask_gpusetup.diagnostics._dashboard import GPUDashboard as GPUDashboard
    from dask_gpusetup.diagnostics._report import report as report
    from dask_gpusetup.hardware.device import Device as Device
    from dask_gpusetup.hardware.inventory import current_device as current_device
    from dask_gpusetup.hardware.inventory import list_devices as list_devices
    from dask_gpusetup.hardware.inventory import visible_devices as visible_devices
    from dask_gpusetup.pieces._cpu_affinity import CPUAffinity as CPUAffinity
    from dask_gpusetup.pieces._cuda_context import CUDAContext as CUDAContext
    from dask_gpusetup.pieces._device_assignment import (
        DeviceAssignment as DeviceAssignment,
    )
    from dask_gpusetup.pieces._piece import Applied as Applied
    from dask_gpusetup.pieces._piece import Piece as Piece
    from dask_gpusetup.pieces._piece import Plan as Plan
    from dask_gpusetup.pieces._pre_import import PreImport as PreImport
    from dask_gpusetup.pieces._resource_tags import ResourceTags as ResourceTags
    from dask_gpusetup.pieces._rmm_pool import RMMPool as RMMPool
    from dask_gpusetup.pieces._slot import Slot as Slot
    from dask_gpusetup.pieces._spill_policy import SpillPolicy as SpillPolicy
    from dask_gpusetup.pieces._ucx_config import UCXConfig as UCXConfig
    from dask_gpusetup.store.registry import (
        register_device_type as register_device_type,
    )

# Every `dask` command imports this package, so each name is loaded on first use.
_MODULES = {
    "Applied": "pieces._piece",
    "CPUAffinity": "pieces._cpu_affinity",
    "CUDAContext": "pieces._cuda_context",
    "ConfigError": "_errors",
    "Device": "hardware.device",
    "DeviceAssignment": "pieces._device_assignment",
    "GPUDashboard": "diagnostics._dashboard",
    "GPUSetup": "_setup",
    "GPUWorkers": "deploy._gpu_workers",
    "Piece": "pieces._piece",
    "Plan": "pieces._piece",
    "PreImport": "pieces._pre_import",
    "RMMPool": "pieces._rmm_pool",
    "ResourceTags": "pieces._resource_tags",
    "SetupError": "_errors",
    "Slot": "pieces._slot",
    "SpillPolicy": "pieces._spill_policy",
    "UCXConfig": "pieces._ucx_config",
    "WorkerGroup": "deploy._groups",
    "current_device": "hardware.inventory",
    "dask_setup": "_preload",
    "list_devices": "hardware.inventory",
    "local_cluster": "deploy._local_cluster",
    "make_worker": "_make_worker",
    "register_device_type": "store.registry",
    "report": "diagnostics._report",
    "reserve_workers": "deploy._groups",
    "restrict": "deploy._groups",
    "visible_devices": "hardware.inventory",
    "worker_groups": "deploy._groups",
}

if not TYPE_CHECKING:
    __all__ = [name for name in _MODULES if name != "dask_setup"]

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
