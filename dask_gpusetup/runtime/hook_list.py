"""Several pieces' hooks into one method of Dask's, which is patched only once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class HookList(Generic[T]):
    """Hooks, sorted by the stage of their piece and not by when they were added.

    ``patch`` is entered as the first hook comes, and left as the last one goes.
    """

    def __init__(self, patch: Callable[[], AbstractContextManager[object]]) -> None:
        self._patch = patch
        self._undo = ExitStack()
        self._staged: dict[object, tuple[int, T]] = {}
        #: The last stage first, which is the order in which wrappers are nested. The
        #: list is replaced and never changed, so any thread may go through it.
        self.inner_first: list[T] = []

    @contextmanager
    def adding(self, stage: int, hook: T) -> Iterator[None]:
        if not self._staged:
            self._undo.enter_context(self._patch())
        self._staged[token := object()] = stage, hook
        self._sort()
        try:
            yield
        finally:
            del self._staged[token]
            self._sort()
            if not self._staged:
                self._undo.close()

    def _sort(self) -> None:
        ordered = sorted(self._staged.values(), key=lambda each: each[0])
        self.inner_first = [hook for _, hook in reversed(ordered)]
