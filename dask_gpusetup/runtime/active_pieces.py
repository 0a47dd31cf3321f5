"""The pieces that have been applied to a worker, and how to undo each."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distributed import Worker

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.piece import (
    BasePiece,
    attribute_errors_to,
    in_order,
    is_inactive,
)
from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage


@dataclass(frozen=True)
class Step:
    """A piece with its slot and plan. If any of them changes, it is applied anew."""

    piece: BasePiece
    slot: Slot
    plan: Plan


class ActivePieces:
    """A worker's applied pieces: at most one for each section, or kind of piece."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._steps: dict[str, Step] = {}
        #: By section, what applying the piece returned.
        self.applied: dict[str, Applied] = {}

    @property
    def steps(self) -> dict[str, Step]:
        """By section, in running order."""
        pieces = in_order(step.piece for step in self._steps.values())
        return {piece.section: self._steps[piece.section] for piece in pieces}

    @property
    def pieces(self) -> dict[str, BasePiece]:
        return {section: step.piece for section, step in self.steps.items()}

    @property
    def plans(self) -> list[Plan]:
        return [step.plan for step in self.steps.values()]

    def stale(self, wanted: Sequence[Step]) -> list[Step]:
        """The steps that are not among ``wanted``, in the order to undo them."""
        return [step for step in reversed(self.steps.values()) if step not in wanted]

    def missing(self, wanted: Sequence[Step]) -> list[Step]:
        return [step for step in wanted if step not in self._steps.values()]

    def check_can_become(self, wanted: Sequence[Step]) -> None:
        """Raise `SetupError` if a stale step must stay, or a new one comes too late."""
        successors = {step.piece.section: step.piece for step in wanted}
        for old in (step.piece for step in self.stale(wanted)):
            if obstacle := self.applied[old.section].obstacle():
                raise SetupError(
                    f"{old!r} is active, and {obstacle}",
                    "Release that and try again, or restart the workers first",
                    repr(successors.get(old.section, old)),
                )
        for step in self.missing(wanted):
            if inspect.iscoroutinefunction(step.piece.apply):
                raise SetupError(
                    "its apply is a coroutine, and would never be awaited",
                    "Write it with def, not async def",
                    repr(step.piece),
                )
            if must_precede_driver(step) and driver.started_on():
                raise SetupError(
                    "it must run before CUDA starts, and CUDA has started here",
                    "Give it to the workers as they start, or register "
                    "setup.nanny_plugin()",
                    repr(step.piece),
                )

    async def apply_off_the_loop(self, step: Step) -> None:
        """Like `apply`, but run the part that waits for the GPU in a thread."""
        with attribute_errors_to(step.piece):
            begin = step.piece._begin_apply
            rest = await asyncio.to_thread(begin, self._worker, step.slot)
        self.apply(step, rest)

    def apply(self, step: Step, rest: Callable[[], Any] | None = None) -> None:
        piece, applied = step.piece, None
        if not is_inactive(piece, step.slot):
            with attribute_errors_to(piece):
                applied = rest() if rest else piece.apply(self._worker, step.slot)
                if not isinstance(applied, Applied | None):
                    raise SetupError(
                        f"its apply returned {applied!r}",
                        "Return None, or an Applied such as Applied(undo=function)",
                    )
        self._steps[piece.section] = step
        self.applied[piece.section] = applied or Applied()

    def undo(self, step: Step) -> None:
        """Forget the step even if its own undo fails. This never raises."""
        if not self._steps.pop(step.piece.section, None):
            return  # The worker has closed in the middle of a change.
        try:
            self.applied.pop(step.piece.section).undo()
        except Exception:  # a third party's undo. The other pieces must be undone.
            logger.exception("Could not fully undo %r", step.piece)

    def undo_what_can_be(self) -> None:
        for step in self.stale([]):
            if not self.applied[step.piece.section].obstacle():
                self.undo(step)

    def describe(self) -> dict[str, Any]:
        """Each piece as asked for and as it is now, as plain data."""
        return {
            section: {
                "asked": repr(step.piece),
                "stands-down": is_inactive(step.piece, step.slot),
                "figures": dict(step.plan.figures),
                "status": dict(self.applied[section].status()),
            }
            for section, step in self.steps.items()
        }


def waits_for_gpu(step: Step) -> bool:
    has_slow_part = type(step.piece)._begin_apply is not BasePiece._begin_apply
    return has_slow_part and not is_inactive(step.piece, step.slot)


def must_precede_driver(step: Step) -> bool:
    # `is`, since a plain number equal to the stage only sets the piece's order.
    is_early = step.piece.stage is Stage.BEFORE_CUDA
    return is_early and not is_inactive(step.piece, step.slot)
