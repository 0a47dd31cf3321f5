"""Which piece a section of the settings stands for."""

from __future__ import annotations

import dataclasses
from importlib.metadata import entry_points
from pkgutil import resolve_name

from dask_gpusetup.errors import ConfigError, suggestion
from dask_gpusetup.pieces.cpu_affinity import CPUAffinity
from dask_gpusetup.pieces.cuda_context.piece import CUDAContext
from dask_gpusetup.pieces.device_assignment import DeviceAssignment
from dask_gpusetup.pieces.health_check.piece import HealthCheck
from dask_gpusetup.pieces.memory_share.piece import MemoryShare
from dask_gpusetup.pieces.pre_import import PreImport
from dask_gpusetup.pieces.resource_tags import ResourceTags
from dask_gpusetup.pieces.rmm_pool.piece import RMMPool
from dask_gpusetup.pieces.spill_policy.piece import SpillPolicy
from dask_gpusetup.pieces.ucx_config.piece import UCXConfig
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.values import is_reference, reference_to

_ENTRY_POINTS = "dask_gpusetup.pieces"

BUILT_IN: dict[str, type[Piece]] = {
    piece.section: piece
    for piece in (
        DeviceAssignment,
        CPUAffinity,
        UCXConfig,
        CUDAContext,
        MemoryShare,
        RMMPool,
        SpillPolicy,
        PreImport,
        HealthCheck,
        ResourceTags,
    )
}


def canonical(key: object) -> str:
    """One spelling for ``RMM_Pool``, ``rmm pool`` and ``rmm-pool``."""
    text = str(key).strip()
    if is_reference(text):
        return text
    return "-".join(text.lower().replace("_", " ").split())


def _third_party() -> dict[str, str]:
    return {canonical(e.name): e.value for e in entry_points(group=_ENTRY_POINTS)}


def piece_class(section: str, other_keys: tuple[str, ...] = ()) -> type[Piece]:
    """The class for a built-in section, an entry point's name or ``module:Class``.

    The error for an unknown name suggests a section, or one of ``other_keys``.
    """
    if section in BUILT_IN:
        return BUILT_IN[section]
    installed = _third_party()
    target = installed.get(section, section)
    if not is_reference(target):
        hint = suggestion(section, [*BUILT_IN, *installed, *other_keys])
        raise ConfigError(f"unknown key {section!r}. {hint}")
    try:
        found = resolve_name(target)
    except Exception as error:
        raise ConfigError(
            f"the piece {section!r} cannot be loaded from {target} ({error}). "
            "Install its package here, or remove the section."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Piece)):
        raise ConfigError(
            f"{section!r} names {found!r}. Name a subclass of dask_gpusetup.Piece."
        )
    return found


def section_name(piece: Piece) -> str:
    """The name by which `piece_class` finds this piece's class."""
    if BUILT_IN.get(piece.section) is type(piece):
        return piece.section
    target = reference_to(type(piece))
    if target is None:
        raise ConfigError(
            f"{piece!r} cannot be written as settings, since its class cannot be "
            "imported. Move it to a module, or use client.register_plugin."
        )
    return next((k for k, v in _third_party().items() if v == target), target)


def keys_of(piece: type[Piece]) -> dict[str, dataclasses.Field[object]]:
    """A section's keys, and the arguments that they stand for."""
    return {canonical(f.name): f for f in dataclasses.fields(piece) if f.init}
