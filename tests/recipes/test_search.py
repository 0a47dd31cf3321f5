import json
from pathlib import Path

import pytest

from dask_gpusetup import current_slot
from tests.simulator.calls import require


def stand_in(width, rate):
    return abs(width - 128) + rate


def recorded(train):
    def record_and_train(width, rate):
        slot = current_slot()
        with open("trials", "a") as file:
            share = round(slot.memory / slot.device.total_memory, 2)
            print(json.dumps([width, share]), file=file)
        return train(width, rate)

    return record_and_train


def check(page):
    page.run_through("def train")
    page.train = recorded(stand_in if page.simulated else page.train)
    page.run_rest()
    trials = {
        tuple(json.loads(line)) for line in Path("trials").read_text().splitlines()
    }
    assert trials == {(16, 0.5), (128, 0.5), (4096, 1)}
    assert len(page.losses) == 6
    if page.simulated:
        assert page.best == (128, 0.001)
    else:
        # A model that always answers 0 has a loss of 8.
        assert page.losses[page.best] < 1


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_halves_and_a_whole_take_turns_on_one_gpu(run_page, request):
    if request.node.get_closest_marker("gpu"):
        require("torch")
    run_page(check, gpus=1)
