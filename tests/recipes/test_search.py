import os
from unittest import mock

import pytest

from dask_gpusetup import current_slot
from tests.recipes.models import download, loads, recorded, with_kernels
from tests.simulator.calls import require


def on_cpu(train, **parameters):
    import torch
    from transformers import BatchEncoding

    with (
        mock.patch.object(torch.nn.Module, "cuda", lambda model: model),
        mock.patch.object(BatchEncoding, "to", lambda batch, device: batch),
    ):
        return train(**parameters)


def left_behind():
    import multiprocessing

    return multiprocessing.active_children()


def share_of_trial(rate, epochs):
    slot = current_slot()
    return round(slot.memory / slot.device.total_memory, 2)


def check(page):
    page.run_through("def train")
    train = page.train
    page.train = recorded(with_kernels(train, page.simulated))
    page.run_through("study.best_params")
    client, study = page.client, page.study
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 6
    assert len(loads()) == 6
    assert set(loads()) == set(client.run(os.getpid).values())
    assert not any(client.run(left_behind).values())
    assert study.best_value == pytest.approx(on_cpu(train, **page.best), abs=1e-3)
    assert len({trial.value for trial in study.trials}) == 6

    page.train = share_of_trial
    page.run_rest()
    assert page.losses == [0.5, 0.5, 1]


@pytest.mark.torch
@pytest.mark.timeout(600)
def test_workers_stay_between_trials_and_groups_take_turns(run_page, monkeypatch):
    require("transformers", "optuna")
    download(monkeypatch)
    run_page(check, gpus=1)
