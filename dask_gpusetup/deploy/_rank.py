"""Workers that are ranks of a parallel job, each built in its rank's own process."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from distributed import Nanny, Worker
from distributed.utils import import_term

from dask_gpusetup.compat.monitor import guard_gpu_monitor
from dask_gpusetup.deploy import _protocols
from dask_gpusetup.deploy._job_shape import (
    checked_setup,
    gpu_worker_sizes,
    requiring_gpu,
)
from dask_gpusetup.hardware.grants import find_grant
from dask_gpusetup.hardware.inventory import VISIBLE
from dask_gpusetup.routes.make_worker import make_worker
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import travel

# How many ranks share this node, from Open MPI, MPICH and Slurm.
_LOCAL_SIZE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_TASKS_PER_NODE")
# Slurm sets these only on a node where the job has asked for GPUs.
_GRANTED = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
# In a job of PBS, LSF, HTCondor or Flux, CUDA_VISIBLE_DEVICES lists the job's GPUs.
_IN_JOB = ("PBS_JOBID", "LSB_JOBID", "_CONDOR_JOB_AD", "FLUX_JOB_ID")
# What they write there for a job without GPUs. HTCondor writes 10000.
_NO_GPUS = ("", "-1", "NoDevFiles", "10000")


def options(setup: GPUSetup, own: Mapping[str, Any]) -> dict[str, Any]:
    """``own``, with the ``worker_class`` and ``worker_options`` that runners take."""
    if _was_granted_gpus():  # `guard_gpu_monitor` may empty CUDA_VISIBLE_DEVICES.
        setup = requiring_gpu(setup)
    worker_options = {
        **(own.get("worker_options") or {}),
        "gpusetup_settings": travel.encode(checked_setup(setup)),
    }
    _protocols.check_options(setup, own)
    if own.get("worker_class") != f"{__name__}.worker":
        worker_options["gpusetup_class"] = own.get("worker_class")
    guard_gpu_monitor()  # Every rank calls this before it builds a scheduler or nanny.
    return {
        **own,
        "worker_class": f"{__name__}.worker",
        "worker_options": worker_options,
    }


def worker(
    *args: Any, gpusetup_settings: str, gpusetup_class: str | None, **options: Any
) -> Worker | Nanny:
    """Build a rank's worker. Users' stored options name this function by its path."""
    # Set the variable only here, so that the client's rank does not get it.
    os.environ[travel.SETTINGS_VARIABLE] = gpusetup_settings
    setup = GPUSetup.from_config()
    if _was_granted_gpus():
        setup = requiring_gpu(setup)
        os.environ[travel.SETTINGS_VARIABLE] = travel.encode(setup)
    slots = setup.slots()
    if slots[0].device:
        if options.get("memory_limit") == "auto":  # dask-mpi passes its default.
            del options["memory_limit"]
        options = gpu_worker_sizes(max(len(slots), _ranks_on_this_node())) | options
    worker_class = import_term(gpusetup_class) if gpusetup_class else Worker
    if isinstance(worker_class, type) and issubclass(worker_class, Nanny):
        guard_gpu_monitor()
        return worker_class(*args, **setup.worker_options(**options))
    return make_worker(*args, worker_class=worker_class, **options)


def _was_granted_gpus() -> bool:
    env, grant = os.environ, find_grant(os.environ)
    if any(map(env.get, _GRANTED)) or (grant and grant.entries):
        return True
    return any(map(env.get, _IN_JOB)) and env.get(VISIBLE, "").strip() not in _NO_GPUS


def _ranks_on_this_node() -> int:
    given = next(filter(None, map(os.environ.get, _LOCAL_SIZE)), "")
    # Slurm lists all nodes, like "4(x2),3". Take the most, so that memory suffices.
    return max(map(int, re.findall(r"(?:^|,)(\d+)", given)), default=1)
