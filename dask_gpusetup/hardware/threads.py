"""Calls that may never return: a wedged GPU blocks the driver and NVML for good."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_daemon_thread(name: str, function: Callable[[], T]) -> Future[T]:
    """Start ``function`` in a thread that Python does not wait for at exit."""
    answer: Future[T] = Future()
    answer.set_running_or_notify_cancel()

    def run() -> None:
        try:
            answer.set_result(function())
        except BaseException as error:  # It is raised in whoever takes the answer.
            answer.set_exception(error)

    threading.Thread(target=run, name=f"gpusetup-{name}", daemon=True).start()
    return answer
