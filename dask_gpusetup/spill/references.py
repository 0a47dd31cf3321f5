"""Telling from reference counts whether other code holds an object, or its memory."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from dask_gpusetup.spill.libraries import cupy, numba, torch
from dask_gpusetup.spill.registry import package_of

#: Each module has ``owners(item)``, the objects through which an array or a pointer
#: keeps its memory alive, and ``has_other_users(items)``, which asks the library's own
#: counts. Memory borrowed from an unknown owner is assumed to have other users.
_LIBRARIES: dict[str, Any] = {"cupy": cupy, "numba": numba, "torch": torch}
#: Objects of these packages own no memory, or copy on write, so sharing is harmless.
_NOT_FOLLOWED = {"builtins", "cudf", "pylibcudf"}


def held_elsewhere(objects: dict[int, Any], known: Mapping[int, int]) -> set[int]:
    """Return the ids of the objects that have more references than are ``known``.

    The reference from ``objects`` is not counted. The caller must hold no other.
    """
    objects[0] = object()  # a baseline: the references that counting adds
    # In one call, during which no other thread runs.
    counts = dict(zip(objects, map(sys.getrefcount, objects.values()), strict=True))
    del objects[0]
    least = counts.pop(0)
    return {i for i, count in counts.items() if count - least > known.get(i, 0)}


def memory_is_shared(arrays: Iterable[Any], *, or_arrays: bool) -> bool:
    """Whether anything but ``arrays`` refers to their memory, as another view does.

    With ``or_arrays``, an outside reference to one of the arrays counts too. One is
    allowed for each time it is in ``arrays``, which must then be an iterator.
    """
    objects, known, roots = _follow(arrays)
    held = held_elsewhere(objects, known)
    if held if or_arrays else held - roots:
        return True
    by_package: dict[str, list[Any]] = {name: [] for name in _LIBRARIES}
    for item in objects.values():
        by_package.get(package_of(type(item)), []).append(item)
    return any(
        items and _LIBRARIES[name].has_other_users(items)
        for name, items in by_package.items()
    )


def _follow(arrays: Iterable[Any]) -> tuple[dict[int, Any], dict[int, int], set[int]]:
    pending = list(arrays)
    roots = set(map(id, pending))
    objects: dict[int, Any] = {}
    known: dict[int, int] = {}
    for item in pending:
        known[id(item)] = known.get(id(item), 0) + 1
        if id(item) not in objects:
            objects[id(item)] = item
            library = _LIBRARIES.get(package_of(type(item)))
            owners = library.owners(item) if library else ()
            pending += [o for o in owners if package_of(type(o)) not in _NOT_FOLLOWED]
    return objects, known, roots
