import pytest

from tests.simulator.calls import require


def check(page):
    import cupy
    import numpy as np
    from distributed import futures_of, wait

    page.run_through("restrict(rows")
    # Before any import routes CuPy to RMM, which cannot allocate on the simulator.
    wait([page.X, page.y])
    client = page.client
    assert isinstance(futures_of(page.X)[0].result(), cupy.ndarray)

    page.run_through("Comms(")
    assert len(page.gpu_workers) == page.gpus
    ranks = page.comms.worker_info(page.gpu_workers).values()
    assert sorted(rank["rank"] for rank in ranks) == list(range(page.gpus))
    with pytest.raises(TypeError, match="'<' not supported between instances"):
        page.comms.worker_info(list(client.nthreads()))

    # Every estimator chooses its ranks with this function.
    from cuml.dask.common.part_utils import _extract_partitions

    for data in [page.X, (page.X, page.y)]:
        parts = client.sync(_extract_partitions, data, client)
        assert len(parts) == 16
        assert {worker for worker, _ in parts} <= set(page.gpu_workers)

    page.run_rest()
    if not page.simulated:
        rows = np.column_stack([page.rows.compute(), np.ones(1600)])
        expected = np.linalg.lstsq(rows, page.labels.compute(), rcond=None)[0]
        coefficients = cupy.asnumpy(page.coefficients).ravel()
        np.testing.assert_allclose(coefficients, expected[:4], atol=1e-3)
        predictions = cupy.asnumpy(page.predictions).ravel()
        np.testing.assert_allclose(predictions, rows @ expected, atol=1e-3)
        assert page.succeeded == [True] * page.gpus


@pytest.mark.slow
@pytest.mark.rapids
@pytest.mark.cupy
@pytest.mark.timeout(600)
def test_only_the_gpu_workers_of_a_mixed_cluster_are_ranks(run_page):
    require("cuml", "raft_dask", "dask_cudf")
    run_page(check, gpus=2)
