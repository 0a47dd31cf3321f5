"""How the commands print."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dask_gpusetup._errors import ConfigError, SetupError

_WIDTH_IN_A_PIPE = 1000


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ConfigError, SetupError) as error:
        raise click.ClickException(str(error)) from None


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print cells as plain text, never as markup, and never cut short."""
    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_PIPE
    console.print(table)


def ranges(numbers: Iterable[int]) -> str:
    """``0-3,8`` for 0, 1, 2, 3 and 8."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)
