"""Turn the answers of workers into a report's entries."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, zip_longest
from typing import Any

from dask_gpusetup.diagnostics import usage
from dask_gpusetup.diagnostics.finding import some
from dask_gpusetup.hardware.device import bare_uuid

#: One worker, GPU or scheduler, as JSON.
Facts = dict[str, Any]

_AS_ANSWERED = (
    *("error", "pid", "group", "visible", "cuda", "context"),
    *("claims", "host-memory", "spill-wait", "dead-since"),
)
_OF_EACH_GPU = ("cuda", "context", "claims", "gpu-fault", "cap", "moved")
_NAMING = ("index", "uuid", "model")


def worker_entries(answers: Iterable[Facts]) -> list[Facts]:
    """Return `Report.workers`. Each entry has every key, even without an answer."""
    workers = sorted(map(_worker, answers), key=_place)
    names = {uuid: [w["name"] for w in on] for uuid, on in by_gpu(workers).items()}
    for worker in workers:
        sharers = dict.fromkeys(n for gpu in worker["gpus"] for n in names[gpu["uuid"]])
        worker["shared-with"] = [name for name in sharers if name != worker["name"]]
    return workers


def gpu_entries(answers: list[Facts], workers: list[Facts]) -> list[Facts]:
    """Each GPU that any worker knows of, with the workers on it."""
    # Containers give one machine many names. Its GPUs stay together, under that of
    # the worker that sees the most of them.
    surveys = [(a["hostname"], a["host-gpus"]) for a in answers if "host-gpus" in a]
    found: dict[str, Facts] = {}
    for host, seen in sorted(surveys, key=lambda s: (-len(s[1]), s[0])):
        for gpu in seen:
            known = found.setdefault(
                gpu["uuid"], {"host": host, "processes": [], **gpu}
            )
            if faults := [g["fault"] for g in (known, gpu) if g.get("fault")]:
                known["fault"] = min(faults, key=lambda fault: fault["time"])
    unmeasured: Facts = {"total": None, "used": None, "busy": False, "processes": []}
    for worker in workers:
        for gpu in worker["gpus"]:
            named = {key: gpu[key] for key in _NAMING}
            found.setdefault(
                gpu["uuid"], {"host": worker["host"], **named, **unmeasured}
            )
    users = by_gpu(workers)
    parents = {(w["host"], pid): w["name"] for w in workers for pid in w["children"]}
    for gpu in found.values():
        gpu["workers"] = [worker["name"] for worker in users.get(gpu["uuid"], ())]
        gpu["processes"] = [
            process | {"child-of": parents.get((gpu["host"], process["pid"]))}
            for process in gpu["processes"]
        ]
    return list(found.values())


def by_gpu(workers: Iterable[Facts]) -> dict[str, list[Facts]]:
    users = defaultdict(list)
    for worker in workers:
        for uuid in dict.fromkeys(gpu["uuid"] for gpu in worker["gpus"]):
            users[uuid].append(worker)
    return users


def use_of(worker: Facts, gpu: Facts) -> Facts:
    """Return the entry of the worker's "gpus" for ``gpu``, which it is on."""
    entries: list[Facts] = worker["gpus"]
    return next(own for own in entries if own["uuid"] == gpu["uuid"])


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
    gpus = _gpus(answer, slot, pieces)
    held = [gpu["held"] for gpu in gpus if gpu["held"] is not None]
    return {
        "name": answer["name"],
        "address": answer["address"],
        "host": answer.get("hostname") or heartbeat.get("hostname") or answer["ip"],
        "state": "not answering" if "error" in answer else answer["state"],
        **{key: answer.get(key) for key in _AS_ANSWERED},
        "gpu-fault": gpus[0]["gpu-fault"] if gpus else None,
        "children": answer.get("children", []),
        "sent-through-host": answer.get("sent-through-host", {}),
        "nvlinks": answer.get("nvlinks", []),
        "pieces-error": answer.get("record-error"),
        "gpu": {key: gpus[0][key] for key in _NAMING} if gpus else None,
        "gpus": gpus,
        "held": sum(held) if held else None,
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


def _held(answer: Facts, seen: Facts) -> int | None:
    """Return the bytes that NVML counts on a GPU for the worker and its children."""
    family = {answer.get("pid"), *answer.get("children", ())}
    own = [p["bytes"] for p in seen.get("processes", ()) if p["pid"] in family]
    return sum(own) if own and None not in own else None


def _slot(slot: Facts | None) -> Facts | None:
    if not slot or not slot["device"]:
        return None
    smallest = min(device["total_memory"] for device in slot["devices"])
    return {
        "uuid": slot["device"]["uuid"],
        "index": slot["index"],
        "workers-per-gpu": slot["workers_per_gpu"],
        "memory": int(smallest * slot.get("portion", 1)) // slot["workers_per_gpu"],
        "peers": [peer["uuid"] for peer in slot["peers"]],
    }


def _gpus(answer: Facts, slot: Facts | None, pieces: usage.Pieces) -> list[Facts]:
    """Return each of the worker's GPUs, in its own order, with its use of it."""
    heartbeat = answer["heartbeat"] or {}
    assigned = heartbeat.get("gpus") or [heartbeat.get("gpu")]
    if slot and slot["device"]:
        assigned = [
            {"index": device["index"], "uuid": device["uuid"], "model": device["name"]}
            for device in slot["devices"]
        ]
    said = [answer, *answer.get("other-gpus", ())]
    surveyed = {gpu["uuid"]: gpu for gpu in answer.get("host-gpus", ())}
    found = []
    for position, (given, own) in enumerate(zip_longest(assigned, said)):
        facts = {key: (own or {}).get(key) for key in _OF_EACH_GPU}
        if gpu := _gpu(answer, facts["cuda"], given, has_slot=bool(slot)):
            facts["assigned"] = given and given["uuid"]
            seen = surveyed.get(gpu["uuid"], {})
            facts["held"] = _held(answer, seen)
            facts["gpu-fault"] = facts["gpu-fault"] or seen.get("fault")
            found.append(gpu | facts | usage.on_gpu(pieces, position))
    return found


def _gpu(
    answer: Facts, cuda: Facts | None, assigned: Facts | None, has_slot: bool
) -> Facts | None:
    """Identify a worker's GPU by the driver, its slot, or ``CUDA_VISIBLE_DEVICES``."""
    known = ({key: gpu[key] for key in _NAMING} for gpu in answer.get("host-gpus", ()))
    if cuda:
        unlisted = {"index": None, "uuid": f"GPU-{cuda['uuid']}", "model": ""}
        matches = (
            gpu
            for gpu in chain([assigned], known)
            if gpu and bare_uuid(gpu["uuid"]) == cuda["uuid"]
        )
        return next(matches, unlisted)
    if has_slot or assigned or "error" in answer:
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
