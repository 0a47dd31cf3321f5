"""Every use of Dask's private names and undocumented behaviour, a file an area."""

from typing import Any

from dask_gpusetup._errors import SetupError


def private(owner: object, name: str) -> Any:
    """``owner.name``, or a clear error if this version of Dask no longer has it."""
    try:
        return getattr(owner, name)
    except AttributeError:
        from importlib.metadata import version

        label = getattr(owner, "__name__", type(owner).__name__)
        raise SetupError(
            f"distributed {version('distributed')} has no {label}.{name}",
            "Upgrade dask-gpusetup, or install an earlier distributed",
        ) from None
