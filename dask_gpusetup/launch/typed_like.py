"""Copy a class's signature to a function that passes its arguments on to it."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def typed_like(cls: Callable[P, T]) -> Callable[[Callable[..., T]], Callable[P, T]]:
    """Give a function the signature of ``cls``, for ``help`` and for type checkers."""

    def decorate(function: Callable[..., T]) -> Callable[P, T]:
        own = signature(cls).replace(return_annotation=cls)
        vars(function)["__signature__"] = own
        return function

    return decorate
