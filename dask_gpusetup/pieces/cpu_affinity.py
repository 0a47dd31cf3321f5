"""Keep a worker on the CPUs nearest to its GPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from distributed import Worker

from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.thread_count import thread_variables, using_threads
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.values import boolean


@dataclass(frozen=True, repr=False)
class CPUAffinity(Piece):
    """Pin every thread to the GPU's nearest CPUs, within those the process may use.

    A batch job's cpuset is therefore respected. If it has none of those CPUs, or NVML
    does not name them (WSL2), nothing is pinned. A worker with several GPUs gets the
    CPUs near any of them.

    Parameters
    ----------
    set_threads
        Give PyTorch, OpenMP and MKL the worker's part of the job's cores, rather than
        a nanny's one thread. Your own ``OMP_NUM_THREADS`` wins.

    Raises
    ------
    ConfigError
        If `set_threads` is not a yes or a no.

    Notes
    -----
    - `set_threads` sets ``OMP_NUM_THREADS`` and ``MKL_NUM_THREADS``, and tells a
      PyTorch that is already imported. NumPy's OpenBLAS is left as it is.
    - The job's cores are the fewest that its cpuset, its cgroup and its batch system
      allow: 32 cores and 4 GPUs give each worker 8 threads. That assumes one task at a
      time on each GPU, so use one task thread, or ``resources={"GPU": 1}``.
    - Your own value of either variable wins, as does ``torch.set_num_threads``. But a
      1 can look like Dask's own. To keep one thread, leave `set_threads` off.

    Examples
    --------
    >>> from dask_gpusetup import CPUAffinity, GPUSetup
    >>> GPUSetup.from_profile("deep-learning").get(CPUAffinity)
    CPUAffinity(set_threads=True)
    """

    set_threads: bool = False

    # Before the context, so that the driver's host memory is near the GPU too.
    stage = Stage.AFFINITY

    def __post_init__(self) -> None:
        self.normalise(set_threads=boolean)

    def plan(self, slot: Slot) -> Plan:
        return Plan(figures={"cpus": list(slot.cpus)})

    def apply(self, worker: Worker, slot: Slot) -> Applied | None:
        rest = self._begin_apply(worker, slot)
        return rest() if rest else _apply(worker, slot, {})

    def _begin_apply(self, worker: Worker, slot: Slot) -> Callable[[], Applied] | None:
        if not self.set_threads:
            return None
        variables = thread_variables(worker, slot)
        return lambda: _apply(worker, slot, variables)


def _apply(worker: Worker, slot: Slot, variables: dict[str, str]) -> Applied:
    def status() -> dict[str, object]:
        pinned = {"cpus": sorted(os.sched_getaffinity(0))} if slot.cpus else {}
        return {**pinned, **variables}

    with ExitStack() as undo:
        if variables:
            undo.enter_context(using_threads(variables, WorkerRuntime.of(worker).gate))
        if slot.cpus:
            before = os.sched_getaffinity(0)
            _pin_all_threads(slot.cpus)
            undo.callback(_pin_all_threads, before)
        return Applied(undo.pop_all().close, status=status)


def _pin_all_threads(cpus: Iterable[int]) -> None:
    # Affinity is per thread, and one not yet pinned may start another meanwhile.
    pinned: set[str] = set()
    while threads := set(os.listdir("/proc/self/task")) - pinned:
        for thread in threads:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)
        pinned |= threads
