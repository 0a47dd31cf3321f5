"""PyTorch's tensors, for which Dask has no ``cuda`` serializer."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill import stays
from dask_gpusetup.spill.array_interface import Span, reach
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.views import tensor_over

#: The methods that return a sparse tensor's dense parts, by how its layout's name ends.
_SPARSE_PARTS = {
    "coo": ("_indices", "_values"),
    **dict.fromkeys(["csr", "bsr"], ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(["csc", "bsc"], ("ccol_indices", "row_indices", "values")),
}


class TorchTensor(DeviceType):
    module = "torch"
    is_array = True

    def of(self, value: Any) -> DeviceType | None:
        if not value.is_cuda:
            return None
        is_dense = value.layout == sys.modules["torch"].strided
        is_plain = is_dense and not (value.is_nested or value.is_quantized)
        if not is_plain:
            return PICKLED_TENSOR
        has_hooks = value._backward_hooks or value._post_accumulate_grad_hooks
        # PyTorch's C++ refers to it: an autograd graph, or DistributedDataParallel.
        is_tracked = value.requires_grad and value.is_leaf and value._use_count() > 1
        if has_hooks or is_tracked or value.grad_fn is not None:
            return _TRACKED_TENSOR
        return _LAZY_TENSOR if value.is_conj() or value.is_neg() else self

    def attributes(self, value: Any) -> Sequence[Any]:
        return list(vars(value).values())

    def is_interchangeable(self, value: Any) -> bool:
        # Gradients and attributes are set on the object, and not in its memory.
        is_plain = type(value) is sys.modules["torch"].Tensor
        return is_plain and not (value.requires_grad or vars(value))

    def allocations(self, value: Any) -> list[Span]:
        return [self.allocation(tensor) for tensor in _with_gradient(value)]

    def ordinal(self, value: Any, span: Span) -> int:
        return int(value.device.index)

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        tensors = _with_gradient(value)
        description = (
            [(tuple(t.shape), tuple(t.stride()), t.dtype) for t in tensors],
            value.requires_grad,
            isinstance(value, sys.modules["torch"].nn.Parameter),
            dict(vars(value)),
        )
        return description, [_bytes_of(tensor) for tensor in tensors]

    def join(self, description: Any, frames: list[Any]) -> Any:
        return tensor_over(description, frames)

    def to_send(self, value: Any) -> Any:
        plain = value.resolve_conj().resolve_neg()
        if plain.grad_fn is not None:
            plain = plain.detach().requires_grad_()
            plain.grad = value.grad if value.retains_grad else None
        vars(plain).update(vars(value))
        return plain

    def for_dask(self, value: Any, serializers: Any) -> Any:
        return None

    def locate(self, frame: Any) -> Span:
        return frame.data_ptr(), frame.numel() * frame.element_size()

    def allocation(self, frame: Any) -> Span:
        storage = frame.untyped_storage()
        return storage.data_ptr(), storage.nbytes()

    def allocate(self, nbytes: int) -> Any:
        torch, device = sys.modules["torch"], f"cuda:{driver.current_ordinal()}"
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    def view(self, frame: Any, start: int, stop: int) -> Any:
        return _bytes_of(frame[start:stop])  # which does not keep ``frame`` as a base


class _PickledTensor(TorchTensor):
    """A sparse, nested or quantized tensor, or one of a subclass.

    Only its own pickling can rebuild it, from dense tensors and storages.
    """

    spills = False

    def is_pickled(self, value: Any) -> bool:
        return True

    def allocations(self, value: Any) -> list[Span]:
        methods = _SPARSE_PARTS.get(str(value.layout)[-3:], ())
        parts = [getattr(value, name)() for name in methods] or [value]
        # A subclass that wraps other tensors has no memory of its own.
        return [self.allocation(part) for part in parts if part.data_ptr()]


PICKLED_TENSOR = _PickledTensor()
# A tensor that is rebuilt would lose its history, its hooks and the gradients to come.
_TRACKED_TENSOR, _LAZY_TENSOR = TorchTensor(), TorchTensor()
_TRACKED_TENSOR.spills = _LAZY_TENSOR.spills = False
_TRACKED_TENSOR.why_fixed, _LAZY_TENSOR.why_fixed = stays.AUTOGRAD, stays.LAZY


def owners(item: Any) -> list[Any]:
    return []  # a tensor holds its storage in C++


def has_other_users(items: list[Any]) -> bool:
    """Whether anything but these tensors and their bases may use their storages."""
    users: dict[int, set[int]] = {}
    for tensor in items:
        storage = tensor.untyped_storage()._cdata
        both = [tensor] if tensor._base is None else [tensor, tensor._base]
        users.setdefault(storage, set()).update(each._cdata for each in both)
    count = sys.modules["torch"]._C._storage_Use_Count
    # The storage's own Python object is a user too, and is sure to exist only here.
    storages = [tensor.untyped_storage() for tensor in items]
    return any(
        # One that cannot be resized is borrowed, through DLPack or the array interface.
        count(storage._cdata) > len(users[storage._cdata]) + 1
        or not storage.resizable()
        for storage in storages
    )


def is_model_class(cls: type) -> bool:
    """Whether it is a module or an optimizer, whose attributes hold tensors."""
    module = getattr(sys.modules.get("torch.nn"), "Module", ())
    optimizer = getattr(sys.modules.get("torch.optim"), "Optimizer", ())
    return issubclass(cls, (module, optimizer))


def has_used_gpu() -> bool:
    return bool(sys.modules["torch"].cuda.is_initialized())


def is_tensor_class(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ()))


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
