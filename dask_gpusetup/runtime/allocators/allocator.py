"""What an adapter tells of its library's allocator, and can do to it."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple


class Usage(NamedTuple):
    """One allocator's bytes on one of the worker's GPUs."""

    #: Handed out and not yet returned; None if the allocator does not say.
    used: int | None = 0
    #: Taken from the driver, in use or not.
    reserved: int = 0
    #: The most that it will take; None for no limit, or none that is known.
    maximum: int | None = None
    #: A cache can be made to give idle bytes back. A pool keeps them.
    is_cache: bool = False
    #: The bytes and the number of a cache's idle gaps between live arrays. It is None
    #: where they do not matter, because a failed allocation spills and is tried again.
    gaps: tuple[int, int] | None = None
    #: The library's `Allocator.module`.
    module: str = ""

    @property
    def idle(self) -> int:
        return max(0, self.reserved - (self.used or 0))

    def reusable(self, size: int) -> int:
        """Return the idle bytes that can serve values of ``size`` bytes.

        Gaps count only if their mean size suggests that such values left them.
        """
        nbytes, count = self.gaps or (0, 0)
        fit = size * count <= nbytes <= (size + size // 16 + 512) * count
        return self.idle if fit else self.idle - nbytes


class Allocator:
    """One library's adapter. Except for `route`, it needs the library imported."""

    #: The module whose import means that the library may allocate.
    module: ClassVar[str]

    @property
    def api(self) -> Any:
        return sys.modules[self.module]

    def usage(self, ordinal: int) -> Usage | None:
        """Return its figures on GPU ``ordinal``, which is current; None if unused."""
        return None

    def release(self) -> None:
        """Give the idle bytes of its cache on the current GPU back to the driver."""

    def route(self, undo: ExitStack) -> None:
        """Import the library, and have it allocate from RMM's current resource."""
        raise NotImplementedError
