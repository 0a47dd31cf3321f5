"""Environment variables and Dask config that can be put back."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import dask

from dask_gpusetup.hardware.inventory import visibility_variables
from dask_gpusetup.model.plan import Plan
from dask_gpusetup.model.slot import Slot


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


class Environment:
    """The variables and Dask config of a worker, as a function of its active plans."""

    def __init__(self) -> None:
        #: What each variable that is set now was before; None if it was not set.
        self._inherited: dict[str, str | None] = {}
        self._config: dict[str, Any] = {}
        self._undo_config = ExitStack()

    def set(self, slot: Slot | None, plans: Iterable[Plan]) -> None:
        """Set what the slot and the plans ask for, and put back all that they do not.

        A later plan wins. A variable that stays is never unset in between, since a
        running task may read it.
        """
        env = visibility_variables(slot.visible, slot.by_uuid) if slot else {}
        config: dict[str, Any] = {}
        for plan in plans:
            env |= plan.env
            config |= plan.config
        for name in self._inherited.keys() - env.keys():
            if (inherited := self._inherited.pop(name)) is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = inherited
        for name, value in env.items():
            self._inherited.setdefault(name, os.environ.get(name))
            os.environ[name] = value
        if config != self._config:
            self._undo_config.close()
            self._config = config
            self._undo_config.enter_context(dask.config.set(config))
