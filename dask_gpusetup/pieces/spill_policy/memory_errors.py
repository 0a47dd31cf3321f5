"""What a user is told when a task or its inputs do not fit on the GPU."""

from __future__ import annotations

from dask.typing import Key
from dask.utils import format_bytes, key_split

from dask_gpusetup.runtime.gate import Ticket
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.faults import is_out_of_memory
from dask_gpusetup.spill.ledger import Sizes

_RAN_OUT = "ran out of GPU memory."
_FEWER_INPUTS = "Use smaller chunks, or give the task fewer of them (split_every)."


def is_own(error: BaseException, ticket: Ticket) -> bool:
    """Whether a task ran out of GPU memory, and does not pass on another's error."""
    if any(_RAN_OUT in str(note) for note in getattr(error, "__notes__", ())):
        return False
    return is_out_of_memory(error, or_host=bool(ticket.refused_bytes))


def note(store: DeviceStore, ticket: Ticket, idle: int, gets_room: bool) -> str:
    """Return the note for the error of a task that ran out of GPU memory.

    ``idle`` bytes of stored values could have been spilled for it. ``gets_room`` says
    that later tasks of its name will have the GPU to themselves.
    """
    said = [f"Task {ticket.key!r} {_RAN_OUT}"]
    if ticket.refused_bytes:
        size = format_bytes(ticket.refused_bytes)
        said.append(f"It asked for {size}, for which spilling could not make room.")
    elif idle:
        said.append(
            f"Other results held {format_bytes(idle)}, and its allocator has no way to "
            "ask for that room."
        )
    said += _staying(store)
    if gets_room:
        said.append(
            f"Later tasks named {key_split(ticket.key)!r} get this worker's GPU to "
            "themselves, so submit it again, or set retries=1."
        )
    if idle:
        said.append(
            "To prevent it, lower SpillPolicy's device_limit (--device-memory-limit), "
            "or route PyTorch to an RMMPool, with libraries=['torch']."
        )
    elif gets_room:
        said.append("To prevent it, use fewer threads (--nthreads) or smaller chunks.")
    else:
        said.append("Use smaller chunks, or a GPU with more memory.")
    return " ".join(said)


def exceeds_gpu(runtime: WorkerRuntime, nbytes: int) -> bool:
    devices = runtime.slot.devices if runtime.slot else ()
    return bool(devices) and nbytes > max(device.total_memory for device in devices)


def can_never_fit(runtime: WorkerRuntime, key: Key, sizes: Sizes) -> MemoryError | None:
    """Return the error for inputs of these ``sizes``, if no wait could help."""
    devices = runtime.slot.devices if runtime.slot else ()
    total = sum(device.total_memory for device in devices)
    if not devices or sum(sizes.values()) <= total:
        return None
    return MemoryError(
        f"{_inputs(key, sizes)}, and the worker has {format_bytes(total)}. "
        + _FEWER_INPUTS
    )


def do_not_fit(
    store: DeviceStore, key: Key, sizes: Sizes, cause: Exception
) -> MemoryError:
    said = [
        f"{_inputs(key, sizes)}, which cannot be had with all other results spilled "
        f"({type(cause).__name__}: {cause})."
    ]
    return MemoryError(" ".join([*said, *_staying(store), _FEWER_INPUTS]))


def _inputs(key: Key, sizes: Sizes) -> str:
    total = format_bytes(sum(sizes.values()))
    return f"The inputs of task {key!r} need {total} of GPU memory"


def _staying(store: DeviceStore) -> list[str]:
    return [f"{each.describe()}." for each in store.staying()[:2]]
