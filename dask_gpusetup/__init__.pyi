# The public names. Type checkers read this file, and so does __init__.py.
from dask_gpusetup.diagnostics.dashboard import GPUDashboard as GPUDashboard
from dask_gpusetup.diagnostics.report import report as report
from dask_gpusetup.errors import ConfigError as ConfigError
from dask_gpusetup.errors import SetupError as SetupError
from dask_gpusetup.hardware.device import Device as Device
from dask_gpusetup.hardware.inventory import current_device as current_device
from dask_gpusetup.hardware.inventory import list_devices as list_devices
from dask_gpusetup.hardware.inventory import visible_devices as visible_devices
from dask_gpusetup.launch.gpu_workers import GPUWorkers as GPUWorkers
from dask_gpusetup.launch.local_cluster import LocalGPUCluster as LocalGPUCluster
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
from dask_gpusetup.pieces.health_check.piece import HealthCheck as HealthCheck
from dask_gpusetup.pieces.memory_share.piece import MemoryShare as MemoryShare
from dask_gpusetup.pieces.pre_import import PreImport as PreImport
from dask_gpusetup.pieces.resource_tags import ResourceTags as ResourceTags
from dask_gpusetup.pieces.rmm_pool.piece import RMMPool as RMMPool
from dask_gpusetup.pieces.spill_policy.piece import SpillPolicy as SpillPolicy
from dask_gpusetup.pieces.ucx_config.piece import UCXConfig as UCXConfig
from dask_gpusetup.routes.make_worker import make_worker as make_worker
from dask_gpusetup.routes.setup import GPUSetup as GPUSetup
from dask_gpusetup.runtime.current_slot import current_slot as current_slot
from dask_gpusetup.runtime.import_hook import on_import as on_import
from dask_gpusetup.runtime.plugin import Piece as Piece
from dask_gpusetup.scheduling.groups.cluster_groups import (
    worker_groups as worker_groups,
)
from dask_gpusetup.scheduling.groups.group import WorkerGroup as WorkerGroup
from dask_gpusetup.scheduling.restrictions import reserve_workers as reserve_workers
from dask_gpusetup.scheduling.restrictions import restrict as restrict
from dask_gpusetup.spill.registry import (
    register_device_type as register_device_type,
)

__version__: str
