"""What has gone wrong on GPUs, from their state and from the scheduler's events."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dask_gpusetup.diagnostics.finding import Finding
from dask_gpusetup.diagnostics.text import as_time
from dask_gpusetup.diagnostics.workers import Facts
from dask_gpusetup.hardware.cuda.survey import UNREAD

# How long a report goes on listing a replaced worker, or a host with no worker left.
_REMEMBERED_SECONDS = 3600
_MOST_LISTED = 3
_FIND_THE_KERNEL = (
    "A task that is found guilty fails with a note, and `compute-sanitizer` finds its "
    "faulty kernel"
)


def with_incidents(gpus: list[Facts], facts: Facts) -> list[Facts]:
    """Give each GPU "fault", "left-for" and "dead-contexts", and add those now unseen.

    Of the scheduler's ``facts``, "departures" are the events of workers that have left
    a faulty card, "exits" those of any worker that has left, and "arrivals" those of
    workers that have got GPUs. Each list has the oldest first.
    """
    found = {gpu["uuid"]: gpu for gpu in gpus}
    hosts = {gpu["host"] for gpu in gpus}
    arrivals = facts.get("arrivals", ())
    latest = {gpu["uuid"]: (e, gpu) for e in arrivals for gpu in e["gpus"]}

    def is_back(uuid: str, event: Facts) -> bool:
        has_worker = bool(found.get(uuid, {}).get("workers"))
        return has_worker or (uuid in latest and latest[uuid][0]["age"] < event["age"])

    def entry(host: str, gpu: Facts) -> Facts:
        unseen = {"host": host, **gpu, **UNREAD, "workers": []}
        return found.setdefault(gpu["uuid"], unseen)

    for event in facts.get("departures", ()):
        uuid = event["gpu"]["uuid"]
        seen = found.get(uuid, {})
        # Another container may lack the record of an Xid that the worker left behind.
        is_repaired = seen.get("host") == event["host"] and seen.get("fault", 1) is None
        is_near = seen or event["host"] in hosts or event["age"] < _REMEMBERED_SECONDS
        if is_near and not (is_repaired or is_back(uuid, event)):
            left = {key: event.get(key) for key in ("cause", "fix", "time")}
            entry(event["host"], event["gpu"])["left-for"] = left | {
                "worker": event["name"]
            }

    of_cards = {event["cause"] for event in facts.get("departures", ())}
    names = {event["worker"]: event["name"] for event in arrivals}
    for event in facts.get("exits", ()):
        if event["action"] == "renew" or event["reason"] in of_cards:
            continue
        for uuid in (uuid for uuid in latest if uuid in event["reason"]):
            is_replaced = event["action"] == "restart" or is_back(uuid, event)
            is_missed = not is_replaced and uuid in found
            if is_missed or event["age"] < _REMEMBERED_SECONDS:
                gpu = entry(latest[uuid][0]["host"], latest[uuid][1])
                gpu.setdefault("dead-contexts", []).append(
                    {
                        "worker": names.get(event["worker"], event["worker"]),
                        "cause": event["reason"],
                        "time": event["time"],
                        "replaced": is_replaced,
                    }
                )
    return [
        {"fault": None, "left-for": None, "dead-contexts": [], **gpu}
        for gpu in sorted(found.values(), key=lambda g: (g["host"], g["index"] or 0))
    ]


def faulty_since(gpu: Mapping[str, Facts | None]) -> str | None:
    """When a GPU was first seen to be faulty, as text. None if it is not faulty."""
    faults = [fault for fault in (gpu["fault"], gpu["left-for"]) if fault]
    times = [fault["time"] for fault in faults if fault.get("time")]
    return as_time(min(times)) if times else "an unknown time" if faults else None


def incident_problems(gpus: list[Facts]) -> Iterator[Finding]:
    for gpu in gpus:
        if left := gpu["left-for"]:
            when = f" (at {as_time(left['time'])})" if left["time"] else ""
            message = f"worker {left['worker']} has left {gpu['host']}: {left['cause']}"
            yield Finding("warning", "faulty GPU", message + when, left["fix"])
        elif (fault := gpu["fault"]) and not gpu["workers"]:
            when = f" (first seen at {faulty_since(gpu)})"
            message = f"on {gpu['host']}, {fault['cause']}{when}"
            yield Finding("warning", "faulty GPU", message, fault["fix"])
    # A dead context may be listed under several GPUs. Report it once.
    deaths = {
        (death["time"], death["worker"]): (gpu["host"], death)
        for gpu in gpus
        for death in gpu["dead-contexts"]
    }
    newest = [deaths[key] for key in sorted(deaths, reverse=True)]
    if gone := [each for each in newest if not each[1]["replaced"]]:
        fix = (
            "Start the worker again. With a nanny and within HealthCheck's "
            f"max_restarts, that happens by itself. {_FIND_THE_KERNEL}"
        )
        yield Finding("warning", "lost worker", _told(gone, "left for good"), fix)
    if replaced := [each for each in newest if each[1]["replaced"]]:
        fix = f"Fix the cause. {_FIND_THE_KERNEL}"
        yield Finding(
            "warning", "replaced worker", _told(replaced, "was replaced"), fix
        )


def _told(deaths: list[tuple[str, Facts]], outcome: str) -> str:
    told = [
        f"worker {death['worker']} on {host} {outcome}: at "
        f"{as_time(death['time'])} it found that {death['cause']}"
        for host, death in deaths[:_MOST_LISTED]
    ]
    more = len(deaths) - len(told)
    return "; ".join(told + [f"and {more} more before that"] * bool(more))
