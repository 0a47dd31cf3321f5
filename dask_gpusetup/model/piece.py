"""What a piece is: a value that plans, acts, and can be undone."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import dask
from distributed import Worker, WorkerPlugin

from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.model.slot import Slot


@dataclass(frozen=True)
class Plan:
    """What a piece decides for one slot, as plain data.

    ``env``, ``config`` and ``resources`` are put in force before `Piece.apply` is
    called, and taken back after the piece is undone.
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


class PiecePlugin(WorkerPlugin):
    """The worker plugin that both a single piece and a whole set-up are.

    It has no ``name``, so each registration gets its own. Under a shared one Dask
    would forget the old registration before the new one was known to work.
    """

    def _pieces(self) -> tuple[Piece, ...]:
        raise NotImplementedError

    def setup(self, worker: Worker) -> Awaitable[None]:
        from dask_gpusetup.runtime.plugin_stack import Registrations

        return Registrations.of(worker).add(self)

    def teardown(self, worker: Worker) -> Awaitable[None]:
        from dask_gpusetup.runtime.plugin_stack import Registrations

        return Registrations.of(worker).remove(self)


@dataclass(frozen=True, repr=False)
class Piece(PiecePlugin):
    """One concern of a GPU worker's set-up. Subclass it as a frozen dataclass.

    Check arguments in ``__post_init__``, without a GPU or a GPU library. Decide in
    `plan`, and act in `apply`.
    """

    #: The piece's kind, of which a worker has one. By default from the class's name.
    section: ClassVar[str] = ""
    #: Pieces run from the lowest stage to the highest.
    stage: ClassVar[int] = 60
    #: Whether the piece stands down on a worker without a GPU.
    needs_gpu: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.section:
            word_starts = r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
            cls.section = re.sub(word_starts, "-", cls.__name__).lower()

    def plan(self, slot: Slot) -> Plan:
        """Decide what to do for ``slot``, looking at nothing else and doing nothing."""
        return Plan()

    def apply(self, worker: Worker, slot: Slot) -> Applied | None:
        """Act inside the worker. If this raises, it must have changed nothing."""
        return None

    def conflict(self, other: Piece) -> str | None:
        """Why this piece cannot go with ``other``, and the fix; ``None`` if it can."""
        return None

    def _pieces(self) -> tuple[Piece, ...]:
        return (self,)

    def _normalise(self, **checks: Callable[[Any], Any]) -> None:
        """Replace each named argument by its normal form, or raise `ConfigError`."""
        for name, check in checks.items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, check(value))
            except ValueError as error:
                message = f"{type(self).__name__}: {name}={value!r} {error}"
                raise ConfigError(message) from None

    def __repr__(self) -> str:
        given = ", ".join(f"{k}={v!r}" for k, v in arguments(self).items())
        return f"{type(self).__name__}({given})"


def arguments(piece: Piece) -> dict[str, Any]:
    """The arguments of ``piece`` that are not at their defaults."""
    return {
        argument.name: getattr(piece, argument.name)
        for argument in dataclasses.fields(piece)
        if argument.init and getattr(piece, argument.name) != argument.default
    }


def stands_down(piece: Piece, slot: Slot) -> bool:
    return piece.needs_gpu and slot.device is None


def plan_for(piece: Piece, slot: Slot) -> Plan:
    """The plan that counts: empty for a piece that stands down."""
    with blaming(piece):
        return Plan() if stands_down(piece, slot) else piece.plan(slot)


@contextmanager
def in_effect(plan: Plan) -> Iterator[None]:
    """Set a plan's environment variables and Dask config for a block."""
    before = {name: os.environ[name] for name in plan.env if name in os.environ}
    try:
        os.environ.update(plan.env)
        with dask.config.set(plan.config):
            yield
    finally:
        for name in plan.env:
            os.environ.pop(name, None)
        os.environ.update(before)


def in_order(pieces: Mapping[str, Piece]) -> tuple[Piece, ...]:
    """Pieces by section, in running order. Raises `ConfigError` if two conflict."""
    ordered = tuple(sorted(pieces.values(), key=lambda p: (p.stage, p.section)))
    for piece in ordered:
        for other in ordered:
            if other is not piece and (reason := piece.conflict(other)):
                raise ConfigError(f"{piece!r} contradicts {other!r}: {reason}")
    return ordered


@contextmanager
def blaming(piece: Piece) -> Iterator[None]:
    """Turn whatever goes wrong in a block into a `SetupError` that names ``piece``."""
    try:
        yield
    except SetupError as error:
        error.piece = error.piece or repr(piece)
        raise
    except Exception as error:
        raise SetupError(
            f"{type(error).__name__}: {error}",
            f"Mend that, or leave the piece out (gpusetup.{piece.section}: false)",
            repr(piece),
        ) from error
