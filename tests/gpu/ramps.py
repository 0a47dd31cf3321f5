"""Values of each GPU library, made and read without a kernel.

A value of ``seed`` holds ITEMS integers: seed, seed + 1, and so on. It is returned
while its stream, which waits for no other, has yet to write it. A copy that is not
ordered after that stream therefore reads other bytes.
"""

import ctypes
import functools

import numpy as np
import pytest
from cuda.bindings import driver as cu

from tests.simulator.calls import ok, pointer_attribute, use_gpu

ITEMS = 2**20
NBYTES = 8 * ITEMS
_SEEDS = 1024
_DELAY_MICROSECONDS = 20_000


def ramp(seed):
    return np.arange(seed, seed + ITEMS)


@functools.cache
def _pinned_ramp():
    """Only a copy from pinned memory is sure not to wait for its stream."""
    values = np.arange(ITEMS + _SEEDS)
    address = int(ok(cu.cuMemAllocHost(values.nbytes)))
    ctypes.memmove(address, values.ctypes.data, values.nbytes)
    return address


@functools.cache
def _stream():
    return ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def _enter_context_of(pointer):
    """A library's cache can allocate on a thread that has no context yet."""
    if not int(ok(cu.cuCtxGetCurrent())):
        use_gpu(ok(pointer_attribute("DEVICE_ORDINAL", pointer)))


def _fill_late(value, seed):
    assert seed < _SEEDS
    pointer = value.__cuda_array_interface__["data"][0]
    _enter_context_of(pointer)
    source = _pinned_ramp() + 8 * seed
    # A host function in C holds the stream up without needing the GIL.
    cuda, word = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    delay = ctypes.CDLL(None).usleep, word(_DELAY_MICROSECONDS)
    assert cuda.cuLaunchHostFunc(word(int(_stream())), *delay) == 0
    ok(cu.cuMemcpyHtoDAsync(pointer, source, NBYTES, _stream()))
    return value


def with_cupy(seed):
    import cupy

    return _fill_late(cupy.empty(ITEMS, "i8"), seed)


def with_numba(seed):
    from numba import cuda

    return _fill_late(cuda.device_array(ITEMS, "i8"), seed)


def with_rmm(seed):
    import rmm

    return _fill_late(rmm.DeviceBuffer(size=NBYTES), seed)


def with_torch(seed):
    import torch

    return _fill_late(torch.empty(ITEMS, dtype=torch.int64, device="cuda"), seed)


def with_cudf(seed):
    import cudf

    return cudf.DataFrame({"n": np.arange(ITEMS)}) + seed


MAKE = {
    "cupy": with_cupy,
    "numba": with_numba,
    "rmm": with_rmm,
    "torch": with_torch,
    "cudf": with_cudf,
}
_MARKS = {"cupy": ["cupy"], "torch": ["torch"], "rmm": ["gpu"], "cudf": ["gpu"]}


def libraries(*names):
    """Run a test for each library. RMM's buffers and cuDF need hardware."""
    cases = [
        pytest.param(
            name, marks=[getattr(pytest.mark, m) for m in _MARKS.get(name, [])]
        )
        for name in names or MAKE
    ]
    return pytest.mark.parametrize("library", cases)


def library_of(value):
    return type(value).__module__.partition(".")[0]


def on_device(value):
    return hasattr(value, "__cuda_array_interface__") or library_of(value) == "cudf"


def elements(value, *, settle=True):
    """A device array or a host one, in NumPy. Strides are applied on the host."""
    if library_of(value) == "cudf":  # whose `to_numpy` keeps a buffer from spilling
        return value["n"].to_arrow().to_numpy()
    if hasattr(value, "columns"):
        return value["n"].to_numpy()
    if not on_device(value):
        return np.asarray(value)
    interface = value.__cuda_array_interface__
    shape, dtype = interface["shape"], np.dtype(interface["typestr"])
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = interface.get("strides") or np.empty(shape, dtype).strides
    reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    span = np.empty(sum(map(abs, reaches)) + dtype.itemsize, "u1")
    start = interface["data"][0] - before
    _enter_context_of(start)
    if settle:  # as a user's task must, for an input that another stream made
        ok(cu.cuStreamSynchronize(_stream()))
    reader = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    ok(cu.cuMemcpyDtoHAsync(span, start, span.nbytes, reader))
    ok(cu.cuStreamSynchronize(reader))
    ok(cu.cuStreamDestroy(reader))
    return np.ndarray(shape, dtype, span, before, strides)


def is_ramp(value, seed, **options):
    return np.array_equal(elements(value, **options).view("i8"), ramp(seed))
