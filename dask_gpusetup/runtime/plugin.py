"""A piece as a worker plugin."""

from __future__ import annotations

from dataclasses import dataclass

from dask_gpusetup.model.piece import BasePiece
from dask_gpusetup.runtime.plugin_stack import PiecePlugin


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
