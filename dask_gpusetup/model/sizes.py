"""Amounts of device memory: bytes, or a fraction of the worker's slot."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, TypeAlias

from dask.utils import byte_sizes

#: What a user may write.
Size: TypeAlias = int | float | str | None

_TEXT = re.compile(
    r"\+?(?P<number>(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)"
    r"(?:e[+-]?[0-9]{1,2})?)"
    r"\s*(?P<unit>[a-z]*|%)"
)
_HOW = "Write bytes with a unit ('8GiB'), a fraction (0.5) or a percentage ('50%')."
# A bare number up to here is far likelier to mean gigabytes or per cent than bytes.
_LARGEST_AMBIGUOUS = 100
_LARGEST = 2**62


class FewBytes(int):
    """At most 100 bytes. Written without a unit, `parse_size` would refuse it."""

    def with_unit(self) -> str:
        return f"{int(self)}B"


def parse_size(value: Any) -> int | float | None:
    """Read a size as the built-in pieces do. Use it with `Piece.normalise`.

    Parameters
    ----------
    value
        Bytes (``8e9``, ``"8GiB"``), a fraction (``0.5``, ``"50%"``, ``1.0``), or
        ``None``.

    Returns
    -------
    int, float or None
        An ``int`` of bytes, a ``float`` fraction, or ``None`` for zero or none.

    Raises
    ------
    ValueError
        If it is no size. That includes a bare number from ``1`` to 100, which might
        mean gigabytes or per cent.

    Examples
    --------
    >>> from dask_gpusetup import parse_size
    >>> parse_size("1kiB"), parse_size("50%"), parse_size(0)
    (1024, 0.5, None)
    """
    if isinstance(value, str):
        return _parse_text(value.strip().lower())
    if value is None or value is False:
        return None
    if isinstance(value, FewBytes):
        return value
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise ValueError(f"is not a size. {_HOW}")
    return _parse_number(int(value) if isinstance(value, Integral) else float(value))


def _parse_number(number: int | float) -> int | float | None:
    if number == 0:
        return None
    if isinstance(number, float) and 0 < number <= 1:
        return number
    if 0 < number <= _LARGEST_AMBIGUOUS:
        raise ValueError(
            f"is ambiguous: it could be bytes ('{int(number)}B') or a share. {_HOW}"
        )
    return _bytes(number)


def _bytes(number: int | float | Decimal) -> int:
    if not 1 <= number <= _LARGEST:
        raise ValueError(f"is out of range. {_HOW}")
    return int(number) if int(number) > _LARGEST_AMBIGUOUS else FewBytes(number)


def _parse_text(text: str) -> int | float | None:
    if text == "none":
        return None
    if "," in text:
        raise ValueError(
            "has a comma, which could mark decimals or thousands. "
            "Write it like '1.5GB' or '1500MB'."
        )
    match = _TEXT.fullmatch(text)
    if not match or (match["unit"] != "%" and match["unit"] not in byte_sizes):
        raise ValueError(f"is not a size. {_HOW}")
    number, unit = Decimal(match["number"]), match["unit"]
    if number == 0:
        return None
    if not unit:
        whole = match["number"].isdigit()
        return _parse_number(int(number) if whole else float(number))
    if unit == "%":
        if number > 100:
            raise ValueError("is more than the whole. Write at most '100%'.")
        return float(number / 100)
    return _bytes(number * byte_sizes[unit])


def to_bytes(size: Size, whole: int) -> int | None:
    """Turn a size into bytes.

    Parameters
    ----------
    size
        Anything that `parse_size` takes or returns.
    whole
        The bytes that a fraction is of, such as ``slot.memory``.

    Returns
    -------
    int or None
        The bytes, rounded down. ``None`` if `size` is zero or none.

    Raises
    ------
    ValueError
        If `parse_size` refuses `size`.

    Examples
    --------
    >>> from dask_gpusetup import to_bytes
    >>> to_bytes("25%", 4096), to_bytes("2kiB", 4096)
    (1024, 2048)
    """
    parsed = parse_size(size)
    return math.floor(parsed * whole) if isinstance(parsed, float) else parsed
