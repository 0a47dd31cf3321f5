"""Values and tables as text, in which a user's names are never markup."""

from __future__ import annotations

import html
import io
import itertools
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dask.utils import format_bytes

_GAP = "  "
_ENDINGS_OF_SIZES = (
    *("allocated", "bytes", "limit", "maximum", "memory", "reserved", "size"),
    *("threshold", "share", "cap", "context"),
)


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def printable(value: object) -> str:
    """Text with its control characters spelled out, so that no terminal obeys them."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def ranges(numbers: Iterable[int]) -> str:
    """``0-3,8`` for 0, 1, 2, 3 and 8."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)


def as_text(value: Any, name: str = "", exact: bool = False) -> str:
    """A setting or a figure. Its ``name`` tells whether it is a size or some CPUs."""
    if isinstance(value, Mapping):
        parts = (f"{k}={as_text(v, str(k), exact)}" for k, v in value.items())
        return " ".join(parts)
    if isinstance(value, list | tuple):
        if name in ("cpus", "cores") and all(isinstance(cpu, int) for cpu in value):
            return ranges(value) or "any"
        return ",".join(as_text(item) for item in value) or "none"
    if type(value) is int and name.lower().endswith(_ENDINGS_OF_SIZES):
        size: str = format_bytes(value)
        return f"{value} ({size})" if exact and value >= 1024 else size
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower() if value is None or type(value) is bool else str(value)


def as_time(seconds_since_epoch: float) -> str:
    return time.strftime("%H:%M:%S UTC on %d %b", time.gmtime(seconds_since_epoch))


def with_units(text: str) -> str:
    """Write ``limit=1048576`` and ``1048576 bytes`` in a text as ``1.00 MiB``."""
    text = re.sub(
        r"\b([\w-]+)=([0-9]{4,20})\b(?![.][0-9])",
        lambda found: f"{found[1]}={as_text(int(found[2]), found[1])}",
        text,
    )
    return re.sub(
        r"\b([0-9]{1,3}(?:,?[0-9]{3}){1,6}) bytes\b",
        lambda found: format_bytes(int(found[1].replace(",", ""))),
        text,
    )


def table_as_text(
    headings: Sequence[str], rows: Iterable[Sequence[object]], width: int | None = None
) -> str:
    """Columns that are folded to fit in ``width``, and never cut short."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if width is not None and sum(widths) + len(_GAP) * (len(widths) - 1) > width:
        return _folded(lines, width)
    # By hand, since Rich takes most of a second over a few hundred rows.
    return "\n".join(
        _GAP.join(
            cell + " " * (room - cell_len(cell))
            for cell, room in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    )


def _folded(lines: list[list[str]], width: int) -> str:
    from rich import console, table, text

    columns = (table.Column(text.Text(name), overflow="fold") for name in lines[0])
    folding = table.Table(*columns, box=None, pad_edge=False)
    for line in lines[1:]:
        folding.add_row(*map(text.Text, line))
    output = io.StringIO()
    console.Console(
        file=output, width=width, color_system=None, force_jupyter=False
    ).print(folding)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def escaped(value: object) -> str:
    return html.escape(printable(value))


def prose_as_html(text: str) -> str:
    """Escape a sentence, and set what it has between backticks as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped(text))


def table_as_html(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        start = f'<{tag} style="text-align: left; padding: 2px 8px">'
        return f"<tr>{''.join(f'{start}{escaped(c)}</{tag}>' for c in cells)}</tr>"

    body = "".join(row("td", cells) for cells in table.rows)
    return (
        f"<h4>{escaped(table.title)}</h4><table>"
        f"<thead>{row('th', table.headings)}</thead><tbody>{body}</tbody></table>"
    )
