"""How many threads PyTorch, OpenMP and MKL get in a worker."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
import psutil
from dask.system import cpu_count
from distributed import Worker

from dask_gpusetup.hardware.inventory import inherited, read_host
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.environment import temporary_environment
from dask_gpusetup.runtime.gate import Gate, TaskHooks, Ticket

#: A nanny sets both to 1. In PyTorch the first wins.
VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")
#: What this config sets counts as set by the user.
NANNY_ENVIRON = "distributed.nanny.environ"
# Slurm, Grid Engine, LSF and PBS, which need not confine a job to its cores.
_GRANTED_CORES = ("SLURM_CPUS_ON_NODE", "NSLOTS", "LSB_DJOB_NUMPROC", "NCPUS")


def thread_variables(worker: Worker, slot: Slot) -> dict[str, str]:
    """The values that `VARIABLES` should have. Call it before the worker is pinned.

    It asks NVML.
    """
    job = _environment_of_job(worker)
    own = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    if worker.nanny:
        named = {*job, *dask.config.get(NANNY_ENVIRON)}
        own = {k: v for k, v in own.items() if v != "1" or k in named}
    if own:
        # OpenMP takes a list, with a number for each level of nesting.
        count = next(iter(own.values())).partition(",")[0]
    else:
        at_once = min(worker.state.nthreads, len(slot.devices))
        count = str(max(int(_cores_of(slot, job) / at_once), 1))
    return dict.fromkeys(VARIABLES, count) | own


def _environment_of_job(worker: Worker) -> Mapping[str, str]:
    """The variables that the command began with, before a nanny or a slot set any."""
    nanny = multiprocessing.parent_process() if worker.nanny else None
    try:
        return psutil.Process(nanny.pid if nanny else None).environ()
    except psutil.Error:
        return {}


def _cores_of(slot: Slot, job: Mapping[str, str]) -> float:
    """The slot's cores: the job's, in proportion to its share of the job's GPUs."""
    granted = [os.environ.get(name, "") for name in _GRANTED_CORES]
    cores = min([cpu_count(), *map(int, filter(str.isdecimal, granted))])
    gpus = {d.uuid: d for d in (*inherited(read_host(), job).devices, *slot.visible)}
    per_gpu = cores / len(gpus)
    # Workers that are pinned to the same CPUs have only those between them.
    if near := set(slot.cpus):
        neighbours = sum(not near.isdisjoint(gpu.cpus) for gpu in gpus.values())
        per_gpu = min(per_gpu, len(near) / neighbours)
    return per_gpu * len(slot.devices) / slot.workers_per_gpu


@contextmanager
def using_threads(variables: Mapping[str, str], gate: Gate) -> Iterator[None]:
    """Set the variables for a block, and tell a PyTorch that has read them already."""
    torch: Any = sys.modules.get("torch")
    text = variables[VARIABLES[0]]
    count = int(text) if text.isdecimal() else 1
    # Any other number than a nanny's 1 may be from the user's own call.
    has_one = hasattr(torch, "get_num_threads") and torch.get_num_threads() == 1
    with ExitStack() as undo:
        undo.enter_context(temporary_environment(variables))
        if has_one and count > 1:
            torch.set_num_threads(count)
            undo.callback(torch.set_num_threads, 1)
            # A thread that has used PyTorch keeps its number until it sets another.
            untold = set(threading.enumerate())

            def on_thread(call: Callable[[], Any], ticket: Ticket | None) -> Any:
                if (thread := threading.current_thread()) in untold:
                    untold.remove(thread)
                    torch.set_num_threads(count)
                return call()

            hooks = TaskHooks(on_thread=on_thread)
            undo.enter_context(gate.hooked(Stage.AFFINITY, hooks))
        yield
