"""What a send waits for before it copies a value's device memory.

It waits for all the work that was queued when the value was made. Later users of the
value may have changed it in place, or may only have read it and queued a collective
that cannot end until this send has. So of their work it waits for what stock Dask
would: the default stream, and the streams that block it.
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

#: A client is seldom a rank of a collective, so for it the other streams get this many
#: seconds as well.
_CLIENTS_PATIENCE = 10.0


def wait_until_ready(
    ready: Fence, written: Mapping[Span, Fence], who: str | None, is_shared: bool
) -> dict[Span, Fence]:
    """Wait as above, and return ``written`` with nothing left to wait for.

    ``who`` is None for a client. A value that ``is_shared`` may have had any user.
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
    """Whether code that the store does not fence holds a value, as a global does.

    The caller must not hold the value itself.
    """
    with tier.lock:
        entry = tier.entries.get(key)
        if not (entry and entry.is_whole) or tier.immutable:
            return False
        if tier.schedule.in_use(key):  # its task holds it, and is not ordered with this
            return False
        entry.reads += 1
        shared = {a.span for a in entry.held if a.frames or len(a.keys) > 1}
        values = [entry.value]
    try:
        survey = Survey(values, shared)
        arrays = [item for kind, item in survey.leaves() if kind.is_array]
        is_viewed = not shared and memory_is_shared(arrays, or_arrays=False)
        return bool(survey.held) or is_viewed
    except Exception:  # of a serializer's, which the send itself will report
        return True
    finally:
        if tier.entries.get(key) is not entry:  # so this may be its last reference
            tier.background.discard(values)
