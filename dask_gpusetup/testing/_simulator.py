"""A simulated machine with GPUs, for the processes that are started on it."""

import difflib
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from dask_gpusetup.testing._build import STARTUP_FOLDER, find_headers, libraries
from dask_gpusetup.testing._call import call_in_process
from dask_gpusetup.testing._generate import nvml_functions
from dask_gpusetup.testing._gpu import MAX_GPUS, SimulatedGPU, complete_uuid, to_bytes
from dask_gpusetup.testing._machine import MACHINE_VARIABLE, Copies, Machine
from dask_gpusetup.testing._startup import CUPY_FOLDER

T = TypeVar("T")


class Simulator:
    """A machine with simulated GPUs. Use it in a ``with`` block.

    A process runs on the machine if it is *started* with :attr:`env` in its
    environment. The process that makes the simulator is left as it is.

    Methods that take a ``gpu_index`` count from 0 in PCI order, and raise `IndexError`
    if there is no such GPU.

    Parameters
    ----------
    gpus
        A count of default GPUs, or a `SimulatedGPU` for each, in PCI order.
    unsupported
        NVML functions, named without ``_vN``, that answer ``NOT_SUPPORTED``.
    hanging
        NVML functions that never return.
    nvml
        If false, NVML seems not to be installed, as on Jetson.
    broken
        If true, the driver and NVML report a driver/library version mismatch.
    pinned_limit
        The page-locked memory that one process may have. By default, any amount.
    all_users
        If true, any Unix user's processes can run on the machine, and change it.

    Attributes
    ----------
    env
        The variables to add to a child's environment.
    uuids
        The GPUs' UUIDs, in PCI order.

    Raises
    ------
    ValueError
        If an argument is invalid.
    SimulatorUnavailableError
        If the simulator cannot be built on this host.

    Notes
    -----
    - It needs Linux, a C compiler and the ``sim`` extra, or ``sim-cu12`` beside CUDA 12
      packages. It is compiled on first use, into ``~/.cache/dask-gpusetup`` or under
      ``$XDG_CACHE_HOME``.
    - ``pynvml``, ``cuda-bindings``, Numba, PyTorch and UCXX run unchanged. CuPy needs
      ``dask gpusetup simulate --build-cupy`` once, with a C++ compiler, Python's
      headers and pip's index. CuPy and PyTorch must match the extra's CUDA version.
    - Allocations, contiguous copies, streams and events work. **No kernel runs**, so
      arithmetic fails: compute on the host, or use `queue_kernel`. IPC, textures and
      virtual memory management are not supported.
    - Libraries that embed NVIDIA's runtime cannot use the GPU: cuDF, cuBLAS and RMM's
      base resources. `RMMPool` needs ``libraries=[]`` and an ``upstream`` that returns
      a ``CallbackMemoryResource`` over ``cuMemAlloc``.
    - Processes share each GPU's memory, which fills to the byte. Written device memory
      counts as resident host memory. Reading a device pointer from the host is a
      segmentation fault. Counts of copies carry over to hardware; speed does not.
    - :attr:`env` puts a ``sitecustomize`` first on ``PYTHONPATH``, so only append to
      that variable, and avoid Python's ``-E``, ``-I`` and ``-S``.

    Examples
    --------
    >>> from dask_gpusetup import visible_devices
    >>> from dask_gpusetup.testing import SimulatedGPU, Simulator
    >>> with Simulator([SimulatedGPU("2GiB", "Tesla T4")]) as sim:
    ...     [device.name for device in sim.run(visible_devices)]
    ['Tesla T4']
    """

    env: dict[str, str]
    uuids: list[str]

    def __init__(
        self,
        gpus: int | Sequence[SimulatedGPU] = 4,
        *,
        unsupported: Iterable[str] = (),
        hanging: Iterable[str] = (),
        nvml: bool = True,
        broken: bool = False,
        pinned_limit: int | str | None = None,
        all_users: bool = False,
    ) -> None:
        cards = _as_gpus(gpus)
        self.uuids = _unique_uuids(cards)
        self._mig_uuids = [[complete_uuid("MIG-") for _ in gpu.mig] for gpu in cards]
        unsupported = _nvml_names("unsupported", unsupported)
        hanging = _nvml_names("hanging", hanging)
        if pinned_limit is not None:
            pinned_limit = to_bytes("pinned_limit", pinned_limit, minimum=0)
        driver = libraries()

        directory = Path(tempfile.mkdtemp(prefix="gpusetup-simulator-"))
        self._remove = weakref.finalize(self, _remove, directory, os.getpid())
        (directory / "claims").mkdir()
        self._machine = Machine(
            directory / "machine",
            nvml=nvml,
            broken=broken,
            pinned_limit=pinned_limit,
            unsupported=unsupported,
            hanging=hanging,
        )
        for gpu, uuid, mig in zip(cards, self.uuids, self._mig_uuids, strict=True):
            self._machine.add_gpu(gpu, uuid, mig)
        if all_users:
            # The cache is in a home directory, which others may be unable to enter.
            if (cupy := driver.with_name(CUPY_FOLDER)).is_dir():
                (directory / CUPY_FOLDER).mkdir()
                for module in cupy.glob("*.so"):
                    shutil.copy(module, directory / CUPY_FOLDER)
            driver = shutil.copytree(driver, directory / "driver", symlinks=True)
            _open_to_all(directory)
        self._startup = driver / STARTUP_FOLDER
        self.env = {
            "LD_LIBRARY_PATH": _prepend(driver, os.environ.get("LD_LIBRARY_PATH")),
            "PYTHONPATH": _prepend(self._startup, os.environ.get("PYTHONPATH")),
            MACHINE_VARIABLE: str(directory / "machine"),
            "DASK_GPUSETUP__CLAIMS_DIRECTORY": str(directory / "claims"),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._remove()

    def __repr__(self) -> str:
        return f"<Simulator: {len(self.uuids)} GPUs>"

    def run(
        self,
        function: Callable[..., T],
        *args: Any,
        env: Mapping[str, str | None] | None = None,
        timeout: float | None = 120,
    ) -> T:
        """Call a function in a fresh process on this machine.

        Parameters
        ----------
        function, *args
            What to call, and with what. They are pickled with cloudpickle.
        env
            Variables to add to those inherited. ``None`` unsets one.
        timeout
            The seconds after which the process and its children are killed.

        Returns
        -------
        object
            ``function(*args)``. Its exception is raised here instead, with the remote
            traceback as the cause.

        Raises
        ------
        ChildProcessError
            If the process crashes.
        TimeoutError
            After `timeout`.
        """
        if not self._remove.alive:
            raise RuntimeError(
                "This simulator has ended. Call run() inside its `with` block."
            )
        changes = {**self.env, **(env or {})}
        # The caller's PYTHONPATH of this moment is kept, behind the simulator's entry.
        inherited = {**os.environ, **(env or {})}.get("PYTHONPATH")
        changes["PYTHONPATH"] = _prepend(self._startup, inherited)
        return call_in_process(function, args, changes, timeout)

    def mig_uuids(self, gpu_index: int) -> list[str]:
        """Return the UUIDs of a GPU's MIG instances."""
        return list(self._mig_uuids[self._checked(gpu_index)])

    def used_memory(self, gpu_index: int) -> int:
        """Return the bytes that all processes hold on a GPU and its MIG instances."""
        return self._machine.used_memory(self._checked(gpu_index))

    def copies(self, pid: int | None = None) -> Copies:
        """Count the copies made by process ``pid``, or by all, living or not.

        Returns
        -------
        Copies
            The counts ``to_host``, ``to_device`` and ``on_device``, and the sizes
            ``bytes_to_host`` and ``bytes_to_device``.
        """
        return self._machine.copies(pid)

    def reset_copies(self) -> None:
        """Start every process's count of copies again from zero."""
        self._machine.reset_copies()

    def lose_gpu(self, gpu_index: int, *, unknown_error: bool = False) -> None:
        """Make a GPU fall off the bus, under any process that is using it.

        NVML then says "GPU is lost" of it or, as real drivers also do, "Unknown Error".
        """
        self._machine.lose_gpu(self._checked(gpu_index), unknown_error)

    def raise_xid(
        self,
        gpu_index: int,
        xid: int,
        *,
        instance: int | None = None,
        needs_reset: bool = False,
    ) -> None:
        """Announce an Xid error to the processes that wait for NVML's events.

        ``instance`` is the position of the MIG instance that it is attributed to. With
        ``needs_reset``, NVML's recovery action asks for a reset until `reset_gpu`.
        """
        count = len(self.mig_uuids(gpu_index))
        if not isinstance(xid, int) or not 0 < xid < 1000:
            raise ValueError(f"xid={xid!r} must be a number from 1 to 999.")
        if instance is not None and instance not in range(count):
            raise IndexError(
                f"There is no MIG instance {instance!r}: GPU {gpu_index} has {count}, "
                "numbered from 0."
            )
        position = -1 if instance is None else instance
        self._machine.raise_xid(gpu_index, position, xid, needs_reset)

    def damage_memory(
        self, gpu_index: int, *, remap_fails: bool = False, contained: bool = False
    ) -> None:
        """Count an uncorrectable ECC error, whose row is remapped at the next reset.

        With ``remap_fails``, NVML reports a failed remap from then on. Unless it is
        ``contained``, NVML's recovery action asks for a reset.
        """
        self._machine.damage_memory(self._checked(gpu_index), remap_fails, contained)

    def reset_gpu(self, gpu_index: int) -> None:
        """Clear what ``nvidia-smi --gpu-reset`` would: all but a failed remap."""
        self._machine.reset_gpu(self._checked(gpu_index))

    def _checked(self, gpu_index: int) -> int:
        if gpu_index not in range(len(self.uuids)):
            raise IndexError(
                f"There is no GPU {gpu_index!r}: this machine has {len(self.uuids)}, "
                "numbered from 0."
            )
        return gpu_index


def _as_gpus(gpus: int | Sequence[SimulatedGPU]) -> list[SimulatedGPU]:
    if isinstance(gpus, int):
        if 0 <= gpus <= MAX_GPUS:
            return [SimulatedGPU()] * gpus
    elif (
        isinstance(gpus, Sequence)
        and len(gpus) <= MAX_GPUS
        and all(isinstance(gpu, SimulatedGPU) for gpu in gpus)
    ):
        return list(gpus)
    raise ValueError(
        f"gpus={gpus!r} must be a count from 0 to {MAX_GPUS}, or a list of up to "
        f"{MAX_GPUS} SimulatedGPU."
    )


def _unique_uuids(gpus: list[SimulatedGPU]) -> list[str]:
    uuids = [complete_uuid(gpu.uuid or "GPU-") for gpu in gpus]
    for uuid in uuids:
        if uuids.count(uuid) > 1:
            raise ValueError(f"Two GPUs have uuid={uuid!r}. Give each its own.")
    return uuids


def _nvml_names(argument: str, names: Iterable[str]) -> set[str]:
    chosen = {names} if isinstance(names, str) else set(names)
    if not chosen:
        return chosen
    known = {re.sub(r"_v\d+$", "", name) for name in nvml_functions(find_headers())}
    for name in sorted(chosen - known):
        close = difflib.get_close_matches(name, known, n=1)
        raise ValueError(
            f"{argument} has {name!r}, which is not the name of an NVML function "
            "without its _vN." + (f" Did you mean {close[0]!r}?" if close else "")
        )
    return chosen


def _prepend(folder: Path, search_path: str | None) -> str:
    return os.pathsep.join(filter(None, [str(folder), search_path]))


def _open_to_all(directory: Path) -> None:
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o755)
    (directory / "machine").chmod(0o666)
    (directory / "claims").chmod(0o1777)


def _remove(directory: Path, owner: int) -> None:
    # A forked child that exits must not take the machine away from its parent.
    if os.getpid() == owner:
        shutil.rmtree(directory, ignore_errors=True)
