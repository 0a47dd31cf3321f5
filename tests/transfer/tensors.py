"""Tensors that only PyTorch's pickling rebuilds, made and read without a kernel."""

import functools

KINDS = ["coo", "csr", "quantized", "subclass", "subclass in float8", "wrapper"]


@functools.cache
def subclass(wraps=False):
    import torch

    class Tagged(torch.Tensor):
        pass

    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            self = cls._make_wrapper_subclass(cls, inner.shape, device=inner.device)
            self.inner = inner
            return self

        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            return NotImplemented

    return Wrapper if wraps else Tagged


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
    if kind == "wrapper":
        return subclass(wraps=True)(data)
    if kind == "subclass in float8":  # which is pickled with an untyped storage
        data = cuda([1.0, 2.0], torch.float8_e4m3fn)
    value = data.as_subclass(subclass()).requires_grad_(kind == "subclass")
    value.tag = "kept"
    return value


WITH_GRADIENT = ["coo", "csr", "subclass", "wrapper", "dense with a sparse gradient"]


def with_gradient(kind):
    import torch

    if kind in KINDS:
        tensor, gradient = make(kind), make(kind).requires_grad_(False)
    else:
        tensor, gradient = torch.nn.Parameter(torch.eye(2).cuda()), make("coo")
    tensor.grad = gradient
    return tensor


def describe_with_gradient(tensor):
    return describe(tensor), describe(tensor.grad)


def describe(tensor):
    """Its device, and all else that a copy of it must have."""
    import torch

    attributes = dict(vars(tensor))
    parts = [attributes.pop("inner", tensor)]
    if tensor.is_sparse:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.is_sparse_csr:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return str(tensor.device), (
        (
            type(tensor).__name__,
            attributes,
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
