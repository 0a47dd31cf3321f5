"""Import modules at the start, but after the GPU has been chosen."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass

from distributed import Worker

from dask_gpusetup import values
from dask_gpusetup.errors import SetupError
from dask_gpusetup.model.plan import Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.plugin import Piece


@dataclass(frozen=True, repr=False)
class PreImport(Piece):
    """Import modules once the GPU is chosen and the pool is in place.

    Use it for a library that is slow to import, or that starts CUDA on import.

    Parameters
    ----------
    modules
        Their names, as a list or with commas between them.

    Raises
    ------
    ConfigError
        If an entry is not the name of a module.
    SetupError
        On the worker, if an import fails, even if the worker has no GPU.

    Notes
    -----
    Undoing the piece leaves the modules imported. Registered alone, it chooses no GPU.

    Examples
    --------
    >>> from dask_gpusetup import PreImport
    >>> PreImport("cudf,cuml").modules
    ('cudf', 'cuml')
    """

    modules: Sequence[str] | str

    stage = Stage.IMPORTS
    needs_gpu = uses_slot = False

    def __post_init__(self) -> None:
        self.normalise(modules=values.module_names)

    def plan(self, slot: Slot) -> Plan:
        return Plan(figures={"modules": list(self.modules)})

    def apply(self, worker: Worker, slot: Slot) -> None:
        for module in self.modules:
            try:
                importlib.import_module(module)
            except Exception as error:
                raise SetupError(
                    f"importing {module!r} failed ({type(error).__name__}: {error})",
                    "Install it where the worker runs, or take it off the list",
                ) from error
