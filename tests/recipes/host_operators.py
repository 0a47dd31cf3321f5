"""PyTorch's operators for CUDA tensors on the simulator, which runs no kernel.

Operands are downloaded, the CPU's operator computes, and the result is uploaded. So a
model allocates from PyTorch's own CUDA allocator, under its cap, as it would on a GPU.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_WITHOUT_KERNEL = (aten.empty, aten.empty_like, aten.empty_strided, aten.set_)
_BETWEEN_DEVICES = (aten.copy_, aten._to_copy)


class OnHost(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
        target = kwargs.get("device") or (on_gpu[0].device if on_gpu else None)
        if operator.is_view:
            with self:  # Some, such as `reshape`, copy if they must.
                result = operator.decompose(*args, **kwargs)
            return operator(*args, **kwargs) if result is NotImplemented else result
        uses_gpu = on_gpu or (target and target.type == "cuda")
        if not uses_gpu or operator.overloadpacket in _WITHOUT_KERNEL:
            return operator(*args, **kwargs)
        if operator.overloadpacket not in _BETWEEN_DEVICES:
            devices = {x.device for x in tensors if x.is_cuda or x.dim()}
            assert len(devices) <= 1, f"{operator} was given tensors on {devices}"
        if target.type == "meta":
            return operator(*args, **kwargs)
        return _compute(operator, args, kwargs, on_gpu, target)


def _compute(operator, args, kwargs, on_gpu, target):
    mirrors = {id(x): _span(x).cpu().as_strided(x.shape, x.stride()) for x in on_gpu}
    host_args, host_kwargs = tree_map_only(
        torch.Tensor, lambda x: mirrors.get(id(x), x), (args, kwargs)
    )
    if kwargs.get("device"):
        host_kwargs["device"] = torch.device("cpu")
    result = operator(*host_args, **host_kwargs)

    parameters = operator._schema.arguments
    given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in parameters if p.is_write]
    for tensor in tree_leaves(written):
        if id(tensor) in mirrors:
            _span(tensor).copy_(_span(mirrors[id(tensor)]))
    if written:
        return None if result is None else written[0]
    return tree_map_only(torch.Tensor, lambda x: x.contiguous().to(target), result)


def _span(tensor):
    """A flat view of the memory that a tensor spans, which a plain copy can move."""
    ends = zip(tensor.shape, tensor.stride(), strict=True)
    length = sum((n - 1) * step for n, step in ends) + 1 if tensor.numel() else 0
    return tensor.detach().as_strided((length,), (1,))
