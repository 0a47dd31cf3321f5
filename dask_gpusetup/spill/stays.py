"""The reasons for which device data stays on the GPU."""

from __future__ import annotations

from typing import NamedTuple


class Stay(NamedTuple):
    """Why some device data cannot spill, and what the user can do about it."""

    cause: str
    fix: str
    #: Whether the cause can go away unnoticed, so that spilling is worth retrying.
    may_end: bool = False


CAPTURED = Stay(
    "a task captured a CUDA graph while it had those arrays, and a graph keeps "
    "addresses",
    "Drop the graph, or return a copy of the arrays from a later task",
    may_end=True,
)
VIEWED = Stay(
    "other code holds those arrays or views of them, or has lent their memory",
    "Drop them from globals, caches and actors, or return a copy",
    may_end=True,
)
TWO_LIBRARIES = Stay(
    "arrays of different libraries lie over the same memory, and would come back as "
    "separate copies",
    "Keep only one of the views",
    may_end=True,
)

AUTOGRAD = Stay(
    "a tensor has autograd history or hooks, or a live autograd graph refers to it",
    "Return tensor.detach() or a state_dict(), or compute under torch.no_grad()",
    may_end=True,
)
LAZY = Stay(
    "a tensor is a lazy conjugate or negation",
    "Return its resolve_conj() or resolve_neg()",
)


def held(item: object) -> Stay:
    return Stay(
        f"other code also holds a {_name(item)} of a result",
        "Drop it from globals, caches and actors, or return a copy",
        may_end=True,
    )


def watched(item: object) -> Stay:
    return Stay(
        f"a weak reference to a {_name(item)} of a result, or its id, would not "
        "follow it",
        "Return the arrays without that object",
        may_end=True,
    )


def fixed(item: object) -> Stay:
    return Stay(
        f"a {_name(item)} cannot be rebuilt",
        "Return plain, dense arrays without it, or give its type a cuda serializer",
    )


def key(item: object) -> Stay:
    return Stay(
        f"a {_name(item)} that holds arrays is in a set, or is the key of a dict",
        "Put it in a list, or make it the dict's value",
    )


def opaque(item: object) -> Stay:
    return Stay(
        f"a {_name(item)} in the same result may keep the addresses of its arrays",
        "Return the arrays without it, and make it in the task that uses it",
    )


def addressed(item: object) -> Stay:
    return Stay(
        f"a result has the address of a {_name(item)} as a number",
        "Ask the array for its address each time, and do not store that",
    )


def refused(error: Exception) -> Stay:
    """Make a `Stay` from an error whose message is "cause" or "cause; fix"."""
    cause, _, fix = str(error).partition("; ")
    return Stay(cause, fix[:1].upper() + fix[1:] or "The worker's log has more")


def _name(item: object) -> str:
    cls = type(item)
    package = str(cls.__module__).partition(".")[0]
    is_plain = package in ("builtins", "__main__")
    return cls.__name__ if is_plain else f"{package}.{cls.__name__}"
