"""The threads that do a store's slow work, so that the event loop does none."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, TypeVar

from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill import captures

T = TypeVar("T")
Lane = Literal["spill", "prefetch", "disk", "free", "pin"]
#: Less device memory than this is not worth waking a thread for.
_LITTLE = 2**20


def _waiters() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "GPUSetup-wait")


class Background:
    """One thread for each *lane*, or kind of job. It starts at the lane's first job.

    Until `serve` is called there is no event loop, and every caller does its own work.
    """

    def __init__(self) -> None:
        self._loop_thread: int | None = None
        self._lanes: dict[Lane, ThreadPoolExecutor] = {}
        #: Runs what the event loop awaits, with so many threads that no job queues.
        self._waiters = _waiters()
        self._queued: set[Callable[..., object]] = set()
        self._trash: deque[object] = deque()
        #: How many objects in the trash are known to be small, and their total bytes.
        self._small = self._small_bytes = 0
        self._emptying = threading.RLock()

    def serve(self) -> None:
        """Record the calling thread as the event loop.

        Its slow work then goes to other threads.
        """
        self._loop_thread = threading.get_ident()

    def may_wait(self) -> bool:
        return threading.get_ident() != self._loop_thread

    def submit(self, lane: Lane, job: Callable[..., object], *args: Any) -> None:
        """Queue ``job``, unless it has no arguments and is in the queue already."""
        if not args:
            if job in self._queued:
                return
            self._queued.add(job)
        if lane not in self._lanes:
            self._lanes.setdefault(lane, ThreadPoolExecutor(1, f"GPUSetup-{lane}"))
        with suppress(KeyError, RuntimeError):  # the worker has closed
            self._lanes[lane].submit(self._run, job, args)

    def off_loop(self, lane: Lane, job: Callable[..., object], *args: Any) -> None:
        """Call ``job`` now, unless this is the event loop."""
        if threading.get_ident() != self._loop_thread:
            job(*args)
        else:
            self.submit(lane, job, *args)

    def later(self, lane: Lane, job: Callable[..., object], *args: Any) -> None:
        """Call ``job`` in its lane, unless there is no event loop to keep free."""
        if self._loop_thread is None:
            job(*args)
        else:
            self.submit(lane, job, *args)

    async def in_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Await ``function`` in a thread that keeps neither ``args`` nor the result.

        A pool's thread drops its job only when it next runs, after it has woken the
        event loop. Until then, a value that the job refers to could not spill.
        """
        # The job refers only to these lists, which are empty when this returns.
        call = [functools.partial(function, *args)]
        result: list[T] = []
        await asyncio.get_running_loop().run_in_executor(
            self._waiters, lambda: result.append(call.pop()())
        )
        return result.pop()

    def discard(self, owner: object, nbytes: int | None = None) -> None:
        """Keep the owner of device or pinned memory alive until `empty_trash`.

        Freeing such memory may wait for the whole GPU, so neither the event loop nor
        the holder of a lock may drop its last reference. An owner of few ``nbytes`` of
        device memory may be kept until `empty_all_trash`.
        """
        self._trash.append(owner)
        if nbytes is not None and self._small_bytes + nbytes < _LITTLE:
            self._small += 1
            self._small_bytes += nbytes

    def empty_trash(self) -> None:
        """Call `empty_all_trash`, unless the trash holds only a little memory."""
        if len(self._trash) > self._small or self._loop_thread is None:
            self.empty_all_trash()

    def empty_all_trash(self) -> None:
        """Free the trash, here or in the background. Call it without any lock."""
        if not self._trash:
            return
        if self._loop_thread is None:
            self.free_now()
            return
        is_quiet = self.may_wait() and not captures.is_open()
        if is_quiet and self._emptying.acquire(blocking=False):
            try:
                self.free_now()
            finally:
                self._emptying.release()
        else:
            self.submit("free", self._free_after_captures)

    def free_later(self) -> None:
        """Free the trash in the background, even if the calling thread may wait."""
        self.later("free", self._free_after_captures)

    def free_now(self) -> None:
        """Return once all that was discarded is free, whichever thread frees it."""
        with self._emptying:
            self._small = self._small_bytes = 0
            if self._trash and self._loop_thread is not None:
                with suppress(copies.CopyError), copies.worker_context:
                    self._trash.clear()
            self._trash.clear()

    def close(self) -> None:
        """Let each thread end after its last job."""
        self._loop_thread = None
        lanes, self._lanes = self._lanes, {}
        for pool in (*lanes.values(), self._waiters):
            pool.shutdown(wait=False)
        self._waiters = _waiters()

    def _free_after_captures(self) -> None:
        captures.wait()  # RMM's pool uses the default stream to free
        self.free_now()

    def _run(self, job: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._queued.discard(job)
        try:
            job(*args)
        except Exception:  # nobody reads the job's future, so it would be lost
            logger.exception("A background step of spilling has failed")
