"""Tensors that only PyTorch's pickling rebuilds, made and read without a kernel."""

import functools

KINDS = ["coo", "csr", "quantized", "subclass", "subclass with a gradient"]


@functools.cache
def subclass():
    import torch

    return type("Tagged", (torch.Tensor,), {"__module__": "nowhere"})


def make(kind):
    import torch

    def cuda(data, dtype=None):
        return torch.tensor(data, dtype=dtype).cuda()

    data, options = cuda([1.0, 2.0]), {"size": (2, 2), "check_invariants": False}
    if kind == "coo":
        return torch.sparse_coo_tensor(cuda([[0, 1], [1, 0]]), data, **options)
    if kind == "csr":
        return torch.sparse_csr_tensor(cuda([0, 1, 2]), cuda([1, 0]), data, **options)
    if kind == "quantized":
        empty = torch._empty_affine_quantized(
            [0], scale=0.5, zero_point=1, dtype=torch.quint8, device="cuda"
        )
        return empty.set_(cuda([3, 5], torch.uint8).untyped_storage(), 0, (2,), (1,))
    value = data.as_subclass(subclass()).requires_grad_(kind != "subclass")
    value.tag = "kept"
    return value


def describe(tensor):
    """Its device, and all else that a copy of it must have."""
    import torch

    parts = [tensor]
    if tensor.is_sparse:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.is_sparse_csr:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return str(tensor.device), (
        (
            type(tensor).__name__,
            vars(tensor),
            tensor.requires_grad,
            tuple(tensor.shape),
        ),
        (
            str(tensor.layout),
            str(tensor.dtype),
            tensor.is_quantized and tensor.q_scale(),
        ),
        [bytes(torch.UntypedStorage.cpu(part.untyped_storage())) for part in parts],
    )
