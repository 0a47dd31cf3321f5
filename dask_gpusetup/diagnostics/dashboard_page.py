"""The dashboard page's Bokeh document."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

from bokeh.layouts import row
from bokeh.models import (
    AdaptiveTicker,
    ColumnDataSource,
    DataRange1d,
    DatetimeTickFormatter,
    NumeralTickFormatter,
    Range1d,
)
from bokeh.models.annotations.legends import Legend
from bokeh.plotting import figure

from dask_gpusetup.diagnostics import dashboard_cards as cards
from dask_gpusetup.diagnostics.dashboard_data import (
    SAMPLE_SECONDS,
    WINDOW_SECONDS,
    DashboardData,
    Sample,
)
from dask_gpusetup.diagnostics.report import problems_as_html
from dask_gpusetup.diagnostics.text import as_time, printable
from dask_gpusetup.diagnostics.usage import TIERS

_TIER_COLOURS = ("#3b7dd8", "#7fc4b0", "#8c8c8c")
_OTHER_COLOURS = ("#3b7dd8", "#5aa58f", "#9a7fc4", "#8c8c8c")
_LONGEST_LABEL = 21
# In pixels. Where two plots of this width do not fit, one goes below the other.
_NARROWEST_PLOT = 480


def fill_document(doc: Any, data: DashboardData) -> None:
    tiers = ColumnDataSource({name: [] for name in ("time", *TIERS)}, name="tiers")
    traffic = ColumnDataSource(_lines([]), name="traffic")
    window = Range1d()
    # The script in `dashboard_frame` shows these texts.
    texts = ColumnDataSource(name="texts")
    plotted_until = 0.0

    def update() -> None:
        nonlocal plotted_until
        history, latest = data.look()
        now = time.time()
        window.update(start=(now - WINDOW_SECONDS) * 1000, end=now * 1000)
        if new := [sample for sample in history if sample.time > plotted_until]:
            columns = {tier: [sample.tiers[tier] for sample in new] for tier in TIERS}
            times = [sample.time * 1000 for sample in new]
            tiers.stream({"time": times, **columns}, len(history))
            plotted_until = new[-1].time
        traffic.data = _lines(history)
        if latest:
            report, made = latest
            rates = history[-1].gpu_rates if history else {}
            texts.data = {
                "time": [as_time(made)],
                "problems": [problems_as_html(report)],
                "hosts": [cards.as_html(report, rates)],
                "record": [cards.record_as_html(report)],
            }

    update()
    plots = [_tier_plot(tiers, window), _traffic_plot(traffic, window)]
    doc.title = "Dask: GPU workers"
    wrapping = {"flex-wrap": "wrap"}
    doc.add_root(row(plots, sizing_mode="stretch_width", styles=wrapping, tags=[texts]))
    doc.add_periodic_callback(update, SAMPLE_SECONDS * 1000)


def _lines(history: list[Sample]) -> dict[str, Any]:
    """A line for each of the few workers that have moved the most, busiest first."""
    totals: Counter[str] = Counter()
    for sample in history:
        totals.update(sample.rates)
    colours = (cards.BUSY_COLOUR, *_OTHER_COLOURS)
    shown = [name for name, _ in totals.most_common(len(colours))]
    labels = [f"worker {printable(name)[-_LONGEST_LABEL:]}" for name in shown]
    # Without any line, Bokeh would draw no axes either.
    lines = list(zip(shown, labels, colours, strict=False)) or [("", "none", "#ccc")]
    return {
        "xs": [[sample.time * 1000 for sample in history] for _ in lines],
        "ys": [[sample.rates.get(n, 0) for sample in history] for n, _, _ in lines],
        "label": [label for _, label, _ in lines],
        "colour": [colour for _, _, colour in lines],
        "width": [3 if colour == cards.BUSY_COLOUR else 1.5 for _, _, colour in lines],
    }


def _plot(title: str, window: Range1d) -> Any:
    plot = figure(
        title=title,
        x_axis_type="datetime",
        x_axis_label=f"The last {WINDOW_SECONDS // 60} minutes (UTC)",
        x_range=window,
        y_range=DataRange1d(start=0, min_interval=2**20),
        toolbar_location=None,
        tools="",
        height=250,
        min_width=_NARROWEST_PLOT,
        sizing_mode="stretch_width",
    )
    # Beside the data, which it would otherwise hide.
    legend = Legend(location="top", label_text_font_size="11px", margin=0)
    legend.update(padding=4, border_line_color=None, background_fill_alpha=0)
    plot.add_layout(legend, "right")
    scales = ("seconds", "minsec", "minutes", "hourmin", "hours", "days")
    formats: dict[str, Any] = dict.fromkeys(scales, "%H:%M:%S")
    plot.xaxis.formatter = DatetimeTickFormatter(**formats)
    plot.yaxis.ticker = AdaptiveTicker(base=1024, mantissas=[2**n for n in range(10)])
    plot.yaxis.formatter = NumeralTickFormatter(format="0.0 b")
    return plot


def _tier_plot(source: ColumnDataSource, window: Range1d) -> Any:
    plot = _plot("Device data by tier, over all workers", window)
    plot.varea_stack(
        list(TIERS),
        x="time",
        color=_TIER_COLOURS,
        legend_label=[f"on {tier}" for tier in TIERS],
        source=source,
    )
    return plot


def _traffic_plot(source: ColumnDataSource, window: Range1d) -> Any:
    plot = _plot("Spill traffic per second, busiest workers", window)
    plot.multi_line(
        "xs",
        "ys",
        line_color="colour",
        line_width="width",
        legend_field="label",
        source=source,
    )
    return plot
