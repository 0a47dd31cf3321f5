"""Arithmetic for CuPy's arrays on the simulator, which runs no kernel.

Operands are downloaded, NumPy computes, and the result is uploaded. So a job allocates
from CuPy's own pool as it would on a GPU. What needs no kernel, such as a view, is left
to CuPy. Call `install`, or give ``--preload tests.jobs.host_arithmetic``.
"""

import functools
import itertools
import operator
import os
import threading

import cupy
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dask_gpusetup.testing._machine import MACHINE_VARIABLE

_METHODS = """
    all any argmax argmin argsort choose clip compress conj cumprod cumsum dot flatten
    max mean min nonzero prod repeat round searchsorted std sum take var
"""
# Dask and its tests call these by CuPy's names, and not through NumPy.
_FUNCTIONS = """
    arange compress concatenate diag diff dot einsum eye full linalg.cholesky
    linalg.lstsq matmul ones stack take tensordot tri tril where
"""
# These need a kernel only to copy an array that is on the GPU already.
_CONVERSIONS = "array asanyarray asarray ascontiguousarray asfortranarray"
# CuPy's own versions of these make views, or only read shapes and types.
_WITHOUT_KERNEL = """
    atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to can_cast diagonal
    empty_like expand_dims flip iscomplexobj may_share_memory moveaxis ndim ravel
    reshape result_type rollaxis shape size split squeeze swapaxes transpose
"""
_own = cupy.ndarray.__base__
_seeds = itertools.count()
#: The bytes that this module has copied, and that a GPU with kernels would not have.
extra_bytes = {"to_host": 0, "to_device": 0}
_counting = threading.Lock()


def _count(direction, nbytes):
    with _counting:
        extra_bytes[direction] += nbytes


def _mirror(array):
    """Download the bytes that an array spans. Return a view of them, and a way back."""
    if not array.size:
        return np.empty(array.shape, array.dtype), lambda: None
    ends = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    start = sum(end for end in ends if end < 0)
    nbytes = sum(map(abs, ends)) + array.itemsize
    span = cupy.ndarray((nbytes,), "u1", array.data + start)
    data = _own.get(span)
    _count("to_host", nbytes)

    def write():
        span.set(data)
        _count("to_device", nbytes)

    return np.ndarray(array.shape, array.dtype, data, -start, array.strides), write


def _down(value):
    if isinstance(value, cupy.ndarray):
        return _mirror(value)[0]
    if type(value) is dict:
        return {name: _down(item) for name, item in value.items()}
    return type(value)(map(_down, value)) if type(value) in (list, tuple) else value


