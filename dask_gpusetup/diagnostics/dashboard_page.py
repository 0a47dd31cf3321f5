"""The dashboard page: its data, and its Bokeh document."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from typing import Any

from bokeh.layouts import column
from bokeh.models import (
    AdaptiveTicker,
    ColumnDataSource,
    DataRange1d,
    NumeralTickFormatter,
)
from bokeh.models.widgets.markups import Div
from bokeh.plotting import figure
from dask.utils import format_bytes
from distributed import Scheduler

from dask_gpusetup.diagnostics.report import Report, ask_workers, problems_as_html
from dask_gpusetup.diagnostics.tables import used_memory, vacancy
from dask_gpusetup.diagnostics.text import escaped
from dask_gpusetup.diagnostics.usage import TIERS
from dask_gpusetup.diagnostics.worker_facts import NAME
from dask_gpusetup.diagnostics.workers import Facts, by_gpu

SAMPLE_MS = 1000
SAMPLES = 1800
_REPORT_SECONDS = 3
_COLOURS = ("#3b7dd8", "#f0a04b", "#8c8c8c")
_STYLE = """
.bk-clearfix { display: block !important; width: 100%; }
h3 { margin: 14px 0 6px; }
li { color: #a3261c; }
.gpus { display: flex; flex-wrap: wrap; gap: 10px; }
.gpu { width: 270px; padding: 8px 10px; border: 1px solid #ccc; border-radius: 4px;
       background: white; overflow-wrap: anywhere; }
.vacant { color: #777; background: none; border-style: dashed; }
.bar { height: 8px; margin: 6px 0 2px; background: #e4e4e4; }
.bar div { height: 100%; background: #3b7dd8; }
.worker { margin-top: 6px; }
small { color: #666; }
"""


class DashboardData:
    """What the page shows, shared by all who have it open.

    Bokeh may call `since` and `report` from threads of its own.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._report: Report | None = None
        self._next_report = 0.0
        #: The time in milliseconds, and the cluster's bytes in each tier.
        self._history: deque[dict[str, float]] = deque(maxlen=SAMPLES)

    def sample(self) -> None:
        """Add up the latest heartbeats, which asks nothing of the workers."""
        totals = dict.fromkeys(TIERS, 0.0)
        for worker in self._scheduler.workers.values():
            if tiers := worker.metrics.get(NAME, {}).get("memory"):
                for tier in TIERS:
                    totals[tier] += tiers[tier]
        self._history.append({"time": time.time() * 1000, **totals})

    def since(self, milliseconds: float) -> list[dict[str, float]]:
        # Read a copy, made in one step, since `sample` may be adding to it.
        return [s for s in self._history.copy() if s["time"] > milliseconds]

    def report(self) -> Report | None:
        """The latest report. Workers are asked only while somebody calls this."""
        self._scheduler.loop.add_callback(self._refresh)
        return self._report

    async def _refresh(self) -> None:
        if time.monotonic() < self._next_report:
            return
        self._next_report = math.inf
        try:
            self._report = await ask_workers(self._scheduler, _REPORT_SECONDS)
        finally:
            self._next_report = time.monotonic() + _REPORT_SECONDS


def fill_document(doc: Any, data: DashboardData) -> None:
    source = ColumnDataSource({name: [] for name in ("time", *TIERS)})
    hosts = Div(
        text="Asking the workers...",
        disable_math=True,
        stylesheets=[_STYLE],
        sizing_mode="stretch_width",
    )
    plotted_until = 0.0
    shown: Report | None = None

    def update() -> None:
        nonlocal plotted_until, shown
        if new := data.since(plotted_until):
            source.stream({name: [s[name] for s in new] for name in new[0]}, SAMPLES)
            plotted_until = new[-1]["time"]
        if (report := data.report()) and report is not shown:
            hosts.text, shown = _as_html(report), report

    update()
    doc.title = "Dask: GPU set-up"
    doc.add_root(column(_memory_plot(source), hosts, sizing_mode="stretch_width"))
    doc.add_periodic_callback(update, SAMPLE_MS)


def _memory_plot(source: ColumnDataSource) -> Any:
    plot = figure(
        title="Device data by tier, over all workers",
        x_axis_type="datetime",
        x_range=DataRange1d(range_padding=0),
        y_range=DataRange1d(start=0, min_interval=2**20),
        tools="xpan,xwheel_zoom,reset",
        height=280,
        sizing_mode="stretch_width",
    )
    plot.varea_stack(
        list(TIERS),
        x="time",
        color=_COLOURS,
        legend_label=[f"on {tier}" for tier in TIERS],
        source=source,
    )
    plot.yaxis.ticker = AdaptiveTicker(base=1024, mantissas=[2**n for n in range(10)])
    plot.yaxis.formatter = NumeralTickFormatter(format="0.0 b")
    plot.legend.location = "top_left"
    return plot


def _as_html(report: Report) -> str:
    users = by_gpu(report.workers)
    cards = [
        (gpu["host"], _gpu(gpu, users.get(gpu["uuid"], []))) for gpu in report.gpus
    ]
    without = (worker for worker in report.workers if not worker["gpu"])
    for host, workers in itertools.groupby(without, lambda worker: worker["host"]):
        listed = "".join(map(_worker, workers))
        cards.append((host, f'<div class="gpu"><b>No GPU</b>{listed}</div>'))
    cards.sort(key=lambda card: card[0])
    hosts = "".join(
        f"<h3>{escaped(host)}</h3>"
        f'<div class="gpus">{"".join(card for _, card in on_host)}</div>'
        for host, on_host in itertools.groupby(cards, lambda card: card[0])
    )
    return problems_as_html(report) + (hosts or "<p>There are no workers.</p>")


def _gpu(gpu: Facts, workers: list[Facts]) -> str:
    full = gpu["used"] / gpu["total"] if gpu["total"] else 0
    return (
        f'<div class="gpu{"" if workers else " vacant"}">'
        f"<b>GPU {escaped(gpu['index'])}</b> {escaped(gpu['model'])}<br>"
        f"<small>{escaped(gpu['uuid'])}</small>"
        f'<div class="bar"><div style="width: {full:.0%}"></div></div>'
        f"<small>{used_memory(gpu)}</small>"
        + (
            "".join(map(_worker, workers))
            or f'<div class="worker">{vacancy(gpu)}</div>'
        )
        + "</div>"
    )


def _worker(worker: Facts) -> str:
    notes = [worker["group"], worker["state"] != "running" and worker["state"]]
    tiers = ", ".join(
        f"{tier} {format_bytes(nbytes)}"
        for tier, nbytes in (worker["memory"] or {}).items()
    )
    return (
        f'<div class="worker"><b>{escaped(worker["name"])}</b> '
        f"{escaped(', '.join(filter(None, notes)))}<br><small>{escaped(tiers)}</small>"
        "</div>"
    )
