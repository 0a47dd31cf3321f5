"""Reading a container, and making a *twin*: an object like it, with other content.

Objects are read and written through their built-in base, their raw ``__dict__`` and
their slots. So no ``__init__``, ``__setitem__``, property or pickling hook of the
user's runs.
"""

from __future__ import annotations

import functools
import struct
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from typing import Any, NamedTuple

_HEAP_TYPE = 1 << 9  # set in the flags of a class that a class statement made
_POINTER = struct.calcsize("P")


class Content(NamedTuple):
    """All that is in an object."""

    #: The keys of a dict, or the members of a set.
    keys: list[Any]
    values: list[Any]
    #: Its ``__dict__`` and its slots, by their position in `Container.descriptors`.
    fields: dict[int, Any]
    #: Whatever else is needed to make a twin, such as an array's shape.
    form: Any = None

    def references(self) -> list[Any]:
        return [*self.keys, *self.values, *self.fields.values()]


class Container:
    """How to handle the instances of one class. This base is for plain objects."""

    #: If False, the keys and values must exist before the twin can be made.
    is_mutable = True

    def __init__(self, cls: type, base: Any, descriptors: list[Any]) -> None:
        self.cls = cls
        self.base = base
        self.descriptors = descriptors

    def read(self, item: Any) -> Content:
        fields = {}
        for number, descriptor in enumerate(self.descriptors):
            with suppress(AttributeError):  # an empty slot
                fields[number] = descriptor.__get__(item)
        return self._items(item)._replace(fields=fields)

    def strong_references(self, content: Content) -> list[Any]:
        """Each object of ``content`` as often as it adds to its reference count."""
        return content.references()

    def new(self, content: Content) -> Any:
        """Return a twin, which is empty if it `is_mutable`."""
        return self.base.__new__(self.cls)

    def fill(self, twin: Any, content: Content) -> None:
        self._put_items(twin, content)
        for number, value in content.fields.items():
            self.descriptors[number].__set__(twin, value)

    def clear(self, item: Any) -> None:
        """Let go of the content, so that no cycle keeps it alive."""
        self._clear_items(item)
        for descriptor in self.descriptors:
            if type(descriptor) is types.MemberDescriptorType:
                with suppress(AttributeError):
                    descriptor.__delete__(item)

    def _items(self, item: Any) -> Content:
        return Content([], [], {})

    def _put_items(self, twin: Any, content: Content) -> None:
        pass

    def _clear_items(self, item: Any) -> None:
        if hasattr(self.base, "clear"):
            self.base.clear(item)


class _Dict(Container):
    def strong_references(self, content: Content) -> list[Any]:
        # An ordered dict has each key in its table, and again in its list.
        return content.references() + content.keys * (self.base is OrderedDict)

    def _items(self, item: Any) -> Content:
        return Content(list(self.base.keys(item)), list(self.base.values(item)), {})

    def _put_items(self, twin: Any, content: Content) -> None:
        for key, value in zip(content.keys, content.values, strict=True):
            self.base.__setitem__(twin, key, value)


class _Namespace(Container):
    def _items(self, item: Any) -> Content:
        return Content(list(vars(item)), list(vars(item).values()), {})

    def _put_items(self, twin: Any, content: Content) -> None:
        vars(twin).update(zip(content.keys, content.values, strict=True))

    def _clear_items(self, item: Any) -> None:
        vars(item).clear()


class _List(Container):
    def _items(self, item: Any) -> Content:
        form = [deque.maxlen.__get__(item)] if self.base is deque else []
        return Content([], list(self.base.__iter__(item)), {}, form)

    def _put_items(self, twin: Any, content: Content) -> None:
        self.base.__init__(twin, content.values, *content.form)


class _Set(Container):
    def _items(self, item: Any) -> Content:
        return Content(list(self.base.__iter__(item)), [], {})

    def _put_items(self, twin: Any, content: Content) -> None:
        set.update(twin, content.keys)


class _Frozen(Container):
    is_mutable = False

    def _items(self, item: Any) -> Content:
        items = list(self.base.__iter__(item))
        return Content([], items, {}) if self.base is tuple else Content(items, [], {})

    def new(self, content: Content) -> Any:
        return self.base.__new__(self.cls, content.keys or content.values)


class _Record(_Frozen):
    """A named tuple that is defined in C, such as ``torch.topk`` returns."""

    def new(self, content: Content) -> Any:
        return self.cls(content.values)


class _Cell(Container):
    def _items(self, item: Any) -> Content:
        with suppress(ValueError):  # its variable is not set
            return Content([], [item.cell_contents], {})
        return Content([], [], {})

    def _put_items(self, twin: Any, content: Content) -> None:
        (twin.cell_contents,) = content.values

    def _clear_items(self, item: Any) -> None:
        item.cell_contents = None


