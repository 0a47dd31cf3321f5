"""What a receiver does with a device value. This is sent with it as source text."""

import pickle
import sys
from typing import Any

from dask.utils import apply

from dask_gpusetup.spill.undecoded import UndecodedValue
from dask_gpusetup.transfer.no_gpu import is_for_want_of_gpu, is_for_want_of_room
from dask_gpusetup.version import require_same_version

#: Header key: true if the value is only arrays in built-in containers. No user code
#: rebuilds such a value, so it is known to be valid without decoding.
ONLY_ARRAYS = "gpusetup-only-arrays"
_NO_ROOM = (
    "This result is device data, and this client's GPU has no room for it. Convert it "
    "on its worker, like client.submit(cupy.asnumpy, future).result(), or "
    "x.map_blocks(cupy.asnumpy).compute() for a Dask array. A client that sees no GPU "
    "gets every result on the host."
)


class Call:
    """Unpickles as ``function(*args)``; ``function`` may be a pickled stand-in."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._reduced = apply, (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def delivery(code: bytes, who: str | None, value: Any, protocol: int) -> Any:
    """Return a ``__reduce__`` tuple that calls `receive`. ``code`` is its pickle."""
    arguments = code, who, *value.to_pickle(protocol)
    return apply, (Call(pickle.loads, code), arguments)


def receive(code: bytes, who: str | None, header: bytes, frames: list[Any]) -> Any:
    """``who`` is the worker that asked for the value, or None for a client."""
    package = sys.modules.get("dask_gpusetup.transfer.receiving")
    if keep := package and package.RECEIVERS.get(who):
        require_same_version("A peer's device value")
        return keep(header, frames)
    value = UndecodedValue(header, frames)
    try:
        return value.decode()
    except Exception as error:  # the value's own code may raise anything
        if who is None and is_for_want_of_room(error):
            error.add_note(_NO_ROOM)
        is_good = pickle.loads(header).get(ONLY_ARRAYS) or is_for_want_of_gpu(error)
        # What a worker stores counts as a replica, for which Dask may drop the others.
        if who is None or not is_good:
            raise
        # A stock worker that raised here would leave its tasks waiting for ever.
        return Undeliverable(code, value, f"{type(error).__name__}: {error}")


class Undeliverable:
    """A value that only another worker can rebuild. It fails the task that uses it."""

    def __init__(self, code: bytes, value: UndecodedValue, reason: str) -> None:
        self._code, self._value, self._reason = code, value, reason

    def __reduce_ex__(self, protocol: Any) -> Any:
        return delivery(self._code, "", self._value, protocol)

    def __sizeof__(self) -> int:
        return self._value.__sizeof__()

    def __repr__(self) -> str:
        return f"<Undeliverable: {self._reason}>"

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name[0] == "_" else TypeError)(self._reason)

    def _fail(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(self._reason)


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor"
_OTHERS = "array bool call float getitem int iter len lt le gt ge neg abs setitem"
for _name in f"{_BINARY} r{_BINARY.replace(' ', ' r')} {_OTHERS}".split():
    setattr(Undeliverable, f"__{_name}__", Undeliverable._fail)
