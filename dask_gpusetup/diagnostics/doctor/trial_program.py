"""Try a context, a pool or UCX: ``RESULT_FILE TRIAL``, with pickled input."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dask

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import bare_uuid

if TYPE_CHECKING:
    from dask_gpusetup.model.slot import Slot
    from dask_gpusetup.pieces.rmm_pool.piece import RMMPool
    from dask_gpusetup.pieces.ucx_config.piece import UCXConfig

_BYTES = 2**16
_POOL_BYTES = 2**26


def _round_trip(pointer: Any) -> None:
    sent, received = os.urandom(_BYTES), bytearray(_BYTES)
    driver.call("cuMemcpyHtoD", pointer, sent, _BYTES)
    driver.call("cuMemcpyDtoH", received, pointer, _BYTES)
    if sent != received:
        raise SetupError(
            "bytes came back from the GPU changed", "See `nvidia-smi -q -d ECC`"
        )


def _context(uuid: str) -> dict[str, Any]:
    if (found := driver.context_uuid()) != bare_uuid(uuid):
        raise SetupError(
            f"CUDA started on GPU-{found}",
            "Let no sitecustomize or .pth file start CUDA or set CUDA_VISIBLE_DEVICES",
        )
    free = driver.free_memory()
    with driver.current_context():
        _round_trip(driver.call("cuMemAlloc", _BYTES))
    return {"free": free}


def _pool(pool: RMMPool, slot: Slot) -> dict[str, Any]:
    from dask_gpusetup.pieces.rmm_pool import rmm_stack

    size = min(_POOL_BYTES, slot.memory // 2)
    small = dataclasses.replace(
        pool,
        size=None if pool.kind == "direct" else size,
        maximum=size,
        log_directory=None,
    )
    spec = rmm_stack.PoolSpec(**small._resolved(slot))
    assert slot.device is not None
    top = rmm_stack.build(spec, slot.device, lambda _: False, driver.own_ordinal()).top
    assert top is not None
    with driver.current_context():
        pointer = top.allocate(_BYTES)
        driver.call("cuCtxSynchronize")
        _round_trip(pointer)
        top.deallocate(pointer, _BYTES)
    return {"message": f"a small RMM pool (kind={pool.kind!r}) works on {slot.device}"}


def _ucx(config: UCXConfig, slot: Slot) -> dict[str, Any]:
    from dask_gpusetup.compat.launch import start_ucx, started_ucx_library
    from dask_gpusetup.pieces.ucx_config import ucx_library

    async def send_to_self() -> None:
        start_ucx("ucx")
        # Connect by UCX's worker address: a listener would accept anyone's connection.
        ucx = started_ucx_library()
        endpoint = await ucx.create_endpoint_from_worker_address(
            ucx.get_worker_address()
        )
        sent, received = bytearray(os.urandom(_BYTES)), bytearray(_BYTES)
        await asyncio.gather(
            endpoint.send(sent, tag=1, force_tag=True),
            endpoint.recv(received, tag=1, force_tag=True),
        )
        if sent != received:
            raise RuntimeError("a message came back changed")

    with dask.config.set(config.plan(slot).config):
        asyncio.new_event_loop().run_until_complete(send_to_self())
    transports = ", ".join(ucx_library.active_transports())
    absent = ucx_library.absences(slot, bool(config.nvlink), bool(config.infiniband))
    return {
        "message": f"{ucx_library.name()} carried a message, and has {transports}",
        "warnings": absent,
    }


_TRIALS: dict[str, Callable[..., dict[str, Any]]] = {
    "context": _context,
    "pool": _pool,
    "UCX": _ucx,
}


def main(result_file: str, trial: str) -> None:
    try:
        result = _TRIALS[trial](*pickle.load(sys.stdin.buffer))
    except SetupError as error:
        result = {"error": error.cause, "fix": error.fix}
    except Exception as error:  # Any error is the finding.
        result = {"error": " ".join(f"{type(error).__name__}: {error}".split())}
    Path(result_file).write_text(json.dumps(result))
    # Skip Python's shutdown, in which GPU libraries can hang or crash.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
