from pathlib import Path

import numpy as np
import pytest

from dask_gpusetup import SpillPolicy
from tests.harness import MiB
from tests.jobs.workers import spilled_bytes
from tests.simulator.calls import require

ROWS, CUSTOMERS = 2**22, 2**16


def write(frame, folder, files):
    Path(folder).mkdir()
    for n in range(files):
        frame.iloc[n::files].to_parquet(f"{folder}/{n}.parquet", index=False)


def check(page):
    import pandas as pd

    random, numbers = np.random.default_rng(0), np.arange(CUSTOMERS)
    customers = pd.DataFrame({"customer": numbers})
    customers["region"] = [f"region {n % 7}" for n in numbers]
    sales = pd.DataFrame({"time": random.permutation(ROWS)})
    sales["customer"] = random.integers(CUSTOMERS, size=ROWS)
    sales["amount"] = random.integers(1000, size=ROWS)
    write(sales, "sales", 16)
    write(customers, "customers", 4)

    page.run_through("local_cluster(")
    page.blocksize = None  # a partition for each file
    page.client.register_plugin(SpillPolicy(24 * MiB))  # a quarter of the sales
    page.run_through("to_parquet")
    (worker,) = page.client.nthreads()
    assert spilled_bytes(page.client, worker) > 48 * MiB
    page.run_rest()

    expected = sales.merge(customers, on="customer").set_index("time").sort_index()
    files = sorted(Path("by-time").glob("*.parquet"), key=lambda f: int(f.stem[5:]))
    found = pd.concat(map(pd.read_parquet, files))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    assert page.totals.to_dict() == expected.groupby("region").amount.sum().to_dict()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("run_page", ["host"], indirect=True)
def test_a_join_and_a_sort_of_four_times_the_limit(run_page):
    require("dask_cudf")
    run_page(check, gpus=1)
