import numpy as np
import pytest

from tests.jobs.workers import spilled_bytes
from tests.recipes.arrays import scale_down


def check(page):
    share = scale_down(page, (2048, 1024), 8)
    page.run_through("result = ")
    assert "p2p" in page.columns.name
    (worker,) = page.client.nthreads()
    assert spilled_bytes(page.client, worker) > 3 * share
    x = page.on_host.compute(scheduler="sync")
    expected = np.median((x - x.mean(axis=0)) / x.std(axis=0), axis=0)
    assert type(page.result) is np.ndarray
    np.testing.assert_allclose(page.result, expected, atol=1e-9)


@pytest.mark.cupy
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_medians_of_a_matrix_four_times_the_gpu(run_page):
    run_page(check, gpus=1)
