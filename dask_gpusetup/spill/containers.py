"""Finding device values inside containers, and swapping them for something else."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.registry import device_type, is_host_type

Leaves = list[tuple[DeviceType, Any]]

_ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None)})
#: A glance looks at this many items of one container, and this many objects in all.
_SAMPLE = 32
_BUDGET = 64


def glance(
    value: object, sample: int = _SAMPLE, budget: int = _BUDGET
) -> Leaves | None:
    """Like `find`, but quick on a large value that holds nothing on the device.

    None means that a sample showed no device value, and the rest was not looked at.
    """
    found = device_type(value)
    if found is not None:
        return [(found, value)]
    sure = True
    pending = [value]
    for looked_at, item in enumerate(pending):
        if looked_at == budget:
            return None
        if looked_at and device_type(item) is not None:
            return find(value)
        children = _children(item)
        if len(children) > sample:
            sure = False
            children = _sample(children, sample)
        pending += [child for child in children if type(child) not in _ATOMS]
    return [] if sure else None


def find(value: object) -> Leaves:
    """Every device value in ``value``, each once."""
    leaves: Leaves = []
    seen = {id(value)}
    pending = [value]
    while pending:
        item = pending.pop()
        found = device_type(item)
        if found is not None:
            leaves.append((found, item))
            continue
        for child in _children(item):
            if type(child) not in _ATOMS and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return leaves


def is_plain(value: object) -> bool:
    """Whether a quick look shows that any process can unpickle ``value``."""
    pending = [value]
    for item in pending:
        children = _children(item)
        if not is_host_type(type(item)) or len(pending) + len(children) > _BUDGET:
            return False
        pending += [child for child in children if type(child) not in _ATOMS]
    return True


def substitute(value: Any, swap: Callable[[Any], Any]) -> Any:
    """Rebuild ``value`` with ``swap(item)`` for each item for which that differs.

    Containers in which nothing changes are kept as they are, and one that appears
    twice is rebuilt once.
    """
    return _Substitution(swap).visit(value)


class _Substitution:
    # Not a closure: one that calls itself would keep arrays until a collection.
    def __init__(self, swap: Callable[[Any], Any]) -> None:
        self._swap = swap
        self._rebuilt: dict[int, Any] = {}
        self._entered: set[int] = set()
        self._cyclic: set[int] = set()

    def visit(self, item: Any) -> Any:
        if type(item) in _ATOMS:
            return item
        swapped = self._swap(item)
        if swapped is not item:
            return swapped
        if id(item) in self._rebuilt:
            return self._rebuilt[id(item)]
        if id(item) in self._entered:
            self._cyclic.add(id(item))
            return item
        self._entered.add(id(item))
        old = list(_children(item))
        new = [self.visit(child) for child in old]
        changed = any(a is not b for a, b in zip(old, new, strict=True))
        if changed and id(item) in self._cyclic:
            raise ValueError("a container of device values contains itself")
        self._rebuilt[id(item)] = _rebuild(item, new) if changed else item
        return self._rebuilt[id(item)]


def _children(item: Any) -> Collection[Any]:
    cls = type(item)
    if issubclass(cls, list) or cls in (tuple, set, frozenset):
        return item  # type: ignore[no-any-return]
    if issubclass(cls, dict):
        return dict.values(item)
    if issubclass(cls, tuple):
        return item if hasattr(cls, "_make") else ()
    if dataclasses.is_dataclass(cls):
        return [getattr(item, f.name, None) for f in dataclasses.fields(item)]
    return ()


def _sample(children: Collection[Any], count: int) -> list[Any]:
    if type(children) is list or type(children) is tuple:
        return [*children[:: len(children) // count + 1], children[-1]]
    return list(islice(children, count))


def _rebuild(item: Any, children: list[Any]) -> Any:
    cls = type(item)
    if cls in (list, tuple, set, frozenset):
        return cls(children)
    if issubclass(cls, tuple):
        return cls._make(children)  # type: ignore[attr-defined]
    twin = copy.copy(item)
    if issubclass(cls, list):
        twin[:] = children
    elif issubclass(cls, dict):
        for name, child in zip(dict.keys(item), children, strict=True):
            twin[name] = child
    else:
        for field, child in zip(dataclasses.fields(item), children, strict=True):
            if hasattr(item, field.name):
                object.__setattr__(twin, field.name, child)
    return twin
