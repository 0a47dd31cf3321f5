"""A real illegal access, which is made only in a worker's own process."""

import pytest

from dask_gpusetup.hardware.cuda import driver
from tests.harness import PRELOAD
from tests.health import work
from tests.on_worker import driver_uuid


def _faults_around_an_illegal_access():
    from dask_gpusetup import visible_devices
    from dask_gpusetup.hardware.cuda import health, nvml
    from dask_gpusetup.pieces.health_check.card import CardWatch

    driver.primary_context()
    (device,) = (d for d in visible_devices() if d.uuid[4:] == driver_uuid()[4:])
    card = CardWatch(device)
    before = driver.context_fault(), driver.context_fault(wait=True), card.examine()
    with pytest.raises(work.KernelError):
        work.poison()
    assert not nvml.ask(lambda: health.is_lost(device))
    return before, driver.context_fault(), card.examine(thorough=True)


def _fault_after_a_reset():
    driver.primary_context()
    with pytest.raises(work.KernelError):
        work.reset_and_fail()
    return driver.context_fault()


def test_the_probe_sees_a_dead_context_and_does_not_blame_the_card(machine):
    before, after, of_card = machine(_faults_around_an_illegal_access)
    assert before == (None, None, None)
    assert (after, of_card) == ("CUDA_ERROR_ILLEGAL_ADDRESS", None)
    assert machine(_fault_after_a_reset) == driver.RESET


@pytest.mark.gpu
def test_an_illegal_access_costs_one_task(cluster):
    client = cluster.client
    cluster.worker(*PRELOAD, "--nthreads", "2", nanny=True)
    cluster.wait_for(1)
    (gpu,) = client.run(driver_uuid).values()
    guilty = client.submit(work.poison)
    healthy = client.map(work.healthy, range(20))
    error = guilty.exception(timeout=600)
    assert isinstance(error, work.KernelError)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in error.__notes__[0]
    assert all(client.gather(healthy))
    assert client.submit(driver_uuid).result(timeout=600) == gpu
