"""Making PyTorch's own pickling suit any receiver.

PyTorch's pickling names the sender's device, leaves out gradients, and copies a storage
once for each tensor over it.
"""

from __future__ import annotations

import copyreg
import sys
from typing import Any

from dask_gpusetup.compat.remote import FunctionSource
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.libraries.torch import is_tensor_class
from dask_gpusetup.transfer import decoder
from dask_gpusetup.transfer.delivery import Call


def reduce(item: Any) -> Any:
    """Return what a tensor or a CUDA storage pickles as; None for anything else."""
    torch: Any = sys.modules.get("torch")
    cls = type(item)
    if is_tensor_class(cls) and cls not in copyreg.dispatch_table:
        return _with_gradient(item, _with_receivers_device(item.__reduce_ex__(5)))
    if cls.__module__ != "torch.storage" or not torch.is_storage(item):
        return None
    untyped = getattr(item, "_untyped_storage", item)  # `untyped()` would warn
    if not untyped.is_cuda:
        return None
    # As a plain tensor, the bytes are sent like any other's, and keep their aliases.
    frame = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    dtype = getattr(item, "dtype", torch.uint8)
    return Call(FunctionSource(decoder.storage), frame, dtype).__reduce__()


def _with_gradient(tensor: Any, reduced: Any) -> Any:
    """Add ``.grad``, unless the class has pickling of its own, which decides that."""
    is_torchs = type(tensor).__reduce_ex__.__module__.partition(".")[0] == "torch"
    can_have_one = tensor.is_leaf or tensor.retains_grad  # or asking would warn
    if not (is_torchs and can_have_one) or tensor.grad is None:
        return reduced
    function, args = reduced
    rebuild = FunctionSource(decoder.with_gradient)
    return Call(rebuild, Call(function, *args), tensor.grad).__reduce__()


def _with_receivers_device(part: Any) -> Any:
    """Replace the sender's device with the receiver's, in a ``__reduce__`` tuple."""
    if type(part) is tuple:
        return tuple(map(_with_receivers_device, part))
    is_gpu = type(part) is sys.modules["torch"].device and part.type == "cuda"
    if not is_gpu:
        return part
    position = part.index if part.index in driver.own_ordinals()[1:] else 0
    return Call(
        FunctionSource(decoder.at_position),
        position,
        FunctionSource(decoder.torch_device),
    )
