"""What a worker says about itself.

This travels as source to a worker without a set-up. Nothing here starts CUDA.
"""

from __future__ import annotations

import asyncio
import importlib
import json
import os
import socket
import sys
from contextlib import suppress
from typing import Any

import dask

from dask_gpusetup.hardware.cuda.survey import (
    children_with_cuda,
    context_state,
    devices_in_use,
    in_thread,
    read_gpus,
)

#: The name of the heartbeat metric, and of the handler, of a worker with a set-up.
NAME = "gpusetup"
_LONGEST_TEXT = 200
_PROBE_SECONDS = 1


async def describe(handler: str, dask_worker: Any) -> str:
    """Answer now, and from now on through a handler: ``run`` logs every call."""

    async def answer() -> str:
        if own := dask_worker.handlers.get(NAME):
            return str(await own())
        return as_json(await read_facts(dask_worker))

    dask_worker.handlers[handler] = answer
    return await answer()


async def read_facts(dask_worker: Any) -> dict[str, Any]:
    """Describe the worker. "record" is its slot and pieces, if it has a set-up.

    "cuda" and "context" are of its first GPU, and "other-gpus" has them for the rest.
    """
    runtime = dask_worker.extensions.get("gpusetup")
    facts = {
        "hostname": socket.gethostname(),
        "pid": os.getpid(),
        "group": os.environ.get("GPUSETUP_GROUP"),
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "cpus": sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [],
        "host-memory": dask_worker.monitor.get_process_memory(),
        "transports": _transports(dask_worker),
        "dask": _dask_settings(dask_worker),
        "plugins": _other_plugins(dask_worker),
        "record": None,
        "record-error": None,
    }
    try:
        facts["record"] = runtime and runtime.describe()
    except Exception as error:  # a third party's `status` may raise anything
        facts["record-error"] = f"{type(error).__name__}: {error}"
    survey = asyncio.wrap_future(in_thread("survey", _survey))
    in_use, facts["host-gpus"], facts["children"] = await survey
    states = await _contexts([cuda["ordinal"] for cuda in in_use]) if in_use else {}
    gpus = [{"cuda": cuda, "context": states.get(cuda["ordinal"])} for cuda in in_use]
    first = gpus[0] if gpus else {"cuda": None, "context": None}
    return facts | first | {"other-gpus": gpus[1:]}


def _survey() -> tuple[list[dict[str, Any]], list[dict[str, Any]], list[int]]:
    gpus = read_gpus()
    if gpus:
        with suppress(ImportError):  # A worker need not have this package.
            importlib.import_module("dask_gpusetup.diagnostics.host_gpus").add_faults(
                gpus
            )
    is_used = any(gpu["processes"] for gpu in gpus)
    return devices_in_use(), gpus, children_with_cuda() if is_used else []


async def _contexts(ordinals: list[int]) -> dict[int, str]:
    probe = in_thread("probe", lambda: {n: context_state(n) for n in ordinals})
    try:
        return dict(await asyncio.wait_for(asyncio.wrap_future(probe), _PROBE_SECONDS))
    except TimeoutError:
        # A task's call may be blocking the driver. A dead context would fail at once.
        return {}


def as_json(facts: dict[str, Any]) -> str:
    """Return text, which the scheduler passes on without unpickling."""
    return json.dumps(facts, default=_plain, skipkeys=True)


def _plain(value: object) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if hasattr(value, "items"):
        return dict(value.items())
    return repr(value)[:_LONGEST_TEXT]


def _transports(worker: Any) -> list[str]:
    protocol = worker.address.partition("://")[0]
    library = sys.modules.get("ucxx") or sys.modules.get("ucp")
    if protocol.startswith("ucx") and library:
        return [
            f"{protocol}:{name}" for name in sorted(library.get_active_transports())
        ]
    return [protocol]


def _dask_settings(worker: Any) -> dict[str, Any]:
    manager = worker.memory_manager
    settings = {
        "memory-limit": manager.memory_limit,
        "memory-target": manager.memory_target_fraction,
        "memory-spill": manager.memory_spill_fraction,
        "memory-pause": manager.memory_pause_fraction,
        "comm-timeouts": dask.config.get("distributed.comm.timeouts"),
    }
    # On dask-cuda's workers.
    if limit := getattr(getattr(worker.data, "device_buffer", None), "n", None):
        settings["device-memory-limit"] = limit
    return settings


def _other_plugins(worker: Any) -> dict[str, Any]:
    """List other plugins. Only dask-cuda's show settings: others may hold secrets."""
    found = {}
    for plugin in worker.plugins.values():
        kind = type(plugin)
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        if "dask_gpusetup" not in packages:
            settings = vars(plugin) if "dask_cuda" in packages else {}
            found[kind.__name__] = {
                name: value
                for name, value in settings.items()
                if not name.startswith("_")
            }
    return found
