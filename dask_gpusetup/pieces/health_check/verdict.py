"""Decide which task has killed a CUDA context. That task is *guilty*, and fails.

A kernel's error surfaces in whichever CUDA call comes next, which may be another
task's. So failing proves no guilt, even on one thread, unless the task ran alone and
all earlier GPU work had ended. Any other task that was running is a *suspect*. It runs
again alone, with a wait for all of the context's work before and after it.

Whether earlier work had ended is unknown before CUDA 12.5, once JAX or TensorFlow is
imported, and amid many tiny tasks. A guilty task then runs twice.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dask.typing import Key
from distributed.core import clean_exception, error_message
from distributed.worker_state_machine import ExecuteFailureEvent

from dask_gpusetup.runtime.hand_over import STIMULUS

#: A task that fails on this many dead contexts is guilty, even if it never ran alone.
_STRIKES = 3


@dataclass(frozen=True)
class Evidence:
    """What is known of a worker's tasks when its context is found dead."""

    #: The tasks that were running, each with the number of times it was a suspect.
    running: Mapping[Key, int]
    #: Those of them that have failed, or have ended on a context that was reset.
    failed: Collection[Key] = ()
    #: If one task ran alone: whether the GPU was idle as it began, if that is known.
    was_idle: bool | None = None
    #: Whether the worker will be replaced now.
    is_replaced: bool = True
    #: Whether another worker has the resources for this one's tasks.
    has_peers: bool = True


def guilty(evidence: Evidence) -> set[Key]:
    """Return the tasks that are to fail. The others that were running are suspects."""
    running, failed = evidence.running, set(evidence.failed)
    if evidence.was_idle:
        # A suspect that ran alone is guilty even if it has swallowed the error.
        return failed or {key for key in running if running[key]}
    # If no worker replaces this one, a second run would never happen, or would cost
    # another worker for good. So blame the tasks that failed.
    is_likely = len(running) == 1 and evidence.was_idle is None
    if not evidence.is_replaced and (is_likely or not evidence.has_peers):
        return failed
    found = {key for key in failed if running[key] + 1 >= _STRIKES}
    # A task that submits a faulty one never fails itself, and would submit it for ever.
    return found or {key for key in running if running[key] >= _STRIKES}


def note(address: str, cause: str, evidence: Evidence) -> str:
    """Return the note for the error of a guilty task."""
    deed, doubt = "This task killed its worker", ""
    if not evidence.was_idle:
        deed = "This task has most likely killed its worker"
        doubt = "It did not have the GPU to itself, so the cause may be another task. "
    fate = "is replaced" if evidence.is_replaced else "leaves as soon as it can"
    return (
        f"{deed} {address}: {cause}. The worker {fate}, and the results that it had on "
        f"the GPU are computed again. {doubt}To find a faulty kernel, run the task "
        "under compute-sanitizer, or with CUDA_LAUNCH_BLOCKING=1."
    )


def failure_with_note(
    key: Key, run_id: int, own: ExecuteFailureEvent | None, cause: str, note: str
) -> ExecuteFailureEvent:
    """Return a task's ``own`` failure with a note, or a new one if it has none."""
    error: BaseException = RuntimeError(cause[0].upper() + cause[1:])
    if own:
        traceback = own.traceback.data if own.traceback else None
        _, raised, trace = clean_exception(own.exception.data, traceback)
        error = (raised or error).with_traceback(trace)
    error.add_note(note)
    message = error_message(error)
    if own:
        message["traceback"] = own.traceback
        message["traceback_text"] = own.traceback_text
    return ExecuteFailureEvent.from_exception(
        message,
        key=key,
        run_id=run_id,
        start=own.start if own else None,
        stop=own.stop if own else None,
        stimulus_id=STIMULUS,
    )
