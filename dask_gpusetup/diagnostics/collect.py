"""Ask a cluster about itself, whether or not it has this package."""

from __future__ import annotations

import functools
import inspect
import json
import pickle
from collections.abc import Callable
from typing import Any

from distributed import Scheduler

from dask_gpusetup.diagnostics import scheduler_facts, worker_facts
from dask_gpusetup.errors import SetupError

HEARTBEAT_METRIC = worker_facts.NAME


class _AsSource:
    """Unpickles to a function, by running the text of its module.

    By name, it would need this package at the other end. As bytecode, it could crash
    a process that has another version of Python.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        module = inspect.getmodule(self._function)
        assert module is not None
        names = {"source": inspect.getsource(module), "scope": {"__name__": "gpusetup"}}
        return eval, (
            f"exec(source, scope) or scope[{self._function.__name__!r}]",
            names,
        )


@functools.cache
def _pickled(function: Callable[..., Any]) -> bytes:
    return pickle.dumps(_AsSource(function))


async def ask_scheduler(connection: Any, timeout: float) -> dict[str, Any]:
    """The facts, through a connection such as ``Client.scheduler``."""
    response = await connection.run_function(
        function=_pickled(scheduler_facts.collect),
        args=pickle.dumps((_pickled(worker_facts.describe), timeout)),
    )
    if response is None:
        # How any of Dask's servers answers a request that it does not know.
        raise OSError("that is a worker or a nanny")
    if response["status"] != "OK":
        raise SetupError(
            f"the scheduler could not ask its workers ({response['exception_text']})",
            "See the scheduler's log. It needs distributed 2025.7 or later",
        )
    return _parsed(response["result"])


async def ask_workers(scheduler: Scheduler, timeout: float) -> dict[str, Any]:
    """The facts, from inside the scheduler."""
    describe = _pickled(worker_facts.describe)
    return _parsed(await scheduler_facts.collect(describe, timeout, scheduler))


def _parsed(text: str) -> dict[str, Any]:
    facts: dict[str, Any] = json.loads(text)
    for worker in facts["workers"]:
        worker.update(json.loads(worker.pop("answer", "{}")))
    return facts
