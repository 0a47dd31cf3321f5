"""The two errors that this package raises, and the logger for all other trouble."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from difflib import get_close_matches

# A child of the worker's logger, to share its level and format and to appear in
# get_worker_logs().
logger = logging.getLogger("distributed.worker.gpusetup")

_LONGEST_VALUE, _QUOTED_START, _LONGEST_MESSAGE = 250, 60, 2000
# A value in a message: text in quotes, a list, a mapping, or one word.
_VALUE = re.compile(
    r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|\[[^\[\]]*\]|\{[^{}]*\}|\((?:[^()\s]+, )+[^()\s]+\)|[^\s'\"=()\[\]{}]+"
)


def shortened(message: str) -> str:
    """``message``, with only the start of each long value in it."""

    def start_of(found: re.Match[str]) -> str:
        value = found[0]
        if len(value) <= _LONGEST_VALUE:
            return value
        end = value[-1] if value[-1] in "'\")]}" else ""
        return f"{value[:_QUOTED_START]}...{end}"

    message = _VALUE.sub(start_of, message)
    if len(message) > _LONGEST_MESSAGE:  # Keep the end too: it has the fix.
        message = f"{message[:_LONGEST_VALUE]} ... {message[-_LONGEST_VALUE:]}"
    return message


class ConfigError(ValueError):
    """A setting is wrong in itself, on whichever host it would be used.

    It is a `ValueError`, whose message names the value and the fix.

    Examples
    --------
    >>> from dask_gpusetup import ConfigError, RMMPool
    >>> try:
    ...     RMMPool(kind="areana")
    ... except ConfigError as error:
    ...     print(error)
    RMMPool: kind='areana' is unknown. Did you mean 'arena'?
    """

    def __str__(self) -> str:
        return shortened(super().__str__())


class SetupError(RuntimeError):
    """The set-up cannot be applied to this worker or host.

    It is a `RuntimeError`. Its message is one line: the piece, the cause and the fix.

    Parameters
    ----------
    cause
        What is wrong.
    fix
        What the user can do about it.
    piece
        The ``repr`` of the piece that failed. A piece's ``plan`` and ``apply`` may
        leave it out, since their caller fills it in.

    Examples
    --------
    >>> from dask_gpusetup import SetupError
    >>> print(SetupError("/scratch is full", "Free some space", "Cache()"))
    Cache(): /scratch is full. Free some space.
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
        return shortened(" ".join(message.splitlines()))


def suggestion(given: object, known: Iterable[str]) -> str:
    """The sentence that follows "unknown ..." in an error."""
    names = sorted(known)
    if close := get_close_matches(str(given), names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "Remove it."
