"""Encode a set-up for ``GPUSETUP_SETTINGS``, which takes it from launcher to worker.

Cluster managers mangle quotes and spaces, so the *encoded settings* have neither:
``v1.``, then JSON in URL-safe base64 without padding. Users store job scripts and
manifests that hold them, so every version stays readable. Where people read the result,
`variables` writes as much as it can in plain text.
"""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from dask_gpusetup import values
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.model.piece import arguments
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.settings.layers import scheduler_plugin_is_off
from dask_gpusetup.settings.sections import canonical, section_name

SETTINGS_VARIABLE = "GPUSETUP_SETTINGS"
#: The UUIDs of a slot that a launcher has chosen, the worker's own first.
SLOT_VARIABLE = "GPUSETUP_SLOT"
_VERSION = "v1"


def to_settings(pieces: Iterable[Piece]) -> dict[str, Any]:
    """Plain data that builds exactly these pieces, whatever the default profile is."""
    settings: dict[str, Any] = {"profile": False}
    for piece in pieces:
        given = {canonical(k): _plain(v, piece) for k, v in arguments(piece).items()}
        settings[section_name(piece)] = given or True
    return settings


def _plain(value: Any, piece: Piece) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, piece) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item, piece) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if reference := values.reference_to(value):
        return reference
    raise ConfigError(
        f"{piece!r} cannot be written as settings, since {value!r} is not plain data. "
        "Give a function that can be imported by name, or use client.register_plugin."
    )


def encode(pieces: Iterable[Piece]) -> str:
    settings = to_settings(pieces)
    if scheduler_plugin_is_off():
        settings["scheduler-plugin"] = False
    return pack(settings)


def pack(settings: Mapping[str, Any]) -> str:
    text = json.dumps(settings, separators=(",", ":"))
    payload = base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
    return f"{_VERSION}.{payload}"


def decode(value: str) -> Any:
    version, _, payload = value.partition(".")
    if version != _VERSION:
        raise ConfigError(
            f"{SETTINGS_VARIABLE} has the format {version!r:.20}, not {_VERSION!r}. "
            "Upgrade dask-gpusetup on the worker, or unset the variable."
        )
    try:
        padded = payload + "=" * (-len(payload) % 4)
        return json.loads(base64.b64decode(padded, altchars="-_", validate=True))
    except (ValueError, RecursionError):
        raise ConfigError(
            f"{SETTINGS_VARIABLE}={value!r:.40} is damaged, perhaps cut short. "
            "Make it again from the set-up."
        ) from None


def read() -> tuple[list[str], Any]:
    """Return the pieces that ``GPUSETUP_SETTINGS`` lists, and its decoded settings."""
    entries = values.entries(os.environ.get(SETTINGS_VARIABLE, ""))
    for at, entry in enumerate(entries):
        if re.match(r"v\d+\.", entry) and not values.is_reference(entry):
            return list(entries[:at]), decode(",".join(entries[at:]))
    return list(entries), None


def take_slot() -> list[str] | None:
    """Pop the UUIDs that a launcher chose, so that child processes do not get them."""
    value = os.environ.pop(SLOT_VARIABLE, None)
    return None if value is None else [uuid for uuid in value.split(",") if uuid]
