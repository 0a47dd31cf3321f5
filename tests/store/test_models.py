"""Tensors inside PyTorch's modules and optimizers."""

import pytest

from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from tests.simulator.calls import require
from tests.store.simulated import logged, on_gpu, put, round_trip, sent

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
        put(store, "x", make_model().cuda())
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

    def make():
        model = torch.nn.Linear(2, 2).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
        optimizer.state[model.weight]["momentum_buffer"] = torch.eye(2).cuda()
        optimizer.state[model.weight]["step"] = torch.tensor(1.0)  # as Adam has
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    store = DeviceStore({}, Limit(0))
    put(store, "x", make())
    assert (store.statistics().device_bytes, store.staying()) == (0, [])
    model, optimizer, scheduler = store["x"]
    optimizer.step()  # which the scheduler has wrapped, around a weak reference
    scheduler.step()
    assert (optimizer._opt_called, optimizer.param_groups[0]["lr"]) == (True, 0.25)
    assert optimizer.param_groups[0]["params"][0] is model.weight
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1, 0], [0, 1]]


@on_gpu
def test_a_recurrent_module_uses_the_weights_that_return():
    import torch

    # cuDNN would pack the weights with a kernel.
    with torch.backends.cudnn.flags(enabled=False):
        models, x = [torch.nn.LSTM(2, 2)], torch.ones(3, 2)
        wanted = models[0](x)[0].tolist()
        back = round_trip(models.pop().cuda())
        assert back._flat_weight_refs[0]() is back._flat_weights[0] is back.weight_ih_l0
        assert back.cpu()(x)[0].tolist() == wanted


@on_gpu
def test_a_hook_that_refers_to_its_module_finds_the_one_that_returns():
    import torch

    def make():
        model = torch.nn.Linear(2, 2, bias=False).cuda()
        model.register_forward_pre_hook(lambda *_: setattr(model, "was_run", True))
        return model

    store = DeviceStore({}, Limit(0))
    put(store, "x", make())
    assert store.statistics().device_bytes == 0
    store["x"].cpu()(torch.ones(2))
    assert store["x"].was_run


@on_gpu
def test_a_parameter_stays_while_an_autograd_graph_refers_to_it():
    import torch

    store, models = DeviceStore({}, Limit(0)), [torch.nn.Linear(2, 2, False).cuda()]
    result = models[0].weight.clone()  # whose backward() writes to this very weight
    with logged():
        put(store, "x", models.pop())
    assert "autograd graph" in store.staying()[0].cause
    assert result.grad_fn.next_functions[0][0].variable is store["x"].weight


@on_gpu
def test_a_model_and_an_optimizer_under_two_keys_keep_their_parameters():
    import torch

    store = DeviceStore({}, Limit(None))
    store["model"] = torch.nn.Linear(2, 2).cuda()
    store["optimizer"] = torch.optim.SGD(store["model"].parameters())
    assert store.spill_on_demand(2**20)
    assert store.statistics().device_bytes == 0
    assert store["optimizer"].param_groups[0]["params"][0] is store["model"].weight


@pytest.mark.parametrize("kept", ["model", "parameters", "view"])
@on_gpu
def test_what_the_worker_also_keeps_of_a_model_sees_every_step(kept):
    import torch

    store = DeviceStore({}, Limit(None))
    store["x"] = torch.nn.Linear(2, 1, bias=False).cuda()
    keep = {
        "model": lambda model: model,
        "parameters": lambda model: model.weight,
        "view": lambda model: model.weight.detach()[0],
    }
    held = keep[kept](store["x"])
    for step in range(1, 6):
        store["x"].weight.detach().copy_(torch.full((1, 2), float(step)))
        assert not store.spill_on_demand(2**20)
        seen = getattr(held, "weight", held).detach().cpu()
        assert seen.flatten().tolist() == [step] * 2
    assert "other code" in store.staying()[0].cause
    del held
    assert store.spill_on_demand(2**20)
    assert (store["x"].weight.tolist(), store.staying()) == ([[5, 5]], [])


@pytest.fixture
def transformers():
    require("transformers")


@pytest.mark.usefixtures("transformers")
@on_gpu
def test_a_hugging_face_pipeline_spills():
    import tokenizers
    import torch
    import transformers

    def make():
        words = tokenizers.models.WordLevel({"a": 0, "b": 1, "?": 2}, "?")
        sizes = ["hidden_size", "intermediate_size", "vocab_size"]
        config = transformers.BertConfig(
            num_hidden_layers=2, num_attention_heads=1, **dict.fromkeys(sizes, 8)
        )
        torch.manual_seed(0)
        return transformers.pipeline(
            "text-classification",
            transformers.BertForSequenceClassification(config).eval(),
            tokenizer=transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer(words)
            ),
            device="cuda:0",
        )

    def on_the_cpu(pipeline):  # the simulator runs no kernel
        pipeline.model.cpu()
        pipeline.device = torch.device("cpu")
        return pipeline("b")

    wanted, store = on_the_cpu(make()), DeviceStore({}, Limit(None))
    store["x"] = make()
    assert store.spill_on_demand(2**30)
    assert (store.statistics().device_bytes, store.staying()) == (0, [])
    assert all(tensor.is_cuda for tensor in store["x"].model.parameters())
    assert on_the_cpu(store["x"]) == wanted
