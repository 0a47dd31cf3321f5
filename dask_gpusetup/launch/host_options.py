"""From the keywords of `LocalGPUCluster` and `GPUWorkers` to slots and nannies."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from distributed import Nanny, Security, Worker
from distributed.comm.registry import get_backend
from distributed.core import Server
from distributed.utils import import_term
from distributed.worker_memory import parse_memory_limit

from dask_gpusetup.compat import launch
from dask_gpusetup.errors import ConfigError, logger, suggestion
from dask_gpusetup.hardware.inventory import VISIBLE, read_host, select
from dask_gpusetup.launch.nanny import (
    START_METHOD,
    GPUNanny,
    check_main_guard,
    gpu_nanny_class,
)
from dask_gpusetup.launch.slot_picker import Pick, SlotPicker
from dask_gpusetup.model.piece import arguments, attribute_errors_to
from dask_gpusetup.model.plain import plain
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import candidates, list_warnings
from dask_gpusetup.pieces.device_assignment import DeviceAssignment
from dask_gpusetup.pieces.spill_policy.piece import SpillPolicy
from dask_gpusetup.pieces.ucx_config import comms
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.runtime.environment import temporary_environment
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.settings import flags, sources
from dask_gpusetup.settings.dropped import refuse_dropped
from dask_gpusetup.settings.layers import Layer
from dask_gpusetup.values import checked, choice, entries, whole_number

SetupLike = GPUSetup | Piece | Mapping[str, Any] | None
_START_METHODS = ("spawn", "forkserver", "fork")


def take_devices(first: Any, options: dict[str, Any]) -> SetupLike:
    """If the first argument lists GPUs, move it to ``options``. Return the set-up."""
    setup: SetupLike = first
    if not isinstance(first, GPUSetup | None) and VISIBLE not in options:
        with suppress(ConfigError):  # `take_setup` says what else it should be.
            options[VISIBLE], setup = DeviceAssignment(first).devices, None
    return setup


def take_setup(base: SetupLike, options: dict[str, Any]) -> GPUSetup:
    """Pop the set-up's keywords, and apply them to ``base`` or else the settings."""
    for name in options:
        refuse_dropped(name)
    given = {name: options.pop(name) for name in flags.KEYWORDS if name in options}
    if given.get("device_memory_limit", "not given") is None:
        given["device_memory_limit"] = 0
    if given.get("enable_cudf_spill") == 0:  # False, of any type
        given.pop("cudf_spill_stats", None)
    if base is None:
        layers = sources.all_layers(given)
        if options.get("data") is not None:
            # Add no spilling to the user's own store, unless an option asks for it.
            for layer in layers:
                if layer.sections.get(SpillPolicy) == {}:
                    layer.adjusts_only.add(SpillPolicy)
        return GPUSetup._from_layers(layers)
    if isinstance(base, Mapping):
        base = GPUSetup.from_config(base)
    if not isinstance(base, GPUSetup | Piece):
        raise ConfigError(
            f"setup={base!r} is not a GPUSetup. Name a profile with gpu_profile=, "
            "and GPUs with CUDA_VISIBLE_DEVICES=."
        )
    if given.get(flags.PROFILE) is not None:
        raise ConfigError("Both setup and gpu_profile give a whole set-up. Keep one.")
    own = Layer("setup", {type(piece): arguments(piece) for piece in base._pieces()})
    return GPUSetup._from_layers([own, *flags.flag_layers(given)])


class HostOptions:
    """The host's slots, and the checked class and options for a nanny on each."""

    def __init__(
        self,
        setup: GPUSetup,
        given: Mapping[str, Any],
        n_workers: int | None = None,
        groups: Iterable[Any] = (),
    ) -> None:
        check_main_guard()
        options = dict(given)
        self.setup = setup
        self.slots, self.picker = _take_slots(setup, options, n_workers)
        if (method := options.pop("start_method", None)) is not None:
            method = checked("start_method", method, choice(*_START_METHODS))
            options["config"] = {**(options.get("config") or {}), START_METHOD: method}
        threads = whole_number(1, 2**20)
        options["nthreads"] = checked(
            "threads per worker", plain(given["nthreads"]), threads
        )
        limit = given.get("memory_limit", "auto")
        sharers = len(self.slots) if n_workers is None else n_workers
        sharers += sum(group._expected_workers(options.get("env")) for group in groups)
        options["memory_limit"] = _memory_limit(limit, sharers or len(self.slots))
        #: Whether worker groups may lower the limit, since the user gave none.
        self.divides_memory = limit == "auto"
        if isinstance(given.get("resources"), str):
            options["resources"] = _resources(given["resources"])
        self.nanny_class = _take_nanny_class(options)
        #: A nanny's options with no slot in them, so that its worker picks one.
        self.options = setup.worker_options(**options)

    def for_pick(self, pick: Pick) -> dict[str, Any]:
        """The options of one nanny, which takes over the claims."""
        options = self.setup.worker_options(pick.slot, **self.options)
        if pick.slot is None:
            return options | {"slot_request": self.setup._assignment}
        return options | {"claims": pick.claims}


