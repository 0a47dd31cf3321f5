"""PyTorch's tensors, for which Dask has no ``cuda`` serializer."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from distributed.protocol import serialize

from dask_gpusetup.hardware.copies import Copier
from dask_gpusetup.store.array_interface import Span, reach
from dask_gpusetup.store.device_type import DeviceType, HeaderAndFrames

torch = sys.modules["torch"]


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


class _Description(NamedTuple):
    #: The tensor's, then its gradient's if it has one.
    layouts: list[_Layout]
    requires_grad: bool
    is_parameter: bool
    attributes: dict[str, Any]


class TorchTensor(DeviceType):
    def of(self, value: Any) -> DeviceType | None:
        is_dense = value.layout == torch.strided and not value.is_nested
        return self if value.is_cuda and is_dense else None

    def allocations(self, value: Any) -> list[Span]:
        return [self.allocation(tensor) for tensor in _with_gradient(value)]

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        if value.grad_fn is not None:
            raise TypeError(
                "the tensor would lose its autograd history; return tensor.detach(), "
                "or compute it under torch.no_grad()"
            )
        if value.is_quantized or value.is_conj() or value.is_neg():
            raise TypeError(
                "the tensor is quantized, or a lazy conjugate or negation; return "
                "its dequantize(), resolve_conj() or resolve_neg()"
            )
        tensors = _with_gradient(value)
        description = _Description(
            [_Layout(tuple(t.shape), tuple(t.stride()), t.dtype) for t in tensors],
            value.requires_grad,
            isinstance(value, torch.nn.Parameter),
            dict(vars(value)),
        )
        return description, [_bytes_of(tensor) for tensor in tensors]

    def join(self, description: _Description, frames: list[Any]) -> Any:
        tensor, *gradient = map(_tensor_over, description.layouts, frames)
        if description.is_parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        tensor.requires_grad_(description.requires_grad)
        if gradient:
            tensor.grad = gradient[0]
        vars(tensor).update(description.attributes)
        return tensor

    def for_sending(
        self, description: _Description, frames: list[memoryview]
    ) -> HeaderAndFrames | None:
        # Dask's deserializer would put a gradient on the host, and then refuse it.
        if len(frames) > 1:
            return None
        empty = torch.empty(0, dtype=torch.uint8)
        data = torch.frombuffer(frames[0], dtype=torch.uint8) if frames[0] else empty
        try:
            header, host_frames = serialize(
                self.join(description, [data]), ("dask",), on_error="raise"
            )
        except TypeError:  # a dtype that NumPy lacks
            return None
        inner = header["sub-header"]
        if description.is_parameter:
            inner = inner["sub-header"]["sub-header"]
        inner["device"] = "cuda"
        return header, list(host_frames)

    def locate(self, frame: Any) -> Span:
        return frame.data_ptr(), frame.numel() * frame.element_size()

    def allocation(self, frame: Any) -> Span:
        storage = frame.untyped_storage()
        return storage.data_ptr(), storage.nbytes()

    def allocate(self, nbytes: int, copier: Copier) -> Any:
        return torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{copier.ordinal}")

    def release_cache(self) -> None:
        torch.cuda.empty_cache()


def _with_gradient(tensor: Any) -> list[Any]:
    has_gradient = tensor.is_leaf and tensor.grad is not None
    return [tensor, tensor.grad] if has_gradient else [tensor]


def _bytes_of(tensor: Any) -> Any:
    size = tensor.element_size()
    _, nbytes = reach(tensor.shape, [n * size for n in tensor.stride()], size)
    frame = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    start = tensor.storage_offset() * size
    return frame.set_(tensor.untyped_storage(), start, (nbytes,)) if nbytes else frame


def _tensor_over(layout: _Layout, frame: Any) -> Any:
    tensor = torch.empty(0, dtype=layout.dtype, device=frame.device)
    start = frame.storage_offset() // tensor.element_size()
    return tensor.set_(frame.untyped_storage(), start, layout.shape, layout.strides)


def device_type_of(cls: type) -> DeviceType | None:
    return TorchTensor() if cls in (torch.Tensor, torch.nn.Parameter) else None
