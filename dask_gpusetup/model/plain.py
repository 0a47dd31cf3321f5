"""Lists and whole numbers, from the many types in which programs compute them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def plain(value: Any, depth: int = 4) -> Any:
    """Turn an array, a set or an iterator into a list, and ``2.0`` into ``2``.

    Anything else is returned as it is, for its own check to accept or refuse. So is
    what lies deeper than ``depth``, as in a list that holds itself.
    """
    if not depth or isinstance(value, str | bytes | Mapping):
        return value
    if hasattr(value, "tolist"):
        return plain(value.tolist(), depth - 1)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Iterable):
        items = [plain(item, depth - 1) for item in value]
        return sorted(items, key=str) if isinstance(value, set | frozenset) else items
    return value
