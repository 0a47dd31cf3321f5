"""Pytest fixtures for the GPU simulator.

Put ``pytest_plugins = ["dask_gpusetup.testing.fixtures"]`` in ``conftest.py``.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from dask_gpusetup.testing._simulator import Simulator

__all__ = ["simulate_gpus", "simulator"]


@pytest.fixture
def simulate_gpus(
    monkeypatch: pytest.MonkeyPatch,
) -> Iterator[Callable[..., Simulator]]:
    """Give a function that takes `Simulator`'s arguments, and returns one.

    Every process that the test starts afterwards, a nanny's worker included, runs on
    the simulator that was made last.

    Notes
    -----
    The test's own process is not simulated. `local_cluster` counts GPUs in the calling
    process, so call it inside `Simulator.run`. The fixture hides the host's
    ``CUDA_VISIBLE_DEVICES``, ``CUDA_DEVICE_ORDER`` and ``SLURM_*``.

    Examples
    --------
    >>> from dask_gpusetup import visible_devices
    >>> def test_two_gpus(simulate_gpus):
    ...     assert len(simulate_gpus(2).run(visible_devices)) == 2
    """
    # These describe the real host's GPUs. What a test sets afterwards is kept.
    for name in list(os.environ):
        if name.startswith(("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SLURM_")):
            monkeypatch.delenv(name)

    with contextlib.ExitStack() as simulators:

        def simulate(*args: Any, **options: Any) -> Simulator:
            made = simulators.enter_context(Simulator(*args, **options))
            for name, value in made.env.items():
                monkeypatch.setenv(name, value)
            return made

        yield simulate


@pytest.fixture
def simulator(simulate_gpus: Callable[..., Simulator]) -> Simulator:
    """Give a `Simulator` with four GPUs of 1 GiB, made by `simulate_gpus`."""
    return simulate_gpus()
