"""The values and tasks of the programs that run beside a stock worker."""

import threading
import zlib

import numpy as np
from distributed import get_worker

#: Every array has this size, so that none can pin a larger block of CuPy's pool.
ARRAY_BYTES = 2**19
_SHAPE = (256, 256)
#: What user code keeps on the worker, by name.
GLOBALS = {}


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Locked(Plain):
    """It cannot be pickled."""

    def __init__(self, **attributes):
        super().__init__(lock=threading.Lock(), **attributes)


def new_array(seed):
    import cupy

    return cupy.asarray(np.random.default_rng(seed).integers(100, size=_SHAPE))


def _twice(seed):
    array = new_array(seed)
    return {"tied": array, "again": [array, array.T]}


#: For each kind of value, the arrays that it allocates, and what makes one of a seed.
KINDS = {
    "array": (1, new_array),
    "dict": (3, lambda n: {name: new_array([n, i]) for i, name in enumerate("abc")}),
    "object": (2, lambda n: Plain(w=new_array(n), part=Plain(b=new_array([n, 1])))),
    "records": (
        4,
        lambda n: [{"id": j, "inputs": {"x": new_array([n, j])}} for j in range(4)],
    ),
    "tuple": (2, lambda n: (new_array(n), [np.arange(3), new_array([n, 1])])),
    "tied": (1, _twice),
    "locked": (2, lambda n: Locked(x=new_array(n), rest=[new_array([n, 1])])),
    "locked-host": (0, lambda n: Locked(x=np.full(4, n))),
}


def _children(value):
    if isinstance(value, Plain):
        value = vars(value)
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _parts(value):
    return [value, *(part for _, child in _children(value) for part in _parts(child))]


def _pick(value, n, wanted):
    found = [part for part in _parts(value) if wanted(part)]
    return found[n % len(found)] if found else None


def _is_array(value):
    return hasattr(value, "dtype")


def _is_mutable(value):
    return isinstance(value, list | dict | Plain)


def read(value, n=None):
    """The types, the structure and a checksum of every array."""
    kind = f"{type(value).__module__}.{type(value).__name__}"
    if _is_array(value):
        data = value.get() if hasattr(value, "get") else value
        return kind, value.shape, value.strides, zlib.crc32(data.tobytes())
    if isinstance(value, int):
        return value
    return kind, [(name, read(child)) for name, child in _children(value)]


def add(value, n):
    if (array := _pick(value, n, _is_array)) is not None:
        array += n % 9 + 1


def overwrite(value, n):
    if (array := _pick(value, n, _is_array)) is not None:
        array[::2] = n


def _insert(value, n, item):
    container = _pick(value, n, _is_mutable)
    if isinstance(container, list):
        container.append(item)
    elif container is not None:
        entries = container if isinstance(container, dict) else vars(container)
        entries[f"new{n % 2}"] = item


def note(value, n):
    _insert(value, n, n)


def attach(value, n):
    _insert(value, n, new_array(n))


def same(value, n):
    return value


def part(value, n):
    found = _pick(value, n, lambda part: _is_array(part) or _is_mutable(part))
    return value if found is None else found


def wrap(value, n):
    return Plain(inner=[part(value, n)])


def view(value, n):
    array = _pick(value, n, _is_array)
    return value if array is None else [array[1::2], array.T, array[::-1]][n % 3]


def keep(value, n):
    GLOBALS[n] = value


def make(_, kind, n):
    return KINDS[kind][1](n)


def make_cached(_, kind, n):
    return GLOBALS.setdefault(n, make(None, kind, n))


def spike(value, n, count, in_one_piece):
    """Change the input, and then need the room of ``count`` arrays."""
    import cupy

    add(value, n)
    sizes = [count * ARRAY_BYTES] if in_one_piece else [ARRAY_BYTES] * count
    held = [cupy.empty(size, "u1") for size in sizes]
    held.clear()
    if in_one_piece:
        # An array that was cut from this block, and had to stay, would pin all of it.
        cupy.get_default_memory_pool().free_all_blocks()
    return read(value)


def fail(value, n):
    add(value, n)
    if n % 3 == 0:
        raise ValueError("no such row")
    raise [RuntimeError, MemoryError][n % 2]("server said: CUDA out of memory")


def run(log, step, function, value, *args):
    """Every task leaves a row for each of its runs."""
    with open(log, "a") as file:
        print(step, file=file)
    return function(value, *args)


def run_on_global(log, step, function, name, *args):
    return run(log, step, function, GLOBALS[name], *args)


def run_on_actors_value(log, step, function, key, *args):
    return run(
        log, step, function, get_worker().state.actors[key.decode()].value, *args
    )


class Keeper:
    """An actor."""

    def __init__(self, log, step, value):
        self.value = run(log, step, same, value, None)

    def run(self, log, step, function, *args):
        return run(log, step, function, self.value, *args)


def forget(names):
    for name in names:
        GLOBALS.pop(name, None)
