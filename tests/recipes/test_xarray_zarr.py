import numpy as np
import pytest

from tests.jobs.workers import spilled_bytes
from tests.recipes.arrays import scale_down
from tests.simulator.calls import require


def check(page):
    share = scale_down(page, (512, 64, 128), 4)
    page.run_through('to_zarr("series.zarr")')
    assert "p2p" in page.series.data.name
    (worker,) = page.client.nthreads()
    assert spilled_bytes(page.client, worker) > 2 * share
    field = page.xr.open_zarr("maps.zarr", chunks=None).temperature.to_numpy()
    found = page.xr.open_zarr("series.zarr", chunks=None).anomaly
    assert found.encoding["chunks"][0] == len(field)
    np.testing.assert_allclose(found, field - field.mean(0, "f8"), atol=1e-4)


@pytest.mark.cupy
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_anomalies_of_a_field_four_times_the_gpu(run_page):
    require("xarray", "zarr")
    run_page(check, gpus=1)
