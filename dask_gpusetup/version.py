"""The version, and a check that another process has it too. Sent there as source."""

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
    """Return ``value`` after the check. A pickled set-up calls this first."""
    require_same_version("This set-up")
    return value
