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

    Parameters
    ----------
    env
        Environment variables. Names and values must be text.
    config
        Dask config, by dotted key.
    resources
        Dask resources for the worker to advertise.
    figures
        Resolved values, such as sizes in bytes, for `Piece.apply` and for reports.

    Examples
    --------
    >>> from dask_gpusetup import Plan
    >>> Plan(env={"CUPY_CACHE_DIR": "/scratch"}, resources={"CACHE": 1}).resources
    {'CACHE': 1}
    """

    env: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)
    figures: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Applied:
    """What `Piece.apply` leaves behind: three optional functions without arguments.

    Parameters
    ----------
    undo
        Takes back what ``apply`` did.
    obstacle
        Returns why the piece cannot be undone just now, or ``None`` if it can.
    status
        Returns a dict of plain data for `report`. Under ``"problems"`` it may list
        dicts with a ``kind``, a ``cause`` and a ``fix``, which are shown as problems.

    Raises
    ------
    TypeError
        If one of them cannot be called, or is ``async``.

    Examples
    --------
    >>> from dask_gpusetup import Applied
    >>> cache = {"kernel": b""}
    >>> applied = Applied(undo=cache.clear, status=lambda: {"entries": len(cache)})
    >>> applied.status()
    {'entries': 1}
    """

    undo: Callable[[], object] = lambda: None
    obstacle: Callable[[], str | None] = lambda: None
    status: Callable[[], Mapping[str, Any]] = dict

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            if not callable(given) or inspect.iscoroutinefunction(given):
                raise TypeError(
                    f"Applied({name}={given!r}) needs a plain function or a lambda"
                )
