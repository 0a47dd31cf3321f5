"""What keeps a worker that answers from doing its work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from dask.utils import format_bytes

from dask_gpusetup.diagnostics import usage
from dask_gpusetup.diagnostics.finding import Finding
from dask_gpusetup.diagnostics.text import as_time, with_units
from dask_gpusetup.diagnostics.workers import Facts, gpu_label

# Less waiting than this costs too little to be worth a warning.
_LEAST_WAIT_SECONDS = 5
_MOST_LISTED = 3
#: What a piece may list under "problems" in its status, by the entry's "kind".
_REPORTED: dict[str, tuple[Literal["warning", "fault"], str]] = {
    "dead-context": ("fault", "dead context"),
    "faulty-gpu": ("fault", "faulty GPU"),
    "hanging-driver": ("fault", "hanging driver"),
    "leak": ("warning", "leak"),
    "stays": ("warning", "stays on the GPU"),
}


def worker_problems(workers: list[Facts]) -> Iterator[Finding]:
    """Workers that need the same fix share a finding, which names the first few."""
    alike = defaultdict(list)
    for worker in workers:
        for found in problems_of(worker):
            alike[found.level, found.topic, found.fix].append(found.message)
    for (level, topic, fix), messages in alike.items():
        if (more := len(messages) - _MOST_LISTED) > 1:
            messages[_MOST_LISTED:] = [f"and likewise for {more} more workers"]
        yield Finding(level, topic, "; ".join(messages), fix)


def problems_of(worker: Facts) -> list[Finding]:
    """A worker's problems, one a topic: a piece and a check may find the same one."""
    checks = (
        _dead_context,
        _faulty_gpu,
        _paused,
        _spill_failing,
        _displaced,
        _not_capped,
        _thrashing,
    )
    by_topic: dict[str, Finding] = {}
    for found in (
        *filter(None, (check(worker) for check in checks)),
        *_reported(worker),
    ):
        by_topic.setdefault(found.topic, found)
    if "health-check" in worker["pieces"]:  # Its message says why the worker stays.
        by_topic |= {f.topic: f for f in _reported(worker) if f.topic == "dead context"}
    if (dead := by_topic.get("dead context")) and worker["dead-since"]:
        when = f" (since {as_time(worker['dead-since'])})"
        by_topic[dead.topic] = replace(dead, message=dead.message + when)
    return list(by_topic.values())


def _reported(worker: Facts) -> Iterator[Finding]:
    for section in worker["pieces"]:
        listed = usage.status_of(worker["pieces"], section).get("problems")
        for entry in listed if isinstance(listed, list) else ():
            if isinstance(entry, dict) and entry.keys() >= {"kind", "cause", "fix"}:
                kind = str(entry["kind"])
                level, topic = _REPORTED.get(kind, ("warning", kind))
                message = f"on worker {worker['name']}, {_cause(entry['cause'])}"
                yield Finding(level, topic, message, str(entry["fix"]).rstrip("."))


def _cause(text: Any) -> str:
    return with_units(str(text)).rstrip(".")


def _dead_context(worker: Facts) -> Finding | None:
    created = usage.status_of(worker["pieces"], "cuda-context")
    states = {gpu["context"]: gpu for gpu in reversed(worker["gpus"])}

    def context(state: str) -> str:
        place = f" on GPU {gpu_label(states[state])}" if worker["gpus"][1:] else ""
        return f"the CUDA context of worker {worker['name']}{place}"

    if state := min(states.keys() - {None, "alive", "absent"}, default=None):
        return Finding(
            "fault",
            "dead context",
            f"{context(state)} is dead ({state}), so every task that "
            "uses its GPU fails",
            "Restart it with `client.restart_workers`. With HealthCheck in its set-up "
            "and a nanny, a worker is replaced by itself. `compute-sanitizer` finds "
            "the faulty kernel",
        )
    if created and "absent" in states:
        return Finding(
            "fault",
            "dead context",
            f"{context('absent')} has been reset, which destroyed its device data",
            "Restart it with `client.restart_workers`, and let no task call "
            "`cudaDeviceReset` or Numba's `cuda.close()`",
        )
    return None


def _faulty_gpu(worker: Facts) -> Finding | None:
    if not (faults := [gpu["gpu-fault"] for gpu in worker["gpus"] if gpu["gpu-fault"]]):
        return None
    causes = ", and ".join(
        fault["cause"]
        + (f" (first seen at {as_time(fault['time'])})" if "time" in fault else "")
        for fault in faults
    )
    fixes = ". ".join(dict.fromkeys(fault["fix"] for fault in faults))
    return Finding(
        "fault", "faulty GPU", f"on worker {worker['name']}, {causes}", fixes
    )


def _paused(worker: Facts) -> Finding | None:
    if worker["state"] != "paused":
        return None
    message = f"worker {worker['name']} is paused, and starts no task"
    used, limit = worker["host-memory"], worker["dask"].get("memory-limit")
    if used and limit:
        message += f": it uses {format_bytes(used)} of its {format_bytes(limit)} of RAM"
    return Finding(
        "fault",
        "paused",
        message,
        "Raise --memory-limit, lower SpillPolicy's pinned_limit, or hold less in host "
        "memory. Dask resumes a worker once it is below "
        "distributed.worker.memory.pause",
    )


def _spill_failing(worker: Facts) -> Finding | None:
    status = usage.status_of(worker["pieces"], usage.SPILL)
    if not status.get("failing"):
        return None
    return Finding(
        "fault",
        "spilling fails",
        f"spilling has failed {status['failures']} times on worker {worker['name']}, "
        f"and still does ({_cause(status['failing'])})",
        "Remove that cause, or tasks will run out of memory. For a full disk, free it "
        "or set --local-directory. The worker's log has more",
    )


def _displaced(worker: Facts) -> Finding | None:
    if not (by := usage.status_of(worker["pieces"], usage.POOL).get("displaced")):
        return None
    return Finding(
        "warning",
        "displaced pool",
        f"other code has displaced the RMM pool of worker {worker['name']} "
        f"with a {by}, so the pool's limit is void",
        "Drop RMMPool from the set-up, or stop the code that calls `rmm.reinitialize` "
        "or `set_current_device_resource`, as cudf-polars does",
    )


def _not_capped(worker: Facts) -> Finding | None:
    libraries = usage.status_of(worker["pieces"], usage.SHARE).get("libraries", {})
    failed = [
        f"{name} ({_cause(library['error'])})"
        for name, library in libraries.items()
        if library["state"] == "failed"
    ]
    if not failed:
        return None
    return Finding(
        "warning",
        "not capped",
        f"on worker {worker['name']}, MemoryShare could not cap {', '.join(failed)}",
        "Install another version of the library, or remove MemoryShare and set a cap "
        "of your own",
    )


def _thrashing(worker: Facts) -> Finding | None:
    wait = worker["spill-wait"]
    if not wait or wait["seconds"] < max(_LEAST_WAIT_SECONDS, wait["busy-seconds"] / 2):
        return None
    return Finding(
        "warning",
        "mostly spilling",
        f"worker {worker['name']} has lately spent "
        f"{wait['seconds'] / wait['busy-seconds']:.0%} of its working time waiting for "
        "spills and unspills",
        "Raise --device-memory-limit, add GPUs, or keep less data alive at once. If no "
        "task changes its inputs, SpillPolicy(immutable=True) saves copies",
    )
