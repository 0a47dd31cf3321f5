import os

import pytest
from distributed import get_worker

from dask_gpusetup import current_slot
from tests.recipes.models import (
    MODEL,
    download,
    loads,
    recorded,
    states_on_cpu,
    with_kernels,
)
from tests.simulator.calls import require

# The model's weights take 87 MiB.
SHARE = "80MiB"


def placement():
    import torch

    assert torch.cuda.device_count() == len(current_slot().devices)
    return set(get_worker().model.hf_device_map.values())


def load_without_max_memory():
    from transformers import AutoModel

    AutoModel.from_pretrained(MODEL, device_map="auto")


def check(page):
    import numpy as np
    import torch

    page.run_through("def load_model")
    page.load_model = recorded(page.load_model)
    page.predict = with_kernels(page.predict, page.simulated)
    page.run_rest()
    expected = [[states_on_cpu(text)[0] for text in batch] for batch in page.batches]
    np.testing.assert_allclose(page.outputs, expected, atol=1e-4)

    client = page.client
    assert loads() == list(client.run(os.getpid).values())
    assert client.submit(placement).result() == {0, 1}
    page.cluster.close()

    options = {"gpu_profile": "deep-learning", "n_workers": 1, "workers_per_gpu": 2}
    with page.local_cluster(**options) as cluster, cluster.get_client() as client:
        outputs = client.gather(client.map(page.predict, page.batches))
        np.testing.assert_allclose(outputs, expected, atol=1e-4)
        assert client.submit(placement).result() == {0, "cpu"}
        client.submit(lambda: delattr(get_worker(), "model")).result()
        with pytest.raises(torch.OutOfMemoryError):
            client.submit(
                with_kernels(load_without_max_memory, page.simulated)
            ).result()


@pytest.mark.torch
@pytest.mark.timeout(600)
def test_the_model_is_spread_within_the_workers_shares(run_page, monkeypatch):
    require("transformers", "accelerate")
    download(monkeypatch)
    monkeypatch.setenv("DASK_GPUSETUP__MEMORY_SHARE__SIZE", SHARE)
    # The third GPU makes no second worker, and must stay hidden from the first.
    # Transformers cannot load onto a card of less than 1.2 GiB.
    run_page(check, gpus=3, at_least=2, memory="2GiB")
