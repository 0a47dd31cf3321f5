"""Name the counters of tasks and GPU time, and sum them for a report.

Workers add to counters of Dask's (``Worker.digest_metric``). Heartbeats carry those,
and any scheduler sums them and keeps them when a worker has gone. A counter's name is
``gpusetup|FIELD|SUBJECT``: it is text, since Dask's own plots read every tuple.
A killed worker loses only what it has counted since its last heartbeat.

This travels as source to the scheduler.
"""

from __future__ import annotations

import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

#: The topic of the events with what a closing worker has counted since its heartbeat.
LAST_COUNTS = "gpusetup-last-counts"
#: Stands for the names of tasks that there is no room for.
OTHERS = "(others)"
#: A task's fields. A peak must not be summed, so it is in the name: ``peak-1024``.
COUNT, WAIT, PEAK = "count", "spill-wait", "peak-"
#: A GPU's fields, in seconds: with a worker; with a task; with a reading of its
#: utilisation; and with a kernel, by those readings.
HELD, WITH_TASK, READ, WITH_KERNEL = "held", "with-task", "read", "with-kernel"

_PREFIX = "gpusetup|"
_MOST_NAMES = 200
_MOST_GPUS = 4096


def counter(field: str, subject: str) -> str:
    return f"{_PREFIX}{field}|{subject}"


def own_counters(counters: Mapping[Any, float]) -> dict[str, float]:
    return {
        name: value
        for name, value in counters.items()
        if isinstance(name, str) and name.startswith(_PREFIX)
    }


def read_record(scheduler: Any, unsent: list[dict[str, float]]) -> dict[str, Any]:
    """Sum the scheduler's counters, and the ``unsent`` ones that no heartbeat had."""
    last = [event["counts"] for _, event in scheduler.get_events(LAST_COUNTS)]
    parts = [own_counters(scheduler.cumulative_worker_metrics), *last, *unsent]
    return summary(chain.from_iterable(part.items() for part in parts))


def summary(counters: Iterable[tuple[str, float]]) -> dict[str, Any]:
    tasks: dict[str, Any] = defaultdict(lambda: {COUNT: 0, "peak": 0, WAIT: 0.0})
    times: dict[str, Any] = defaultdict(lambda: defaultdict(float))
    named = {}
    for name, value in counters:
        _, field, subject = name.split("|", 2)
        if field in (COUNT, WAIT):
            tasks[subject][field] += value
        elif field.startswith(PEAK):
            peak = int(field.removeprefix(PEAK))
            tasks[subject]["peak"] = max(tasks[subject]["peak"], peak)
        elif field in (HELD, WITH_TASK, READ, WITH_KERNEL):
            gpu = json.loads(subject)
            # Containers give one machine many names.
            named[gpu["uuid"]] = gpu
            times[gpu["uuid"]][field] += value
    longest = heapq.nlargest(_MOST_GPUS, times, key=lambda uuid: times[uuid][HELD])
    gpus = [named[uuid] | _parts(times[uuid]) for uuid in longest if times[uuid][HELD]]
    gpus.sort(key=lambda gpu: (gpu["host"], gpu["index"], gpu["uuid"]))
    return {"tasks": _largest_first(tasks), "gpus": gpus}


def _parts(times: Mapping[str, float]) -> dict[str, float | None]:
    return {
        "seconds": times[HELD],
        "with-task": min(1.0, times[WITH_TASK] / times[HELD]),
        "with-kernel": times[WITH_KERNEL] / times[READ] if times[READ] else None,
    }


def _largest_first(tasks: dict[str, Any]) -> list[dict[str, Any]]:
    others = [tasks.pop(OTHERS)] if OTHERS in tasks else []
    rows = [{"name": name, **figures} for name, figures in tasks.items()]
    rows.sort(key=lambda row: (-row["peak"], -row[WAIT], -row[COUNT], row["name"]))
    if others := others + rows[_MOST_NAMES:]:
        sums = {field: sum(row[field] for row in others) for field in (COUNT, WAIT)}
        peak = max(row["peak"] for row in others)
        rows[_MOST_NAMES:] = [{"name": OTHERS, "peak": peak, **sums}]
    return rows
