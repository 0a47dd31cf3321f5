"""One walk over stored values, which finds their arrays and says which may move.

A spilled value comes back as new objects at new addresses. That is safe only if nothing
else refers to the old ones. So the walk counts the references that it passes. An object
with a higher reference count is *held* by other code, and stays on the GPU with all
that it reaches. So do objects that cannot be rebuilt, and arrays whose address may have
been saved.
"""

from __future__ import annotations

import bisect
import functools
import re
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from dask_gpusetup.spill import stays
from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.containers import container_of, is_compiled
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.libraries.torch import is_tensor_class
from dask_gpusetup.spill.references import held_elsewhere
from dask_gpusetup.spill.registry import device_type, package_of
from dask_gpusetup.spill.search import ATOMS, Leaves, is_entered, referents, walk
from dask_gpusetup.spill.stays import Stay

#: A compiled object from one of these may keep device addresses, as a graph does.
_GPU_PACKAGES = {"_ctypes", "ctypes", "cuda", "cupy", "cupy_backends", "cupyx", "rmm"}
_GPU_PACKAGES |= {"cuml", "cuvs", "nvmath", "pycuda", "pylibcudf", "pylibraft", "torch"}
_GPU_PACKAGES |= {"tensorrt", "tensorrt_bindings", "onnxruntime", "warp"}
#: Classes of those packages with such names are known to keep no address.
_KEEPS_NO_ADDRESS = re.compile(
    r"(Stream|Event|Device|Kernel|RawModule|Generator|Context|Pool|Resource|Adaptor)$"
    r"|^(device|dtype|layout|memory_format|qscheme|Size|ufunc|[fi]info|PinnedMemory.*)$"
)
#: No address of a GPU's memory or of an object is smaller.
_LEAST_ADDRESS = 2**20
#: A NumPy array of integers up to this size is searched for addresses.
_MOST_ADDRESSES = 4096


