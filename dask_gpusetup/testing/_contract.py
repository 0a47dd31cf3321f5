"""The contract that every piece keeps, as one check."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import json
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle
import dask
from distributed import Client, Scheduler, Worker

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.model.piece import plan_for
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.pieces.device_assignment import DeviceAssignment
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.runtime.import_hook import ImportWatch
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.testing._simulator import Simulator
from dask_gpusetup.values import reference_to

_SLOTS = (Slot(Device(0, "GPU-0", "NVIDIA H100", 2**30), cpus=(0,)), Slot())


def check_piece(piece: Piece) -> None:
    """Test that a piece keeps the rules that every piece must keep.

    A piece is an immutable value. Its plan is plain data, and making it changes
    nothing. On a worker with a simulated GPU of 1 GiB, and on one without, registering
    the piece twice applies it once, stored values stay readable, and unregistering it
    leaves the worker as it was.

    Parameters
    ----------
    piece
        An instance of your `Piece`. The workers run in processes of their own.

    Raises
    ------
    AssertionError
        If the piece breaks a rule, which the message names.
    SimulatorUnavailableError
        If the simulator cannot be built on this host.

    Examples
    --------
    >>> from dask_gpusetup import PreImport
    >>> from dask_gpusetup.testing import check_piece
    >>> check_piece(PreImport("json"))
    """
    _check_value(piece)
    for slot in _SLOTS:
        _check_plan(piece, slot)
    hidden = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"])
    with Simulator(gpus=1) as simulator:
        simulator.run(_run_worker, piece, DeviceAssignment(), env=hidden)
        if not isinstance(piece, DeviceAssignment):
            simulator.run(_run_worker, piece, DeviceAssignment(devices=[]), env=hidden)


def _require(holds: object, piece: Piece, rule: str) -> None:
    if not holds:
        raise AssertionError(f"{piece!r} breaks the contract of a piece: {rule}")


def _check_value(piece: Piece) -> None:
    _require(
        "__dataclass_params__" in vars(type(piece)),
        piece,
        "its class must be decorated with @dataclass(frozen=True)",
    )
    twin = cloudpickle.loads(cloudpickle.dumps(piece))
    _require(twin == piece, piece, "a pickled copy must equal it")
    try:
        hashes_alike = hash(twin) == hash(piece)
    except TypeError:
        hashes_alike = False
    _require(hashes_alike, piece, "it must be hashable, so hold tuples, not lists")
    _require(
        dataclasses.replace(piece) == piece,
        piece,
        "it must accept its own arguments in their normal form",
    )
    if reference_to(type(piece)):
        written = json.loads(json.dumps(GPUSetup(piece).to_config()))
        _require(
            GPUSetup.from_config(written) == GPUSetup(piece),
            piece,
            "it must come back equal from its settings",
        )


def _check_plan(piece: Piece, slot: Slot) -> None:
    before = _surroundings()
    plan = plan_for(piece, slot)
    _require(_surroundings() == before, piece, "plan() must change nothing")
    _require(plan_for(piece, slot) == plan, piece, "plan() must not vary")
    _require(_is_plain(vars(plan)), piece, "plan() must return plain data")


def _is_plain(data: object) -> bool:
    try:
        json.dumps(data)
    except TypeError:
        return False
    return True


def _surroundings() -> dict[str, Any]:
    return {
        "environment": dict(os.environ),
        "Dask config": copy.deepcopy(dask.config.config),
    }


def _state(worker: Worker) -> dict[str, Any]:
    """What a piece could leave changed. Objects are compared by identity."""
    # Dask itself keeps replacing counters and mappings, so only their names count.
    attributes = {
        name: None
        if isinstance(value, int | float | Mapping) and "limit" not in name
        else value
        for name, value in vars(worker).items()
    }
    tables = (
        "extensions handlers metrics periodic_callbacks plugins startup_information "
        "stream_handlers"
    )
    return _surroundings() | {
        "the worker's attributes": _Identities(attributes),
        **{f"worker.{t}": _Identities(getattr(worker, t)) for t in tables.split()},
        "resources": dict(worker.state.total_resources),
        "store": _Identities({"data": worker.data}),
        "sys.path": list(sys.path),
        "import hooks": [h for h in sys.meta_path if isinstance(h, ImportWatch)],
        "working directory": os.getcwd(),
        "CPU affinity": os.sched_getaffinity(0),
        "free device memory": driver.started_on() and driver.free_memory(),
    }


class _Identities:
    """A snapshot of a mapping, equal to another that holds the very same objects."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self.items = dict(mapping)

    def __eq__(self, other: Any) -> bool:
        return self.items.keys() == other.items.keys() and all(
            value is other.items[name] for name, value in self.items.items()
        )


def _run_worker(piece: Piece, assignment: DeviceAssignment) -> None:
    logging.disable(logging.INFO)  # Dask's lines would bury a failure's message.
    asyncio.run(_check_on_worker(piece, assignment))


async def _check_on_worker(piece: Piece, assignment: DeviceAssignment) -> None:
    local: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    is_early = piece.stage is Stage.BEFORE_CUDA
    # Dask's RMM metric would start CUDA.
    own: dict[str, Any] = {"metrics": {}} if is_early else {}
    own |= {"nthreads": 1, "plugins": (assignment,)}
    async with (
        Scheduler(dashboard=False, **local) as scheduler,
        Worker(scheduler.address, **own, **local) as worker,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        runtime = WorkerRuntime.of(worker)
        if assignment.devices is None and not is_early:
            driver.primary_context()
        stored = await client.scatter(b"stored")
        before = _state(worker)

        await client.register_plugin(piece, name="first")
        applied = runtime.active.applied[piece.section]
        await client.register_plugin(piece, name="second")
        _require(
            runtime.active.applied[piece.section] is applied,
            piece,
            "a copy that has travelled to the worker must equal the one there",
        )
        _require(_is_plain(runtime.describe()), piece, "its status must be plain data")
        _require(await stored == b"stored", piece, "stored values must stay readable")

        del applied
        await client.unregister_worker_plugin("second")
        await client.unregister_worker_plugin("first")
        changed = [name for name, now in _state(worker).items() if now != before[name]]
        _require(not changed, piece, f"undoing it must restore: {', '.join(changed)}")
        _require(await stored == b"stored", piece, "undoing it must keep stored values")
