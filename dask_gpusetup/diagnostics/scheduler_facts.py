"""What a scheduler knows, and what its workers answer it.

This travels as source to the scheduler.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import pickle
import time
from typing import Any
from weakref import WeakKeyDictionary

from distributed.protocol import Serialize, Serialized, deserialize

from dask_gpusetup.diagnostics.record.totals import read_record
from dask_gpusetup.diagnostics.worker_facts import NAME

#: By scheduler, the handlers that its workers without a set-up have been given.
_given: WeakKeyDictionary[Any, dict[str, set[str]]] = WeakKeyDictionary()


async def collect(
    describe: bytes, topics: dict[str, str], timeout: float, dask_scheduler: Any
) -> str:
    """Ask every worker at once, and give up on each after ``timeout`` seconds.

    ``Scheduler.broadcast`` would wait for the slowest, and hold a connection to it.
    The events of each of ``topics`` are returned under its key.
    """
    workers = list(dask_scheduler.workers.values())
    # Skip the stand-ins in which nannies hold results while their workers restart.
    workers = [w for w in workers if not str(w.name).startswith("gpusetup-caretaker-")]
    known = _given.get(dask_scheduler, {})
    _given[dask_scheduler] = {
        s.server_id: known.get(s.server_id, set()) for s in workers
    }
    answers = await asyncio.gather(
        *(_ask(dask_scheduler, state, describe, timeout) for state in workers)
    )
    unsent = [
        counts
        for state, answer in zip(workers, answers, strict=True)
        if state.address in dask_scheduler.workers
        for counts in _unsent(state, answer.get("answer", "{}"))
    ]
    return json.dumps(
        {
            "workers": answers,
            "record": read_record(dask_scheduler, unsent),
            **{
                key: [
                    event | {"time": when, "age": time.time() - when}
                    for when, event in dask_scheduler.get_events(topic)
                ]
                for key, topic in topics.items()
            },
            "scheduler": {
                "address": dask_scheduler.address,
                "workers": len(workers),
                "threads": sum(state.nthreads for state in workers),
                "worker-ttl": dask_scheduler.worker_ttl,
                "extensions": list(dask_scheduler.extensions),
            },
        },
        default=repr,
    )


def _unsent(state: Any, answer: str) -> list[dict[str, float]]:
    """The counts in a worker's answer that no heartbeat has brought yet."""
    received = state.metrics.get(NAME, {}).get("beat", 0)
    recent = json.loads(answer).get("recent-counts", ())
    return [counts for beat, counts in recent if beat > received]


async def _ask(
    scheduler: Any, state: Any, describe: bytes, timeout: float
) -> dict[str, Any]:
    known = {
        "name": str(state.name),
        "address": state.address,
        "ip": state.host,
        "state": state.status.name,
        "threads": state.nthreads,
        "tags": dict(state.resources),
        "heartbeat": state.metrics.get(NAME),
    }
    given = _given[scheduler].get(state.server_id, set())
    # The name has a hash of the code, so clients of different releases can coexist.
    handler = f"{NAME}_{hashlib.sha256(describe).hexdigest()[:12]}"
    worker = scheduler.rpc(state.address)
    try:
        async with asyncio.timeout(timeout):
            if known["heartbeat"] or handler in given:
                # Unlike `run`, a handler leaves no line in the worker's log.
                ask = getattr(worker, NAME if known["heartbeat"] else handler)
                return known | {"answer": await ask(close=True)}
            response = await worker.run(
                function=describe, args=pickle.dumps((handler,)), close=True
            )
    except TimeoutError:
        silence = time.time() - state.last_seen
        problem = f"no answer within {timeout:g} s; last heartbeat {silence:.0f} s ago"
    except Exception as error:  # One worker's error must not hide the others.
        problem = f"{type(error).__name__}: {error}"
    else:
        if response["status"] == "OK":
            given.add(handler)
            return known | {"answer": _unwrapped(response["result"])}
        problem = response["exception_text"]
    return known | {"error": problem}


def _unwrapped(result: Any) -> Any:
    # A scheduler's connections leave results as they were sent.
    if isinstance(result, Serialized):
        return deserialize(result.header, result.frames)
    return result.data if isinstance(result, Serialize) else result
