"""A value's containers, recorded so that they can be built again around new arrays.

Lists, tuples, sets, dicts, their subclasses, dataclasses, and PyTorch's modules and
optimizers are read and written through the methods of their built-in base, and through
their raw ``__dict__`` and slots. So no ``__init__``, ``__copy__``, ``__setitem__``,
property or pickling hook of the user's runs, the original is never changed, and cycles
and aliases come back.
"""

from __future__ import annotations

import copyreg
import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from distributed.sizeof import safe_sizeof

from dask_gpusetup.spill.libraries.torch import is_model_class
from dask_gpusetup.spill.registry import device_type
from dask_gpusetup.spill.search import Leaves, referents, walk

_BASES: tuple[Any, ...] = (OrderedDict, dict, list, tuple, set, frozenset, object)
_HEAP_TYPE = 1 << 9  # set in the flags of a class that a class statement made
#: Building is recursive, and must not fail once the original is gone.
_MOST_LEVELS = 100
_PICKLING_HOOKS = ["__reduce__", "__reduce_ex__", "__getstate__", "__iter__", "items"]
_PICKLING_HOOKS += ["__getnewargs__", "__getnewargs_ex__"]
#: The modules whose pickling hooks hand a container's content on without using it.
_HARMLESS_HOOKS = {None, "collections", "dataclasses"}
_HARMLESS_HOOKS |= {"torch.nn.modules.module", "torch.nn.modules.container"}


class _Ref:
    """Stands for a device value, a kept object or a container, by its number."""

    def __init__(self, number: int) -> None:
        self.number = number


class _WeakRef(_Ref):
    """Stands for a weak reference to a device value, as PyTorch's RNNs keep."""


class _State(NamedTuple):
    cls: type
    keys: list[Any]  # of a dict or a set
    values: list[Any]
    fields: dict[int, Any]  # by position among the descriptors of `_anatomy`


class Outline:
    """The containers of a value, with a numbered hole for each part on the device."""

    def __init__(self, value: object, holes: list[Any], containers: set[int]) -> None:
        self.is_cyclic = False
        self._states: dict[int, _State] = {}
        refs = {id(item): _Ref(number) for number, item in enumerate(holes)}
        self._root = self._record(value, refs, containers, ())
        classes = {state.cls for state in self._states.values()}
        #: Whether pickling a container would show its content to the user's code.
        self.has_pickling_hooks = any(map(_has_pickling_hooks, classes))

    def build(self, content: Sequence[Any]) -> Any:
        """Return new containers, with ``content`` in the holes."""
        return self._build(self._root, dict(enumerate(content)))

    def __sizeof__(self) -> int:
        return sum(safe_sizeof(state[1:]) for state in self._states.values())

    def _record(
        self, item: Any, refs: dict[int, _Ref], ids: set[int], path: tuple[int, ...]
    ) -> Any:
        if id(item) in refs or id(item) not in ids:
            self.is_cyclic |= id(item) in path
            return refs.get(id(item), item)
        if type(item) is weakref.ref:
            return _WeakRef(refs[id(item())].number)
        if len(path) == _MOST_LEVELS:
            raise TypeError(f"its containers are more than {_MOST_LEVELS} levels deep")
        ref = refs[id(item)] = _Ref(len(refs))
        path = (*path, id(item))
        state = self._states[ref.number] = _state_of(item)
        for part in (state.keys, state.values):
            part[:] = [self._record(child, refs, ids, path) for child in part]
        for number, child in state.fields.items():
            state.fields[number] = self._record(child, refs, ids, path)
        return ref

    def _build(self, item: Any, built: dict[int, Any]) -> Any:
        if type(item) is _WeakRef:
            return weakref.ref(built[item.number])
        if type(item) is not _Ref:
            return item
        if item.number in built:
            return built[item.number]
        state = self._states[item.number]
        base, descriptors = _anatomy(state.cls)
        is_immutable = base is tuple or base is frozenset
        if not is_immutable:
            twin = built[item.number] = base.__new__(state.cls)
        keys = [self._build(child, built) for child in state.keys]
        values = [self._build(child, built) for child in state.values]
        if is_immutable:
            if item.number in built:  # by one of its own items, in a cycle
                return built[item.number]
            twin = built[item.number] = base.__new__(state.cls, keys or values)
        elif base is list:
            list.extend(twin, values)
        elif base is set:
            set.update(twin, keys)
        else:
            for key, child in zip(keys, values, strict=True):
                base.__setitem__(twin, key, child)
        for number, child in state.fields.items():
            descriptors[number].__set__(twin, self._build(child, built))
        return twin


