"""Turn the answers of workers into a report's entries."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from dask_gpusetup.diagnostics import usage
from dask_gpusetup.diagnostics.finding import some
from dask_gpusetup.hardware.device import bare_uuid

#: One worker, GPU or scheduler, as JSON.
Facts = dict[str, Any]

_AS_ANSWERED = (
    *("error", "pid", "group", "visible", "cuda", "context"),
    *("claims", "gpu-fault", "host-memory", "spill-wait"),
)


def worker_entries(answers: Iterable[Facts]) -> list[Facts]:
    """Every entry has every key, whatever the worker could say."""
    workers = sorted(map(_worker, answers), key=_place)
    for sharers in by_gpu(workers).values():
        names = [worker["name"] for worker in sharers]
        for position, worker in enumerate(sharers):
            worker["shared-with"] = names[:position] + names[position + 1 :]
    return workers


def gpu_entries(answers: Iterable[Facts], workers: list[Facts]) -> list[Facts]:
    """Each GPU that any worker knows of, with the workers on it."""
    # Containers give one machine many names. Its GPUs stay together, under that of
    # the worker that sees the most of them.
    surveys = [(a["hostname"], a["host-gpus"]) for a in answers if "host-gpus" in a]
    found: dict[str, Facts] = {}
    for host, seen in sorted(surveys, key=lambda s: (-len(s[1]), s[0])):
        for gpu in seen:
            found.setdefault(gpu["uuid"], {"host": host, "processes": [], **gpu})
    unmeasured: Facts = {"total": None, "used": None, "busy": False, "processes": []}
    for worker in workers:
        if gpu := worker["gpu"]:
            found.setdefault(gpu["uuid"], {"host": worker["host"], **gpu, **unmeasured})
    users = by_gpu(workers)
    return [
        {**gpu, "workers": [worker["name"] for worker in users.get(gpu["uuid"], ())]}
        for gpu in sorted(found.values(), key=lambda g: (g["host"], g["index"] or 0))
    ]


def by_gpu(workers: Iterable[Facts]) -> dict[str, list[Facts]]:
    users = defaultdict(list)
    for worker in workers:
        if worker["gpu"]:
            users[worker["gpu"]["uuid"]].append(worker)
    return users


def names_of(workers: Iterable[Facts]) -> str:
    return some([worker["name"] for worker in workers])


def gpu_label(gpu: Facts) -> str:
    index = "?" if gpu["index"] is None else str(gpu["index"])
    return f"{index} ({gpu['uuid'][:12]})" if gpu["uuid"].startswith("MIG-") else index


def _place(worker: Facts) -> list[Any]:
    # So that worker-10 comes after worker-9.
    words = re.split("([0-9]{1,18})", worker["name"])
    name = [int(word) if position % 2 else word for position, word in enumerate(words)]
    return [worker["host"], name]


def _worker(answer: Facts) -> Facts:
    heartbeat = answer["heartbeat"] or {}
    setup = answer.get("record") or {}
    pieces, slot = setup.get("pieces", {}), setup.get("slot")
    gpu = _gpu(answer, slot, heartbeat)
    return {
        "name": answer["name"],
        "address": answer["address"],
        "host": answer.get("hostname") or heartbeat.get("hostname") or answer["ip"],
        "state": "not answering" if "error" in answer else answer["state"],
        **{key: answer.get(key) for key in _AS_ANSWERED},
        "pieces-error": answer.get("record-error"),
        "gpu": gpu,
        "held": gpu and _held(answer, gpu["uuid"]),
        "slot": _slot(slot),
        "shared-with": [],
        "cpus": answer.get("cpus", []),
        "threads": answer["threads"],
        "pieces": pieces,
        "pool": usage.pool_use(pieces),
        "memory": usage.bytes_by_tier(pieces) if pieces else heartbeat.get("memory"),
        "spill": usage.spill_traffic(pieces),
        "transports": answer.get("transports", []),
        "tags": answer["tags"],
        "dask": answer.get("dask", {}),
        "plugins": answer.get("plugins", {}),
    }


def _held(answer: Facts, uuid: str) -> int | None:
    """Return the bytes that NVML counts for the worker's process on its GPU."""
    own = (
        process["bytes"]
        for gpu in answer.get("host-gpus", ())
        for process in gpu.get("processes", ())
        if (gpu["uuid"], process["pid"]) == (uuid, answer["pid"])
    )
    return next(own, None)


def _slot(slot: Facts | None) -> Facts | None:
    if not slot or not slot["device"]:
        return None
    return {
        "uuid": slot["device"]["uuid"],
        "index": slot["index"],
        "workers-per-gpu": slot["workers_per_gpu"],
        "memory": slot["device"]["total_memory"] // slot["workers_per_gpu"],
        "peers": [peer["uuid"] for peer in slot["peers"]],
    }


def _gpu(answer: Facts, slot: Facts | None, heartbeat: Mapping[str, Any]) -> Any:
    """Return the worker's GPU: by the driver, its slot, or else its visible list."""
    known = [
        {key: gpu[key] for key in ("index", "uuid", "model")}
        for gpu in answer.get("host-gpus", ())
    ]
    assigned = heartbeat.get("gpu")
    if slot and (device := slot["device"]):
        assigned = {"index": device["index"], "uuid": device["uuid"]}
        assigned["model"] = device["name"]
    if cuda := answer.get("cuda"):
        unlisted = {"index": None, "uuid": f"GPU-{cuda['uuid']}", "model": ""}
        matches = (
            gpu
            for gpu in (assigned, *known)
            if gpu and bare_uuid(gpu["uuid"]) == cuda["uuid"]
        )
        return next(matches, unlisted)
    if slot or assigned or "error" in answer:
        return assigned
    first = (
        "0" if answer["visible"] is None else answer["visible"].split(",")[0].strip()
    )
    for gpu in known:
        if first == str(gpu["index"]) or (
            "-" in first and gpu["uuid"].startswith(first)
        ):
            return gpu
    return None
