"""The attributes that programs written for ``LocalCUDACluster`` read from it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dask_gpusetup.errors import SetupError
from dask_gpusetup.launch.host_options import HostOptions
from dask_gpusetup.pieces.pre_import import PreImport
from dask_gpusetup.pieces.rmm_pool.piece import RMMPool
from dask_gpusetup.pieces.spill_policy.piece import SpillPolicy


class ClusterAttributes:
    """dask-cuda's attributes, for reading only: setting one changes no worker.

    Each holds the keyword as it was given, or else the set-up's value.
    """

    #: The GPUs that workers may take, as they are named: by index, or else by UUID.
    cuda_visible_devices: list[int | str]
    #: In bytes, for each worker.
    memory_limit: int | None
    #: In bytes, for the first slot. None if nothing is spilled above a limit.
    device_memory_limit: int | None
    host: str | None
    processes: bool
    enable_cudf_spill: bool
    cudf_spill_stats: int
    pre_import: Any
    rmm_pool_size: Any
    rmm_maximum_pool_size: Any
    rmm_managed_memory: bool
    rmm_async: bool
    rmm_release_threshold: Any
    rmm_allocator_external_lib_list: list[str] | None
    rmm_log_directory: Any
    rmm_track_allocations: bool

    def _set_attributes(self, host: HostOptions, given: Mapping[str, Any]) -> None:
        setup, first = host.setup, host.slots[0]
        self.cuda_visible_devices = [
            device.uuid if first.by_uuid else device.index
            for device in host.picker.devices()
        ]
        self.memory_limit = host.options["memory_limit"]
        self.processes = True

        spill = setup.get(SpillPolicy) or SpillPolicy(None)
        self.device_memory_limit = None
        with suppress(SetupError):  # A worker on that slot will raise it.
            self.device_memory_limit = spill.plan(first).figures.get("device-limit")

        pool, imports = setup.get(RMMPool) or RMMPool(), setup.get(PreImport)
        libraries = None if pool.libraries == "auto" else list(pool.libraries)
        self.rmm_allocator_external_lib_list = libraries
        from_setup = {
            "enable_cudf_spill": spill.cudf,
            "cudf_spill_stats": spill.cudf_statistics,
            "pre_import": imports and list(imports.modules),
            "rmm_pool_size": pool.size,
            "rmm_maximum_pool_size": pool.maximum,
            "rmm_managed_memory": pool.managed,
            "rmm_async": pool.kind == "async",
            "rmm_release_threshold": pool.release_threshold,
            "rmm_log_directory": pool.log_directory,
            "rmm_track_allocations": pool.track_allocations,
        }
        for name, value in from_setup.items():
            setattr(self, name, value if given.get(name) is None else given[name])
