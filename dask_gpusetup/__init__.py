"""Turn any stock Dask worker into a well-set-up GPU worker.

Importing this package changes nothing and touches no GPU library.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dask_gpusetup.diagnostics.dashboard import GPUDashboard as GPUDashboard
    from dask_gpusetup.diagnostics.report import report as report
    from dask_gpusetup.errors import ConfigError as ConfigError
    from dask_gpusetup.errors import SetupError as SetupError
    from dask_gpusetup.hardware.device import Device as Device
    from dask_gpusetup.hardware.inventory import current_device as current_device
    from dask_gpusetup.hardware.inventory import list_devices as list_devices
    from dask_gpusetup.hardware.inventory import visible_devices as visible_devices
    from dask_gpusetup.launch.gpu_workers import GPUWorkers as GPUWorkers
    from dask_gpusetup.launch.local_cluster import local_cluster as local_cluster
    from dask_gpusetup.model.plan import Applied as Applied
    from dask_gpusetup.model.plan import Plan as Plan
    from dask_gpusetup.model.sizes import parse_size as parse_size
    from dask_gpusetup.model.sizes import to_bytes as to_bytes
    from dask_gpusetup.model.slot import Slot as Slot
    from dask_gpusetup.model.stage import Stage as Stage
    from dask_gpusetup.pieces.cpu_affinity import CPUAffinity as CPUAffinity
    from dask_gpusetup.pieces.cuda_context.piece import CUDAContext as CUDAContext
    from dask_gpusetup.pieces.device_assignment import (
        DeviceAssignment as DeviceAssignment,
    )
    from dask_gpusetup.pieces.pre_import import PreImport as PreImport
    from dask_gpusetup.pieces.resource_tags import ResourceTags as ResourceTags
    from dask_gpusetup.pieces.rmm_pool.piece import RMMPool as RMMPool
    from dask_gpusetup.pieces.spill_policy.piece import SpillPolicy as SpillPolicy
    from dask_gpusetup.pieces.ucx_config.piece import UCXConfig as UCXConfig
    from dask_gpusetup.routes.make_worker import make_worker as make_worker
    from dask_gpusetup.runtime.import_hook import on_import as on_import
    from dask_gpusetup.runtime.plugin import Piece as Piece
    from dask_gpusetup.scheduling.groups import WorkerGroup as WorkerGroup
    from dask_gpusetup.scheduling.groups import reserve_workers as reserve_workers
    from dask_gpusetup.scheduling.groups import restrict as restrict
    from dask_gpusetup.scheduling.groups import worker_groups as worker_groups
    from dask_gpusetup.settings.setup import GPUSetup as GPUSetup
    from dask_gpusetup.spill.registry import (
        register_device_type as register_device_type,
    )

# Every `dask` command imports this package, so each name is loaded on first use.
_MODULES = {
    "Applied": "model.plan",
    "CPUAffinity": "pieces.cpu_affinity",
    "CUDAContext": "pieces.cuda_context.piece",
    "ConfigError": "errors",
    "Device": "hardware.device",
    "DeviceAssignment": "pieces.device_assignment",
    "GPUDashboard": "diagnostics.dashboard",
    "GPUSetup": "settings.setup",
    "GPUWorkers": "launch.gpu_workers",
    "Piece": "runtime.plugin",
    "Plan": "model.plan",
    "PreImport": "pieces.pre_import",
    "RMMPool": "pieces.rmm_pool.piece",
    "ResourceTags": "pieces.resource_tags",
    "SetupError": "errors",
    "Slot": "model.slot",
    "SpillPolicy": "pieces.spill_policy.piece",
    "Stage": "model.stage",
    "UCXConfig": "pieces.ucx_config.piece",
    "WorkerGroup": "scheduling.groups",
    "current_device": "hardware.inventory",
    "dask_setup": "routes.preload",
    "list_devices": "hardware.inventory",
    "local_cluster": "launch.local_cluster",
    "make_worker": "routes.make_worker",
    "on_import": "runtime.import_hook",
    "parse_size": "model.sizes",
    "register_device_type": "spill.registry",
    "report": "diagnostics.report",
    "reserve_workers": "scheduling.groups",
    "restrict": "scheduling.groups",
    "to_bytes": "model.sizes",
    "visible_devices": "hardware.inventory",
    "worker_groups": "scheduling.groups",
}

if not TYPE_CHECKING:
    __all__ = [name for name in _MODULES if name != "dask_setup"]

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        except Exception as error:
            if name != "dask_setup":
                raise
            # Dask would log the error or swallow it, and run the worker with no set-up.
            from dask_gpusetup.routes.fail_closed import broken_preload

            return broken_preload(error)
        return getattr(module, name)

    def __dir__() -> list[str]:
        return __all__
