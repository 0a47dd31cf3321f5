"""What every worker imports. The fork server imports this, so that they share it.

Nothing here may touch the GPU driver. The fork server ignores an ``ImportError``, so a
test imports this module, and checks that a worker needs no other of this package.
"""

# ruff: noqa: F401
import sys

import cuda.bindings.driver
import dask.multiprocessing

import dask_gpusetup.hardware.claims
import dask_gpusetup.launch.nanny
import dask_gpusetup.pieces.health_check.supervisor
import dask_gpusetup.pieces.spill_policy.install
import dask_gpusetup.routes.preload
import dask_gpusetup.runtime.children
from dask_gpusetup.hooks import load_hook

if "rmm" in sys.modules:  # Dask imports it wherever it is installed.
    import dask_gpusetup.runtime.rmm_high_water

load_hook("worker_set_up")
load_hook("imported_by_gpu_workers")
load_hook("scheduler_plugin_needed")
