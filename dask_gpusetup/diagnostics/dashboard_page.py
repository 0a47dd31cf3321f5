"""The dashboard page's Bokeh document."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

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

from dask_gpusetup.diagnostics.dashboard import SAMPLE_MS, SAMPLES
from dask_gpusetup.diagnostics.report import Report, problems_as_html
from dask_gpusetup.diagnostics.tables import used_memory, vacancy
from dask_gpusetup.diagnostics.text import escaped
from dask_gpusetup.diagnostics.usage import TIERS
from dask_gpusetup.diagnostics.workers import Entry, by_gpu

if TYPE_CHECKING:
    from dask_gpusetup.diagnostics.dashboard import ClusterWatch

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


def fill_document(doc: Any, watch: ClusterWatch) -> None:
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
        if new := watch.since(plotted_until):
            source.stream({name: [s[name] for s in new] for name in new[0]}, SAMPLES)
            plotted_until = new[-1]["time"]
        if (report := watch.report()) and report is not shown:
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


def _gpu(gpu: Entry, workers: list[Entry]) -> str:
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


def _worker(worker: Entry) -> str:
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
