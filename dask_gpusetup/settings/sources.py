"""Gather the layers of settings, in their order of precedence."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import dask

from dask_gpusetup.errors import ConfigError
from dask_gpusetup.model.piece import in_order
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.settings import profiles, travel
from dask_gpusetup.settings.flags import flag_layers
from dask_gpusetup.settings.layers import (
    Layer,
    build,
    merge,
    read_layer,
    scheduler_plugin_is_off,
)
from dask_gpusetup.settings.sections import canonical

_PREFIX = "DASK_GPUSETUP__"


def configured_layers() -> list[Layer]:
    """Dask's config, over the variables that it may or may not have read."""
    # A nanny replaces its worker's whole section by its own, variables included.
    variables = {k: v for k, v in os.environ.items() if k.startswith(_PREFIX)}
    from_environment = dask.config.collect_env(variables)
    layers = [read_layer(from_environment, f"{_PREFIX}* variables", True)]
    for key, section in dask.config.config.items():
        if canonical(key) == "gpusetup":
            layers.append(read_layer(section, "Dask's gpusetup config", True))
            _check_spelling(key, section or {})
    return layers


def _check_spelling(top: str, section: Mapping[str, Any]) -> None:
    """These two keys are looked up through Dask, which minds letter case."""
    for key in section:
        path, right = f"{top}.{key}", f"gpusetup.{canonical(key)}"
        is_looked_up = canonical(key) in ("claims-directory", "scheduler-plugin")
        if is_looked_up and path.replace("_", "-") != right:
            raise ConfigError(f"Dask's config has {path!r}. Write it as {right!r}.")


def plugin_is_forbidden() -> bool:
    """Return whether ``scheduler-plugin`` is false here, or was for the launcher."""
    travelled = os.environ.get(travel.SETTINGS_VARIABLE)
    sent = travel.decode(travelled) if travelled else {}
    return scheduler_plugin_is_off() or sent.get("scheduler-plugin") is False


def all_layers(flags: Mapping[str, Any] | None = None) -> list[Layer]:
    """All that a worker of this process would go by, the weakest first."""
    given = flag_layers(flags or {})
    if not (travelled := os.environ.get(travel.SETTINGS_VARIABLE)):
        return with_profile([*configured_layers(), *given])
    # A launcher's set-up is whole, so the host's config does not add to it.
    if isinstance(raw := travel.decode(travelled), dict):
        raw.pop("scheduler-plugin", None)
    sent = read_layer(raw, travel.SETTINGS_VARIABLE)
    return [*with_profile([Layer(sent.source, base=sent.base), *given]), sent]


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
