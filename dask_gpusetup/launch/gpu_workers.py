"""One nanny for each slot of this host, started and closed together."""

from __future__ import annotations

import asyncio
import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask
from distributed import Nanny
from distributed.comm import get_address_host_port
from distributed.core import Status
from distributed.deploy import Cluster, ProcessInterface
from distributed.utils import parse_ports

from dask_gpusetup.compat import launch
from dask_gpusetup.compat.monitor import guard_gpu_monitor
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.launch.host_options import (
    HostOptions,
    SetupLike,
    split_port,
    take_setup,
)
from dask_gpusetup.pieces.ucx_config import comms
from dask_gpusetup.runtime.exit_status import fail_command
from dask_gpusetup.settings import travel


class GPUWorkers(ProcessInterface):
    """``dask gpusetup worker`` as a class, for managers that start one per machine.

    It starts a nanny for each slot of the host. Use it in place of ``Nanny``, in
    ``dask spec`` or as a cluster manager's ``worker_class``. It needs a running event
    loop, and starts at once. Await it: if one worker cannot start, all are closed and
    that worker's error is raised.

    Parameters
    ----------
    scheduler
        Its address. Without one, give ``scheduler_file`` or configure the address.
    setup
        A `GPUSetup`, or what its ``to_config()`` returns. By default the set-up in
        the settings.
    name
        With several slots, the workers are ``NAME-0``, ``NAME-1`` and so on.
    nthreads
        The threads of each worker.
    **options
        The keywords of `local_cluster` that concern workers, and those of ``Nanny``.
        A range of ports is divided among the workers. ``pid_file`` holds this
        process's ID until the workers close.

    Raises
    ------
    ConfigError
        If an option is invalid, or there is no scheduler or no running event loop.
    SetupError
        If the host lacks the GPUs that the set-up needs, or a worker cannot be set up.

    Examples
    --------
    .. code-block:: console

        dask spec tcp://scheduler:8786 --spec '{"cls": "dask_gpusetup.GPUWorkers"}'
    """

    def __init__(
        self,
        scheduler: str | Cluster | None = None,
        *,
        setup: SetupLike = None,
        name: str | int | None = None,
        nthreads: int | None = 1,
        **options: Any,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        _check_is_no_nannys_worker(options)
        if isinstance(scheduler, Cluster):
            scheduler = scheduler.scheduler_address
        configured = dask.config.get("scheduler-address", None)
        if not (scheduler or options.get("scheduler_file") or configured):
            raise ConfigError(
                "No scheduler is given. Give its address, or --scheduler-file."
            )
        self.setup = take_setup(setup, options)
        pid_file = options.pop("pid_file", None)
        if prefix := options.pop("dashboard_prefix", None):
            options["http_prefix"] = prefix
        _split_listen_address(options)
        options["nthreads"] = 1 if nthreads is None else nthreads
        host = HostOptions(self.setup, options)
        guard_gpu_monitor()
        with ExitStack() as on_error:
            picks = host.picker.pick_all()
            for pick in picks:
                on_error.callback(pick.claims.clear)
            count = len(picks)
            ports = _ports_by_option(options, count)
            if pid_file:
                on_error.enter_context(_pid_in(pid_file))
            _check_has_loop()
            is_numbered = count > 1 and name not in (None, "")
            self.nannies: list[Nanny] = [
                host.nanny_class(
                    scheduler,
                    name=f"{name}-{number}" if is_numbered else name,
                    **host.for_pick(pick) | {key: ports[key][number] for key in ports},
                )
                for number, pick in enumerate(picks)
            ]
            self._on_close = on_error.pop_all()
        # The scheduler decides the protocol, and only a nanny reads its file.
        protocol = launch.protocol_of(self.nannies[0])
        if instead := comms.without_transports(self.setup, protocol):
            self.setup |= instead
            for nanny in self.nannies:
                nanny.env[travel.SETTINGS_VARIABLE] = travel.encode(self.setup)
        self._starting = asyncio.create_task(self._start())

    async def start(self) -> None:
        """Wait until every nanny has started, or raise the error of one that cannot."""
        await self._starting

    async def _start(self) -> None:
        try:
            protocol = launch.protocol_of(self.nannies[0])
            comms.start_comms(self.setup, protocol, gpu=False)
            await asyncio.gather(*self.nannies)
        except Exception as error:
            await self.close()
            cause = launch.own_error(error)
            raise cause from cause.__cause__
        self.status = Status.running

    async def finished(self) -> None:
        """Wait until every nanny has closed."""
        await asyncio.gather(*(nanny.finished() for nanny in self.nannies))

    async def close(self, timeout: float = 10) -> None:
        """Close every nanny, and release the slots.

        Parameters
        ----------
        timeout
            The seconds that each nanny gives its worker to close.
        """
        self.status = Status.closing
        if self._starting is not asyncio.current_task() and self._starting.cancel():
            await asyncio.wait([self._starting])
        await asyncio.gather(*(nanny.close(timeout=timeout) for nanny in self.nannies))
        self._on_close.close()
        self.status = Status.closed


def _check_is_no_nannys_worker(options: dict[str, Any]) -> None:
    if "scheduler_ip" in options:  # as a nanny calls its worker's class
        error = ConfigError(
            "GPUWorkers starts nannies, so it cannot be a nanny's worker. Run `dask "
            "gpusetup worker`, or write --worker-class dask_gpusetup.make_worker."
        )
        fail_command(error)
        raise error


def _check_has_loop() -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise ConfigError(
            "GPUWorkers needs a running event loop. Write `await GPUWorkers(...)` in a "
            "coroutine, or use local_cluster() or `dask gpusetup worker`."
        ) from None


@contextmanager
def _pid_in(name: str | os.PathLike[str]) -> Iterator[None]:
    path = Path(name).absolute()
    try:
        path.write_text(str(os.getpid()))
    except OSError as error:
        raise ConfigError(
            f"pid_file={name!r} cannot be written ({error.strerror}). Check the path."
        ) from None
    remove = atexit.register(partial(path.unlink, missing_ok=True))
    yield
    atexit.unregister(remove)
    remove()


def _split_listen_address(options: dict[str, Any]) -> None:
    """Set host and port from ``listen_address``, which a nanny does not pass on."""
    address = options.get("listen_address")
    if port := split_port(options.get("host"))[1]:
        raise ConfigError(
            f"host={options['host']!r} has a port, and each worker and nanny needs its "
            f"own. Leave it out, or give a range like --worker-port {port}:{port + 7}."
        )
    if options.get("host") and options.get("interface"):
        raise ConfigError("host and interface both say where to listen. Keep one.")
    if not address:
        if options.get("contact_address"):
            raise ConfigError("contact_address needs listen_address. Add that.")
        return
    for other in ("host", "interface", "worker_port"):
        if options.get(other):
            raise ConfigError(
                f"listen_address and {other} both say where to listen. Keep one."
            )
    try:
        host, port = get_address_host_port(address, strict=True)
    except ValueError as error:
        raise ConfigError(
            f"listen_address={address!r} is not an address ({error}). "
            "Write it like 'tcp://10.0.0.5:9000'."
        ) from None
    options["host"] = f"[{host}]" if ":" in host else host
    options["worker_port"] = port
    options["contact_address"] = options.get("contact_address") or address


def _ports_by_option(options: dict[str, Any], count: int) -> dict[str, list[Any]]:
    if count > 1 and options.get("listen_address"):
        raise ConfigError(
            f"listen_address={options['listen_address']!r} cannot serve {count} "
            "workers. Use --host with a range in --worker-port."
        )
    return {
        key: _divide_ports(key, options[key], count)
        for key in ("worker_port", "port")
        if options.get(key)
    }


def _divide_ports(key: str, given: Any, count: int) -> list[Any]:
    """Give each worker its own ports, so that none takes a restarting one's."""
    fix = f"Give a range of at least {count}, like '9000:{9000 + count - 1}'."
    try:
        ports = parse_ports(given)
    except (ValueError, TypeError):
        raise ConfigError(f"{key}={given!r} is not a range of ports. {fix}") from None
    if ports == [0]:
        return [0] * count
    if len(ports) < count:
        raise ConfigError(f"{key}={given!r} is too few for {count} workers. {fix}")
    return [ports[number::count] for number in range(count)]
