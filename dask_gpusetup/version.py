"""The version, and its one check. This module travels to other processes as source."""

import importlib

__version__ = "0.2.0"


def require_same_version(what: str) -> None:
    """In a process that has been sent ``what``: raise unless it has this version."""
    try:
        found = getattr(importlib.import_module("dask_gpusetup"), "__version__", "0.1")
    except ModuleNotFoundError:
        found = "no version of it"
    if found != __version__:
        raise RuntimeError(
            f"{what} comes from dask-gpusetup {__version__}, and this process has "
            f"{found}. Install one version everywhere, and restart the workers."
        )


def after_version_check(value: object) -> object:
    """Return ``value``, which is the start of a pickled set-up."""
    require_same_version("This set-up")
    return value
