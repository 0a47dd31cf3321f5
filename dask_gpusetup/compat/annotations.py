"""Annotate a failed task on the scheduler, for its retry on whichever worker.

A worker sends this module as source text, so it imports nothing of this package.
"""

from __future__ import annotations

from typing import Any


def annotate_retry(key: Any, name: str, dask_scheduler: Any) -> None:
    task = dask_scheduler.tasks.get(key)
    if task is not None and task.retries:
        # Tasks of one layer share their annotations, so these are copied.
        task.annotations = {**(task.annotations or {}), name: True}
