"""Device values with known contents, of Numba's type and of types that users write."""

import zlib
from collections import defaultdict
from typing import ClassVar

import numpy as np
from distributed.protocol import cuda_deserialize, cuda_serialize

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill.array_interface import extent
from dask_gpusetup.spill.registry import register_device_type

MiB = 2**20


def pattern(seed, nbytes=MiB):
    return (np.arange(nbytes // 8, dtype="u8") * 2654435761 + seed).view("u1")


def numba_array(seed, nbytes=MiB):
    from numba import cuda

    return cuda.to_device(pattern(seed, nbytes))


def synchronize():
    with driver.current_context():
        driver.call("cuCtxSynchronize")


def gpu_of(array):
    attribute = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with driver.current_context():
        return driver.call("cuPointerGetAttribute", attribute, extent(array)[0])


def to_host(array):
    """A NumPy copy of anything with the CUDA array interface, whatever its strides."""
    if isinstance(array, np.ndarray):
        return array
    interface = array.__cuda_array_interface__
    dtype = getattr(array, "dtype", None)  # a structured one says more than its typestr
    dtype = dtype if isinstance(dtype, np.dtype) else interface["typestr"]
    address, nbytes = extent(array)
    if not nbytes:
        return np.empty(interface["shape"], dtype)
    data = memoryview(bytearray(nbytes))
    # On its own GPU, whose default stream orders this after the library's copies.
    with driver.current_context(gpu_of(array)):
        driver.call("cuMemcpyDtoH", data, address, nbytes)
    first = interface["data"][0] - address
    return np.ndarray(interface["shape"], dtype, data, first, interface["strides"])


def checksum(array):
    return zlib.crc32(to_host(array).tobytes())


def expected(seed, nbytes=MiB):
    return checksum(pattern(seed, nbytes))


class Block:
    """Bytes from an allocator of the subclass's own."""

    def __init__(self, memory, nbytes):
        self.memory, self.nbytes = memory, nbytes

    @classmethod
    def filled(cls, seed, nbytes=MiB):
        block = cls.empty(nbytes)
        block.fill(seed)
        return block

    def fill(self, seed):
        data = pattern(seed, self.nbytes)
        with driver.current_context():
            driver.call("cuMemcpyHtoD", self.memory.address, data, self.nbytes)
            driver.call("cuStreamSynchronize", 0)

    @property
    def __cuda_array_interface__(self):
        data = (self.memory.address, False)
        shape = (self.nbytes,)
        return {"shape": shape, "strides": None, "typestr": "|u1", "data": data}

    def __reduce__(self):
        raise TypeError("a Block cannot be pickled")


class Pooled(Block):
    """From RMM's current resource, as the arrays of a library that is routed to it."""

    @classmethod
    def empty(cls, nbytes):
        from rmm import mr

        pool = mr.get_per_device_resource(0)
        address = pool.allocate(nbytes)
        return cls(copies.Memory(address, pool.deallocate, address, nbytes), nbytes)


class Cached(Block):
    """From an allocator that keeps what is freed for itself, as CuPy's does."""

    cache: ClassVar = defaultdict(list)

    @classmethod
    def empty(cls, nbytes):
        shelf = cls.cache[nbytes]
        memory = shelf.pop() if shelf else copies.allocate_device(nbytes)
        return cls(copies.Memory(memory.address, shelf.append, memory), nbytes)

    @classmethod
    def release(cls):
        for shelf in cls.cache.values():
            shelf.clear()


def _register_block(cls, **options):
    def load(header, frames):
        (frame,) = frames
        if type(frame) is cls:
            return frame
        address, nbytes = extent(frame)
        return cls(copies.Memory(address, id, frame), nbytes)

    cuda_serialize.register(cls, lambda block: ({}, [block]))
    cuda_deserialize.register(cls, load)
    register_device_type(cls, allocate=cls.empty, **options)


_register_block(Pooled)
_register_block(Cached, release_cache=Cached.release)


class Labelled:
    """A type with only a ``cuda`` serializer, which fails while `broken` is set."""

    broken = False

    def __init__(self, label, array):
        self.label, self.array = label, array


@cuda_serialize.register(Labelled)
def _dump_labelled(value):
    if Labelled.broken:
        raise RuntimeError("this serializer is broken")
    return {}, [value.label.encode(), value.array]


@cuda_deserialize.register(Labelled)
def _load_labelled(header, frames):
    return Labelled(bytes(frames[0]).decode(), frames[1])
