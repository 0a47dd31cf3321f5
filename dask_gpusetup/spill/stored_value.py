"""What the device tier knows of one value."""

from __future__ import annotations

from typing import Any, NamedTuple

from dask.typing import Key

from dask_gpusetup.spill.array_interface import Span, has_address
from dask_gpusetup.spill.captures import Graph
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.ledger import Account, Allocation
from dask_gpusetup.spill.spilled_value import SpilledValue


class StoredValue:
    """One key's value: *whole* (the object that a task gets), spilled, or both.

    An unspilled value keeps its spilled form until a task may have changed it.
    """

    __slots__ = (
        "held",
        "is_unfenced",
        "is_whole",
        "key",
        "reads",
        "ready",
        "spilled",
        "value",
    )

    def __init__(self, key: Key, ready: Fence) -> None:
        self.key = key
        #: The fence after the kernels of the task that made the value.
        self.ready = ready
        self.value: Any = None
        self.is_whole = False
        #: Its allocations. A value that is not whole has some if it is prefetched.
        self.held: list[Allocation] = []
        self.spilled: SpilledValue | None = None
        #: Counts reads, so that a thread that is taking it apart can notice one.
        self.reads = 0
        #: Whether code may have queued kernels on it that no fence covers yet.
        self.is_unfenced = False


class Link:
    """The key of an object that spilled values share. No task can have such a key."""

    def __init__(self) -> None:
        self.users = 0


class Contents(NamedTuple):
    """The result of searching a value for device data."""

    #: Its allocations, with the GPU of each; None if it has no device data.
    spans: dict[Span, Account] | None
    #: Whether only a sample of it was looked at, which showed no device data.
    is_sampled: bool = False
    #: The CUDA graphs that its task captured.
    graphs: tuple[Graph, ...] = ()

    def needs_fence(self) -> bool:
        return any(map(has_address, self.spans or ()))
