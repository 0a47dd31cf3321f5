"""What is in force on one worker: its seat, and one piece of each kind."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

from distributed import Worker
from tornado.ioloop import PeriodicCallback

from dask_gpusetup.compat.monitor import refresh_gpu_monitor
from dask_gpusetup.compat.resources import set_resources
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.piece import (
    attribute_errors_to,
    in_order,
    is_inactive,
    plan_for,
)
from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.pieces.device_assignment import DeviceAssignment
from dask_gpusetup.runtime.environment import temporary_environment
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.rebind_device import late_move
from dask_gpusetup.runtime.slot_lease import Seat

_EXTENSION = "gpusetup"
_CLAIM_REFRESH_MS = 1000  # well within the patience of `claims.claim`


@dataclass(frozen=True)
class Entry:
    piece: Piece
    slot: Slot
    plan: Plan
    applied: Applied
    cleanup: ExitStack


class Record:
    """A worker extension, so it is the same whichever route a piece comes by."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.seat: Seat | None = None
        self.entries: dict[str, Entry] = {}
        self._tags: set[str] = set()

    @classmethod
    def find(cls, worker: Worker) -> Record | None:
        found: Record | None = worker.extensions.get(_EXTENSION)
        return found

    @classmethod
    def of(cls, worker: Worker) -> Record:
        if _EXTENSION not in worker.extensions:
            # From a later layer, since this is the one place on every route.
            from dask_gpusetup.diagnostics.on_worker import publish

            worker.extensions[_EXTENSION] = cls(worker)
            publish(worker.extensions[_EXTENSION])
        found: Record = worker.extensions[_EXTENSION]
        return found

    @property
    def pieces(self) -> dict[str, Piece]:
        return {section: entry.piece for section, entry in self.entries.items()}

    def sit(self, seat: Seat) -> None:
        self.seat = seat
        keep_claim = PeriodicCallback(seat.refresh, _CLAIM_REFRESH_MS)
        self.worker.periodic_callbacks["gpusetup-claim"] = keep_claim
        keep_claim.start()

    def change(self, changes: Mapping[str, Piece | None]) -> bool:
        """Put pieces in force by section, ``None`` for none. Whether that was news.

        If this raises, the pieces that were in force before still are.
        """
        merged = {**self.pieces, **changes}
        wanted = {section: p for section, p in merged.items() if p is not None}
        if wanted == self.pieces:
            return False
        ordered = in_order(wanted)
        assignment = next((p for p in ordered if isinstance(p, DeviceAssignment)), None)
        try:
            with ExitStack() as on_error:
                self._swap(ordered, self._slot(assignment, on_error), on_error)
                on_error.pop_all()
        finally:
            self._leave_seat_if_unused()
        if self.seat:
            refresh_gpu_monitor(self.worker, bool(self.seat.slot.device))
        self._write_tags()
        return True

    def _slot(self, assignment: DeviceAssignment | None, on_error: ExitStack) -> Slot:
        if self.seat is None:
            self.sit(Seat(assignment, move=late_move(self.worker)))
        assert self.seat is not None
        was_in_force = DeviceAssignment.section in self.entries
        if assignment is None and was_in_force and self.seat.slot.workers_per_gpu > 1:
            # The GPU outlasts the piece that chose it, but the division does not.
            assignment = replace(
                self.seat.assignment, workers_per_gpu=1, when_full="share"
            )
        if assignment is not None and assignment != self.seat.assignment:
            before = self.seat.assignment
            self.seat.change(assignment)
            on_error.callback(self.seat.change, before)
        return self.seat.slot

    def _swap(self, wanted: tuple[Piece, ...], slot: Slot, on_error: ExitStack) -> None:
        # Whatever can be refused is refused before anything is undone.
        plans = {piece.section: (piece, plan_for(piece, slot)) for piece in wanted}
        stale = [
            (entry.piece, entry.slot, entry.plan)
            for entry in reversed(self._in_order())
            if plans.get(entry.piece.section) != (entry.piece, entry.plan)
        ]
        for old, _, _ in stale:
            if obstacle := self.entries[old.section].applied.obstacle():
                successor, _ = plans.get(old.section, (old, None))
                raise SetupError(
                    f"{old!r} is in force, and {obstacle}",
                    "Release that and try again, or restart the workers first",
                    repr(successor),
                )

        for old, old_slot, old_plan in stale:
            self._undo(old)
            on_error.callback(self._restore, old, old_slot, old_plan)
        for piece, plan in plans.values():
            if piece.section not in self.entries:
                self._apply(piece, slot, plan)
                on_error.callback(self._undo, piece)

    def _in_order(self) -> list[Entry]:
        return [self.entries[piece.section] for piece in in_order(self.pieces)]

    def _apply(self, piece: Piece, slot: Slot, plan: Plan) -> None:
        with attribute_errors_to(piece), ExitStack() as cleanup:
            applied = None
            # The seat writes the assignment's variables, which outlast the piece.
            if not is_inactive(piece, slot) and not isinstance(piece, DeviceAssignment):
                cleanup.enter_context(temporary_environment(plan.env, plan.config))
                applied = piece.apply(self.worker, slot)
            applied = applied or Applied()
            cleanup.callback(applied.undo)
            entry = Entry(piece, slot, plan, applied, cleanup.pop_all())
        self.entries[piece.section] = entry

    def _restore(self, piece: Piece, slot: Slot, plan: Plan) -> None:
        try:
            self._apply(piece, slot, plan)
        except SetupError:
            logger.exception("Could not put %r back in force", piece)

    def _undo(self, piece: Piece) -> None:
        try:
            self.entries.pop(piece.section).cleanup.close()
        except Exception:
            logger.exception("Could not fully undo %r", piece)

    def _leave_seat_if_unused(self) -> None:
        # Once CUDA has started, the process is on that GPU whatever is undone.
        if self.seat and not self.entries and not driver.started_on():
            self.worker.periodic_callbacks.pop("gpusetup-claim").stop()
            self.seat.release()
            self.seat = None

    def _write_tags(self) -> None:
        present = self.worker.state.total_resources
        users_own = {k: v for k, v in present.items() if k not in self._tags}
        planned: dict[str, float] = {}
        for entry in self._in_order():
            planned.update(entry.plan.resources)
        self._tags = planned.keys() - users_own.keys()
        set_resources(self.worker, planned | users_own)

    def describe(self) -> dict[str, Any]:
        """The slot, and each piece as asked for and as in force, as plain data."""
        return {
            "slot": _describe_slot(self.seat.slot) if self.seat else None,
            "pieces": {
                entry.piece.section: {
                    "asked": repr(entry.piece),
                    "stands-down": is_inactive(entry.piece, entry.slot),
                    "figures": dict(entry.plan.figures),
                    "status": dict(entry.applied.status()),
                }
                for entry in self._in_order()
            },
        }

    def close(self) -> None:
        """Called by the closing worker, whose process may live on."""
        for entry in reversed(self._in_order()):
            if not entry.applied.obstacle():
                self._undo(entry.piece)
        self._leave_seat_if_unused()
        if self.seat:
            self.seat.release_claim()


def _describe_slot(slot: Slot) -> dict[str, Any]:
    # Each peer's list of CPUs would be most of the answer.
    peers = [{"uuid": peer.uuid} for peer in slot.peers]
    return asdict(replace(slot, peers=())) | {"peers": peers}
