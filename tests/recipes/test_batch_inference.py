import os

import pytest

from dask_gpusetup import current_slot
from tests.harness import wait_until
from tests.recipes.models import download, loads, recorded, states_on_cpu, with_kernels
from tests.simulator.calls import require


def allocate_half_of_the_gpu():
    import torch

    torch.empty(current_slot().device.total_memory // 2, dtype=torch.uint8, device=0)


def check(page):
    import numpy as np
    import torch

    page.run_through("def load_model")
    page.load_model = recorded(page.load_model)
    page.embed = with_kernels(page.embed, page.simulated)
    page.run_through("client.map")
    client = page.client
    means = np.array([states_on_cpu(t).mean(0) for b in page.batches for t in b])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(page.vectors, expected, atol=1e-4)
    # The nearest to the cat is the kitten, and to the bank, borrowing.
    assert (page.vectors[:2] @ page.vectors[2:].T).argmax(1).tolist() == [1, 0]

    def embed_on_every_worker():
        futures = [
            client.map(page.embed, page.batches, workers=[worker], pure=False)
            for worker in client.nthreads()
        ]
        for vectors in client.gather(futures):
            np.testing.assert_allclose(np.vstack(vectors), expected, atol=1e-4)
        return set(client.run(os.getpid).values())

    first = embed_on_every_worker()
    assert len(first) == 2
    assert loads() == sorted(first)
    with pytest.raises(torch.OutOfMemoryError):
        client.submit(allocate_half_of_the_gpu).result()

    page.cluster.scale(1)
    wait_until(lambda: len(client.nthreads()) == len(page.cluster.workers) == 1)
    client.restart_workers([min(client.nthreads())])
    page.cluster.scale(2)
    client.wait_for_workers(2)
    later = embed_on_every_worker()
    assert len(later - first) == 2
    assert loads() == sorted(first | later)


@pytest.mark.torch
@pytest.mark.timeout(600)
def test_each_worker_loads_the_model_once_also_a_later_one(run_page, monkeypatch):
    require("transformers")
    download(monkeypatch)
    run_page(check, gpus=1)
