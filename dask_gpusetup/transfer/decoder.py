"""Rebuilding device values: on the current GPU if there is one, or on the host.

This module is sent as source text with each value, so it stays short.
"""

import ctypes
import importlib
import io
import pickle
import sys
from typing import Any

from distributed.protocol import dask_deserialize, deserialize

from dask_gpusetup.spill.views import cupy_over, numba_over, tensor_over
from dask_gpusetup.transfer.no_gpu import has_gpu as has_gpu
from dask_gpusetup.transfer.no_gpu import refuse_without_gpu


def _on_gpu(module: str) -> Any:
    """Return the module, if it is installed and has a GPU to use."""
    try:
        library = importlib.import_module(module) if has_gpu() else None
    except ImportError:
        return None
    is_cpu_build = module == "torch" and library and not library.cuda.is_available()
    return None if is_cpu_build else library


def at_position(position: int, function: Any, *args: Any) -> Any:
    """Call ``function`` on the worker's GPU of that index, if there is one."""
    driver: Any = sys.modules.get("dask_gpusetup.hardware.cuda.driver")
    if position not in getattr(driver, "own_ordinals", tuple)()[1:]:
        return function(*args)
    with driver.current_context(position):
        return function(*args)


class Block:
    """Bytes that several arrays may share. They go to the GPU once, for all of them."""

    def __init__(self, frame: Any, is_rmm: bool = False) -> None:
        host = memoryview(frame)
        # By library: the bytes on the GPU. A worker may have copied them there ahead.
        self._whole: dict[str, Any] = dict(getattr(host.obj, "on_device", ()))
        is_usable = host and not host.readonly  # and aligned for any dtype:
        if not is_usable or ctypes.addressof(ctypes.c_char.from_buffer(host)) % 16:
            host = memoryview(bytearray(host))
        self.host = host
        self._is_rmm = is_rmm

    def part(self, module: str, start: int, stop: int) -> Any:
        """Return some of the bytes as a device array of ``module``."""
        # RMM's buffers cannot view another library's memory, so they come first.
        if self._is_rmm and not self._whole and (rmm := _on_gpu("rmm")):
            self._whole["rmm"] = rmm.DeviceBuffer.to_device(self.host)
        library, is_whole = sys.modules[module], stop - start == len(self.host)
        if module == "rmm" and not (is_whole and module in self._whole):
            return library.DeviceBuffer.to_device(self.host[start:stop])
        if module not in self._whole:
            self._whole[module] = self._make(module, library)
        return self._whole[module] if is_whole else self._whole[module][start:stop]

    def for_cudf(self, start: int, stop: int) -> Any:
        """Return a buffer of cuDF's, which copies before a write if it is shared."""
        as_buffer = importlib.import_module("cudf.core.buffer").as_buffer
        part = self.part("rmm", start, stop)
        if part is not self._whole.get("rmm"):
            return as_buffer(part)
        if "cudf" not in self._whole:  # it sees sharing only within one owner
            self._whole["cudf"] = as_buffer(part)
        return self._whole["cudf"]

    def _make(self, module: str, library: Any) -> Any:
        other = next(iter(self._whole.values()), None)
        if module == "torch":
            return library.as_tensor(
                self.tensor() if other is None else other, device="cuda"
            )
        if other is not None:
            return (library.asarray if module == "cupy" else library.as_cuda_array)(
                other
            )
        host = sys.modules["numpy"].frombuffer(self.host, "u1")
        if module == "cupy":
            array = library.empty(host.size, "u1")
            array.data.copy_from_host(host.ctypes.data, host.size)
            library.cuda.Stream.null.synchronize()
        else:
            array = library.to_device(host)
            library.default_stream().synchronize()
        return array

    def tensor(self) -> Any:
        import torch

        if not self.host:
            return torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(self.host, dtype=torch.uint8)


def array(layout: Any, module: str, block: Block, start: int, stop: int) -> Any:
    """Return a CuPy or Numba array, or else a NumPy array."""
    if _on_gpu(module):
        over = cupy_over if module == "cupy" else numba_over
        return over(layout, block.part(module, start, stop))
    import numpy

    shape, strides, dtype, first = layout
    if start == stop:
        return numpy.empty(shape, dtype)
    return numpy.ndarray(shape, dtype, block.host, start + first, strides)


def tensor(description: Any, frames: list[Any]) -> Any:
    if _on_gpu("torch"):
        return tensor_over(description, [b.part(m, i, j) for m, b, i, j in frames])
    return tensor_over(description, [b.tensor()[i:j] for _, b, i, j in frames])


def storage(frame: Any, dtype: Any) -> Any:
    """Return a PyTorch storage of the bytes of the tensor ``frame``."""
    untyped, start = frame.untyped_storage(), frame.storage_offset()
    if len(frame) < untyped.nbytes():
        untyped = untyped[start : start + len(frame)]
    typed = sys.modules["torch"].TypedStorage
    return typed(wrap_storage=untyped, dtype=dtype, _internal=True)


def with_gradient(tensor: Any, gradient: Any) -> Any:
    if gradient.dtype != tensor.dtype:
        tensor.grad_dtype = gradient.dtype
    tensor.grad = gradient
    return tensor


def torch_device() -> Any:
    import torch

    return torch.empty(0, device="cuda" if _on_gpu("torch") else "cpu").device


def other(name: str, header: bytes | None, frames: list[Any], host_form: Any) -> Any:
    """Return a value through Dask's deserializer; with no header, its only frame."""
    if host_form is not None and not _on_gpu(name.partition(".")[0]):
        return pickle.loads(host_form)
    frames = [_frame(name, *f) if type(f) is tuple else memoryview(f) for f in frames]
    return frames[0] if header is None else deserialize(pickle.loads(header), frames)


def _frame(name: str, module: str | None, block: Block, start: int, stop: int) -> Any:
    if not has_gpu():
        refuse_without_gpu(name)
    if name.startswith("cudf.") and _on_gpu("rmm"):
        return block.for_cudf(start, stop)
    # Deserializers take the buffers of any of these, as they must for UCX.
    for each in [module] if module else ["numba.cuda", "rmm", "cupy"]:
        if _on_gpu(each):
            return block.part(each, start, stop)
    raise ImportError(f"A {name} needs {module or 'Numba, RMM or CuPy'}: install it")


def unpickle(data: bytes, buffers: list[Any], parts: list[Any]) -> Any:
    """Return the value whose pickle names each of ``parts`` by its position."""
    unpickler = _Unpickler(io.BytesIO(data), buffers=buffers)
    unpickler.parts = parts
    try:
        return unpickler.load()
    finally:
        # PyTorch keeps each sparse tensor that it unpickles until this is called.
        utils = sys.modules.get("torch._utils")
        getattr(utils, "_validate_loaded_sparse_tensors", lambda: None)()


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def persistent_load(self, reference: Any) -> Any:
        position, attributes = reference
        if attributes:
            vars(self.parts[position]).update(attributes)
        return self.parts[position]


class StockArray:
    """The type under which an array from Dask's own serializer is deserialized."""


@dask_deserialize.register(StockArray)  # type: ignore[untyped-decorator]
def _load_stock_array(header: dict[str, Any], frames: list[Any]) -> Any:
    block = Block(frames[0])
    layout = header["shape"], header["strides"], header["typestr"], 0
    return array(layout, header["module"], block, 0, len(block.host))
