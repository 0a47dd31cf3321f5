"""What a send waits for before it copies a value's device memory.

A send waits for all the GPU work that was queued when the value was made. Later tasks
may have changed the value in place. But they may also have queued a collective that
cannot end until this send has. So for their work it waits only as stock Dask would: for
the default stream, and the streams that block it.
"""

from __future__ import annotations

from collections.abc import Mapping

from dask.typing import Key

from dask_gpusetup.spill import fences
from dask_gpusetup.spill.array_interface import Span, has_address
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.references import memory_is_shared
from dask_gpusetup.spill.survey import Survey

#: How long a send to a client also waits for the other streams, in seconds. A client is
#: seldom a rank of a collective.
_CLIENTS_PATIENCE = 10.0


def wait_until_ready(
    ready: Fence, written: Mapping[Span, Fence], who: str | None, is_shared: bool
) -> dict[Span, Fence]:
    """Wait until a value can be sent; return ``written`` with its fences all passed.

    ``ready`` is the fence of the task that made it, and ``written`` has the later ones.
    ``who`` is None for a client. ``is_shared`` says that unknown code may write to it.
    """
    later = set(written.values())
    if is_shared and any(map(has_address, written)):
        later.add(fences.upcoming())
    if written:
        ready.wait()
    for fence in later:
        fence.wait_for_default_stream(0 if who else _CLIENTS_PATIENCE)
    return dict.fromkeys(written, fences.NEEDLESS)


def may_be_written_elsewhere(tier: DeviceTier, key: Key) -> bool:
    """Whether something outside the store, such as a global, holds the value.

    The caller must not hold the value itself.
    """
    with tier.lock:
        entry = tier.entries.get(key)
        if not (entry and entry.is_whole) or tier.immutable:
            return False
        if tier.schedule.in_use(key):  # a send need not wait for a running task
            return False
        entry.reads += 1
        shared = {a.span for a in entry.held if a.frames or len(a.keys) > 1}
        values = [entry.value]
    try:
        survey = Survey(values, shared)
        arrays = [item for kind, item in survey.leaves() if kind.is_array]
        is_viewed = not shared and memory_is_shared(arrays, or_arrays=False)
        return bool(survey.held) or is_viewed
    except Exception:  # a serializer failed, which the send will report
        return True
    finally:
        if tier.entries.get(key) is not entry:  # so this may be its last reference
            tier.background.discard(values)
