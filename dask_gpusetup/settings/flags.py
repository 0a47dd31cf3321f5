"""The one table of flags: each is also a keyword, and stands for a config key."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import click

from dask_gpusetup.settings.layers import Layer
from dask_gpusetup.settings.registry import BUILT_IN, keys_of

PROFILE = "gpu_profile"


@dataclass(frozen=True)
class Flag:
    #: As click declares it: ``--name``, or ``--name/--no-name`` for a switch.
    declaration: str
    #: ``section.key``.
    setting: str
    metavar: str | None
    help: str
    #: From the flag's value to the setting's.
    convert: Callable[[Any], Any] = lambda value: value

    @property
    def keyword(self) -> str:
        return self.declaration.split("/")[0].removeprefix("--").replace("-", "_")


FLAGS = (
    Flag(
        "--devices",
        "device-assignment.devices",
        "LIST",
        "The GPUs to choose from, as indices or UUIDs with commas between them.",
    ),
    Flag(
        "--workers-per-gpu",
        "device-assignment.workers-per-gpu",
        "N",
        "How many workers divide one GPU.",
    ),
    Flag(
        "--when-full",
        "device-assignment.when-full",
        "share|cpu|error",
        "What a worker does when every GPU is claimed.",
    ),
    Flag(
        "--hide-peers/--no-hide-peers",
        "device-assignment.hide-peers",
        None,
        "Show each worker its own GPU only.",
    ),
    Flag(
        "--require-gpu/--no-require-gpu",
        "device-assignment.require-gpu",
        None,
        "Fail rather than run as a CPU worker.",
    ),
    Flag(
        "--rmm-pool-size",
        "rmm-pool.size",
        "SIZE",
        "What the RMM pool reserves at the start: 8GiB, 0.5 or 50%.",
    ),
    Flag(
        "--rmm-maximum-pool-size",
        "rmm-pool.maximum",
        "SIZE",
        "The most that the RMM pool may grow to.",
    ),
    Flag(
        "--rmm-managed-memory/--no-rmm-managed-memory",
        "rmm-pool.managed",
        None,
        "Allocate managed memory.",
    ),
    Flag(
        "--rmm-async/--no-rmm-async",
        "rmm-pool.kind",
        None,
        "Use the driver's own, stream-ordered pool.",
        convert=lambda on: "async" if on else "pool",
    ),
    Flag(
        "--rmm-release-threshold",
        "rmm-pool.release-threshold",
        "SIZE",
        "With --rmm-async, the size above which unused memory is given back.",
    ),
    Flag(
        "--set-rmm-allocator-for-libs",
        "rmm-pool.libraries",
        "LIST",
        "Import these now and route them to the pool: cupy, numba, torch.",
    ),
    Flag(
        "--rmm-log-directory",
        "rmm-pool.log-directory",
        "DIRECTORY",
        "Where each worker logs its allocations.",
    ),
    Flag(
        "--rmm-track-allocations/--no-rmm-track-allocations",
        "rmm-pool.track-allocations",
        None,
        "Remember each live allocation.",
    ),
    Flag(
        "--pre-import",
        "pre-import.modules",
        "LIST",
        "Modules to import once the GPU is chosen, with commas between them.",
    ),
)


def click_options() -> list[click.Option]:
    """Options whose values, ``None`` where not given, are for `flag_layers`."""
    profile = click.Option(
        ["--gpu-profile", PROFILE],
        metavar="NAME_OR_YAML",
        help="The profile to start from: a name, a YAML file or YAML text.",
    )
    return [profile] + [
        click.Option(
            [flag.declaration, flag.keyword],
            default=None,
            metavar=flag.metavar,
            help=flag.help,
        )
        for flag in FLAGS
    ]


def flag_layers(given: Mapping[str, Any]) -> list[Layer]:
    """A layer for each flag, by keyword, that is not ``None`` in ``given``."""
    layers = []
    if given.get(PROFILE) is not None:
        layers.append(Layer("--gpu-profile", base=str(given[PROFILE])))
    for flag in FLAGS:
        if (value := given.get(flag.keyword)) is None:
            continue
        section, key = flag.setting.split(".")
        piece = BUILT_IN[section]
        layer = Layer(flag.declaration.split("/")[0])
        layer.sections[piece] = {keys_of(piece)[key].name: flag.convert(value)}
        # Saying no to a piece's option is no way to ask for the piece.
        if value is False:
            layer.adjusts_only.add(piece)
        layers.append(layer)
    # ...so those come last, when the others have had their say.
    return sorted(layers, key=lambda layer: bool(layer.adjusts_only))
