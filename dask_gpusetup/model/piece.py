"""A piece as a value: it plans, acts, and can be undone."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.sizes import FewBytes
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.values import shown

if TYPE_CHECKING:
    from distributed import Worker


@dataclass(frozen=True, repr=False)
class BasePiece:
    """All that the runtime needs of a piece. `Piece` makes it a worker plugin too."""

    #: The piece's kind, of which a worker has one. By default from the class's name.
    section: ClassVar[str] = ""
    #: Pieces run from the lowest `Stage` to the highest.
    stage: ClassVar[int] = Stage.DEFAULT
    #: Whether the piece is inactive on a worker without a GPU.
    needs_gpu: ClassVar[bool] = True
    #: Whether the piece looks at its slot. If this and `needs_gpu` are false for all of
    #: a worker's pieces, the worker claims no GPU, and they get an empty `Slot`.
    uses_slot: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.section:
            word_starts = r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
            cls.section = re.sub(word_starts, "-", cls.__name__).lower()

    def plan(self, slot: Slot) -> Plan:
        """Decide what to do for a slot, looking at nothing else and changing nothing.

        Parameters
        ----------
        slot
            The worker's GPUs, and its share of their memory.

        Returns
        -------
        Plan
            The variables, config and resources that the worker is to have.
        """
        return Plan()

    def apply(self, worker: Worker, slot: Slot) -> Applied | None:
        """Act inside the worker. If the slot changes, this is undone and called again.

        Parameters
        ----------
        worker
            The worker, which may be starting or running.
        slot
            The worker's GPUs, and its share of their memory.

        Returns
        -------
        Applied or None
            How to undo it, and what to report.

        Raises
        ------
        SetupError
            If it cannot be done. It must then have changed nothing.
        """
        return None

    def conflict(self, other: Any) -> str | None:
        """Say whether this piece can be in one set-up with another.

        Parameters
        ----------
        other
            Each of the other pieces in turn.

        Returns
        -------
        str or None
            Why it cannot, and the fix, for a `ConfigError`. ``None`` if it can.
        """
        return None

    def normalise(self, **checks: Callable[[Any], Any]) -> None:
        """In ``__post_init__``: replace each named argument by what its check returns.

        Parameters
        ----------
        **checks
            By argument, a function such as `parse_size`. It returns the value's normal
            form, or raises `ValueError` with a message like "is not a size."

        Raises
        ------
        ConfigError
            If a check fails. The piece, the argument and its value precede the message.
        """
        for name, check in checks.items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, check(value))
            except ValueError as error:
                message = f"{type(self).__name__}: {name}={shown(value)} {error}"
                raise ConfigError(message) from None

    @property
    def _uses_managed_memory(self) -> bool:
        return False

    @property
    def _needs_scheduler_plugin(self) -> bool:
        return False

    async def _wait_until_ready(self, worker: Worker, slot: Slot) -> None:
        """Wait, changing nothing, for what `apply` needs. `apply` must not wait."""

    def _begin_apply(
        self, worker: Worker, slot: Slot
    ) -> Callable[[], Applied | None] | None:
        """Do the part of `apply` that waits for the GPU, and return the rest to call.

        A running worker calls this in a thread, to keep its event loop free. If it
        returns ``None``, `apply` is called afterwards as usual.
        """
        return None

    def _worker_options(self, options: dict[str, Any], slot: Slot) -> dict[str, Any]:
        """Return the keywords for a ``Worker`` that `make_worker` is about to build."""
        return options

    def __repr__(self) -> str:
        given = ", ".join(f"{k}={v!r}" for k, v in arguments(self).items())
        return f"{type(self).__name__}({given})"


P = TypeVar("P", bound=BasePiece)


def arguments(piece: BasePiece) -> dict[str, Any]:
    """The arguments that build ``piece`` again, less those at their defaults."""
    given = {
        argument.name: getattr(piece, argument.name)
        for argument in dataclasses.fields(piece)
        if argument.init and getattr(piece, argument.name) != argument.default
    }
    return {
        k: v.with_unit() if isinstance(v, FewBytes) else v for k, v in given.items()
    }


def is_inactive(piece: BasePiece, slot: Slot) -> bool:
    return piece.needs_gpu and slot.device is None


def plan_for(piece: BasePiece, slot: Slot) -> Plan:
    """The piece's plan, or an empty one if the piece is inactive in this slot."""
    with attribute_errors_to(piece):
        plan = Plan() if is_inactive(piece, slot) else piece.plan(slot)
        for name, value in plan.env.items():
            is_text = isinstance(name, str) and isinstance(value, str)
            if not is_text or not name or "=" in name or "\0" in name + value:
                raise SetupError(
                    f"its plan sets the variable {name!r} to {value!r}",
                    "Give both as text, with no '=' in the name",
                )
        return plan


def in_order(pieces: Iterable[P]) -> tuple[P, ...]:
    """The last piece of each kind, in running order. `ConfigError` if two conflict."""
    newest = {piece.section: piece for piece in pieces}
    ordered = tuple(sorted(newest.values(), key=lambda p: (p.stage, p.section)))
    for piece in ordered:
        for other in ordered:
            if other is not piece and (reason := piece.conflict(other)):
                raise ConfigError(f"{piece!r} contradicts {other!r}: {reason}")
    return ordered


@contextmanager
def attribute_errors_to(piece: Any) -> Iterator[None]:
    """Turn whatever goes wrong in a block into a `SetupError` that names ``piece``."""
    try:
        yield
    except SetupError as error:
        error.piece = error.piece or repr(piece)
        raise
    except Exception as error:
        raise SetupError(
            f"{type(error).__name__}: {error}",
            f"Fix that, or leave the piece out (gpusetup.{piece.section}: false)",
            repr(piece),
        ) from error
