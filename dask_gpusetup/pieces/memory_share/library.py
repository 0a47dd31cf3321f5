"""What `MemoryShare` needs to know of a library that allocates device memory."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple


class Held(NamedTuple):
    """A library's bytes on one GPU."""

    used: int = 0
    #: Taken from the driver, in use or not.
    reserved: int = 0


class Library(ABC):
    """One library's cap. Its methods are called only once the library is imported.

    ``totals`` has the memory of each of the worker's own GPUs, by ordinal.
    """

    module: ClassVar[str]
    title: ClassVar[str]
    #: Whether the library reads its cap only once, as it starts on the GPU.
    reads_cap_once: ClassVar[bool] = False

    def __init__(self, totals: Mapping[int, int]) -> None:
        self.totals = totals
        #: Our caps in force, by ordinal. A GPU with a cap of the user's has none.
        self.caps: dict[int, int] = {}

    @property
    def api(self) -> Any:
        return sys.modules[self.module]

    def attach(self, ready: Callable[[], None], undo: ExitStack) -> None:
        """Prepare the library, and call ``ready`` once it can take a cap."""
        ready()

    @abstractmethod
    def has_started(self) -> bool:
        """Whether the library has begun to use the GPU."""

    @abstractmethod
    def held(self, ordinal: int) -> Held: ...

    @abstractmethod
    def has_user_cap(self, ordinal: int) -> bool:
        """Whether the user has set a cap of their own."""

    def uses_other_allocator(self) -> bool:
        """Whether it allocates through RMM or the like, where a cap does nothing."""
        return False

    @abstractmethod
    def cap(self, caps: Mapping[int, int]) -> None:
        """Set these caps, by ordinal, except where the user has their own."""

    @abstractmethod
    def uncap(self) -> None:
        """Take away the caps that are still ours."""
