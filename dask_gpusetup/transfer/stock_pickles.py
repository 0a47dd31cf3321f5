"""Loading an ordinary pickle of device data onto the GPU, or the host if none.

This module is sent as source text with such a value.
"""

import io
import pickle
from typing import Any

from distributed.protocol import dask_deserialize

from dask_gpusetup.transfer.decoder import at_position, has_gpu


class StockPickle:
    """The type under which such a pickle is deserialized."""


@dask_deserialize.register(StockPickle)  # type: ignore[untyped-decorator]
def _load(header: dict[str, Any], frames: list[Any]) -> Any:
    views = [memoryview(frame) for frame in frames[1:]]
    buffers = [
        bytearray(view) if writeable and view.readonly else view
        for view, writeable in zip(views, header["writeable"], strict=True)
    ]
    return _Unpickler(io.BytesIO(frames[0]), buffers=buffers).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _torch_storage
        if (module, name) == ("cupy._core.core", "array") and not has_gpu():
            return super().find_class("numpy", "asarray")
        return super().find_class(module, name)


def _torch_storage(data: bytes) -> Any:
    import torch

    def place(storage: Any, device: str) -> Any:
        kind, _, position = device.partition(":")
        if kind != "cuda":
            return None  # which leaves it to PyTorch
        if not (has_gpu() and torch.cuda.is_available()):
            return storage
        return at_position(int(position or 0), storage.cuda)

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)
