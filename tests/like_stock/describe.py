"""Text that is equal for two values only if a program could not tell them apart."""

import collections
import dataclasses
import hashlib
import re
import types

import numpy as np
import pandas as pd

from tests.like_stock import values

_WITH_ATTRIBUTES = (types.SimpleNamespace, values.Handle, values.Proxy, values.Tagged)
_MUTABLE = (list, dict, set, np.ndarray, values.Record, types.SimpleNamespace)


def describe(value, seen=None):
    """Types, contents, memory layout, and which mutable parts are one object."""
    seen = {} if seen is None else seen
    cls = type(value)
    if issubclass(cls, _MUTABLE):
        if id(value) in seen:
            return f"<alias {seen[id(value)][0]}>"
        seen[id(value)] = len(seen), value
    parts = [p if type(p) is _Text else describe(p, seen) for p in _parts(value, cls)]
    if issubclass(cls, set | frozenset):
        parts.sort()
    return f"{cls.__qualname__}({', '.join(parts)})"


class _Text(str):
    """A part that needs no further description."""


def _parts(value, cls):
    # By `cls`, since isinstance reads attributes, and some values raise for those.
    if issubclass(cls, np.ndarray):
        yield _Text((value.dtype, value.shape, value.strides, value.flags.writeable))
        yield value.tolist() if value.dtype == object else value.tobytes()
    elif cls is memoryview:
        yield _Text((value.format, value.shape, value.readonly))
        yield value.tobytes()
    elif issubclass(cls, bytes | bytearray):
        yield _Text(hashlib.sha1(value).hexdigest()[:8])
    elif issubclass(cls, pd.DataFrame | pd.Series | pd.MultiIndex):
        yield _Text((value, value.dtypes))
    elif issubclass(cls, dict):
        yield _Text(getattr(value, "__dict__", None) is value)
        yield from value.items()
    elif issubclass(cls, list):
        yield from list.__iter__(value)
    elif issubclass(cls, tuple | set | frozenset | collections.deque):
        yield from value
    elif cls is values.Frozen:
        yield value.data
    elif dataclasses.is_dataclass(cls):
        yield vars(value)
    elif not issubclass(cls, _WITH_ATTRIBUTES):
        yield _Text(_without_addresses(repr(value)))
    if issubclass(cls, _WITH_ATTRIBUTES):
        yield vars(value)


def describe_error(error):
    """Its type and message, up to any traceback that it quotes."""
    message = _without_addresses(str(error)).partition("Traceback (most")[0]
    return f"raised {type(error).__qualname__}: {message}"


def _without_addresses(text):
    return re.sub(r"0x[0-9a-f]+|tcp://[\d.:]+", "ADDRESS", text)
