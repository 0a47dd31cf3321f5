"""Finding the device values inside any object.

The search follows the references that the garbage collector sees, so it runs none of an
object's own code, except for a ``__cuda_array_interface__`` property.
"""

from __future__ import annotations

import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.libraries import torch
from dask_gpusetup.spill.registry import device_type, package_of

#: The device values found in an object, each paired with its `DeviceType`.
Leaves = list[tuple[DeviceType, Any]]

ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None), type})
#: Objects of these classes and packages are not entered: they hold no device data of
#: their own, and most of them lead to everything else in the process.
_CLOSED_CLASSES = (type, types.ModuleType, types.FrameType, types.TracebackType)
_CLOSED_PACKAGES = {"_asyncio", "asyncio", "concurrent", "logging", "threading"}
_CLOSED_PACKAGES |= {"dask_gpusetup", "distributed", "pandas", "pyarrow", "tornado"}
_COLLECTIONS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
_PLAIN = frozenset(_COLLECTIONS)
#: How many items of a long collection are followed, besides one of each type.
_SAMPLE = 32
_is_model: Callable[[type], bool] = functools.lru_cache(4096)(torch.is_model_class)


def sample_for_device_values(
    value: object, scan: int = _SAMPLE, budget: int = 64
) -> Leaves | None:
    """Like `find`, but quick on a large value that holds nothing on the device.

    Return None if a sample showed no device value and the rest was not looked at. The
    sample is chosen by type among about ``scan`` items. Up to ``budget`` objects are
    visited breadth first, and then as many depth first.
    """
    kind = device_type(value)
    if kind is not None:
        return find(value) if kind.attributes(value) else [(kind, value)]
    is_complete = True
    pending: deque[Any] = deque([value])
    for looked_at in range(2 * budget):
        if not pending:
            return [] if is_complete else None
        item = pending.popleft() if looked_at < budget else pending.pop()
        if type(item) in _PLAIN and len(item) <= _SAMPLE:  # the common case
            pending += [i for i in gc.get_referents(item) if type(i) not in ATOMS]
            continue
        if looked_at and device_type(item) is not None:
            return find(value)
        # A model's tensors lie deep among empty dicts, where a sample would miss them.
        if _is_model(type(item)) and torch.has_used_gpu():
            return find(value)
        children = _sample(item, max(scan, _SAMPLE))
        is_complete &= children is None
        if children is None:
            children = referents(item)
        scan -= len(children)
        if len(children) > _SAMPLE + 1:
            by_type = dict(zip(map(type, children), children, strict=True))
            if by_type.keys() <= ATOMS:
                continue
            is_complete = False
            children = [*by_type.values(), *children[:: len(children) // _SAMPLE]]
        pending += [child for child in children if type(child) not in ATOMS]
    return None


def find(value: object) -> Leaves:
    """Return every device value in ``value``, each once."""
    return [(kind, item) for item, kind, _ in walk(value) if kind]


def walk(value: object) -> Iterator[tuple[Any, DeviceType | None, list[Any]]]:
    """Yield each object once, with its device type and its children not in `ATOMS`."""
    seen = {id(value)}
    pending = [value]
    for item in pending:
        kind = device_type(item)
        found = referents(item) if kind is None else kind.attributes(item)
        children = [i for i in found if type(i) not in ATOMS] if found else []
        yield item, kind, children
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)


def referents(item: Any) -> Sequence[Any]:
    """Return the objects that ``item`` refers to directly."""
    cls: type = type(item)
    base = cls if cls in _PLAIN else _base_of(cls)
    if base is None:
        return ()
    if base is types.FunctionType:  # without its module's globals
        return item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)
    if base == "ndarray":
        return item.ravel().tolist() if item.dtype.kind == "O" else ()
    return gc.get_referents(item)


def is_entered(cls: type) -> bool:
    """Whether a search looks inside the instances of a class."""
    return _base_of(cls) is not None


def _sample(item: Any, count: int) -> Sequence[Any] | None:
    """Return about ``count`` items of a collection that has more, or else None."""
    cls: type = type(item)
    base = _base_of(cls)
    if base == "ndarray" and item.size > count and item.dtype.kind == "O":
        return list(item.flat[:: item.size // count + 1])
    if base not in _COLLECTIONS or (length := base.__len__(item)) <= count:
        return None
    if base is list or base is tuple:
        spread = base.__getitem__(item, slice(None, None, length // count + 1))
        return [*spread, base.__getitem__(item, -1)]
    if base is dict:
        return [*islice(dict.values(item), count), next(dict.__iter__(item))]
    return list(islice(base.__iter__(item), count))


@functools.lru_cache(4096)
def _base_of(cls: type) -> Any:
    """The base class that decides how to search an instance; None to skip it."""
    packages = set(map(package_of, cls.__mro__))
    if issubclass(cls, _CLOSED_CLASSES) or packages & _CLOSED_PACKAGES:
        return None
    if (cls.__module__, cls.__name__) == ("numpy", "ndarray"):
        return "ndarray"
    bases = (*_COLLECTIONS, types.FunctionType, object)
    return next(base for base in bases if issubclass(cls, base))
