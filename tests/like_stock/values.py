"""Ordinary values, none with device data, each made by name wherever it is needed."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import importlib
import pathlib
import random
import threading
import types
import typing
import uuid

import numpy as np
import pandas as pd
from distributed.protocol import dask_deserialize, dask_serialize

#: A module in the workers' directory, which the client cannot import.
WORKERS_ONLY = "only_on_workers"
WORKERS_ONLY_SOURCE = "class Thing: pass\nclass Error(Exception): pass\n"
DAY = datetime.date(2024, 2, 29)


class Colour(enum.Enum):
    RED = 1


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Pair(typing.NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Record:
    data: object
    label: str = "record"


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    data: object


class Tagged(list):
    def __init__(self, items):
        super().__init__(items)
        self.tag = "kept"


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclasses.dataclass
class DetachedRow:
    """As an ORM's row without its session: reading a field raises."""

    number: int
    related: object

    def __getattribute__(self, name):
        if name == "related":
            raise RuntimeError("the row is detached")
        return super().__getattribute__(name)


class Proxy:
    """Raises for every unknown attribute but those that pickle looks for."""

    def __getattr__(self, name):
        if name.startswith(("__get", "__set")):
            raise AttributeError(name)
        raise RuntimeError("the proxy is not bound")


class Unlistable(list):
    def __iter__(self):
        raise RuntimeError("the cursor is closed")

    def __reduce__(self):
        return Unlistable, ()


class Handle:
    """Cannot be pickled, but has a serializer registered with Dask."""

    def __init__(self, payload=b"payload"):
        self.payload = payload

    def __reduce__(self):
        raise TypeError("a Handle cannot be pickled")


dask_serialize.register(Handle)(lambda handle: ({}, [handle.payload]))
dask_deserialize.register(Handle)(lambda _, frames: Handle(b"".join(frames)))


class Unloadable:
    def __reduce__(self):
        return int, ("this is not a number",)


class TwoPartError(Exception):
    """Pickles, but cannot be unpickled."""

    def __init__(self, what, why):
        super().__init__(f"{what}: {why}")


def throw(error):
    raise error


def workers_only():
    return importlib.import_module(WORKERS_ONLY)


def containing_itself(container, add):
    add(container, container)
    return container


def square():
    return np.arange(24.0).reshape(4, 6)


def table():
    kinds = pd.Categorical(list("xyx"))
    days = pd.date_range(DAY, periods=3, tz="UTC")
    return pd.DataFrame({"n": [1, None, 3], "s": list("abc"), "kind": kinds}, days)


