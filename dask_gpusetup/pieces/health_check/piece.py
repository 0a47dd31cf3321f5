"""Replace a worker that can no longer use its GPU."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from distributed import Worker

from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.model.plan import Applied
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.values import boolean, whole_number


@dataclass(frozen=True, repr=False)
class HealthCheck(Piece):
    """Replace a worker whose CUDA context has died, and leave a faulty GPU alone.

    Parameters
    ----------
    max_restarts
        How often in an hour a nanny replaces a worker whose context has died.
    leak_threshold
        Flag a worker whose memory keeps growing, once that has taken this fraction of
        the room that its models leave. ``None`` flags none.
    replace_leaking
        Replace a flagged worker between two tasks, and keep its results.
    max_tasks
        Replace any worker in that way after this many tasks.

    Raises
    ------
    ConfigError
        For `replace_leaking` without a `leak_threshold`.
    SetupError
        For `replace_leaking` or `max_tasks` on a worker without a nanny.

    Notes
    -----
    **A dead context** follows an illegal address, a device-side assert or
    ``numba.cuda.close()``. Only the task that caused it fails. To find that one, tasks
    may run again alone, which costs a second restart. ``allowed-failures`` is not used
    up. Host and spilled results are kept. Those on the GPU are computed again, or lost
    if scattered.

    - A worker with actors takes no tasks until they are released.
    - Without a nanny, or after `max_restarts`, the worker exits non-zero. If no other
      has its resources, it stays, and GPU tasks fail.
    - A host result that was returned before its kernel failed stands.
    - A faulty kernel from ``client.run`` or another thread can be blamed on a task.

    **A faulty card**'s workers hand on their host results and exit. Later workers avoid
    it, unless ``gpusetup.ignore-faults`` lists the fault:

    - ``ecc`` (uncorrectable) and ``reset`` (the driver asks for one) last until a
      reset, and ``row-remap`` (failed) until the card is replaced.
    - An Xid that needs a reset, such as ``74``, lasts until a reboot, or until you
      delete the file that the message names. Containers see that file only if they
      share ``gpusetup.claims-directory``.

    What NVML does not answer, as on WSL2, counts as healthy.

    **A leak** is growth that stored results and allocators' caches do not explain. The
    six largest rises are taken for models. A cache of yours that grows evenly looks
    like a leak: raise the threshold. Workers with actors are never flagged. Without
    `SpillPolicy`, host results can hide a leak. With TensorFlow, or where NVML cannot
    identify the process, only RMM, CuPy, PyTorch, Numba and JAX are counted.

    `replace_leaking` measures after every task, which slows tiny ones. Actors, seceded
    tasks, P2P shuffles and unpicklable results postpone a healthy worker's replacement.
    ``client.get_events("gpusetup-health")`` says why workers left.

    Examples
    --------
    >>> from dask_gpusetup import GPUSetup, HealthCheck
    >>> setup = GPUSetup.from_profile() | HealthCheck(max_tasks=10_000)
    >>> setup.get(HealthCheck)
    HealthCheck(max_tasks=10000)
    """

    max_restarts: int = 20
    leak_threshold: float | None = 0.5
    replace_leaking: bool = False
    max_tasks: int | None = None

    def __post_init__(self) -> None:
        self.normalise(
            max_restarts=whole_number(0, 1000),
            leak_threshold=_fraction,
            replace_leaking=boolean,
            max_tasks=lambda n: None if n is None else whole_number(1, 2**50)(n),
        )
        if self.replace_leaking and self.leak_threshold is None:
            raise ConfigError(
                "HealthCheck: replace_leaking=True has no effect with "
                "leak_threshold=None. Give a threshold, such as 0.5."
            )

    def apply(self, worker: Worker, slot: Slot) -> Applied:
        # Imported late, since only a GPU worker needs them.
        from dask_gpusetup.pieces.health_check.replacement import Limits
        from dask_gpusetup.pieces.health_check.supervisor import Supervisor

        if (self.replace_leaking or self.max_tasks) and not worker.nanny:
            raise SetupError(
                "this worker has no nanny that could replace it",
                "Start it with a nanny, or leave out replace_leaking and max_tasks",
            )
        limits = Limits(
            self.max_restarts, self.leak_threshold, self.replace_leaking, self.max_tasks
        )
        runtime = WorkerRuntime.of(worker)
        supervisor = Supervisor(runtime, slot.devices, limits)
        undo = ExitStack()
        undo.enter_context(supervisor.running())
        return Applied(undo=undo.close, status=supervisor.status)


def _fraction(value: Any) -> float | None:
    if value is None or value is False:
        return None
    with suppress(TypeError, ValueError):
        if 0 < float(value) < 1:
            return float(value)
    raise ValueError("is not a fraction. Give a number between 0 and 1.")
