"""The two ways in which libraries take a cap on their device memory."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import ClassVar

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.allocators.allocator import Allocator, Usage


class Cappable(Allocator, ABC):
    """An adapter that can cap its library, and remembers the caps that it has set.

    To cap, it needs ``totals``: the memory of each of the worker's GPUs, by ordinal.
    """

    title: ClassVar[str]
    #: Whether the library reads its cap only once, as it starts on the GPU.
    reads_cap_once: ClassVar[bool] = False

    def __init__(self, totals: Mapping[int, int] | None = None) -> None:
        self.totals = totals or {}
        #: Our caps in force, by ordinal. A GPU with a cap of the user's has none.
        self.caps: dict[int, int] = {}

    def attach(self, ready: Callable[[], None], undo: ExitStack) -> None:
        """Prepare the library, and call ``ready`` once it can take a cap."""
        ready()

    @abstractmethod
    def has_started(self) -> bool:
        """Whether the library has begun to use the GPU."""

    def held(self, ordinal: int) -> Usage:
        """Return the bytes on a GPU that no other library can have."""
        with driver.current_context(ordinal):
            return self.usage(ordinal) or Usage()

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


class AdjustableCap(Cappable):
    """A caching allocator that takes a new cap for each GPU at any time."""

    @abstractmethod
    def _get(self, ordinal: int) -> int | None:
        """Return the cap in force on the current GPU, or None if there is none."""

    @abstractmethod
    def _set(self, ordinal: int, nbytes: int | None) -> None: ...

    @abstractmethod
    def _has_variable(self) -> bool:
        """Whether the user has set the library's variable, even to no cap."""

    def __init__(self, totals: Mapping[int, int] | None = None) -> None:
        super().__init__(totals)
        self._capped_by_user: set[int] = set()

    def has_user_cap(self, ordinal: int) -> bool:
        with driver.current_context(ordinal):
            found, ours = self._get(ordinal), self.caps.get(ordinal)
        # PyTorch rounds bytes to a fraction and back.
        is_ours = math.isclose(found or 0, ours or 0, abs_tol=2)
        if not is_ours or (ours is None and self._has_variable()):
            self._capped_by_user.add(ordinal)
            self.caps.pop(ordinal, None)
        return ordinal in self._capped_by_user

    def cap(self, caps: Mapping[int, int]) -> None:
        for ordinal, nbytes in caps.items():
            if not self.has_user_cap(ordinal) and self.caps.get(ordinal) != nbytes:
                with driver.current_context(ordinal):
                    self._set(ordinal, nbytes)
                self.caps[ordinal] = nbytes

    def uncap(self) -> None:
        for ordinal in list(self.caps):
            if not self.has_user_cap(ordinal):
                with driver.current_context(ordinal):
                    self._set(ordinal, None)
                del self.caps[ordinal]


class StartingCap(Cappable):
    """A library that reads one fraction for all GPUs as it starts on them.

    It then takes all of that at once, on every GPU that it sees, unless told to grow.
    """

    reads_cap_once = True
    #: The largest fraction to give.
    _most = 1.0
    #: The fraction that we have set.
    _ours: float | None = None
    #: While this is true, `held` counts what it is about to take.
    _is_starting = False
    #: Empties the caches and recomputes every library's cap. `MemoryShare` provides it.
    settle: Callable[[], None] = staticmethod(lambda: None)

    def _before_start(self) -> None:
        """Size this library's cap from what is left, then lower the others' by it."""
        self.settle()
        self._is_starting = True
        try:
            self.settle()
        finally:
            self._is_starting = False

    def _set(self, fraction: float | None) -> None:
        """Put the fraction where the library reads it. None takes ours away."""

    def cap(self, caps: Mapping[int, int]) -> None:
        if all(map(self.has_user_cap, caps)):
            self.uncap()
        elif not self.has_started():
            fractions = (nbytes / self.totals[gpu] for gpu, nbytes in caps.items())
            fraction = min(self._most, *fractions)
            self._set(fraction)
            self._ours = fraction
            self.caps = {gpu: round(fraction * self.totals[gpu]) for gpu in caps}

    def uncap(self) -> None:
        self._set(None)
        self._ours, self.caps = None, {}
