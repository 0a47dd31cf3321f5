import pytest

from tests.simulator.calls import require


def check(page):
    expected = [(1, 40), (2, 60)]
    page.run_rest()
    if not page.simulated:
        assert sorted(page.totals.rows()) == expected
        return
    assert sorted(page.query.collect().rows()) == expected
    # The engine accepts the cluster and the options, and begins to set a worker up.
    with pytest.raises(RuntimeError, match="cudaMallocAsync not supported"):
        page.DaskEngine(dask_client=page.client, engine_options=page.options)


@pytest.mark.slow
@pytest.mark.rapids
@pytest.mark.timeout(600)
def test_the_engine_takes_the_cluster(run_page):
    require("cudf_polars")
    run_page(check, gpus=2)
