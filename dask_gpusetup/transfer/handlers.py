"""Send and receive a worker's values through its device store."""

from __future__ import annotations

import asyncio
import pickle
import sys
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.comm import Comm

from dask_gpusetup.compat.store import handler_wrapped, method_wrapped
from dask_gpusetup.spill.device_store import DeviceStore, sending
from dask_gpusetup.transfer import arrival
from dask_gpusetup.transfer.envelope import RECEIVERS, Recipient
from dask_gpusetup.transfer.parcel import own_arrival
from dask_gpusetup.transfer.stock_senders import deserializing_leniently

#: How long a peer has to say whether it has a GPU, in seconds.
_ANSWER_TIMEOUT = 10


@contextmanager
def transferring(worker: Worker, store: DeviceStore) -> Iterator[None]:
    # By connection: an address may pass to another kind of worker.
    answers: weakref.WeakKeyDictionary[Comm, bool] = weakref.WeakKeyDictionary()

    async def get_data(
        stock: Any, comm: Comm, keys: Collection[Key], **options: Any
    ) -> Any:
        who, allowed = options.get("who"), options.get("serializers")
        scheme = comm.peer_address.partition("://")[0]
        # Within a process nothing is serialized, so nobody would open an envelope.
        if scheme == "inproc" or (allowed and "pickle" not in allowed):
            return await stock(comm, keys=keys, **options)
        direct = scheme.startswith("ucx")
        # Only then does it matter. Any other value is sent in a form that suits all.
        if who and (direct or "cudf" in sys.modules) and comm not in answers:
            answers[comm] = await has_gpu(worker, who)
        to = Recipient(who, answers.get(comm, False), direct)
        token = sending.set(dict.fromkeys(keys, to))
        try:
            return await stock(comm, keys=keys, **options)
        finally:
            sending.reset(token)

    with ExitStack() as undo:
        undo.enter_context(handler_wrapped(worker, "get_data", get_data))
        if not store.has_gpu:
            undo.enter_context(method_wrapped(worker, "gather_dep", _fetch))
            undo.enter_context(handler_wrapped(worker, "gather", _replicate))
        RECEIVERS[worker.address] = store.receive
        undo.callback(RECEIVERS.pop, worker.address, None)
        yield


async def _fetch(stock: Any, *args: Any, **kwargs: Any) -> Any:
    with deserializing_leniently():
        return await stock(*args, **kwargs)


async def _replicate(stock: Any, comm: Comm, **message: Any) -> Any:
    return await _fetch(stock, **message)


async def has_gpu(worker: Worker, peer: str) -> bool:
    """Whether another worker, which need not have this package, says that it has."""
    question = (f"{arrival.LOAD}.has_gpu()", {"letter": own_arrival()})
    ask = worker.rpc(peer).run(function=pickle.dumps(eval), args=pickle.dumps(question))
    try:
        answer = await asyncio.wait_for(ask, _ANSWER_TIMEOUT)
    except Exception:
        return False
    return answer.get("result") is True