def _memory_limit(given: Any, workers: int) -> int | None:
    with suppress(ValueError, TypeError, OverflowError):
        limit = parse_memory_limit(given, 1, workers, logger=logger)
        if limit is None or limit >= 0:
            return limit
    raise ConfigError(
        f"memory_limit={given!r} is not a size. Write one like '16GiB' or 'auto'."
    )


def _resources(text: str) -> dict[str, float]:
    pairs = [pair.split("=") for pair in text.replace(",", " ").split()]
    try:
        return {name: float(amount) for name, amount in pairs}
    except ValueError:
        raise ConfigError(
            f"resources={text!r} is not a list of amounts. Write it like 'A=1 B=2e9'."
        ) from None


def _take_slots(
    setup: GPUSetup, options: dict[str, Any], n_workers: int | None
) -> tuple[list[Slot], SlotPicker]:
    """List the slots. The keyword ``CUDA_VISIBLE_DEVICES`` overrides the variable."""
    own_env = options.get("env") or {}
    if (visible := options.pop(VISIBLE, None)) is None:
        # Read it from ``env`` now, since each slot's own value will replace it.
        visible = own_env.get(VISIBLE)
    env = {}
    if visible is not None:
        listed = DeviceAssignment(visible)
        names = entries(listed.devices)
        found, faults = select(",".join(names), read_host(), os.environ)
        if faults and 0 < (n_workers or 0) <= len(found):  # the rest is not needed
            logger.warning("%s.", faults[0])
            listed = DeviceAssignment(names[: len(found)])
        env[VISIBLE] = ",".join(entries(listed.devices))
        options["env"] = {**own_env, **env}
    with temporary_environment(env):
        if env:
            # Refuse an entry that CUDA would silently drop.
            with attribute_errors_to(listed):
                candidates(listed, read_host())
        slots, request = setup.slots(), setup._assignment
        for warning in list_warnings(request):
            logger.warning("%s", warning)
        return slots, SlotPicker(slots, request)


def _take_nanny_class(options: dict[str, Any]) -> type[Nanny]:
    given = options.pop("worker_class", None) or Worker
    if isinstance(given, str):
        try:
            given = import_term(given)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"worker_class={given!r} cannot be imported ({error}). "
                "Write it like 'distributed.Worker'."
            ) from None
    if not callable(given):
        raise ConfigError(f"worker_class={given!r} is not a class. Give a Worker's.")
    if given in (Nanny, Worker):
        check_known(options)
    if isinstance(given, type) and issubclass(given, Nanny):
        return gpu_nanny_class(given)
    options["worker_class"] = given
    return GPUNanny


def check_known(options: Mapping[str, Any]) -> None:
    """Refuse a misspelt keyword now. Dask would do so only in each spawned worker."""
    servers = (Nanny, Worker, Server)
    known = {name for cls in servers for name in inspect.signature(cls).parameters}
    ours = [*flags.KEYWORDS, "n_workers", "threads_per_worker", VISIBLE]
    spellings = {name.lower(): name for name in [*known, *ours]}
    for name in sorted(options.keys() - known):
        # Among so many names, difflib's usual cutoff finds one for any word.
        close = get_close_matches(name.lower(), spellings.keys() - {"self"}, 1, 0.8)
        hint = "Remove it, or see help(LocalGPUCluster) and help(distributed.Nanny)."
        if close and spellings[close[0]] != name:
            hint = f"Did you mean {spellings[close[0]]!r}?"
        raise ConfigError(f"There is no option {name!r}. {hint}")


def split_port(host: str | None) -> tuple[str | None, int | None]:
    """Return ``host`` without the port that it may end with, and that port."""
    if found := re.fullmatch(r"((?:\w+://)?(?:\[.*\]|[^:]*)):(\d+)", host or ""):
        return found[1], int(found[2])
    return host, None


def checked_security(security: Security | bool | None) -> Security:
    if isinstance(security, Security):
        return security
    if security not in (None, False, True):
        raise ConfigError(f"security={security!r} is no Security. Give one, or True.")
    made: Security = Security.temporary() if security else Security()
    return made


def checked_protocol(
    given: str | None, host: str | None, security: Security, setup: GPUSetup
) -> str:
    if given is not None:
        protocol = given.removesuffix("://")
    elif host and "://" in host:
        protocol = host.partition("://")[0]
    elif security.require_encryption:
        protocol = "tls"
    else:
        protocol = comms.default_protocol(setup)
    if not launch.is_ucx(protocol) and not _works_between_processes(protocol):
        hint = suggestion(protocol, ["tcp", "tls", "ucx"])
        raise ConfigError(f"Workers cannot talk {protocol}://. {hint}")
    comms.check_protocol(setup, protocol)
    return protocol


def _works_between_processes(protocol: str) -> bool:
    try:
        get_backend(protocol)
    except ValueError:
        return False
    return protocol != "inproc"
