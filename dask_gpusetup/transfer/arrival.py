"""Rebuilding a value where it arrives: on the GPU if there is one, or on the host.

This module's text travels with each value and runs in the receiver, which need not
have this package or the sender's Python. So it stays short, and imports only what any
Dask process has.
"""

from __future__ import annotations

import ctypes
import importlib
import pickle
import sys
from typing import Any

#: The name and text of this module, the name of the value's type, whether the value
#: is known to hold device data, its pickled header, and its frames.
Letter = tuple[str, str, str, bool, bytes, list[Any]]

#: An expression for this module, given ``letter``.
LOAD = (
    "(lambda known, name, text: known.get(name) or"
    " (lambda new: exec(text, vars(new)) or known.setdefault(name, new))"
    "(__import__('types').ModuleType(name)))"
    "(__import__('sys').modules, *letter[:2])"
)


def reduction(letter: Letter, who: str | None, protocol: int) -> tuple[Any, ...]:
    """What pickles as a call of `receive`."""
    frames = with_frames_to_pickle(letter, protocol)
    return eval, (LOAD + ".receive(letter, who)", {"letter": frames, "who": who})


def with_frames_to_pickle(letter: Letter, protocol: int) -> Letter:
    wrap = pickle.PickleBuffer if protocol >= 5 else bytearray
    return *letter[:5], [wrap(frame) for frame in letter[5]]


def receive(letter: Letter, who: str | None) -> Any:
    """``who`` is the worker that asked for the value, or None for a client."""
    package = sys.modules.get("dask_gpusetup.transfer.envelope")
    if take := getattr(package, "RECEIVERS", {}).get(who):
        return take(letter)
    try:
        return unpack(letter)
    except Exception as error:
        if who is None:
            raise
        # A worker that raised here would leave its tasks waiting for ever.
        return Undeliverable(letter, str(error))


def unpack(letter: Letter) -> Any:
    try:
        return deserialized(letter[4], letter[5])
    except Exception as error:
        # A value that its sender could not pickle would fare no better with a GPU.
        if has_gpu() or str(error).startswith("Could not serialize"):
            raise
        raise TypeError(
            f"A {letter[2]} cannot be rebuilt in this process, which has no GPU "
            f"({type(error).__name__}: {error}). Convert it in the task that makes "
            "it, or use it only where there is a GPU."
        ) from None


def deserialized(header: bytes, frames: list[Any]) -> Any:
    from distributed.protocol import deserialize

    return deserialize(pickle.loads(header), [memoryview(f) for f in frames])


def has_gpu() -> bool:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


def _on_gpu(module: str) -> Any:
    try:
        return importlib.import_module(module) if has_gpu() else None
    except ImportError:
        return None


def array(module: str, host: Any) -> Any:
    """A contiguous NumPy array, as one of ``module`` if that can be had."""
    library = _on_gpu(module)
    if library is None:
        return host
    if module == "cupy":
        order = "C" if host.flags.c_contiguous else "F"
        device = library.empty(host.shape, host.dtype, order)
        device.data.copy_from_host(host.ctypes.data, host.nbytes)
        library.cuda.Stream.null.synchronize()
    else:
        device = library.device_array(host.shape, host.dtype, host.strides)
        if host.size:
            device.copy_to_device(host)
            library.default_stream().synchronize()
    return device


def _device_frame(module: str | None, frame: Any) -> Any:
    import numpy

    # Deserializers take the buffers of any of these, as they must for UCX.
    for name in [module] if module else ["numba.cuda", "rmm", "cupy"]:
        if library := _on_gpu(name):
            host = numpy.frombuffer(frame, "u1")
            if name == "rmm":
                return library.DeviceBuffer.to_device(host)
            return array(name, host)
    raise ImportError(f"{module or 'Numba, RMM or CuPy'} is needed for device data")


def device_value(name: str, header: bytes | None, frames: Any, host_form: Any) -> Any:
    """Any other value: ``frames`` pairs each frame with the module that is to hold it.

    That is False for one that stays on the host. With no header the frame is the value.
    """
    from distributed.protocol import deserialize

    if host_form is not None and not _on_gpu(name.partition(".")[0]):
        return pickle.loads(host_form)
    if not has_gpu():
        raise TypeError(f"a {name} has no form on the host")
    frames = [memoryview(f) if m is False else _device_frame(m, f) for m, f in frames]
    return frames[0] if header is None else deserialize(pickle.loads(header), frames)


def tensor(description: Any, frames: list[Any]) -> Any:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    none = torch.empty(0, dtype=torch.uint8)
    data = [torch.frombuffer(f, dtype=torch.uint8) if len(f) else none for f in frames]
    return tensor_over(description, [d.to(device, copy=True) for d in data])


def tensor_over(description: Any, frames: list[Any]) -> Any:
    """A tensor, and its gradient if it has one, over tensors of bytes."""
    torch = sys.modules["torch"]
    layouts, requires_grad, is_parameter, attributes = description
    views = []
    for (shape, strides, dtype), frame in zip(layouts, frames, strict=True):
        view = torch.empty(0, dtype=dtype, device=frame.device)
        start = frame.storage_offset() // view.element_size()
        views.append(view.set_(frame.untyped_storage(), start, shape, strides))
    value = torch.nn.Parameter(views[0], False) if is_parameter else views[0]
    value.requires_grad_(requires_grad)
    if views[1:]:
        value.grad = views[1]
    vars(value).update(attributes)
    return value


class Undeliverable:
    """Fails the task that uses it, and can be sent on as the value that it was."""

    def __init__(self, letter: Letter, reason: str) -> None:
        self._letter, self._reason = letter, reason

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reduction(self._letter, "", protocol)

    def __sizeof__(self) -> int:
        return sum(memoryview(frame).nbytes for frame in self._letter[5])

    def __repr__(self) -> str:
        return f"<Undeliverable: {self._reason}>"

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name[0] == "_" else TypeError)(self._reason)

    def _fail(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(self._reason)


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor"
_OTHERS = "array bool call float getitem int iter len lt le gt ge neg abs setitem"
for _name in f"{_BINARY} r{_BINARY.replace(' ', ' r')} {_OTHERS}".split():
    setattr(Undeliverable, f"__{_name}__", Undeliverable._fail)
