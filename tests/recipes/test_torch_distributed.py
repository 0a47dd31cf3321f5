import os
import signal
import traceback

import pytest

from dask_gpusetup import current_device, current_slot


def fail_in_the_last_rank(fail):
    """After one collective, while the other ranks wait in the next."""

    def function():
        import torch
        import torch.distributed as dist

        total = torch.ones(1, device="cuda" if dist.get_backend() == "nccl" else "cpu")
        dist.all_reduce(total)
        assert total.item() == dist.get_world_size()
        if dist.get_rank() == dist.get_world_size() - 1:
            fail()
        dist.all_reduce(total)
        return total.item()

    return function


def stored_tensor():
    import torch

    return torch.empty(2**22, device="cuda")


def allocate_too_much():
    import torch

    torch.empty(2 * current_slot().memory, dtype=torch.uint8, device="cuda")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def check(page):
    import torch

    def assert_trained(weights):
        torch.testing.assert_close(
            weights["weight"], torch.ones(1, 4), atol=0.01, rtol=0
        )

    page.run_through('backend="nccl")[0]')
    assert_trained(page.weights)
    client, backend = page.client, "gloo" if page.simulated else "nccl"
    gpus = sorted(device.uuid for device in client.run(current_device).values())
    assert len(set(gpus)) == page.gpus

    # Beside stored values, a task that runs out of memory is usually run again.
    stored = [
        client.submit(stored_tensor, workers=[worker], pure=False)
        for worker in client.nthreads()
    ]
    assert not any(future.exception() for future in stored)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        page.run_ranks(client, fail_in_the_last_rank(allocate_too_much), backend)
    assert "allocate_too_much" in "".join(traceback.format_exception(raised.value))
    client.cancel(stored)

    with pytest.raises(RuntimeError, match=f"worker of rank {page.gpus - 1} has died"):
        page.run_ranks(client, fail_in_the_last_rank(die), backend)

    del page.weights
    page.run_through("wait_for_workers")
    assert_trained(page.weights)
    if not page.simulated:
        assert_trained(page.run_ranks(client, page.train)[0])
    assert sorted(d.uuid for d in client.run(current_device).values()) == gpus
    assert not any(client.processing().values())


@pytest.mark.torch
@pytest.mark.timeout(600)
def test_ranks_train_fail_with_the_true_error_and_train_again(run_page):
    run_page(check, gpus=2)