class Function(Container):
    """A function. `Content.form` has its code and globals, which are never copied."""

    is_mutable = False

    def _items(self, item: Any) -> Content:
        return Content([], [item.__closure__], {}, (item.__code__, item.__globals__))

    def new(self, content: Content) -> Any:
        code, scope = content.form
        return types.FunctionType(code, scope, closure=content.values[0])

    def _clear_items(self, item: Any) -> None:
        item.__defaults__ = None


class _Method(Container):
    is_mutable = False

    def _items(self, item: Any) -> Content:
        return Content([], [item.__func__, item.__self__], {})

    def new(self, content: Content) -> Any:
        return types.MethodType(*content.values)


class _Partial(Container):
    def _items(self, item: Any) -> Content:
        return Content([], [item.func, item.args, item.keywords, vars(item)], {})

    def new(self, content: Content) -> Any:
        return functools.partial(int)

    def _put_items(self, twin: Any, content: Content) -> None:
        twin.__setstate__(tuple(content.values))

    def _clear_items(self, item: Any) -> None:
        item.__setstate__((int, (), None, None))


class _WeakReference(Container):
    is_mutable = False

    def strong_references(self, content: Content) -> list[Any]:
        return []

    def _items(self, item: Any) -> Content:
        return Content([], [item()], {})

    def new(self, content: Content) -> Any:
        return weakref.ref(*content.values)


class _ObjectArray(Container):
    def _items(self, item: Any) -> Content:
        return Content([], list(item.flat), {}, (item.shape, item.flags.writeable))

    def new(self, content: Content) -> Any:
        return sys.modules["numpy"].empty(content.form[0], object)

    def _put_items(self, twin: Any, content: Content) -> None:
        flat = twin.reshape(-1)
        for position, value in enumerate(content.values):
            flat[position] = value
        twin.flags.writeable = content.form[1]

    def _clear_items(self, item: Any) -> None:
        item.flags.writeable = True
        item.fill(None)


#: The built-in classes whose subclasses can be rebuilt too.
_BASES: dict[Any, type[Container]] = {
    OrderedDict: _Dict,
    dict: _Dict,
    list: _List,
    deque: _List,
    set: _Set,
    tuple: _Frozen,
    frozenset: _Frozen,
    object: Container,
}
_EXACT: dict[Any, type[Container]] = {
    types.SimpleNamespace: _Namespace,
    types.CellType: _Cell,
    types.MethodType: _Method,
    functools.partial: _Partial,
    weakref.ref: _WeakReference,
}
_OF_FUNCTIONS = "dict defaults kwdefaults annotations name qualname module doc"


def container_of(item: Any) -> Container | None:
    """Return how to rebuild ``item``, or None if it has state that cannot be read."""
    cls: type = type(item)
    found = for_class(cls)
    if type(found) is _WeakReference and item.__callback__ is not None:
        return None
    if type(found) is _ObjectArray and (item.dtype != object or item.base is not None):
        return None
    return found


@functools.lru_cache(4096)
def for_class(cls: type) -> Container | None:
    if cls in _EXACT:
        return _EXACT[cls](cls, cls, [])
    if cls is types.FunctionType:
        members = [vars(cls)[f"__{name}__"] for name in _OF_FUNCTIONS.split()]
        return Function(cls, cls, members)
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _ObjectArray(cls, cls, [])
    if issubclass(cls, tuple) and (count := vars(cls).get("n_fields")):
        is_all_in_tuple = count == vars(cls).get("n_sequence_fields")
        return _Record(cls, tuple, []) if is_all_in_tuple else None
    base = next(base for base in _BASES if issubclass(cls, base))
    members = [item for parent in cls.__mro__ for item in vars(parent).items()]
    dicts = [
        member
        for name, member in members
        if name == "__dict__" and type(member) is types.GetSetDescriptorType
    ]
    slots = [
        member
        for _, member in members
        if type(member) is types.MemberDescriptorType
        and member.__objclass__ in cls.__mro__
    ]
    if (
        any(name == "__del__" for name, _ in members)
        or (cls.__dictoffset__ and not dicts)
        or is_compiled(cls)
    ):
        return None
    return _BASES[base](cls, base, [*dicts[:1], *slots])


@functools.lru_cache(4096)
def is_compiled(cls: type) -> bool:
    """Whether instances have C-level state, beyond that of a built-in base class."""
    base = next(base for base in _BASES if issubclass(cls, base))
    added = set(cls.__mro__).difference(_BASES, [defaultdict])
    if not all(parent.__flags__ & _HEAP_TYPE for parent in added):
        return True
    # Compiled classes can have that flag too. They are larger than Python makes them.
    members = (member for parent in cls.__mro__ for member in vars(parent).values())
    slots = sum(type(member) is types.MemberDescriptorType for member in members)
    slots += cls.__dictoffset__ > 0 and not base.__dictoffset__
    slots += cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__
    if base is object and cls.__basicsize__ > base.__basicsize__ + slots * _POINTER:
        return True
    constructors = (vars(parent).get("__new__") for parent in added)
    return any(type(new) is types.BuiltinFunctionType for new in constructors)
