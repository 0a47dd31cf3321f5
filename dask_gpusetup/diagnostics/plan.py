"""A dry run: what workers started on this host would get, and each setting's source.

It ignores other workers' claims. An automatic ``device-limit`` is an upper bound, which
a pool's maximum or another process on the GPU lowers.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import dask

from dask_gpusetup.errors import ConfigError
from dask_gpusetup.hardware import inventory
from dask_gpusetup.model.piece import is_inactive, plan_for
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import candidates, why_no_gpu
from dask_gpusetup.pieces.cpu_affinity import CPUAffinity
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import sources
from dask_gpusetup.settings.layers import Layer, merge, read_layer
from dask_gpusetup.settings.sections import canonical


def dry_run(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Plain data. CUDA is not started, and nothing is claimed."""
    layers = sources.all_layers(flags)
    setup = GPUSetup._from_layers(layers)
    slots = setup.slots()
    warnings: list[str] = []
    if (request := setup._assignment).devices != ():
        host = inventory.read_host()
        devices, warnings = candidates(request, host)
        if not devices:
            warnings.append(f"no GPU is visible: {why_no_gpu(request, host)}")
        used = {device for slot in slots for device in slot.devices}
        if (each := request.gpus_per_worker) > 1:
            warnings += [
                f"{d} is in no set of {each}" for d in devices if d not in used
            ]
    return {
        "workers": [_worker(setup, slot) for slot in slots],
        "settings": settings_with_sources(layers),
        "warnings": warnings,
    }


def _worker(setup: GPUSetup, slot: Slot) -> dict[str, Any]:
    plans = {piece: plan_for(piece, slot) for piece in setup}
    return {
        "gpu": asdict(slot.device) if slot.device else None,
        "gpus": list(map(asdict, slot.devices)),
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
    found += [
        {"setting": name, "value": False, "source": source}
        for name, source in turned_off.items()
    ]
    # Dask's config blends files and variables. Name the strongest that has the value.
    blended = {layer.source for layer in sources.configured_layers()}
    for origin in reversed(_files_and_variables()):
        given = dict(_settings_in(origin))
        for row in found:
            name, source = row["setting"], row["source"]
            if source in blended and name in given and given[name] == row["value"]:
                row["source"] = origin.source
    return found


def _settings_in(layer: Layer) -> Iterator[tuple[str, Any]]:
    yield "profile", layer.base
    for piece, arguments in layer.sections.items():
        yield piece.section, arguments is not None
        for key, value in (arguments or {}).items():
            yield f"{piece.section}.{canonical(key)}", value


def _files_and_variables() -> list[Layer]:
    """Return the parts of Dask's config, the weakest first."""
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
                # A mistake here is overridden, or else it has been raised already.
                with suppress(ConfigError):
                    found.append(read_layer(section, source, from_dask_config=True))
    return found
