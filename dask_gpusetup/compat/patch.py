"""Wrap a method or a handler of Dask's, or of another library, for a block.

``docs/internals/dask-internals.md`` lists the uses, and the gap that forces each.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dask_gpusetup.compat import incompatible, private


@contextmanager
def patched(
    owner: object, name: str, wrapper: Callable[..., Any], *, expects: str = ""
) -> Iterator[None]:
    """Within a block, make ``owner.name(...)`` call ``wrapper(original, ...)``.

    ``owner`` may also be a dict of handlers, or a class. For a class the call is
    ``wrapper(original, self, ...)``. ``expects`` names, with spaces between them, the
    parameters that ``wrapper`` relies on the original having. If one is missing, or if
    ``wrapper`` cannot take all that the original can, this raises `SetupError` and
    changes nothing.

    If other code has wrapped the patch in the meantime, its wrapper stays in place
    after the block, and the patch passes calls straight to the original.
    """
    slots = owner if isinstance(owner, dict) else vars(owner)
    put, remove = (
        (functools.partial(setattr, owner), functools.partial(delattr, owner))
        if isinstance(owner, type)  # whose `vars` cannot be written
        else (slots.__setitem__, slots.__delitem__)
    )
    original = private(owner, name)
    signature = inspect.signature(original)
    _check_signature(name, signature, wrapper, expects.split())
    had_own = name in slots
    target: Callable[..., Any] = functools.partial(wrapper, original)

    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await target(*args, **kwargs)

    patch = call_async if inspect.iscoroutinefunction(original) else call
    # Dask reads a handler's name, and passes it only the arguments that it names.
    patch.__name__ = name
    vars(patch)["__signature__"] = signature
    put(name, patch)
    try:
        yield
    finally:
        target = original
        if slots.get(name) is patch:
            if had_own:
                put(name, original)
            else:
                remove(name)


def _check_signature(
    name: str,
    signature: inspect.Signature,
    wrapper: Callable[..., Any],
    expected: list[str],
) -> None:
    own = list(inspect.signature(wrapper).parameters.values())[1:]
    missing = [wanted for wanted in expected if wanted not in signature.parameters]
    if any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        missing = []  # A subclass's override passes them on in **kwargs.
    unhandled = []
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
        unhandled = list(signature.parameters)[len(own) :]
    if missing or unhandled:
        raise incompatible(
            f"has changed the parameters of {name} "
            f"({', '.join(missing + unhandled)}): it now takes {signature}"
        )