class Survey:
    """Sorts the objects in ``values`` into those that may spill and those that stay.

    Each value must have one reference besides the list's: the store's. The caller must
    have no other reference to a value or to a part of one.

    Parameters
    ----------
    shared
        The allocations that other stored values use too.
    """

    def __init__(self, values: list[Any], shared: Container[Span]) -> None:
        self.values = values
        #: Everything here is by the ``id`` of objects, which adds no reference.
        self._items: dict[int, Any] = {}
        self._kinds: dict[int, DeviceType] = {}
        self._children: dict[int, list[int]] = {}
        self._known = Counter(2 * list(map(id, values)))
        self._numbers: set[int] = set()
        self._opaque: Stay | None = None
        self._walk()
        self._spans = {i: k.allocations(self._items[i]) for i, k in self._kinds.items()}
        self._count_inner_references()
        held = held_elsewhere(self._items, self._known)

        self._parents = self._link()
        parents = (i for leaf in self._kinds for i in self._parents[leaf])
        self._holders = _reachable(parents, self._parents)
        on_path = self._holders | self._kinds.keys()
        #: The objects with device data that are held from outside these values.
        self.held = (held & on_path) - self._interchangeable(shared)
        self._exposed = _reachable(self.held, self._children)
        culprits = self._culprits()
        self._fixed = self._spread(culprits, on_path)
        outermost_first = filter(self.held.__contains__, self._items)
        culprits |= {i: stays.held(self._items[i]) for i in outermost_first}
        self._why = self._spread(culprits, on_path) | self._fixed
        #: Whether each of the values can itself be reached from outside.
        self.is_held = [id(value) in self._exposed for value in values]
        #: Objects that stay only because they are held. They can spill later, alone.
        self._apart = set()
        if not any(self.is_held):
            self._apart = self._why.keys() - _reachable(self._fixed, self._parents)
        moving = [i for i in self._kinds if i not in self._why]
        above = _reachable([*moving, *self._apart], self._parents)
        self._rebuilt = above - self._kinds.keys() - self._why.keys()

    def leaves(self) -> Leaves:
        """The device values that may move."""
        found = self._kinds.items()
        return [(kind, self._items[i]) for i, kind in found if i not in self._why]

    def containers(self) -> list[Any]:
        """The objects that must be built again around the `leaves`."""
        return [self._items[i] for i in self._rebuilt]

    def kept(self, *, apart: bool) -> list[Any]:
        """The outermost objects with device data that are not taken apart.

        With ``apart``, return those that are only held elsewhere, and so may spill
        later. Otherwise return those that can never spill.
        """
        inside = {child for i in self._rebuilt for child in self._children[i]}
        inside.update(map(id, self.values))
        found = (inside & {*self._why, *self._holders}) - self._rebuilt
        return [self._items[i] for i in found if (i in self._apart) == apart]

    def staying(self) -> dict[Span, Stay]:
        """The allocations that cannot spill, each with its reason."""
        leaves = self._why.keys() & self._kinds.keys()
        return {span: self._why[i] for i in leaves for span in self._spans[i]}

    def is_cyclic(self) -> bool:
        """Whether the `containers` would keep each other alive."""
        weak = {i for i in self._rebuilt if type(self._items[i]) is weakref.ref}
        try:
            TopologicalSorter(
                {i: self._children[i] for i in self._rebuilt - weak}
            ).prepare()
        except CycleError:
            return True
        return False

    def _walk(self) -> None:
        pending = list(self.values)
        for item in pending:
            if id(item) in self._items:
                continue
            self._items[id(item)] = item
            found = self._references_of(item)
            self._numbers.update(
                n for n in found if type(n) is int and n >= _LEAST_ADDRESS
            )
            children = [child for child in found if type(child) not in ATOMS]
            self._children[id(item)] = ids = list(map(id, children))
            self._known.update(ids)
            pending += children

    def _references_of(self, item: Any) -> Sequence[Any]:
        cls: type = type(item)
        if kind := device_type(item):
            self._kinds[id(item)] = kind
            return kind.attributes(item)
        if not is_entered(cls):
            return ()
        if package_of(cls) == "numpy":
            self._numbers.update(_integers_in(item))
        elif (keeps_addresses := _keeps_addresses(cls)) is not None:
            if keeps_addresses:
                self._opaque = self._opaque or stays.opaque(item)
            return ()
        if container := container_of(item):
            return container.strong_references(container.read(item))
        return referents(item)

    def _count_inner_references(self) -> None:
        """Allow for a device value's references to itself, as from an accessor."""
        inner = [
            child
            for i, kind in self._kinds.items()
            if not kind.is_array
            for child in referents(self._items[i])
        ]
        for _, _, children in walk(inner) if inner else ():
            ids = (i for i in map(id, children) if i in self._kinds)
            self._known.update(i for i in ids if not self._kinds[i].is_array)

    def _link(self) -> defaultdict[int, list[int]]:
        """Return the objects that refer to each, strongly or weakly."""
        parents = defaultdict(list)
        for i, item in self._items.items():
            if type(item) is weakref.ref and id(item()) in self._items:
                self._children[i].append(id(item()))
            for child in self._children[i]:
                parents[child].append(i)
        return parents

    def _interchangeable(self, shared: Container[Span]) -> set[int]:
        """Arrays that share an allocation, whose reference counts say nothing.

        Views refer to their base, so it looks held. But a new array over the same
        memory can replace any of these. Whether other code holds that memory is checked
        later, once no stored value needs it on the device.
        """
        users = Counter(span for spans in self._spans.values() for span in spans)
        return {
            i
            for i, kind in self._kinds.items()
            if kind.is_interchangeable(self._items[i])
            and any(users[span] > 1 or span in shared for span in self._spans[i])
        }

    def _culprits(self) -> dict[int, Stay]:
        """The objects that must stay whoever holds them, outermost first."""
        if self._opaque:
            return dict.fromkeys(map(id, self.values), self._opaque)
        found, numbers = {}, sorted(self._numbers)
        for i, item in self._items.items():
            if i in self._holders:
                if i in self._kinds or not (container := container_of(item)):
                    found[i] = stays.fixed(item)
                elif i in self._numbers or self._is_watched(item):
                    found[i] = stays.watched(item)
                else:  # a key's hash may depend on parts of it that are not built yet
                    keys = container.read(item).keys
                    found |= {id(k): stays.key(k) for k in keys if self._is_holder(k)}
            elif i in self._kinds:
                if not self._kinds[i].spills:
                    found[i] = self._kinds[i].why_fixed or stays.fixed(item)
                elif i in self._numbers:
                    found[i] = stays.watched(item)
                elif any(_has_number_in(numbers, span) for span in self._spans[i]):
                    found[i] = stays.addressed(item)
        return found

    def _is_holder(self, item: object) -> bool:
        return id(item) in self._holders

    def _is_watched(self, item: object) -> bool:
        """Whether a weak reference that is not rebuilt would see the original die."""
        return id(item) not in self._exposed and not all(
            self._is_holder(reference) and container_of(reference)
            for reference in weakref.getweakrefs(item)
        )

    def _spread(self, culprits: dict[int, Stay], on_path: set[int]) -> dict[int, Stay]:
        why: dict[int, Stay] = {}
        for culprit, stay in culprits.items():
            pending = [culprit]
            for i in pending:
                if i in on_path and i not in why:
                    why[i] = stay
                    pending += self._children[i]
        return why


def _reachable(start: Iterable[int], edges: Mapping[int, list[int]]) -> set[int]:
    found = set(start)
    pending = list(found)
    for node in pending:
        new = set(edges[node]) - found
        found |= new
        pending += new
    return found


@functools.lru_cache(4096)
def _keeps_addresses(cls: type) -> bool | None:
    """Whether a GPU library's compiled class may keep addresses; None for others."""
    if package_of(cls) == "numba":  # whose pointers count their users
        return False
    handles = [c for c in cls.__mro__ if package_of(c) in _GPU_PACKAGES]
    if issubclass(cls, tuple) or is_tensor_class(cls):  # one that is on the host
        return None
    if not any(map(is_compiled, handles)):
        return None
    return not any(_KEEPS_NO_ADDRESS.search(c.__name__) for c in handles)


def _integers_in(item: Any) -> list[int]:
    """Return the large numbers in one of NumPy's scalars or small arrays."""
    numpy = sys.modules["numpy"]
    if not isinstance(item, numpy.ndarray | numpy.generic):
        return []
    if item.dtype.char not in "lLqQ" or item.size > _MOST_ADDRESSES:
        return []
    numbers = numpy.asarray(item).ravel()
    return list(numbers[numbers >= _LEAST_ADDRESS].tolist())


def _has_number_in(numbers: list[int], span: Span) -> bool:
    at = bisect.bisect_left(numbers, span[0])
    return at < len(numbers) and numbers[at] < span[0] + span[1]