def _up(value):
    if type(value) in (list, tuple):
        return type(value)(map(_up, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):  # as of `linalg.qr`
        return tuple(map(_up, value))
    if not isinstance(value, np.ndarray | np.generic):
        return value
    order = "F" if value.flags.fnc else "C"
    array = cupy.empty(value.shape, value.dtype, order)
    if array.size:
        array.set(np.asarray(value, order=order))
    _count("to_device", array.nbytes)
    return array


def _compute(function, *args, out=None, **kwargs):
    if out is None:
        return _up(function(*_down(args), **_down(kwargs)))
    (target,) = out if type(out) is tuple else [out]
    _write(target, lambda view: function(*_down(args), **_down(kwargs), out=view))
    return target


def _on_host(function):
    def computed(*args, **kwargs):
        return _compute(function, *args, **kwargs)

    return computed


def _converter(name):
    own, numpys = getattr(cupy, name), getattr(np, name)

    def convert(a, *args, **kwargs):
        if not isinstance(a, cupy.ndarray):
            return own(a, *args, **kwargs)
        view = _down(a)
        result = numpys(view, *args, **kwargs)
        return a if result is view else _up(result)

    return convert


class _Generator:
    """What ``cupy.random.default_rng`` returns. Each run draws the same numbers."""

    def __init__(self, seed=None):
        self._numpys = np.random.default_rng(next(_seeds) if seed is None else seed)

    def __getattr__(self, name):
        if name.startswith("_") or not callable(getattr(np.random.Generator, name)):
            raise AttributeError(name)
        return _on_host(getattr(self._numpys, name))


def _replace(path, function):
    """Give it the name of CuPy's function too, by which a graph is pickled."""
    *parents, name = path.split(".")
    module = functools.reduce(getattr, parents, cupy)
    function.__module__ = module.__name__
    function.__name__ = function.__qualname__ = name
    setattr(module, name, function)


def _array_ufunc(self, ufunc, method, *inputs, **kwargs):
    # As CuPy does, refuse NumPy's arrays, and leave Dask's and xarray's to them.
    for value in inputs:
        is_scalar = np.isscalar(value) or (type(value) is np.ndarray and not value.ndim)
        if not (is_scalar or isinstance(value, cupy.ndarray)):
            return NotImplemented
    return _compute(getattr(ufunc, method), *inputs, **kwargs)


def _array_function(self, function, types, args, kwargs):
    if function.__name__ in _WITHOUT_KERNEL.split():
        return _own.__array_function__(self, function, types, args, kwargs)
    if not all(issubclass(kind, cupy.ndarray) for kind in types):
        return NotImplemented
    if function is np.copyto:
        return _write(args[0], np.copyto, *args[1:], **kwargs)
    return _compute(function, *args, **kwargs)


def _write(array, function, *args, **kwargs):
    view, write = _mirror(array)
    function(view, *_down(args), **_down(kwargs))
    write()


def _getitem(self, index):
    parts = index if type(index) is tuple else [index]
    if any(isinstance(part, list | np.ndarray | cupy.ndarray) for part in parts):
        return _compute(operator.getitem, self, index)
    return _own.__getitem__(self, index)


def _setitem(self, index, value):
    _write(self, operator.setitem, index, value)


def _fill(self, value):
    _write(self, np.ndarray.fill, value)


def _get(self, stream=None, order="C", out=None, blocking=True):
    if out is not None or (self.flags.c_contiguous and order == "C"):
        return _own.get(self, stream, order, out, blocking)
    _count("to_host", -self.nbytes)  # a GPU copies that much too
    return np.array(_down(self), order=order)


def _astype(self, dtype, order="K", casting=None, subok=None, copy=True):
    if not copy and self.dtype == dtype and order == "K":
        return self
    return _up(_down(self).astype(dtype, order))


def _reshape(self, *shape, order="C"):
    # NumPy tells whether the result can be a view.
    if not (self.flags.c_contiguous and order == "C") and self.size:
        view = _down(self)
        if not np.may_share_memory(view, result := view.reshape(*shape, order=order)):
            return _up(result)
    return _own.reshape(self, *shape, order=order)


@functools.cache
def install():
    if MACHINE_VARIABLE not in os.environ:
        raise RuntimeError("Arithmetic on the host is only for simulated GPUs.")
    methods = {
        **{k: v for k, v in vars(NDArrayOperatorsMixin).items() if callable(v)},
        **{k: _on_host(getattr(np.ndarray, k)) for k in _METHODS.split()},
        "__array_ufunc__": _array_ufunc,
        "__array_function__": _array_function,
        "__getitem__": _getitem,
        "__setitem__": _setitem,
        "astype": _astype,
        "copy": _on_host(np.ndarray.copy),
        "fill": _fill,
        "get": _get,
        "ravel": lambda self, order="C": _reshape(self, -1, order=order),
        "reshape": _reshape,
    }
    for name, method in methods.items():
        setattr(cupy.ndarray, name, method)
    for path in _FUNCTIONS.split():
        _replace(path, _on_host(operator.attrgetter(path)(np)))
    for name in _CONVERSIONS.split():
        _replace(name, _converter(name))
    _replace("random.default_rng", lambda seed=None: _Generator(seed))
    _deserialize_into_cupy()


def _deserialize_into_cupy():
    """Dask would use RMM's ``DeviceBuffer``, which the simulator cannot allocate."""
    from distributed.protocol import cupy as protocol

    def upload(header, frames):
        return cupy.asarray(np.frombuffer(frames[0], "u1"))

    protocol.dask_deserialize_cuda_buffer = upload


def dask_setup(worker):
    install()
