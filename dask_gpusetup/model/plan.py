"""What a piece decides, and what it leaves behind when it has acted."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Plan:
    """What a piece decides for one slot, as plain data.

    ``env`` and ``config`` are set before any piece is applied, and last until the piece
    is undone. Where two plans set one name, the piece at the later stage wins.
    """

    env: Mapping[str, str] = field(default_factory=dict)
    #: Dask config, by dotted key.
    config: Mapping[str, Any] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)
    #: Resolved values, such as sizes in bytes, for `Piece.apply` and for reports.
    figures: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Applied:
    """What `Piece.apply` leaves behind. Every part is optional."""

    undo: Callable[[], object] = lambda: None
    #: Why the piece cannot be undone just now, or ``None`` if it can.
    obstacle: Callable[[], str | None] = lambda: None
    #: Live figures for reports, as plain data.
    status: Callable[[], Mapping[str, Any]] = dict

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            if not callable(given) or inspect.iscoroutinefunction(given):
                raise TypeError(
                    f"Applied({name}={given!r}) needs a plain function or a lambda"
                )
