"""Checks for a piece's arguments, in the forms that Python, YAML and flags give.

Each check returns a value's normal form, or raises `ValueError` with a message like
"is not a path." `Piece.normalise` or `checked` puts ``name=value`` in front of that.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from pkgutil import resolve_name
from typing import Any, TypeVar

from dask.utils import parse_timedelta

from dask_gpusetup.errors import ConfigError, suggestion

V = TypeVar("V")

_YES = ("true", "yes", "on", "1")
_NO = ("false", "no", "off", "0")
_DOTTED_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


def checked(name: str, value: Any, check: Callable[[Any], V]) -> V:
    """Return ``check(value)``, or raise a `ConfigError` that names the argument."""
    try:
        return check(value)
    except ValueError as error:
        raise ConfigError(f"{name}={shown(value)} {error}") from None


def shown(value: Any) -> str:
    try:
        return repr(value)
    except ValueError:  # Python refuses to write a number of thousands of digits.
        return "<a huge number>"


def boolean(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in _YES + _NO:
        raise ValueError("is not a yes or a no. Write true or false.")
    return text in _YES


def whole_number(least: int, most: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
            value = int(value)
        if isinstance(value, Integral) and not isinstance(value, bool):
            number = int(value)
            if least <= number <= most:
                return number
        raise ValueError(f"is not a whole number from {least} to {most}.")

    return check


def seconds(value: Any) -> float:
    try:
        parsed = float(parse_timedelta(value))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        parsed = math.nan
    if not 0 < parsed < math.inf:
        raise ValueError(
            "is not a length of time. Give seconds above 0, or text like '500ms'."
        )
    return parsed


def choice(*known: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        text = str(value).strip().lower()
        if text not in known:
            raise ValueError(f"is unknown. {suggestion(text, known)}")
        return text

    return check


def entries(value: Any) -> tuple[str, ...]:
    """A list, one item, or text with commas between the items."""
    if isinstance(value, str):
        items: list[Any] = value.strip().removesuffix(",").split(",")
        items = items if value.strip() else []
    elif isinstance(value, list | tuple | range):
        items = list(value)
    else:
        items = [value]
    if any(isinstance(i, bool) or not isinstance(i, str | Integral) for i in items):
        raise ValueError(
            "is not a list of names or whole numbers. "
            "Write one like ['a', 'b'], [0, 1] or 'a,b'."
        )
    return tuple(str(item).strip() for item in items)


def module_names(value: Any) -> tuple[str, ...]:
    names = entries(value)
    for name in names:
        if not re.fullmatch(_DOTTED_NAME, name):
            raise ValueError(f"holds {name!r}, which is not the name of a module.")
    return names


def path(value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("is not a path. Give a directory's name as text.")
    return str(os.fspath(value))


def is_reference(text: str) -> bool:
    """Whether ``text`` has the form ``module:name``."""
    return re.fullmatch(f"{_DOTTED_NAME}:{_DOTTED_NAME}", text) is not None


def reference_to(target: Any) -> str | None:
    """``module:name`` for a function or class that can be imported by that name."""
    try:
        text = f"{target.__module__}:{target.__qualname__}"
        return text if is_reference(text) and resolve_name(text) is target else None
    except (AttributeError, ImportError):
        return None


class FrozenMapping(Mapping[str, V]):
    """A mapping that a frozen, hashable piece can hold."""

    def __init__(self, items: Mapping[str, V]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)
