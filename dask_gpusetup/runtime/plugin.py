"""A piece as a worker plugin."""

from __future__ import annotations

from collections.abc import Awaitable
from dataclasses import dataclass

from distributed import Worker, WorkerPlugin

from dask_gpusetup.model.piece import BasePiece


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
class Piece(BasePiece, PiecePlugin):
    """One concern of a GPU worker's set-up. Subclass it as a frozen dataclass.

    Check arguments in ``__post_init__``, without a GPU or a GPU library. Decide in
    `plan`, and act in `apply`.
    """

    def _pieces(self) -> tuple[Piece, ...]:
        return (self,)


# Subclasses derive their own section from their name only while this is empty.
Piece.section = ""