def take_apart(value: object) -> tuple[Outline, Leaves, list[Any]]:
    """Return an outline, the device values that can spill, and the objects to keep.

    Those two lists fill the outline's holes, in that order. An object that holds
    device data and cannot be built again is kept as it is, with all that it refers to.
    """
    kind = device_type(value)
    if kind and kind.spills and not kind.attributes(value):
        return BARE, [(kind, value)], []
    items, kinds = {}, {}
    children: dict[int, list[int]] = {}
    parents: defaultdict[int, list[int]] = defaultdict(list)
    for item, kind, found in walk(value, _children):
        items[id(item)], children[id(item)] = item, list(map(id, found))
        for child in found:
            parents[id(child)].append(id(item))
        if kind is not None:
            kinds[id(item)] = kind
    weak = {i for i, item in items.items() if id(_weak_target(item)) in kinds}
    for i in weak:
        children[i] = [id(items[i]())]
        parents[children[i][0]].append(i)
    holders = _reachable((i for leaf in kinds for i in parents[leaf]), parents)
    fixed = {leaf for leaf, kind in kinds.items() if not kind.spills}
    for holder in holders - weak:
        item = items[holder]
        # A weak reference would see the original die.
        if holder in kinds or not _is_container(item) or weakref.getweakrefcount(item):
            fixed.add(holder)
        else:  # a key's hash may depend on parts of it that are not built yet
            fixed |= holders.intersection(map(id, _state_of(item).keys))
    fixed = _reachable(fixed, children) & (holders | kinds.keys())
    leaves = [(kind, items[leaf]) for leaf, kind in kinds.items() if leaf not in fixed]
    if not leaves:
        names = {type(items[i]).__qualname__ for i in fixed - kinds.keys() or fixed}
        raise TypeError(
            f"its device data is held by {', '.join(sorted(names))}, which cannot be "
            "rebuilt. Use plain, dense arrays in lists, dicts or dataclasses, or give "
            "the type a cuda serializer"
        )
    changed = _reachable((id(item) for _, item in leaves), parents)
    kept = [items[i] for i in (holders | fixed) - changed]
    return Outline(value, [item for _, item in leaves] + kept, changed), leaves, kept


def _reachable(start: Iterable[int], edges: Mapping[int, list[int]]) -> set[int]:
    found = set(start)
    pending = list(found)
    for node in pending:
        new = set(edges[node]) - found
        found |= new
        pending += new
    return found


def _weak_target(item: Any) -> object:
    return item() if type(item) is weakref.ref and item.__callback__ is None else None


def _is_container(item: object) -> bool:
    cls: type = type(item)
    return _anatomy(cls)[0] is not None


def _children(item: Any) -> Sequence[Any]:
    if not _is_container(item):
        return referents(item)
    state = _state_of(item)
    return [*state.keys, *state.values, *state.fields.values()]


def _state_of(item: Any) -> _State:
    state = _State(type(item), [], [], {})
    base, descriptors = _anatomy(state.cls)
    if issubclass(base, dict):
        state.keys.extend(base.keys(item))
        state.values.extend(base.values(item))
    elif base is not object:
        is_set = base is set or base is frozenset
        (state.keys if is_set else state.values).extend(base.__iter__(item))
    for number, descriptor in enumerate(descriptors):
        with suppress(AttributeError):  # an empty slot
            state.fields[number] = descriptor.__get__(item)
    return state


@functools.lru_cache(4096)
def _anatomy(cls: type) -> tuple[Any, list[Any]]:
    """Return a class's built-in base, and the descriptors of its slots and its dict.

    The base is None if the instances hold more than that, or are no containers.
    """
    base = next(base for base in _BASES if issubclass(cls, base))
    members = [item for parent in cls.__mro__ for item in vars(parent).items()]
    names = {name for name, _ in members}
    dicts = [
        d for n, d in members if n == "__dict__" and type(d) is GetSetDescriptorType
    ]
    slots = [d for _, d in members if type(d) is MemberDescriptorType]
    others = set(cls.__mro__).difference(_BASES, [defaultdict])
    is_record = "__dataclass_fields__" in names or is_model_class(cls)
    if (
        (base is object and not is_record)
        or "__del__" in names
        or (cls.__dictoffset__ and not dicts)
        or not all(parent.__flags__ & _HEAP_TYPE for parent in others)
    ):
        return None, []
    try:
        base.__new__(cls)
    except TypeError:  # a class written in C, with a constructor of its own
        return None, []
    return base, [*dicts[:1], *(d for d in slots if d.__objclass__ in cls.__mro__)]


def _has_pickling_hooks(cls: type) -> bool:
    hooks = (vars(c).get(name) for c in cls.__mro__ for name in _PICKLING_HOOKS)
    modules = {getattr(hook, "__module__", None) for hook in hooks}
    return not modules <= _HARMLESS_HOOKS or cls in copyreg.dispatch_table


#: The outline of a device value in no container.
BARE = Outline(None, [None], set())
