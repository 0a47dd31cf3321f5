"""Code that depends on Dask's private names or undocumented behaviour.

Most of it is thin shims. Some is logic that has to run inside a scheduler or a nanny,
such as `suspects`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dask_gpusetup.errors import SetupError


def private(owner: object, name: str) -> Any:
    """``owner.name``, or a clear error if this version of Dask no longer has it.

    ``owner`` may also be a dict of handlers.
    """
    try:
        return owner[name] if isinstance(owner, dict) else getattr(owner, name)
    except (AttributeError, KeyError):
        label = getattr(owner, "__name__", type(owner).__name__)
        raise incompatible(f"has no {label}.{name}") from None


@contextmanager
def private_imports() -> Iterator[None]:
    """Within a block, turn an `ImportError` from Dask into `incompatible`'s error."""
    try:
        yield
    except ImportError as error:
        raise incompatible(f"has changed {error.name} ({error.msg})") from None


def incompatible(how: str) -> SetupError:
    """The error for a version of Dask that differs from what a shim expects."""
    from importlib.metadata import version

    return SetupError(
        f"distributed {version('distributed')} {how}",
        "Upgrade dask-gpusetup, or install an earlier distributed",
    )
