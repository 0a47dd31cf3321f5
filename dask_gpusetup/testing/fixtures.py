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
    """Make a ``Simulator`` from its arguments, for the processes that the test starts.

    They run on the one that was made last. The test's own process sees no change.
    """
    # These speak of the real host's GPUs. A test's own settings come later, and stay.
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
    """Four default GPUs, for the processes that the test starts."""
    return simulate_gpus()
