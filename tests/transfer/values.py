"""Awkward containers and host values. This module does not need the package."""

import collections
import dataclasses
import importlib
import threading
import types

import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize

Pair = collections.namedtuple("Pair", "items other")


class Lost:
    def __reduce__(self):
        return importlib.import_module, ("not_installed_here",)


def beside_array(make):
    from numba import cuda

    return [cuda.to_device(np.arange(4)), make()]


@dataclasses.dataclass
class Detached:
    """As a row of an ORM whose session has closed."""

    array: object = None
    name: str = "row"

    def __getattribute__(self, name):
        if name == "name":
            raise RuntimeError("the row is detached")
        return super().__getattribute__(name)

    __repr__ = object.__repr__


class Handle:
    """Has a Dask serializer, and cannot be pickled."""

    def __init__(self, number):
        self.number, self.lock = number, threading.Lock()


dask_serialize.register(Handle, lambda handle: ({"number": handle.number}, []))
dask_deserialize.register(Handle, lambda header, frames: Handle(header["number"]))


class Opaque:
    """Hides an array where nothing looks, and copies it when pickled."""

    def __init__(self, array):
        self.array = array

    def __reduce__(self):
        return _load_opaque, (self.array.copy_to_host(),)


def _load_opaque(host):
    from numba import cuda

    return Opaque(cuda.to_device(host))


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class TaggedList(list):
    __slots__ = ("tag", "unset")


@dataclasses.dataclass
class Derived:
    """Keeps its items in an attribute that is no field."""

    given: dataclasses.InitVar[list]

    def __post_init__(self, given):
        self.items = given


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    items: list


@dataclasses.dataclass
class Singleton:
    items: list

    def __copy__(self):
        return self


@dataclasses.dataclass
class OwnState:
    """Looks at its arrays when it is pickled."""

    items: list

    def __getstate__(self):
        assert "HostCopy" not in {type(item).__name__ for item in self.items}
        return {"items": self.items}


def _tagged(items):
    value = TaggedList([0])
    value.tag = items
    return value


def _ordered(items):
    value = collections.OrderedDict(b=None, a=items)
    value.move_to_end("b")
    return value


def _cycle(items):
    value = ([items],)
    value[0].append(value)
    return value


#: How each kind of container is made from a list, and how it gives that list back.
CONTAINERS = {
    "list": (list, list),
    "tuple": (tuple, list),
    "dict": (lambda items: dict(enumerate(items)), lambda v: list(v.values())),
    "namedtuple": (lambda items: Pair(items, 1), lambda v: v.items),
    "ordered dict": (_ordered, lambda v: next(iter(v.values()))),
    "attribute dict": (lambda items: AttributeDict(a=items), lambda v: v.a),
    "list with slots": (_tagged, lambda v: v.tag),
    "cycle": (_cycle, lambda v: v[0][1][0][1][0][0]),
    "derived": (Derived, lambda v: v.items),
    "frozen": (Frozen, lambda v: v.items),
    "singleton": (Singleton, lambda v: v.items),
    "own state": (OwnState, lambda v: v.items),
    "namespace": (lambda items: types.SimpleNamespace(a=items), lambda v: v.a),
    "closure": (lambda items: lambda: items, lambda v: v()),
}
