"""Which transports UCX may use, on workers, the scheduler and clients."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dask
from distributed import Worker

from dask_gpusetup import values
from dask_gpusetup.compat import launch
from dask_gpusetup.errors import ConfigError, SetupError, logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.model.piece import BasePiece, attribute_errors_to
from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.pieces.ucx_config import ucx_library
from dask_gpusetup.runtime.plugin import Piece

EARLY_ROUTE = (
    "Add --worker-class dask_gpusetup.make_worker to the command, "
    "or use `dask gpusetup worker`"
)
_SWITCHES = ("tcp", "nvlink", "infiniband", "rdmacm", "cuda_copy", "shared_memory")
# UCXX reads the first, and UCX-Py, in distributed up to 2025.7, the second.
_CONFIG_SECTIONS = ("distributed-ucxx", "distributed.comm.ucx")


@dataclass(frozen=True, repr=False)
class UCXConfig(Piece):
    """Choose the transports of ``ucx://``. With no arguments, UCX chooses.

    If any transport is ``True``, only those are allowed. If some are ``False`` and none
    is ``True``, InfiniBand and NVLink are allowed, less those refused. Either way TCP
    stays, to make connections with.

    Parameters
    ----------
    tcp, nvlink, infiniband
        Whether to use the transport.
    rdmacm
        Connect through the RDMA connection manager. It needs ``infiniband=True``.
    cuda_copy
        Move device memory through the host, which it does unless refused.
    shared_memory
        Use shared memory between the processes of a host.
    environment
        Further UCX variables, as ``{"UCX_NET_DEVICES": "mlx5_0:1"}`` or
        ``{"net-devices": "mlx5_0:1"}``. A variable that you have set in the process
        wins, with a warning.

    Raises
    ------
    ConfigError
        For RDMACM without InfiniBand, NVLink without CUDA copy or with a managed
        `RMMPool`, or ``UCX_TLS`` in `environment` beside a transport. Also for a
        transport that is ``True`` on ``tcp://``, where only ``dask gpusetup worker``
        and `GPUWorkers` warn instead.
    SetupError
        On a worker whose UCX has already started with other transports.

    Notes
    -----
    - Workers, the scheduler and clients all need the ``ucx-cu12`` or ``ucx-cu13``
      extra. The UCX in PyPI's wheels lacks InfiniBand: use conda-forge's or the
      system's. `report` lists the transports that are really in use.
    - UCX reads its settings once, when a process first listens or connects, so
      ``register_plugin`` cannot change them. Give ``dask scheduler`` the preload and
      the workers' flags, and call `configure` in the client.
    - UCX starts CUDA before preloads run. With several GPUs visible, ``dask worker``
      therefore needs ``--worker-class dask_gpusetup.make_worker``.
    - With a CUDA transport, UCXX makes a context on the first visible GPU of every
      process, a scheduler's and a client's too. To avoid that, configure those without
      such transports.
    - UCXX listens on every address of the host, whatever ``host=`` says.
    - Variables that UCX reads as it loads, such as ``UCX_LOG_LEVEL``, work only from
      the process's own environment.
    - UCX registers an `RMMPool` once, rather than each array. Peers can be very slow to
      map a pool above 0.75 of the GPU, so consider that as its ``maximum``.

    Examples
    --------
    >>> from dask_gpusetup import Device, Slot, UCXConfig
    >>> slot = Slot(Device(0, "GPU-0", "NVIDIA H100", total_memory=80 * 2**30))
    >>> UCXConfig(nvlink=True).plan(slot).figures["transports"]
    ['tcp', 'cuda_copy', 'cuda_ipc']
    >>> UCXConfig(nvlink=False).plan(slot).figures["transports"]
    ['rc', 'tcp', 'cuda_copy']
    """

    tcp: bool | None = None
    nvlink: bool | None = None
    infiniband: bool | None = None
    rdmacm: bool | None = None
    cuda_copy: bool | None = None
    shared_memory: bool | None = None
    environment: Mapping[str, Any] | None = None

    stage = Stage.NETWORK
    needs_gpu = False

    def __post_init__(self) -> None:
        self.normalise(environment=_variables, **dict.fromkeys(_SWITCHES, _switch))
        if contradiction := self._contradiction():
            raise ConfigError(f"{self!r}: {contradiction}.")

    def _contradiction(self) -> str | None:
        if self.rdmacm and not self.infiniband:
            return "RDMACM needs InfiniBand. Add infiniband=True (--enable-infiniband)"
        if self.nvlink and self.cuda_copy is False:
            return "NVLink needs CUDA copy. Drop cuda_copy=False"
        if self._transports(gpu=True) and "UCX_TLS" in (self.environment or {}):
            return "UCX_TLS and the switches both choose transports. Drop one"
        return None

    def conflict(self, other: BasePiece) -> str | None:
        if self.nvlink and other._uses_managed_memory:
            return "NVLink cannot carry managed memory. Drop one of the two."
        return None

    def _switches(self, answer: bool) -> list[str]:
        """The switches that are set to ``answer``."""
        return [name for name in _SWITCHES if getattr(self, name) is answer]

    def _transports(self, gpu: bool) -> list[str]:
        """What ``UCX_TLS`` is to list: nothing, for UCX to choose."""
        if not self._switches(True) and self._switches(False) in ([], ["rdmacm"]):
            return []
        unless_refused = not self._switches(True)
        infiniband, nvlink = (
            unless_refused if answer is None else answer
            for answer in (self.infiniband, self.nvlink)
        )
        cuda = gpu and self.cuda_copy is not False
        wanted = {
            "rc": infiniband,
            "tcp": True,
            "sm": self.shared_memory,
            "cuda_copy": cuda,
            "cuda_ipc": cuda and nvlink,
        }
        return [name for name, used in wanted.items() if used]

    def _config(self, gpu: bool, context: bool) -> dict[str, Any]:
        keys: dict[str, Any] = {"create-cuda-context": context}
        variables = dict(self.environment or {})
        if transports := self._transports(gpu):
            switches = {
                "tcp": True,
                "infiniband": "rc" in transports,
                "rdmacm": bool(self.rdmacm),
                "cuda-copy": "cuda_copy" in transports,
                "nvlink": "cuda_ipc" in transports,
            }
            if self.shared_memory:
                # Dask has no switch for it, and ignores a list while a switch is on.
                switches = dict.fromkeys(switches, False)
                variables = {
                    "UCX_TLS": ",".join(transports),
                    "UCX_SOCKADDR_TLS_PRIORITY": "rdmacm" if self.rdmacm else "tcp",
                    # Without it UCX passes over shared memory for Dask's endpoints.
                    "UCX_MM_ERROR_HANDLING": "y",
                } | variables
            keys |= switches
        for name, value in variables.items():
            key = name.removeprefix("UCX_").lower().replace("_", "-")
            keys[f"environment.{key}"] = value
        return {f"{s}.{key}": v for s in _CONFIG_SECTIONS for key, v in keys.items()}

    def plan(self, slot: Slot) -> Plan:
        gpu = slot.device is not None
        # UCX pairs GPUs with network cards only if the context is there first.
        return Plan(
            config=self._config(gpu, context=gpu),
            figures={"transports": self._transports(gpu) or "automatic"},
        )

    def apply(self, worker: Worker, slot: Slot) -> Applied:
        protocol = launch.protocol_of(worker)
        self._check_protocol(protocol)
        if not launch.is_ucx(protocol):
            faults = [f"UCX is not in use: this worker talks {protocol}://"]
            unused = {"library": None, "transports": [], "warnings": faults}
            return Applied(status=lambda: unused)

        gpu = slot.device is not None
        faults = []
        if other := self._other_transports(gpu):
            if "UCX_TLS" not in os.environ:
                raise SetupError(f"UCX has already started with {other}", EARLY_ROUTE)
            faults.append(f"the variable UCX_TLS overrides the transports: {other}")
        faults += [
            f"the variable {name}={os.environ[name]} overrides {value!r}"
            for name, value in (self.environment or {}).items()
            if name != "UCX_TLS" and os.environ.get(name, value) != value
        ]
        faults += ucx_library.absences(slot, bool(self.nvlink), bool(self.infiniband))
        for fault in faults:
            logger.warning("%r: %s", self, fault)
        status = {
            "library": ucx_library.name(),
            "transports": ucx_library.active_transports(),
            "warnings": faults,
        }
        return Applied(status=lambda: status)

    def configure(self) -> dask.config.set:
        """Use these transports in this process: call it before ``Client("ucx://...")``.

        UCX reads Dask's config once, at the process's first connection. If it has
        already started with other transports, this warns.

        Returns
        -------
        dask.config.set
            The change is for good or, in a ``with`` statement, for the block.

        Examples
        --------
        >>> import dask
        >>> from dask_gpusetup import UCXConfig
        >>> with UCXConfig(infiniband=True).configure():
        ...     dask.config.get("distributed-ucxx.infiniband")
        True
        """
        with attribute_errors_to(self):
            gpu = bool(inventory.inherited(inventory.read_host()).devices)
        if other := self._other_transports(gpu):
            warnings.warn(
                f"{self!r} comes too late for this process, in which UCX has already "
                f"started with {other}.",
                stacklevel=2,
            )
        return self._set_config(gpu, context=False)

    def _set_config(self, gpu: bool, context: bool) -> dask.config.set:
        for name, default in ucx_library.DEFAULT_VARIABLES.items():
            if name in (self.environment or {}) and os.environ.get(name) == default:
                del os.environ[name]
        return dask.config.set(self._config(gpu, context))

    def _override_library_defaults(self) -> None:
        """In a worker, put `environment` over the defaults that UCXX sets on import."""
        for name, value in (self.environment or {}).items():
            default = ucx_library.DEFAULT_VARIABLES.get(name)
            if default and os.environ.get(name, default) == default:
                os.environ[name] = value

    def _check_protocol(self, protocol: str) -> None:
        if self._switches(True) and not launch.is_ucx(protocol):
            raise ConfigError(
                f"{self!r} asks for UCX transports, but the protocol is {protocol}://. "
                "Use ucx:// for the scheduler and its workers, or drop the transports."
            )

    def _other_transports(self, gpu: bool) -> str | None:
        """Return the running UCX's ``UCX_TLS``, if that is not what the piece asks."""
        listed = (self.environment or {}).get("UCX_TLS")
        wanted = listed.split(",") if listed else self._transports(gpu)
        found = ucx_library.allowed_transports()
        if not wanted or found is None or set(found) == set(wanted):
            return None
        return f"UCX_TLS={','.join(found)}"


def _switch(value: Any) -> bool | None:
    automatic = value is None or str(value).strip().lower() == "auto"
    return None if automatic else values.boolean(value)


def _variables(value: Any) -> Mapping[str, str] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ValueError("is not a mapping. Write one like {UCX_NET_DEVICES: ib0}.")
    found = {}
    for written, setting in value.items():
        name = "UCX_" + str(written).upper().replace("-", "_").removeprefix("UCX_")
        if not re.fullmatch("UCX_[A-Z0-9_]+", name):
            raise ValueError(f"holds {written!r}, which is not a UCX variable's name.")
        if name in found:
            raise ValueError(f"sets {name} twice. Keep one.")
        if isinstance(setting, bool):  # as YAML reads `yes` and `off`
            found[name] = "y" if setting else "n"
        elif isinstance(setting, str | int | float | list | tuple):
            listed = isinstance(setting, list | tuple)
            found[name] = ",".join(values.entries(setting)) if listed else str(setting)
        else:
            raise ValueError(f"gives {name} no usable value. Write text or a number.")
    return values.FrozenMapping(found) if found else None
