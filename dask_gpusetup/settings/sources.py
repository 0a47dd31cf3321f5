"""Gather the layers of settings, in their order of precedence."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

import dask

from dask_gpusetup.errors import ConfigError
from dask_gpusetup.model.piece import in_order
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.settings import profiles, travel
from dask_gpusetup.settings.flags import flag_layers
from dask_gpusetup.settings.layers import (
    HOST_KEYS,
    Layer,
    build,
    merge,
    read_layer,
    scheduler_plugin_is_off,
)
from dask_gpusetup.settings.sections import canonical
from dask_gpusetup.settings.variables import PREFIX


def _variables_layer() -> Layer:
    # Read them here: a nanny overwrites its worker's `gpusetup` config with its own,
    # which drops what Dask had read from the worker's variables.
    variables = {k: v for k, v in os.environ.items() if k.startswith(PREFIX)}
    return read_layer(dask.config.collect_env(variables), f"{PREFIX}* variables", True)


def configured_layers() -> list[Layer]:
    """Dask's config, over the variables that it may or may not have read."""
    layers = [_variables_layer()]
    for key, section in dask.config.config.items():
        if canonical(key) == "gpusetup":
            layers.append(read_layer(section, "Dask's gpusetup config", True))
            _check_spelling(key, section or {})
    return layers


def _check_spelling(top: str, section: Mapping[str, Any]) -> None:
    """Refuse a misspelt key of `HOST_KEYS`, which ``dask.config.get`` would miss."""
    for key in section:
        path, right = f"{top}.{key}", f"gpusetup.{canonical(key)}"
        if canonical(key) in HOST_KEYS and path.replace("_", "-") != right:
            raise ConfigError(f"Dask's config has {path!r}. Write it as {right!r}.")


def plugin_is_forbidden() -> bool:
    """Return whether ``scheduler-plugin`` is false here, or was for the launcher."""
    _, sent = travel.read()
    was_off = isinstance(sent, dict) and sent.get("scheduler-plugin") is False
    return was_off or scheduler_plugin_is_off()


def all_layers(flags: Mapping[str, Any] | None = None) -> list[Layer]:
    """Return all settings for a worker in this process, lowest precedence first."""
    given = flag_layers(flags or {})
    listed, packed = travel.read()
    if not listed and packed is None:
        return with_profile([*configured_layers(), *given])
    # GPUSETUP_SETTINGS holds a complete set-up, so the host's config adds nothing.
    if isinstance(packed, dict):
        packed.pop("scheduler-plugin", None)
    sent = read_layer(packed, travel.SETTINGS_VARIABLE)
    if listed:
        pieces = read_layer(dict.fromkeys(listed, True), sent.source)
        pieces.base = False
        below = [pieces, _variables_layer()]
        sent.adjusts_only = set(sent.sections)
    else:
        below = [Layer(sent.source, base=sent.base)]
    layers = [*with_profile([*below, *given]), sent]
    for flag in given:
        if sent.sections and _would_change(layers, flag):
            warnings.warn(
                f"{flag.source} is overridden by the encoded settings in "
                f"{sent.source}, which hold {json.dumps(packed)}. Render the set-up "
                "again with that flag, or unset the variable.",
                stacklevel=1,
            )
    return layers


def _would_change(layers: list[Layer], last: Layer) -> bool:
    """Whether putting ``last`` over ``layers`` gives other pieces, or an error."""

    def outcome(candidates: list[Layer]) -> list[Piece] | None:
        try:
            return pieces_from(candidates)
        except ConfigError:
            return None

    return outcome(layers) != outcome([*layers, last])


def with_profile(layers: list[Layer]) -> list[Layer]:
    """``layers``, over the last profile that any of them names."""
    named = [layer.base for layer in layers if layer.base is not None]
    base = named[-1] if named else profiles.DEFAULT
    if base is False:
        return layers
    defined: dict[str, Any] = {}
    for layer in (*configured_layers(), *layers):
        defined |= layer.profiles
    return profiles.profile_layers(base, defined) + layers


def pieces_from(layers: list[Layer]) -> list[Piece]:
    sections = merge(layers)
    pieces = {kind: build(section) for kind, section in sections.items()}
    try:
        return list(in_order(pieces.values()))
    except ConfigError as error:
        involved = (sections[k] for k, p in pieces.items() if repr(p) in str(error))
        places = {s.source for section in involved for s in section.settings.values()}
        where = f"{', '.join(sorted(places))}: " if places else ""
        raise ConfigError(f"{where}{error}") from None
