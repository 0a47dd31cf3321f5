"""Divide one host's memory among the workers that its groups may have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# A worker with a lower limit would be paused or killed before it did any work.
_LEAST_USEFUL_BYTES = 2**30


class MemoryUse(NamedTuple):
    """The memory limits of one kind of worker."""

    #: The limit of each existing worker, which cannot be lowered while it runs.
    limits: Sequence[int]
    #: How many more workers may start.
    coming: int = 0
    #: The limit that the user gave those, or ``None`` if they share what is left.
    given: int | None = None
    #: How many shares each of the workers counts for.
    shares: float = 1


def next_limit(total: int, uses: Sequence[MemoryUse]) -> int:
    """Return one share: the limit of a new worker for which the user gave none.

    It is an even share of what is left. If that is too little to work with, it is an
    even share of ``total``, and the limits then add up to more than there is.
    """
    taken = sum(sum(use.limits) + use.coming * (use.given or 0) for use in uses)
    sharers = sum(use.coming * use.shares for use in uses if use.given is None)
    left = int((total - taken) // sharers)
    even = int(total // sum((len(u.limits) + u.coming) * u.shares for u in uses))
    return left if left >= min(even, _LEAST_USEFUL_BYTES) else even
