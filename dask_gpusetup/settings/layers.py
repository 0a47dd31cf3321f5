"""Check the settings from one source, and merge those of several.

A *layer* is the settings of one source, such as a profile, Dask's config or a flag. A
*section* is one piece's settings, such as those under ``rmm-pool``.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field
from os import PathLike
from typing import Any, Literal, NamedTuple

import dask

from dask_gpusetup.errors import ConfigError, suggestion
from dask_gpusetup.hardware.faults import parse_ignored
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.settings.sections import canonical, keys_of, piece_class
from dask_gpusetup.values import boolean, checked

_BASE_KEYS = ("profile", "extends")
#: Keys that are read from Dask's config and are no part of a set-up, each with what it
#: belongs to, for error messages.
HOST_KEYS = {
    "claims-directory": "a host",
    "ignore-faults": "a host",
    "scheduler-plugin": "a cluster",
}
_OTHER_KEYS = (*_BASE_KEYS, "profiles", *HOST_KEYS)
_PLUGIN_VARIABLE = "DASK_GPUSETUP__SCHEDULER_PLUGIN"


@dataclass
class Layer:
    #: Where it came from, in words for errors and reports.
    source: str
    #: Each piece's arguments by name; ``None`` turns the piece off.
    sections: dict[type[Piece], dict[str, Any] | None] = field(default_factory=dict)
    #: The profile beneath it: ``False`` for none, ``None`` if it does not say.
    base: str | Literal[False] | None = None
    #: Profiles that it defines, still unread.
    profiles: dict[str, Any] = field(default_factory=dict)
    #: Sections that count only if a lower layer has turned them on.
    adjusts_only: set[type[Piece]] = field(default_factory=set)
    #: Arguments for a piece that only minor flags have turned on. For example, a log
    #: directory alone gives an `RMMPool` with ``kind="direct"``, and so no pool.
    when_alone: dict[type[Piece], dict[str, Any]] = field(default_factory=dict)


class Setting(NamedTuple):
    value: Any
    source: str


class Section(NamedTuple):
    piece: type[Piece]
    #: The source that turned it on.
    source: str
    settings: dict[str, Setting]


def read_layer(raw: Any, source: str, from_dask_config: bool = False) -> Layer:
    """Check ``raw``, with or without its top ``gpusetup`` key, against the schema.

    Dask's config is itself a merge of sources, so there a key may come in two
    spellings, and the later one wins. Anywhere else that is an error.
    """
    layer = Layer(source)
    try:
        top = list(_items(raw, "the settings", from_dask_config))
        if [key for key, _ in top] == ["gpusetup"]:
            raw = top[0][1]
        _fill(layer, raw, from_dask_config)
    except ConfigError as error:
        raise ConfigError(f"In {source}: {error}") from None
    return layer


def _fill(layer: Layer, raw: Any, from_dask_config: bool) -> None:
    for key, value in _items(raw, "the settings", from_dask_config):
        if key in _BASE_KEYS:
            if layer.base is not None and not from_dask_config:
                raise ConfigError("both 'profile' and 'extends' are given. Keep one.")
            layer.base = _base(key, value)
        elif key == "profiles":
            layer.profiles.update(_items(value, key, from_dask_config))
        elif key in HOST_KEYS:
            _check_host_key(key, value, from_dask_config)
        elif key == "gpusetup":
            raise ConfigError(
                "there are keys beside 'gpusetup'. Indent them under it, or move them "
                "to Dask's own config."
            )
        else:
            piece = piece_class(key, _OTHER_KEYS)
            arguments = _arguments(piece, key, value, from_dask_config)
            if arguments is not None:
                arguments = (layer.sections.get(piece) or {}) | arguments
            layer.sections[piece] = arguments


def _items(raw: Any, what: str, may_repeat: bool) -> Iterator[tuple[str, Any]]:
    if raw is None:
        return
    if not isinstance(raw, Mapping):
        raise ConfigError(f"{what} must be lines of 'key: value', not {raw!r:.80}.")
    seen: dict[str, Any] = {}
    for written, value in raw.items():
        key = canonical(written)
        if key in seen and not may_repeat:
            raise ConfigError(
                f"{written!r} repeats the key {seen[key]!r} in {what}. Keep one."
            )
        seen[key] = written
        yield key, value


def _base(key: str, value: Any) -> str | Literal[False] | None:
    if value is None or value is False:
        return None if value is None else False
    if not isinstance(value, str | PathLike):
        raise ConfigError(
            f"{key} is {value!r:.80}. Give a profile's name, a YAML file, or false."
        )
    return str(value)


def _check_host_key(key: str, value: Any, from_dask_config: bool) -> None:
    if not from_dask_config:
        raise ConfigError(
            f"{key} belongs to {HOST_KEYS[key]}, not to a set-up. Put it in Dask's "
            f"config, or in DASK_GPUSETUP__{key.upper().replace('-', '_')}."
        )
    if key == "scheduler-plugin":
        checked(key, value, boolean)
    elif key == "ignore-faults":
        parse_ignored(value)
    elif value is not None and not isinstance(value, str | PathLike):
        raise ConfigError(f"claims-directory is {value!r}. Give a directory's path.")


def scheduler_plugin_is_off() -> bool:
    """Return whether this process's config forbids installing the scheduler plugin."""
    key = "gpusetup.scheduler-plugin"
    # Read the variable too: a nanny replaces its worker's config by its own.
    value = dask.config.get(key, os.environ.get(_PLUGIN_VARIABLE, True))
    return not checked(key, value, boolean)


