"""Environment variables and Dask config that can be put back."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dask


@contextmanager
def temporary_environment(
    env: Mapping[str, str], config: Mapping[str, Any] | None = None
) -> Iterator[None]:
    """Set environment variables and Dask config for a block."""
    before = {name: os.environ[name] for name in env if name in os.environ}
    try:
        os.environ.update(env)
        with dask.config.set(config or {}):
            yield
    finally:
        for name in env:
            os.environ.pop(name, None)
        os.environ.update(before)
