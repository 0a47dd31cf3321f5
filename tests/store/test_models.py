"""Tensors inside PyTorch's modules and optimizers."""

import pytest

from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from tests.store.simulated import logged, on_gpu, round_trip, sent

pytestmark = pytest.mark.torch


def make_model():
    """Deep enough that a sample of its objects holds no tensor."""
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())
            self.register_buffer("mask", torch.rand(4) > 0.5, persistent=False)

        def forward(self, x):
            return self.inner(x) * self.mask

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(Block(), Block()) for _ in range(8)))
    model[1][0].inner[0].weight = model[0][0].inner[0].weight
    model[2][0].requires_grad_(False).eval()
    model[3].register_forward_hook(lambda module, inputs, output: output + 1)
    model(torch.rand(3, 4)).sum().backward()
    return model


def describe(model):
    import torch

    return [
        [(name, type(m).__name__, m.training) for name, m in model.named_modules()],
        list(model.state_dict()),
        [
            (name, type(t), t.dtype, t.requires_grad, t.tolist())
            for name, t in [*model.named_parameters(), *model.named_buffers()]
        ],
        [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        model.cpu()(torch.arange(12.0).reshape(3, 4)).tolist(),
    ]


@on_gpu
def test_a_module_leaves_the_gpu_and_returns_as_it_was():
    import torch

    wanted, before = describe(make_model()), torch.cuda.memory_allocated()
    store = DeviceStore({}, Limit(0))
    with logged() as messages:
        store["x"] = make_model().cuda()
    assert (torch.cuda.memory_allocated(), messages) == (before, [])
    assert store.statistics().host_bytes

    received = sent(store, "x")
    assert store.statistics().unspill_count == 0
    for back in [received, round_trip(make_model().cuda())]:
        assert all(t.is_cuda for t in [*back.parameters(), *back.buffers()])
        assert back[1][0].inner[0].weight is back[0][0].inner[0].weight
        assert describe(back) == wanted


@on_gpu
def test_an_optimizer_returns_with_its_models_own_parameters():
    import torch

    model = torch.nn.Linear(2, 2).cuda()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    optimizer.state[model.weight]["momentum_buffer"] = torch.eye(2).cuda()
    model, optimizer = round_trip((model, optimizer))
    assert optimizer.param_groups[0]["params"][0] is model.weight
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1, 0], [0, 1]]


@on_gpu
def test_a_recurrent_module_uses_the_weights_that_return():
    import torch

    # cuDNN would pack the weights with a kernel.
    with torch.backends.cudnn.flags(enabled=False):
        model, x = torch.nn.LSTM(2, 2), torch.ones(3, 2)
        wanted = model(x)[0].tolist()
        back = round_trip(model.cuda())
        assert back._flat_weight_refs[0]() is back._flat_weights[0] is back.weight_ih_l0
        assert back.cpu()(x)[0].tolist() == wanted


@on_gpu
def test_a_module_stays_if_a_copy_would_not_be_the_one_that_is_used():
    import torch

    hooked, tracked = (torch.nn.Linear(2, 2, bias=False).cuda() for _ in range(2))
    hooked.register_forward_pre_hook(lambda *_, own=hooked: own.zero_grad())
    result = tracked.weight.clone()  # whose backward() writes to this very weight
    for model in [hooked, tracked]:
        store = DeviceStore({}, Limit(0))
        with logged() as messages:
            store["x"] = model
        assert store["x"] is model
        assert "stays on the GPU" in messages[0]
    del result


@on_gpu
def test_a_model_and_an_optimizer_under_two_keys_keep_their_parameters():
    import torch

    model = torch.nn.Linear(2, 2).cuda()
    store = DeviceStore({}, Limit(None))
    store["model"], store["optimizer"] = model, torch.optim.SGD(model.parameters())
    with logged() as messages:
        store.spill_on_demand(2**20)
    assert store["optimizer"].param_groups[0]["params"][0] is store["model"].weight
    assert "in one value" in messages[0]
