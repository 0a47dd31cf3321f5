"""A piece as a worker plugin."""

from __future__ import annotations

from dataclasses import dataclass

from dask_gpusetup.model.piece import BasePiece
from dask_gpusetup.runtime.plugin_stack import PiecePlugin


@dataclass(frozen=True, repr=False)
class Piece(BasePiece, PiecePlugin):
    """One concern of a GPU worker's set-up, as an immutable value and a worker plugin.

    Subclass it as a frozen dataclass. Check arguments in ``__post_init__``, without a
    GPU or a GPU library. Decide in `plan`, and act in `apply`. Give the piece to a
    `GPUSetup` or to ``Client.register_plugin``.

    Notes
    -----
    A worker has one piece of each kind, which `section` names. The one that was
    registered last is in force, and unregistering it brings back the one before.
    Test a piece of your own with `dask_gpusetup.testing.check_piece`.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from dask_gpusetup import Piece, Plan, Slot
    >>> @dataclass(frozen=True)
    ... class Threads(Piece):
    ...     count: int = 1
    ...
    ...     def plan(self, slot):
    ...         return Plan(env={"OMP_NUM_THREADS": str(self.count)})
    >>> Threads(4).plan(Slot()).env
    {'OMP_NUM_THREADS': '4'}
    """

    def _pieces(self) -> tuple[Piece, ...]:
        return (self,)


# Subclasses derive their own section from their name only while this is empty.
Piece.section = ""
