import os

import pytest

from dask_gpusetup import current_slot
from tests.harness import wait_until
from tests.recipes.models import loads, recorded


def allocate_half_of_the_gpu():
    import torch

    torch.empty(current_slot().device.total_memory // 2, dtype=torch.uint8, device=0)


def check(page):
    import numpy as np
    import torch

    page.run_through("def load_model")
    page.load_model = recorded(page.load_model, page.simulated)
    page.run_through("client.map")
    client, weights = page.client, torch.load("weights.pt")
    expected = np.array(page.batches) @ weights["weight"].numpy().T
    expected += weights["bias"].numpy()
    np.testing.assert_allclose(page.scores, expected, atol=1e-4)

    def predict_on_every_worker():
        for worker in client.nthreads():
            scores = client.map(
                page.predict, page.batches, workers=[worker], pure=False
            )
            np.testing.assert_allclose(client.gather(scores), expected, atol=1e-4)
        return set(client.run(os.getpid).values())

    first = predict_on_every_worker()
    assert len(first) == 3
    assert loads() == sorted(first)
    with pytest.raises(torch.OutOfMemoryError):
        client.submit(allocate_half_of_the_gpu).result()

    page.cluster.scale(2)
    wait_until(lambda: len(client.nthreads()) == len(page.cluster.workers) == 2)
    client.restart_workers([min(client.nthreads())])
    page.cluster.scale(3)
    client.wait_for_workers(3)
    later = predict_on_every_worker()
    assert len(later - first) == 2
    assert loads() == sorted(first | later)


@pytest.mark.torch
@pytest.mark.timeout(600)
def test_each_worker_loads_the_model_once_also_a_later_one(run_page):
    run_page(check, gpus=1)
