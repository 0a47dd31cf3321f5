"""A set-up as variables that a person can read and edit, for scripts and manifests.

``GPUSETUP_SETTINGS`` lists the pieces, and each argument is an ordinary
``DASK_GPUSETUP__SECTION__KEY``. Arguments that a cluster manager might mangle go at the
end of that list, encoded by `travel.pack` as ``v1.`` and base64.
"""

from __future__ import annotations

import dataclasses
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import dask

from dask_gpusetup.errors import ConfigError
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.settings import travel
from dask_gpusetup.settings.layers import HOST_KEYS, scheduler_plugin_is_off
from dask_gpusetup.settings.sections import canonical, keys_of, section_name

V = TypeVar("V")

PREFIX = "DASK_GPUSETUP__"
COMMENT = "# The encoded settings hold:"
# Text that needs no quotes in a shell, YARN or cloud-init, and has no space.
_BARE = re.compile(r"[\w.,:/+@%=-]+|\[\]", re.ASCII)
# What is also safe in single quotes. HTCondor and Kubernetes expand $(A) even there.
_QUOTED = re.compile(r'[\w.,:/+@%= "{}\[\]-]+', re.ASCII)
# Dask reads a variable's name in lower case, and takes __ for a dot.
_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_UNITS = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6}


def to_variables(pieces: Iterable[Piece], quoted: bool = False) -> dict[str, str]:
    """Variables that build exactly these pieces, on any host.

    ``quoted`` says that the manager passes on spaces and double quotes as they are.
    """
    sections = {section_name(piece): piece for piece in pieces}
    settings = portable_settings(sections.values())
    variables: dict[str, str] = {}
    rest: dict[str, dict[str, Any]] = {}
    for section, piece in sections.items():
        given = settings[section]
        for key, value in ({} if given is True else given).items():
            text = _spelling(piece, key, value, _QUOTED if quoted else _BARE)
            if text and _NAME.fullmatch(section) and _NAME.fullmatch(key):
                variables[f"{PREFIX}{section}__{key}".upper().replace("-", "_")] = text
            else:
                rest.setdefault(section, {})[key] = value
    if scheduler_plugin_is_off():
        variables[f"{PREFIX}SCHEDULER_PLUGIN"] = "false"
    listed = ",".join([*sections, *([travel.pack(rest)] if rest else [])])
    return {travel.SETTINGS_VARIABLE: listed or travel.encode([]), **variables}


def portable_settings(pieces: Iterable[Piece]) -> dict[str, Any]:
    """`travel.to_settings`, for workers that do not run this process's script."""
    settings = travel.to_settings(pieces)
    if found := re.search(r'"__(?:mp_)?main__:([^"]*)"', json.dumps(settings)):
        raise ConfigError(
            f"{found[1]} is defined in __main__, which the workers cannot import. Move "
            "it to a module that they have, or use client.register_plugin."
        )
    return settings


def _spelling(piece: Piece, key: str, value: Any, safe: re.Pattern[str]) -> str | None:
    """The first safe text from which Dask's config yields the same piece, if any."""
    name = keys_of(type(piece))[key].name
    for text in filter(safe.fullmatch, _spellings(value)):
        try:
            with warnings.catch_warnings(action="error"):  # Dask parses it as Python.
                read = dask.config.interpret_value(text)
            if dataclasses.replace(piece, **{name: read}) == piece:
                return text
        except Exception:  # A piece may refuse a value in any way.
            continue
    return None


def _spellings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield ",".join(map(str, value))
    elif isinstance(value, int) and value:
        yield from (f"{value // n}{u}" for u, n in _UNITS.items() if value % n == 0)
    yield json.dumps(value, separators=(",", ":"))


def is_of_a_setup(name: str) -> bool:
    """Whether the variable describes pieces, and not the host or the cluster."""
    key = canonical(name.removeprefix(PREFIX).partition("__")[0])
    is_setting = name.startswith(PREFIX) and key not in (*HOST_KEYS, "profiles")
    return is_setting or name == travel.SETTINGS_VARIABLE


def without_setup(env: Mapping[str, V]) -> dict[str, V]:
    """Return ``env`` without any set-up's variables, so that another can be added."""
    dropped = [name for name in env if is_of_a_setup(name)]
    if dropped and travel.SETTINGS_VARIABLE not in env:
        warnings.warn(
            f"{dropped[0]} is left out, since the set-up that you gave is whole. Put "
            "the setting in the set-up.",
            stacklevel=2,
        )
    return {name: value for name, value in env.items() if name not in dropped}


def comment_on(line: str) -> str | None:
    """Return a comment that shows the encoded settings in ``line``, if it has any."""
    found = re.search(r"^[^#]*,(v1\.[\w-]+)", line)
    with suppress(ConfigError):  # The user's own text may only look encoded.
        return found and f"{COMMENT} {json.dumps(travel.decode(found[1]))}"
    return None
