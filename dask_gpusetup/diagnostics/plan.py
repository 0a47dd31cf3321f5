"""A dry run: what workers started on this host would get, and on whose word."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import dask

from dask_gpusetup.errors import ConfigError
from dask_gpusetup.hardware import inventory
from dask_gpusetup.model.piece import is_inactive, plan_for
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.pieces.cpu_affinity import CPUAffinity
from dask_gpusetup.pieces.device_assignment import DeviceAssignment
from dask_gpusetup.settings import sources
from dask_gpusetup.settings.layers import Layer, merge, read_layer
from dask_gpusetup.settings.sections import canonical
from dask_gpusetup.settings.setup import GPUSetup


def dry_run(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Plain data. CUDA is not started, and nothing is claimed."""
    layers = sources.all_layers(flags)
    setup = GPUSetup._from_layers(layers)
    slots = setup.slots()
    warnings: list[str] = []
    if (setup.get(DeviceAssignment) or DeviceAssignment()).devices != ():
        host = inventory.read_host()
        visible, warnings = inventory.inherited(host)
        if not visible:
            warnings.append(f"no GPU is visible: {inventory.why_hidden(host)}")
    return {
        "workers": [_worker(setup, slot) for slot in slots],
        "settings": settings_with_sources(layers),
        "warnings": warnings,
    }


def _worker(setup: GPUSetup, slot: Slot) -> dict[str, Any]:
    plans = {piece: plan_for(piece, slot) for piece in setup}
    return {
        "gpu": asdict(slot.device) if slot.device else None,
        "slot": slot.index,
        "memory": slot.memory,
        "cpus": list(slot.cpus) if setup.get(CPUAffinity) else [],
        "tags": {k: v for plan in plans.values() for k, v in plan.resources.items()},
        "env": {k: v for plan in plans.values() for k, v in plan.env.items()},
        "config": {k: v for plan in plans.values() for k, v in plan.config.items()},
        "pieces": {
            piece.section: {
                "asked": repr(piece),
                "stands-down": is_inactive(piece, slot),
                "figures": dict(plan.figures),
            }
            for piece, plan in plans.items()
        },
    }


def settings_with_sources(layers: list[Layer]) -> list[dict[str, Any]]:
    """Each setting that somebody gave. All others are the pieces' defaults."""
    layers = _in_detail(layers)
    found: list[dict[str, Any]] = [
        {"setting": "profile", "value": layer.base, "source": layer.source}
        for layer in layers
        if layer.base
    ][-1:]
    merged = merge(layers)
    for name, section in merged.items():
        found.append({"setting": name, "value": True, "source": section.source})
        found += [
            {"setting": f"{name}.{canonical(key)}", **setting._asdict()}
            for key, setting in section.settings.items()
        ]
    turned_off = {
        piece.section: layer.source
        for layer in layers
        for piece, arguments in layer.sections.items()
        if arguments is None and piece.section not in merged
    }
    return found + [
        {"setting": name, "value": False, "source": source}
        for name, source in turned_off.items()
    ]


def _in_detail(layers: list[Layer]) -> list[Layer]:
    """The same settings, with Dask's config told apart into files and variables."""
    blended = {layer.source for layer in sources.configured_layers()}
    origins = _files_and_variables()
    detailed = []
    for layer in layers:
        detailed += _split(layer, origins) if layer.source in blended else [layer]
    return detailed


def _split(layer: Layer, origins: list[Layer]) -> list[Layer]:
    """A layer for each setting, named after the strongest origin that has it."""
    parts = [Layer(layer.source, base=layer.base)] if layer.base is not None else []
    for piece, arguments in layer.sections.items():
        each = [{key: value} for key, value in (arguments or {}).items()]
        parts += [Layer(layer.source, {piece: one}) for one in each]
        if not arguments:
            parts.append(Layer(layer.source, {piece: arguments}))
    for part in parts:
        for origin in origins:
            if _has(origin, part):
                part.source = origin.source
    return parts


def _has(origin: Layer, part: Layer) -> bool:
    if not part.sections:
        return origin.base == part.base
    [(piece, wanted)] = part.sections.items()
    if piece not in origin.sections:
        return False
    given = origin.sections[piece]
    if wanted is None or given is None:
        return wanted is given
    return all(key in given and given[key] == value for key, value in wanted.items())


def _files_and_variables() -> list[Layer]:
    configs = [
        (str(path), config)
        for path, config in dask.config.collect_yaml(
            dask.config.paths, return_paths=True
        )
    ]
    configs += [
        (name, dask.config.collect_env({name: value}))
        for name, value in os.environ.items()
        if name.startswith("DASK_GPUSETUP")
    ]
    found = []
    for source, config in configs:
        for key, section in config.items():
            if canonical(key) == "gpusetup":
                try:
                    found.append(read_layer(section, source, from_dask_config=True))
                except ConfigError:
                    # Something stronger overrides the mistake, or it had been raised.
                    continue
    return found
