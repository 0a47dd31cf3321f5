"""One thing that a check has found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dask_gpusetup.errors import SetupError

#: With more threads than this, a worker's tasks mostly compete for the GPU's memory.
MOST_THREADS = 4
FEWER_THREADS = (
    "Start GPU workers with --nthreads 1: each running task needs device memory of "
    "its own, which cannot be spilled"
)


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "warning", "fault"]
    topic: str
    message: str
    #: What to do about a warning or a fault.
    fix: str = ""


def from_error(topic: str, error: SetupError) -> Finding:
    cause = f"{error.piece}: {error.cause}" if error.piece else error.cause
    return Finding("fault", topic, cause, error.fix)


def some(names: Sequence[str], most: int = 4) -> str:
    """A list that stays short in a large cluster."""
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
