"""How the commands print."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

from dask_gpusetup.diagnostics.text import printable, table_as_text
from dask_gpusetup.errors import ConfigError, SetupError


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ConfigError, SetupError) as error:
        raise click.ClickException(printable(error)) from None


def terminal_width() -> int | None:
    """The terminal's columns, or ``None`` in a pipe, where rows should not wrap."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print cells as plain text, never as markup, and never cut short."""
    click.echo(table_as_text(headings, rows, terminal_width()))


def print_json(data: object, one_line: bool = False) -> None:
    click.echo(json.dumps(data, indent=None if one_line else 2, default=str))
