"""PyTorch values that are more than a dense tensor."""

import gc
import weakref

import pytest

from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from tests.store.arrays import MiB, numba_array
from tests.store.simulated import gpu_process, logged, on_gpu, put, sent
from tests.transfer import tensors
from tests.transfer.test_wire import holding

__all__ = ["gpu_process"]

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("kind", tensors.KINDS)
@on_gpu
def test_it_is_counted_and_stays_while_the_rest_spills(kind):
    store = DeviceStore({}, Limit(0))
    with logged() as messages:
        put(store, "x", [tensors.make(kind), numba_array(1)])
    assert "stays on the GPU" in messages[0]
    now = store.statistics()
    assert (0 < now.device_bytes < MiB, now.host_bytes) == (True, MiB)
    assert tensors.describe(sent(store, "x")[0]) == tensors.describe(store["x"][0])


@on_gpu
def test_a_sparse_tensor_that_arrived_is_not_kept_alive():
    arrived = weakref.ref(sent(holding([tensors.make("coo"), numba_array(1)]), "x")[0])
    gc.collect()
    assert arrived() is None


@on_gpu
def test_a_subclass_shares_memory_with_its_base():
    import torch

    base = torch.arange(8.0).cuda()
    store = holding([base[2:].as_subclass(tensors.subclass()), base[1:]])
    tail, longer = sent(store, "x")
    assert tail.data_ptr() == longer.data_ptr() + 4
    assert (tail.tolist(), longer.tolist()) == (base[2:].tolist(), base[1:].tolist())


@pytest.mark.parametrize("has_history", [False, True])
@on_gpu
def test_attributes_keep_their_aliases(has_history):
    import torch

    mask, notes = torch.arange(4.0).cuda(), ["a"]
    tensor = torch.ones(4).cuda().requires_grad_(has_history)[1:]
    tensor.mask, tensor.notes, tensor.itself = mask, notes, tensor
    tensor, mask, notes = sent(holding([tensor, mask, notes]), "x")
    assert (tensor.mask is mask, tensor.notes is notes) == (True, True)
    assert (tensor.itself is tensor, mask.tolist()) == (True, [0, 1, 2, 3])


@on_gpu
def test_a_host_tensor_that_dask_refuses_is_pickled():
    import torch

    host = torch.ones(2, dtype=torch.bfloat16)
    _, back = sent(holding([numba_array(1), host]), "x")
    assert (back.dtype, back.tolist()) == (torch.bfloat16, [1, 1])


@on_gpu
def test_a_gradient_that_was_retained_is_sent():
    import torch

    tensor = torch.ones(4).cuda().requires_grad_()[1:]
    tensor.retain_grad()
    tensor.grad = torch.arange(3.0).cuda()
    assert sent(holding(tensor), "x").grad.tolist() == [0, 1, 2]
