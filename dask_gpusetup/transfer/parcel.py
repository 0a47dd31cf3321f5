"""One device value as host data, ready for the wire."""

from __future__ import annotations

import functools
import hashlib
import inspect
from typing import Any, SupportsIndex

from dask_gpusetup.transfer import arrival


class Parcel:
    """Pickles as a call of one of `arrival`'s functions, inside an envelope."""

    def __init__(self, function: str, *args: object) -> None:
        self._function = function
        self._args = args

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return getattr(load(*own_arrival()), self._function), self._args


@functools.cache
def own_arrival() -> tuple[str, str]:
    """The name and text under which `arrival` travels. Each text has its own name."""
    text = inspect.getsource(arrival)
    return f"_gpusetup_arrival_{hashlib.sha256(text.encode()).hexdigest()[:12]}", text


@functools.cache
def load(name: str, text: str) -> Any:
    """The `arrival` of whoever sent a value, who may have another release."""
    return eval(arrival.LOAD, {"letter": (name, text)})
