"""Tasks that hold device data, such as an argument or the ``meta`` of a CuPy array.

The scheduler unpickles each graph, and a worker each of its tasks. A worker does that
as it reads the scheduler's messages, and closes after any error there: for want of a
GPU, of the library, or of room on the GPU.
"""

from __future__ import annotations

import io
import operator
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import cloudpickle
from distributed.protocol import pickle as dask_pickle

from dask_gpusetup.compat import private_imports
from dask_gpusetup.transfer.no_gpu import is_for_want_of_gpu, is_for_want_of_room

with private_imports():
    from dask._task_spec import Dict, GraphNode, Task, TaskRef

#: For each library its *sign*: bytes that a pickle contains if it needs its GPU code.
_SIGNS = {
    "cudf": b"cudf",
    "cupy": b"cupy",
    "numba.cuda": b"numba",
    "rmm": b"rmm",
    "torch": b"cuda:",
}
#: A sign counts only as the first word of a pickled string, such as a module's name.
_START, _END = rb"(?s)(?:\x8c.|\0\0\0)", rb"(?:x?[.\x94]|\d)"


def loaded_signs() -> list[bytes]:
    """Return the signs of the GPU libraries that this process has imported."""
    return [sign for library, sign in _SIGNS.items() if library in sys.modules]


def names_gpu_library(pickled: Any) -> bool:
    """Whether a pickle, which this process has loaded, may need a GPU library."""
    signs = loaded_signs()
    data = bytes(pickled) if signs else b""
    # The plain search is much faster, and rules out nearly all.
    return any(sign in data and re.search(_START + sign + _END, data) for sign in signs)


def why_unreadable(error: Exception) -> str | None:
    """Explain an error in unpickling a graph, if the scheduler's GPU is its cause."""
    if isinstance(error, ImportError) and error.name in ("jax", "numba", "torch"):
        return None  # These are used without a GPU too.
    if is_for_want_of_gpu(error):
        cause, fix = "has no GPU", "Give the scheduler a GPU and the array's library"
    elif is_for_want_of_room(error):
        cause, fix = "has no room on its GPU", "Leave room on the scheduler's first GPU"
    else:
        return None
    return (
        f"The scheduler {cause}, and must unpickle a graph that needs one "
        f"({type(error).__name__}: {error}). {fix}, or keep device arrays out of the "
        "graph: pass NumPy arrays, as arguments and as meta=, and import the library "
        "and upload them inside the task."
    )


def holds_device_data(node: object) -> bool:
    """Whether pickling a task meets device data, also in a closure or a global."""
    search = _Search(SimpleNamespace(write=id), 5, buffer_callback=lambda _: None)
    with suppress(Exception):  # any object's own pickling runs, and may raise anything
        search.dump(node)
    return search.found


class _Search(cloudpickle.Pickler):  # type: ignore[misc]
    found = False

    def reducer_override(self, item: Any) -> Any:
        cls = type(item)
        is_array = hasattr(cls, "__cuda_array_interface__")
        # PyTorch's tensors have that name wherever they are.
        if (is_array and getattr(item, "is_cuda", True)) or _is_cudfs(cls):
            self.found = True
            raise StopIteration  # before the data is copied
        return super().reducer_override(item)


def _is_cudfs(cls: type) -> bool:
    return str(cls.__module__).startswith("cudf.core.") and hasattr(cls, "to_pandas")


def sealed(node: GraphNode, has_gpu: bool) -> GraphNode:
    """Return a task that unpickles ``node`` as it runs, so an error fails only it.

    Without ``has_gpu``, CuPy's arrays become NumPy's on a worker that turns out to have
    no GPU. The worker needs neither this package nor CuPy. A ``node`` that names no GPU
    library is returned as it is.
    """
    # Keep the buffers in-band, or the task could not be passed on to a process pool.
    data = dask_pickle.dumps(node)
    if not names_gpu_library(data):
        return node
    if not has_gpu:
        with suppress(Exception):  # some objects pickle only by Dask's serializers
            data = _pickled_for_any_worker(node)
    load = Task(None, pickle.loads, data)
    inputs = Dict({key: TaskRef(key) for key in node.dependencies})
    task = Task(node.key, operator.call, load, inputs)
    task._is_coro = node.is_coro  # by which the worker knows to await the result
    return task


def _pickled_for_any_worker(node: GraphNode) -> bytes:
    _ForAnyWorker(file := io.BytesIO(), 5).dump(node)
    return file.getvalue()


class _ForAnyWorker(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        if type(item) is getattr(sys.modules.get("cupy"), "ndarray", None):
            return _uploader(), (item.get(order="A"),)
        return super().reducer_override(item)


def _uploader() -> Callable[[Any], Any]:
    """Return a function that is pickled by value, as a user's lambda is."""

    def upload_if_possible(array: Any) -> Any:
        try:
            import cupy

            cupy.cuda.runtime.getDeviceCount()
        except (ImportError, RuntimeError):
            return array
        return cupy.array(array)

    return upload_if_possible