def _arguments(
    piece: type[Piece], section: str, raw: Any, may_repeat: bool
) -> dict[str, Any] | None:
    known = keys_of(piece)
    if not isinstance(raw, Mapping):
        try:
            return {} if boolean(raw) else None
        except ValueError:
            found = "empty" if raw is None else f"{raw!r:.80}"
            keys = f", or keys under it: {', '.join(known)}" if known else ""
            raise ConfigError(
                f"{section} is {found}. Write true or false{keys}."
            ) from None
    arguments = {}
    for key, value in _items(raw, section, may_repeat):
        if key not in known:
            raise ConfigError(
                f"unknown key '{section}.{key}'. {suggestion(key, known)}"
            )
        arguments[known[key].name] = value
    return arguments


def merge(layers: Iterable[Layer]) -> dict[str, Section]:
    """The sections that are on, by kind of piece. Later layers win, key by key."""
    merged: dict[str, Section] = {}
    alone: dict[str, dict[str, Setting]] = {}
    for layer in layers:
        for piece, arguments in layer.sections.items():
            kind = piece.section
            if arguments is None:
                merged.pop(kind, None)
            elif kind in merged or piece not in layer.adjusts_only:
                if kind not in merged:
                    alone[kind] = _settings(layer.when_alone.get(piece, {}), layer)
                elif piece not in (*layer.when_alone, *layer.adjusts_only):
                    alone[kind] = {}
                below = merged.get(kind, Section(piece, layer.source, {}))
                settings = below.settings | _settings(arguments, layer)
                merged[kind] = Section(piece, below.source, settings)
    return {
        kind: section._replace(settings=section.settings | alone[kind])
        for kind, section in merged.items()
    }


def _settings(arguments: Mapping[str, Any], layer: Layer) -> dict[str, Setting]:
    return {name: Setting(value, layer.source) for name, value in arguments.items()}


def build(section: Section) -> Piece:
    """The piece, or a `ConfigError` that says where its settings came from."""
    try:
        for key, argument in keys_of(section.piece).items():
            required = argument.default is argument.default_factory is MISSING
            if required and argument.name not in section.settings:
                raise ConfigError(f"{section.piece.section} needs {key!r}. Add it.")
        return section.piece(**{k: s.value for k, s in section.settings.items()})
    except (ValueError, TypeError) as error:
        places = [
            f"{section.piece.section}.{canonical(name)} in {setting.source}"
            for name, setting in section.settings.items()
            if f"{name}=" in str(error)
        ]
        raise ConfigError(f"{', '.join(places) or section.source}: {error}") from None