SINGLE = {
    "None": lambda: None,
    "big int": lambda: -(2**200),
    "nan": lambda: float("nan"),
    "complex": lambda: 1 - 2j,
    "text": lambda: "größe \U0001f600",
    "bytes": lambda: b"\0\xff",
    "bytearray": lambda: bytearray(b"abc"),
    "array.array": lambda: array.array("d", [1, 2]),
    "range": lambda: range(3, 99, 7),
    "date": lambda: DAY,
    "datetime": lambda: datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC),
    "Decimal": lambda: decimal.Decimal("1.10"),
    "Fraction": lambda: fractions.Fraction(1, 3),
    "UUID": lambda: uuid.UUID(int=7),
    "Path": lambda: pathlib.PurePosixPath("a/b"),
    "enum": lambda: Colour.RED,
    "flags": lambda: Access.READ | Access.WRITE,
    "class": lambda: Record,
    "partial": lambda: functools.partial(max, 1),
    "exception": lambda: KeyError("returned"),
    "NumPy scalar": lambda: np.float32(1.5),
    "array": square,
    "Fortran array": lambda: square().T,
    "permuted array": lambda: square().reshape(2, 3, 4).transpose(1, 0, 2),
    "gapped array": lambda: square()[::-2, 1::2],
    "broadcast": lambda: np.broadcast_to(1.0, (40, 50)),
    "read-only array": lambda: np.frombuffer(b"abcd", "u1"),
    "empty array": lambda: np.empty((0, 3)),
    "object array": lambda: np.array([DAY, None, "a"]),
    "structured array": lambda: np.ones(3, [("a", ">i2"), ("t", "M8[s]")]),
    "masked array": lambda: np.ma.masked_less(square(), 5),
    "memoryview": lambda: memoryview(square()),
    "read-only memoryview": lambda: memoryview(b"abcd"),
    "DataFrame": table,
    "Series": lambda: table()["n"].astype("Int64"),
    "MultiIndex": lambda: table().set_index(["s", "kind"]).index,
    "Handle": Handle,
    "detached row": lambda: DetachedRow(1, [2]),
    "proxy": Proxy,
    "unlistable": Unlistable,
}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "dict": lambda items: {f"key {i}": item for i, item in enumerate(items)},
    "dict by tuple": lambda items: {(i, DAY): item for i, item in enumerate(items)},
    "OrderedDict": lambda items: collections.OrderedDict(enumerate(items)),
    "defaultdict": lambda items: collections.defaultdict(list, enumerate(items)),
    "deque": lambda items: collections.deque(items, 500),
    "named tuple": lambda items: Pair(items[0], items[-1]),
    "dataclass": lambda items: Record(items[0]),
    "frozen dataclass": lambda items: Frozen(items[0]),
    "namespace": lambda items: types.SimpleNamespace(first=items[0], all=items),
    "list subclass": Tagged,
    "attribute dict": lambda items: Attributes(first=items[0]),
}
COMPOUND = {
    "empty containers": lambda: [[], (), {}, set(), "", b""],
    "sets": lambda: ({1, "a", DAY}, frozenset(range(100))),
    "Counter": lambda: collections.Counter("abracadabra"),
    "100 integers": lambda: list(range(100)),
    "many dates": lambda: {i: DAY + datetime.timedelta(i) for i in range(200)},
    "deep": lambda: functools.reduce(lambda inner, _: [inner], range(40), DAY),
    "compressible": lambda: (DAY, bytes(2**20), np.zeros(2**17)),
    # Dask serializes what is over 10 MiB in another thread.
    "large array": lambda: np.random.default_rng(0).integers(2**63, size=1_400_000),
    "shared item": lambda: [Record(1)] * 3,
    "shared array": lambda: Record([square()] * 2),
    "Handle in a dict": lambda: {"data": Handle()},
    "Handle in a tuple": lambda: (0, Handle()),
    "Handle in a long list": lambda: [*range(100), Handle()],
    "object and memoryview": lambda: (Record(1), memoryview(square())),
    "object and broadcast": lambda: (Record(1), np.broadcast_to(1.0, (300, 300))),
    "cyclic list": lambda: containing_itself([DAY], list.append),
    "cyclic dict": lambda: containing_itself({}, lambda d, v: d.update(me=v)),
    "cyclic dataclass": lambda: containing_itself(Record([]), _append_to_data),
}
FAILING = {
    "raises": lambda: throw(ZeroDivisionError("no GPU is to blame")),
    "raises MemoryError": lambda: throw(MemoryError("on the host")),
    "raises what cannot be pickled": lambda: throw(ValueError(threading.Lock())),
    "raises what cannot be loaded": lambda: throw(TwoPartError("a", "b")),
    "raises what the client lacks": lambda: throw(workers_only().Error("lost")),
    "lock": threading.Lock,
    "generator in a dict": lambda: {"data": (n for n in range(3))},
    "Handle in a dataclass": lambda: Record(Handle()),
    "unloadable": Unloadable,
    "unloadable in a tuple": lambda: (DAY, Unloadable()),
    "module that the client lacks": lambda: workers_only().Thing(),
    "the same in a list": lambda: [workers_only().Thing(), square()],
}


def _append_to_data(record, value):
    record.data.append(value)


def nested(seed):
    """Containers of any kind, up to three deep, around any of the single values."""
    chance = random.Random(seed)

    def build(depth):
        if depth == 3 or chance.random() < 0.3 * depth:
            return chance.choice(list(SINGLE.values()))()
        items = [build(depth + 1) for _ in range(chance.randint(1, 3))]
        # Both Dask and the package treat long containers otherwise than short ones.
        items += chance.choice([[], [], items[:1], list(range(70))])
        chance.shuffle(items)
        return chance.choice(list(CONTAINERS.values()))(items)

    return build(0)


NESTED = {f"nested({seed})": functools.partial(nested, seed) for seed in range(30)}
VALUES = SINGLE | COMPOUND | FAILING | NESTED


def make(name):
    return VALUES[name]()


class Keeper:
    """An actor."""

    def make(self, name):
        return make(name)
