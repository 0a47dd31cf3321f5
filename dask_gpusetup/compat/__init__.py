"""Every use of Dask's private names and undocumented behaviour, a file an area."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dask_gpusetup.errors import SetupError


def private(owner: object, name: str) -> Any:
    """``owner.name``, or a clear error if this version of Dask no longer has it."""
    try:
        return getattr(owner, name)
    except AttributeError:
        label = getattr(owner, "__name__", type(owner).__name__)
        raise _gone(f"has no {label}.{name}") from None


@contextmanager
def private_imports() -> Iterator[None]:
    """The same, around imports from Dask's private modules."""
    try:
        yield
    except ImportError as error:
        raise _gone(f"has changed {error.name} ({error.msg})") from None


def _gone(how: str) -> SetupError:
    from importlib.metadata import version

    return SetupError(
        f"distributed {version('distributed')} {how}",
        "Upgrade dask-gpusetup, or install an earlier distributed",
    )
