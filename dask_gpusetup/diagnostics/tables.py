"""The tables that a report is shown as."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from dask.utils import format_bytes, format_time

from dask_gpusetup.diagnostics import usage
from dask_gpusetup.diagnostics.finding import some
from dask_gpusetup.diagnostics.incidents import faulty_since
from dask_gpusetup.diagnostics.text import Table, as_text, ranges
from dask_gpusetup.diagnostics.workers import Facts, gpu_label

# These change by the second, or from worker to worker, and have columns of their own.
_SHOWN_ELSEWHERE = {
    "cpu-affinity": {"cpus"},
    "cuda-context": {"uuid"},
    usage.POOL: {"allocated", "reserved", "displaced", "by-device"},
    usage.SPILL: usage.SPILL_COUNTERS,
    "ucx-config": {"warnings"},
}


def tables(workers: list[Facts], gpus: list[Facts], record: Facts) -> list[Table]:
    found = [
        _table("Workers", map(_worker, workers)),
        _table("GPUs", map(_gpu, gpus)),
        _table("Memory", (_memory(w) for w in workers if w["pool"] or w["memory"])),
        _table("Memory by GPU", (row for w in workers for row in _memory_by_gpu(w))),
        grouped("Set-up", ["Asked", "Active"], workers, _pieces),
        grouped("Dask", ["Setting", "Value"], workers, _dask),
        *record_tables(record),
    ]
    return [table for table in found if table.rows]


def record_tables(record: Facts) -> list[Table]:
    return [
        _table("Tasks so far", map(_task, record["tasks"])),
        _table("GPU time so far", map(_gpu_time, record["gpus"])),
    ]


def _task(task: Facts) -> dict[str, str]:
    peak, latest, wait = task["peak"], task["latest-peak"], task["spill-wait"]
    return {
        "Name": task["name"],
        "Count": f"{task['count']:,}",
        "Peak device memory": format_bytes(peak) if peak else "-",
        "Latest peak": format_bytes(latest) if latest else "",
        "Waited for spills": format_time(wait) if wait else "-",
    }


def _gpu_time(gpu: Facts) -> dict[str, str]:
    kernel = gpu["with-kernel"]
    return {
        "Host": gpu["host"],
        "GPU": gpu_label(gpu),
        "Held for": format_time(gpu["seconds"]),
        "Running a task": f"{gpu['with-task']:.0%}",
        "Running a kernel": "" if kernel is None else f"{kernel:.0%}",
    }


def _table(title: str, records: Iterable[Mapping[str, str]]) -> Table:
    """A table without the columns that are empty."""
    rows = list(records)
    names = [name for name in rows[0] if any(r[name] for r in rows)] if rows else []
    return Table(title, names, [[row[name] or "-" for name in names] for row in rows])


def grouped(
    title: str,
    headings: list[str],
    workers: list[Facts],
    rows_of: Callable[[Facts], Iterable[tuple[str, str]]],
) -> Table:
    """Each distinct row once, with the workers that have it."""
    holders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for worker in workers:
        for what, value in rows_of(worker):
            holders[what][value].append(worker["name"])
    # Pieces of one kind stand together, whatever their arguments.
    kinds = [what.partition("(")[0] for what in holders]
    ordered = sorted(holders, key=lambda what: kinds.index(what.partition("(")[0]))
    rows = [
        [what, value, "all" if len(names) == len(workers) else some(names)]
        for what in ordered
        for value, names in holders[what].items()
    ]
    return Table(title, [*headings, "Workers"], rows)


def _worker(worker: Facts) -> dict[str, str]:
    gpus = ",".join(map(gpu_label, worker["gpus"]))
    return {
        "Worker": worker["name"],
        "Host": worker["host"],
        "Group": worker["group"] or "",
        "State": worker["state"],
        "GPU": gpus or ("?" if worker["error"] else "none"),
        "Shared with": some(worker["shared-with"], most=2),
        "CPUs": ranges(worker["cpus"]),
        "Threads": str(worker["threads"]),
    }


def _gpu(gpu: Facts) -> dict[str, str]:
    return {
        "Host": gpu["host"],
        "GPU": gpu_label(gpu),
        "Model": gpu["model"],
        "UUID": gpu["uuid"],
        "Used": used_memory(gpu),
        "Workers": some(gpu["workers"]) or vacancy(gpu),
    }


def used_memory(gpu: Facts) -> str:
    if not gpu["total"]:
        return ""
    return f"{format_bytes(gpu['used'])} of {format_bytes(gpu['total'])}"


def vacancy(gpu: Facts) -> str:
    if faulty_since(gpu):
        return "(faulty)"
    parents = [process["child-of"] for process in gpu["processes"]]
    if parents and all(parents):
        return f"(children of {some(list(dict.fromkeys(parents)))})"
    return "(other processes)" if gpu["busy"] else "(idle)"


def _memory(worker: Facts) -> dict[str, str]:
    pool, tiers, traffic = worker["pool"], worker["memory"], worker["spill"]
    row = {"Worker": worker["name"], "Pool": ""}
    if pool:
        used, reserved = map(format_bytes, (pool["allocated"], pool["reserved"]))
        row["Pool"] = f"{used} of {reserved}"
    for tier in usage.TIERS:
        row[f"On {tier}"] = format_bytes(tiers[tier]) if tiers else ""
    for way in usage.DIRECTIONS:
        moved = traffic and traffic[way]
        text = f"{format_bytes(moved['bytes'])} ({moved['count']}x)" if moved else ""
        row[f"{way.title()}ed"] = text
    return row


def _memory_by_gpu(worker: Facts) -> Iterator[dict[str, str]]:
    """Rows for a worker that has several GPUs, or a cap."""
    columns = {
        "Held": "held",
        "Cap": "cap",
        "Pool": "pool-reserved",
        "Data": "data",
        "Limit": "limit",
    }
    for position, gpu in enumerate(worker["gpus"]):
        if worker["gpus"][1:] or gpu["cap"] is not None:
            yield {
                "Worker": worker["name"],
                "Device": str(position),
                "GPU": gpu_label(gpu),
            } | {
                heading: "" if gpu[key] is None else format_bytes(gpu[key])
                for heading, key in columns.items()
            }


def _pieces(worker: Facts) -> Iterator[tuple[str, str]]:
    for section, piece in worker["pieces"].items():
        figures = piece["figures"] | piece["status"]
        if section == usage.SHARE and (libraries := figures.pop("libraries", None)):
            figures |= {name: library["state"] for name, library in libraries.items()}
        elsewhere = {"problems", *_SHOWN_ELSEWHERE.get(section, ())}
        yield piece["asked"], in_force(piece["stands-down"], figures, elsewhere)


def in_force(
    is_inactive: bool,
    figures: Mapping[str, Any],
    leave_out: Container[str] = (),
    exact: bool = False,
) -> str:
    """A piece's figures as text, or why it is inactive ("stands-down")."""
    if reason := "the worker has no GPU" if is_inactive else figures.get("stands-down"):
        return f"no: {reason}"
    shown = {
        name: value
        for name, value in figures.items()
        if name not in leave_out and name != "stands-down"
    }
    return as_text(shown, exact=exact) or "yes"


def _dask(worker: Facts) -> Iterator[tuple[str, str]]:
    yield "tags", as_text(worker["tags"]) or "none"
    if worker["transports"]:
        yield "transports", as_text(worker["transports"])
    for name, value in worker["dask"].items():
        yield name, as_text(value, name)
    for name, settings in worker["plugins"].items():
        yield "plugin", f"{name} {as_text(settings)}".rstrip()
