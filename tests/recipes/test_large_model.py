import os

import pytest

from dask_gpusetup import current_slot
from tests.recipes.models import loads, recorded


def placement():
    import torch
    from distributed import get_worker

    assert torch.cuda.device_count() == 2
    devices = [layer.weight.device for layer in get_worker().layers]
    return [f"GPU-{torch.cuda.get_device_properties(d).uuid}" for d in devices]


def check(page):
    import numpy as np
    import torch

    page.run_through("def load_layers")
    page.load_layers = recorded(page.load_layers, page.simulated)
    page.run_rest()
    whole = torch.nn.Sequential(*page.layers)
    expected = whole(torch.from_numpy(np.array(page.batches))).detach()
    np.testing.assert_allclose(page.outputs, expected, atol=1e-4)

    client = page.client
    assert loads() == list(client.run(os.getpid).values())
    one, other = (d.uuid for d in client.submit(current_slot).result().devices)
    assert client.submit(placement).result() == [one, one, other, other]


@pytest.mark.torch
@pytest.mark.timeout(600)
def test_the_layers_are_spread_over_the_workers_own_gpus(run_page):
    # The third GPU makes no second worker, and must stay hidden from the first.
    run_page(check, gpus=3, at_least=2)
