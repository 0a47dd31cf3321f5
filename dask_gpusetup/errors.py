"""The two errors that this package raises, and where a worker reports the rest."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from difflib import get_close_matches

# Beneath the worker's, to share its level and format and reach get_worker_logs().
logger = logging.getLogger("distributed.worker.gpusetup")


class ConfigError(ValueError):
    """A setting is wrong in itself, on whichever host it would be used."""


class SetupError(RuntimeError):
    """The set-up cannot be applied to this worker or host.

    The message is one line: the piece with its values, the cause, and the fix.
    A piece's own code may leave ``piece`` out; it is filled in on the way up.
    """

    def __init__(self, cause: str, fix: str, piece: str | None = None) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix
        self.piece = piece

    def __str__(self) -> str:
        message = f"{self.cause.rstrip('.')}. {self.fix.rstrip('.')}."
        if self.piece:
            message = f"{self.piece}: {message}"
        return " ".join(message.splitlines())


def suggestion(given: object, known: Iterable[str]) -> str:
    """The sentence that follows "unknown ..." in an error."""
    names = sorted(known)
    if close := get_close_matches(str(given), names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "Remove it."
