"""The one table of flags: each is also a keyword, and stands for a config key."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import click

from dask_gpusetup.model.plain import plain
from dask_gpusetup.model.sizes import parse_size
from dask_gpusetup.settings.layers import Layer
from dask_gpusetup.settings.sections import BUILT_IN, keys_of
from dask_gpusetup.values import boolean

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
    #: Whether a value turns the piece on. If not, it applies only to one that is on.
    asks: Callable[[Any], bool] = lambda value: value is not False
    #: Whether a value turns the piece off.
    refuses: Callable[[Any], bool] = lambda value: False
    #: Extra arguments for the piece, unless a profile or another flag turned it on.
    when_alone: Mapping[str, Any] | None = None
    #: The keyword, where dask-cuda's is not spelt like its flag.
    spelling: str | None = None

    @property
    def name(self) -> str:
        return self.declaration.split("/")[0]

    @property
    def keyword(self) -> str:
        return self.spelling or self.name.removeprefix("--").replace("-", "_")

    def read(self, value: Any) -> Any:
        """Give a keyword's value its plain type. The piece reports a bad one."""
        if self.metavar is None:
            with suppress(ValueError):
                return boolean(value)
        # Not a size, for which 1.0 and 1 differ.
        return value if self.metavar == "SIZE" else plain(value)


def _is_no_size(value: Any) -> bool:
    try:
        return parse_size(value) is None
    except ValueError:  # The piece will report the bad size.
        return False


def _device_limit(value: Any) -> Any:
    """Translate dask-cuda's words: its ``auto`` means all of the slot's memory."""
    return {"default": "auto", "auto": 1.0}.get(str(value).strip().lower(), value)


def _ucx_switch(name: str, key: str, help: str) -> Flag:
    # --disable-X turns the piece on too: the protocol, unknown here, may be ucx://.
    declaration = f"--enable-{name}/--disable-{name}"
    return Flag(declaration, f"ucx-config.{key}", None, help, asks=lambda value: True)


# As in dask-cuda, some flags turn RMM on without making a pool.
_NO_POOL = {"kind": "direct"}


FLAGS = (
    Flag(
        "--devices",
        "device-assignment.devices",
        "LIST",
        "The GPUs to choose from, as indices or UUIDs with commas between them.",
    ),
    Flag(
        "--exclude-devices",
        "device-assignment.exclude",
        "LIST",
        "GPUs to leave alone, named as for --devices.",
    ),
    Flag(
        "--workers-per-gpu",
        "device-assignment.workers-per-gpu",
        "N",
        "How many workers divide one GPU.",
    ),
    Flag(
        "--gpus-per-worker",
        "device-assignment.gpus-per-worker",
        "N",
        "How many whole GPUs each worker takes.",
    ),
    Flag(
        "--when-full",
        "device-assignment.when-full",
        "share|cpu|wait|error",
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
        "--memory-share",
        "memory-share.size",
        "SIZE",
        "Cap PyTorch, JAX, TensorFlow and CuPy at this on each GPU: 8GiB, 0.5 or 50%. "
        "1.0 for the worker's whole share, 0 for no cap.",
        refuses=_is_no_size,
    ),
    Flag(
        "--rmm-pool-size",
        "rmm-pool.size",
        "SIZE",
        "What the RMM pool reserves at the start: 8GiB, 0.5 or 50%. 0 for no pool.",
        refuses=_is_no_size,
    ),
    Flag(
        "--rmm-maximum-pool-size",
        "rmm-pool.maximum",
        "SIZE",
        "The most that the RMM pool may grow to.",
        asks=lambda value: not _is_no_size(value),
    ),
    Flag(
        "--rmm-managed-memory/--no-rmm-managed-memory",
        "rmm-pool.managed",
        None,
        "Allocate managed memory.",
        when_alone=_NO_POOL,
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
        asks=lambda value: not _is_no_size(value),
    ),
    Flag(
        "--set-rmm-allocator-for-libs",
        "rmm-pool.libraries",
        "LIST",
        "Import these now and route them to the pool: cupy, numba, torch.",
        asks=bool,
        when_alone=_NO_POOL,
        spelling="rmm_allocator_external_lib_list",
    ),
    Flag(
        "--rmm-log-directory",
        "rmm-pool.log-directory",
        "DIRECTORY",
        "Where each worker logs its allocations.",
        when_alone=_NO_POOL,
    ),
    Flag(
        "--rmm-track-allocations/--no-rmm-track-allocations",
        "rmm-pool.track-allocations",
        None,
        "Remember each live allocation.",
        when_alone=_NO_POOL,
    ),
    Flag(
        "--device-memory-limit",
        "spill-policy.device-limit",
        "SIZE",
        "Spill results above this size to the host. 'default' leaves room for tasks, "
        "'auto' is the worker's whole share, and 0 spills on demand only.",
        convert=_device_limit,
        asks=lambda value: value != "default" and not _is_no_size(value),
    ),
    Flag(
        "--enable-cudf-spill/--disable-cudf-spill",
        "spill-policy.cudf",
        None,
        "Turn on cuDF's own spilling.",
    ),
    Flag(
        "--cudf-spill-stats",
        "spill-policy.cudf-statistics",
        "LEVEL",
        "With --enable-cudf-spill, how much cuDF records about it: 0, 1 or 2.",
        convert=lambda level: int(level) if isinstance(level, bool) else level,
        asks=lambda value: False,
    ),
    _ucx_switch("tcp-over-ucx", "tcp", "Let ucx:// use TCP."),
    _ucx_switch("infiniband", "infiniband", "Let ucx:// use InfiniBand."),
    _ucx_switch("nvlink", "nvlink", "Let ucx:// use NVLink."),
    _ucx_switch("rdmacm", "rdmacm", "With InfiniBand, connect through RDMACM."),
    Flag(
        "--pre-import",
        "pre-import.modules",
        "LIST",
        "Modules to import once the GPU is chosen, with commas between them.",
    ),
)
KEYWORDS = (PROFILE, *(flag.keyword for flag in FLAGS))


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
        value = flag.read(value)
        section, key = flag.setting.split(".")
        piece = BUILT_IN[section]
        layer = Layer(flag.name)
        arguments = {keys_of(piece)[key].name: flag.convert(value)}
        layer.sections[piece] = None if flag.refuses(value) else arguments
        if not flag.asks(value):
            layer.adjusts_only.add(piece)
        elif flag.when_alone:
            layer.when_alone[piece] = dict(flag.when_alone)
        layers.append(layer)
    # Put the flags that turn nothing on last, so that they see which pieces are on.
    return sorted(layers, key=lambda layer: bool(layer.adjusts_only))
