"""Each host's GPUs and their workers, as HTML for the dashboard page."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from dask.utils import format_bytes

from dask_gpusetup.diagnostics.incidents import faulty_since
from dask_gpusetup.diagnostics.report import Report
from dask_gpusetup.diagnostics.tables import record_tables, used_memory, vacancy
from dask_gpusetup.diagnostics.text import as_time, escaped, table_as_html
from dask_gpusetup.diagnostics.worker_problems import problems_of
from dask_gpusetup.diagnostics.workers import Facts, by_gpu, use_of

BUSY_COLOUR = "#e8710a"
STYLE = """
:host { display: block; margin: 5px; font-size: 13px; }
h3 { margin: 6px 0; }
p { margin: 0; display: var(--when-fresh, block); }
ul { margin: 0; padding: 0; list-style: none; }
li { margin-bottom: 4px; padding: 5px 8px; border-left: 4px solid #d9a400;
     background: #fff8e0; overflow-wrap: anywhere; }
li.fault { border-color: #a3261c; background: #fdeceb; }
code { padding: 0 3px; background: #0001; }
.gpus { display: grid; grid-template-columns: repeat(auto-fill, minmax(235px, 1fr));
        gap: 8px; margin-bottom: 12px; }
.gpu { padding: 8px; border: 1px solid #ccc; border-radius: 4px; background: white;
       overflow-wrap: anywhere; }
.vacant { color: #777; background: none; border-style: dashed; }
.faulty { color: black; background: #fdeceb; border: 2px solid #a3261c; }
.bar { height: 8px; margin: 4px 0 2px; background: #e4e4e4; }
.bar div { height: 100%; background: #8c8c8c; }
.worker { margin-top: 6px; padding: 4px 6px; border-left: 4px solid #ddd; }
.worker .bar div { background: #3b7dd8; }
.busy { border-color: BUSY_COLOUR; background: #fff1e4; }
.busy tr:last-child { color: #a84f00; font-weight: bold; }
.state { color: #a3261c; font-weight: bold; }
small { display: block; color: #555; font-size: 12px; }
table { width: 100%; border-spacing: 0; color: #444; font: 12px/1.3 sans-serif; }
td { padding: 0; }
td + td { text-align: right; }
.record { display: flex; flex-wrap: wrap; gap: 0 32px; padding-bottom: 12px; }
.record h4 { margin: 6px 0; font-size: 15px; }
.record table { width: auto; color: black; font-size: 13px; }
.record td:first-child { overflow-wrap: anywhere; }
.record th { border-bottom: 1px solid #ccc; }
small.uuid { font-size: 10px; white-space: nowrap; overflow: hidden;
             text-overflow: ellipsis; }
""".replace("BUSY_COLOUR", BUSY_COLOUR)


def as_html(report: Report, rates: Mapping[tuple[str, int], float]) -> str:
    """Draw the GPUs. ``rates`` is spill traffic, by worker and GPU position."""
    busiest = max(rates.values(), default=0)

    def listed(workers: list[Facts], gpu: Facts | None = None) -> str:
        return "".join(
            _worker(w, use_of(w, gpu) if gpu else {}, rates, busiest) for w in workers
        )

    users = by_gpu(report.workers)
    cards = [
        (gpu["host"], _gpu(gpu, listed(users.get(gpu["uuid"], []), gpu)))
        for gpu in report.gpus
    ]
    without = (worker for worker in report.workers if not worker["gpu"])
    for host, workers in itertools.groupby(without, lambda worker: worker["host"]):
        cards.append(
            (host, f'<div class="gpu"><b>No GPU</b>{listed([*workers])}</div>')
        )
    cards.sort(key=lambda card: card[0])
    hosts = "".join(
        f"<h3>{escaped(host)}</h3>"
        f'<div class="gpus">{"".join(card for _, card in on_host)}</div>'
        for host, on_host in itertools.groupby(cards, lambda card: card[0])
    )
    return hosts or "<p>There are no workers.</p>"


def record_as_html(report: Report) -> str:
    shown = (table for table in record_tables(report.record) if table.rows)
    tables = "".join(f"<div>{table_as_html(table)}</div>" for table in shown)
    return f'<div class="record">{tables}</div>'


def _bar(used: int | None, total: int | None) -> str:
    full = min((used or 0) / total, 1) if total else 0
    return f'<div class="bar"><div style="width: {full:.0%}"></div></div>'


def _gpu(gpu: Facts, workers: str) -> str:
    notes, kind = [], "" if workers else " vacant"
    if since := faulty_since(gpu):
        notes, kind = [f"Faulty, first seen at {since}"], " faulty"
    if deaths := gpu["dead-contexts"]:
        last = f"at {as_time(deaths[-1]['time'])}"
        many = f"{len(deaths)} contexts died, the last"
        notes.append(f"{many if deaths[1:] else 'A context died'} {last}")
    states = "".join(f'<div class="state">{note}</div>' for note in notes)
    users = workers or ("" if since else escaped(vacancy(gpu)))
    return (
        f'<div class="gpu{kind}">'
        f"<b>GPU {escaped(gpu['index'])}</b> {escaped(gpu['model'])}"
        f'<small class="uuid">{escaped(gpu["uuid"])}</small>'
        f"{_bar(gpu['used'], gpu['total'])}<small>{used_memory(gpu)}</small>"
        f"<div>{states}</div>{users}</div>"
    )


def _worker(
    worker: Facts, use: Facts, rates: Mapping[tuple[str, int], float], busiest: float
) -> str:
    """Draw a worker on one GPU's card. ``use`` is that GPU's entry in its "gpus".

    Its data on the host and on disk is shown only on its first GPU's card.
    """
    parts = [
        f"<b>Worker {escaped(worker['name'])}</b> {escaped(worker['group'] or '')}"
    ]
    position, count = worker["gpus"].index(use) if use else 0, len(worker["gpus"])
    if count > 1:
        parts.append(f"<small>its device {position}, of {count} GPUs</small>")
    states = [] if worker["state"] == "running" else [worker["state"]]
    states += [problem.topic for problem in problems_of(worker)]
    parts.append(
        f'<div class="state">{escaped(", ".join(dict.fromkeys(states)))}</div>'
    )
    if use.get("limit"):
        parts.append(_bar(use["data"], use["limit"]))
    names = {"cap": "cap", "limit": "device limit", "data": "on device"}
    sizes = {name: use[key] for key, name in names.items() if use.get(key) is not None}
    tiers, traffic = {} if position else worker["memory"] or {}, use.get("moved") or {}
    rate = rates.get((worker["name"], position), 0)
    for tier, nbytes in tiers.items():
        if tier != "device" or count < 2:  # A heartbeat has only these totals.
            sizes[f"on {tier}"] = nbytes
    sizes |= {f"{way}ed so far": nbytes for way, nbytes in traffic.items()}
    figures = {name: format_bytes(nbytes) for name, nbytes in sizes.items()}
    if traffic:
        figures["traffic now"] = f"{format_bytes(int(rate))}/s"
    rows = "".join(f"<tr><td>{name}<td>{value}" for name, value in figures.items())
    busy = " busy" if traffic and rate > busiest / 2 else ""
    return f'<div class="worker{busy}">{"".join(parts)}<table>{rows}</table></div>'
