"""Named sets of settings: built in, in Dask's config, or in a file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from dask_gpusetup.errors import ConfigError, suggestion
from dask_gpusetup.settings import yaml_file
from dask_gpusetup.settings.layers import Layer, read_layer
from dask_gpusetup.settings.sections import canonical

DEFAULT = "default"
LONGEST_CHAIN = 32
_BUILT_IN = Path(__file__).with_name("built_in")


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def profile_layers(
    reference: str | Literal[False], defined: Mapping[str, Any]
) -> list[Layer]:
    """A profile and all that it extends, the lowest first.

    ``reference`` is a name, a YAML file or YAML text. ``defined`` has the user's own
    profiles, which come before built-in ones of the same name and can extend those.
    """
    chain: list[Layer] = []
    directory = Path()
    while reference is not False:
        seen = [layer.source for layer in chain]
        try:
            layer, directory = _read(reference, defined, directory, seen)
        except ConfigError as error:
            whence = f" It is extended by {seen[-1]}." if seen else ""
            raise ConfigError(f"{error}{whence}") from None
        if layer.source in seen or len(chain) >= LONGEST_CHAIN:
            fault = "in a circle" if layer.source in seen else f"{len(chain)} deep"
            raise ConfigError(
                f"Profiles extend each other {fault}, from {seen[0]} to "
                f"{layer.source}. Let one of them extend 'default'."
            )
        if layer.profiles and layer.base is None and not layer.sections:
            raise ConfigError(
                f"{layer.source} defines profiles, but chooses none. Add a line like "
                f"'profile: {next(iter(layer.profiles))}' beside 'profiles'."
            )
        chain.append(layer)
        defined = {**layer.profiles, **defined}
        reference = DEFAULT if layer.base is None else layer.base
    return chain[::-1]


def _read(
    reference: str, defined: Mapping[str, Any], directory: Path, seen: list[str]
) -> tuple[Layer, Path]:
    """The profile, and the directory in which to look for a file that it extends."""
    name = canonical(reference)
    users_own = f"gpusetup.profiles.{name}"
    built_in = name in built_in_names()
    if name in defined and not (built_in and users_own in seen):
        return read_layer(defined[name], users_own), directory
    if built_in:
        raw = yaml_file.read_file(_BUILT_IN / f"{name}.yaml")
        return read_layer(raw, f"profile {name}"), directory

    if reference.lstrip().startswith("{") or ": " in reference or "\n" in reference:
        source = f"profile {reference!r:.60}"
        raw = yaml_file.parse(reference.encode(errors="replace"), source)
        return read_layer(raw, source), directory

    path = directory / os.path.expanduser(reference)
    if (
        path.suffix.lower() in (".yaml", ".yml")
        or "/" in reference
        or os.path.isfile(path)
    ):
        return read_layer(yaml_file.read_file(path), str(path.resolve())), path.parent
    hint = suggestion(name, [*defined, *built_in_names()])
    raise ConfigError(f"There is no profile or file {reference!r:.80}. {hint}")
