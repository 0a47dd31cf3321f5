"""PyTorch's tensors, for which Dask has no ``cuda`` serializer."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.array_interface import Span, reach
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.views import tensor_over


class TorchTensor(DeviceType):
    module = "torch"

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def of(self, value: Any) -> DeviceType | None:
        is_dense = value.layout == self._torch.strided and not value.is_nested
        return self if value.is_cuda and is_dense else None

    def attributes(self, value: Any) -> Sequence[Any]:
        return list(vars(value).values())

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
        description = (
            [(tuple(t.shape), tuple(t.stride()), t.dtype) for t in tensors],
            value.requires_grad,
            isinstance(value, self._torch.nn.Parameter),
            dict(vars(value)),
        )
        return description, [_bytes_of(tensor) for tensor in tensors]

    def join(self, description: Any, frames: list[Any]) -> Any:
        return tensor_over(description, frames)

    def to_send(self, value: Any) -> Any:
        value = value.resolve_conj().resolve_neg()
        return value if value.grad_fn is None else value.detach().requires_grad_()

    def for_dask(self, value: Any, serializers: Any) -> Any:
        return None

    def locate(self, frame: Any) -> Span:
        return frame.data_ptr(), frame.numel() * frame.element_size()

    def allocation(self, frame: Any) -> Span:
        storage = frame.untyped_storage()
        return storage.data_ptr(), storage.nbytes()

    def allocate(self, nbytes: int) -> Any:
        device = f"cuda:{driver.own_ordinal()}"
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device=device)

    def release_cache(self) -> None:
        self._torch.cuda.empty_cache()


def _with_gradient(tensor: Any) -> list[Any]:
    has_gradient = tensor.is_leaf and tensor.grad is not None
    return [tensor, tensor.grad] if has_gradient else [tensor]


def _bytes_of(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    size = tensor.element_size()
    _, nbytes = reach(tensor.shape, [n * size for n in tensor.stride()], size)
    frame = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    start = tensor.storage_offset() * size
    return frame.set_(tensor.untyped_storage(), start, (nbytes,)) if nbytes else frame


def device_type_of(cls: type) -> DeviceType | None:
    torch = sys.modules["torch"]
    return TorchTensor() if cls in (torch.Tensor, torch.nn.Parameter) else None
