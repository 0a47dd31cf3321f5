"""Letting this process scatter PyTorch's CUDA tensors, and pass them to actors.

Dask's serializer for tensors and modules fails on one that is on a GPU, and after such
a failure Dask does not try pickle.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed.protocol import register_serialization_family
from distributed.protocol.serialize import dask_dumps, dask_loads

from dask_gpusetup.spill.libraries import torch
from dask_gpusetup.spill.search import find

#: A token for each open `pickling_cuda_tensors`. A process may have several workers.
_users: set[object] = set()


@contextmanager
def pickling_cuda_tensors() -> Iterator[None]:
    """Within a block, Dask pickles a tensor or a module that has data on a GPU."""
    _users.add(user := object())
    register_serialization_family("dask", _dumps, dask_loads)
    try:
        yield
    finally:
        _users.remove(user)
        if not _users:
            register_serialization_family("dask", dask_dumps, dask_loads)


def _dumps(value: Any, context: Any = None) -> Any:
    if "torch" in sys.modules:
        is_torchs = torch.is_tensor_class(type(value))
        is_torchs = is_torchs or torch.is_model_class(type(value))
        if is_torchs and torch.has_used_gpu() and find(value):
            raise NotImplementedError  # makes Dask try its next serializer
    return dask_dumps(value, context=context)
