"""Values made from plain recipes, and checked against a model of them in NumPy.

Bytes are read and written by address, since the simulator runs no library's kernels.
"""

import contextlib
import ctypes
import functools
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from tests.transfer.values import CONTAINERS

SIZE = 8192  # of each buffer
DEVICE_TYPES = {"cupy": "cupy", "numba": "numba", "torch": "torch-cuda"}
HOST_TYPES = {"cupy": "numpy", "numba": "numpy", "torch": "torch-cpu"}
_RECORD = [("a", "<i2"), ("b", "<f4"), ("c", "S2")]
_COMMON = ["bool", "uint8", "int16", "float16", "int32", "float64", "complex128"]
DTYPES = {
    "cupy": [*_COMMON, "uint64", _RECORD],
    "numba": [*_COMMON, "M8[s]", "S3", "U2", ">i4", _RECORD],
    "torch": [*_COMMON, "bfloat16"],
}


class View(NamedTuple):
    library: str
    buffer: int
    dtype: object
    shape: tuple
    #: These two are in elements.
    strides: tuple
    offset: int

    @property
    def itemsize(self):
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize

    @property
    def steps(self):
        return tuple(stride * self.itemsize for stride in self.strides)


class Recipe(NamedTuple):
    #: The library that allocates each buffer.
    buffers: list
    views: list
    #: The number of a view, or the name of a container and a list of such trees.
    tree: object


def _ok(result):
    assert not result[0], result[0]
    return result[-1]


def _content(number):
    return np.random.default_rng(number).integers(1, 256, SIZE, "u1")


@functools.cache
def _stream():
    return _ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def as_array(library, source):
    """A flat array of bytes: a copy of a NumPy array, or else a view."""
    if library == "cupy":
        import cupy

        return cupy.asarray(source)
    if library == "torch":
        import torch

        return torch.as_tensor(source, device="cuda")
    from numba import cuda

    if isinstance(source, np.ndarray):
        return cuda.to_device(source)
    return source if hasattr(source, "gpu_data") else cuda.as_cuda_array(source)


def _array(view, buffer):
    flat, start = as_array(view.library, buffer), view.offset * view.itemsize
    if view.library == "torch":
        import torch

        typed = flat.view(getattr(torch, view.dtype))
        return typed.as_strided(view.shape, view.strides, view.offset)
    dtype = np.dtype(view.dtype)
    if view.library == "cupy":
        return type(flat)(view.shape, dtype, flat.data + start, view.steps)
    memory = flat.gpu_data.view(start)
    return type(flat)(view.shape, view.steps, dtype, gpu_data=memory)


def make(recipe):
    """Return the value while the stream that fills its buffers is still running."""
    from tests.gpu.kernels import queue_kernel

    _use_own_gpu(wait=True)
    buffers = [as_array(library, np.zeros(SIZE, "u1")) for library in recipe.buffers]
    arrays = [_array(view, buffers[view.buffer]) for view in recipe.views]
    _ok(cu.cuCtxSynchronize())
    # A buffer under empty arrays alone may be freed at once, so it is not written to.
    views = [recipe.views[number] for number in numbers(recipe.tree)]
    used = {view.buffer for view in views if 0 not in view.shape}
    writes = {_place(buffers[number])[1]: _content(number) for number in used}
    queue_kernel(0.002, writes, stream=int(_stream()))
    return _fill(recipe.tree, arrays)


def finished(recipe):
    """Return a recipe's only array, with no work on it still to come."""
    (view,) = recipe.views
    array = _array(view, as_array(view.library, _content(0)))
    _ok(cu.cuCtxSynchronize())
    return array


def _fill(tree, arrays):
    if isinstance(tree, int):
        return arrays[tree]
    return CONTAINERS[tree[0]][0]([_fill(branch, arrays) for branch in tree[1]])


def numbers(tree):
    return [tree] if isinstance(tree, int) else [n for t in tree[1] for n in numbers(t)]


def _arrays_in(value, tree):
    if isinstance(tree, int):
        return [value]
    items = CONTAINERS[tree[0]][1](value)
    return [a for i, t in zip(items, tree[1], strict=True) for a in _arrays_in(i, t)]


def _place(array):
    """An array's kind, its address, and its strides in bytes."""
    package = type(array).__module__.partition(".")[0]
    if package == "torch":
        steps = [stride * array.element_size() for stride in array.stride()]
        return f"torch-{array.device.type}", array.data_ptr(), steps
    if package == "numpy":
        return package, array.ctypes.data, array.strides
    return package, array.__cuda_array_interface__["data"][0], array.strides


@contextlib.contextmanager
def _elements(array, itemsize):
    """An array's elements as raw bytes on the host. Changes are written back."""
    kind, address, strides = _place(array)
    shape, raw = tuple(array.shape), f"V{itemsize}"
    if 0 in shape:
        yield np.empty(shape, raw)
        return
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    first = -sum(reach for reach in reaches if reach < 0)
    nbytes, start = sum(map(abs, reaches)) + itemsize, address - first
    if kind in HOST_TYPES.values():
        data = (ctypes.c_ubyte * nbytes).from_address(start)
        yield np.ndarray(shape, raw, data, first, strides)
        return
    data = np.empty(nbytes, "u1")
    _ok(cu.cuMemcpyDtoH(data, start, nbytes))
    yield np.ndarray(shape, raw, data, first, strides)
    _ok(cu.cuMemcpyHtoD(start, data, nbytes))
    _ok(cu.cuStreamSynchronize(0))


def check(value, recipe, types, wait=False):
    """Compare every element, and again after a write through each array in turn."""
    if types == DEVICE_TYPES:
        _use_own_gpu(wait)
    order = numbers(recipe.tree)
    views, arrays = [recipe.views[n] for n in order], _arrays_in(value, recipe.tree)
    buffers = list(map(_content, range(len(recipe.buffers))))
    models = [
        np.ndarray(
            v.shape, f"V{v.itemsize}", buffers[v.buffer], v.offset * v.itemsize, v.steps
        )
        for v in views
    ]
    for number, view, array in zip(order, views, arrays, strict=True):
        assert array is arrays[order.index(number)]
        assert (_place(array)[0], tuple(array.shape)) == (
            types[view.library],
            view.shape,
        )
        if view.library == "torch":
            assert str(array.dtype) == f"torch.{view.dtype}"
        else:
            assert array.dtype == np.dtype(view.dtype)

    def compare():
        for array, model in zip(arrays, models, strict=True):
            with _elements(array, model.itemsize) as found:
                assert found.tobytes() == model.tobytes()

    compare()
    for array, model in zip(arrays, models, strict=True):
        if model.size:
            last = (-1,) * model.ndim
            for content in (bytes(model.itemsize), model[last].tobytes()):
                with _elements(array, model.itemsize) as found:
                    found[last] = model[last] = np.void(content)
                compare()


def _use_own_gpu(wait):
    _ok(cu.cuInit(0))
    _ok(cu.cuCtxSetCurrent(_ok(cu.cuDevicePrimaryCtxRetain(_ok(cu.cuDeviceGet(0))))))
    if wait:  # as a user's task must, for an input that another stream is writing
        _ok(cu.cuCtxSynchronize())


def ordinal_of(array):
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return _ok(cu.cuPointerGetAttribute(attribute, _place(array)[1]))
