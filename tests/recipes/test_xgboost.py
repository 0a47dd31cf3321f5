import json
from importlib.metadata import distributions

import pytest

from tests.simulator.calls import require


def check(page):
    def assert_learned():
        assert ((page.probabilities > 0.5) == page.y.compute()).mean() > 0.95

    page.run_through('fit("cpu")')
    assert_learned()
    workers = page.client.scheduler_info(n_workers=-1)["workers"]
    on_gpus = {name for name in workers if "GPU" in workers[name]["resources"]}
    assert len(on_gpus) == len(workers) - 1 == page.gpus
    assert set(page.matrix.worker_map) <= on_gpus
    assert sum(map(len, page.matrix.worker_map.values())) == 16

    page.run_rest()
    assert_learned()
    if not page.simulated:
        # Without a GPU, XGBoost only warns, and trains on the CPU.
        devices = page.client.gather(
            [
                page.client.submit(device_of_a_booster, workers=[w], pure=False)
                for w in on_gpus
            ]
        )
        assert set(devices) == {"cuda:0"}


def device_of_a_booster():
    import xgboost

    matrix = xgboost.DMatrix([[0], [1]], [0, 1])
    config = json.loads(xgboost.train({"device": "cuda"}, matrix, 1).save_config())
    return config["learner"]["generic_param"]["device"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_mixed_cluster_trains_on_its_gpu_workers(run_page, request):
    require("xgboost")
    if request.node.get_closest_marker("gpu") and any(
        distributions(name="xgboost-cpu")
    ):
        pytest.skip("needs XGBoost's CUDA build, not xgboost-cpu")
    run_page(check, gpus=2)
