"""Call a function in a fresh process."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import cloudpickle  # type: ignore[import-untyped, unused-ignore]

T = TypeVar("T")

_CHILD = Path(__file__).with_name("_child.py")


class RemoteTraceback(Exception):
    """The traceback of an exception, as the process that raised it saw it."""


def call_in_process(
    function: Callable[..., T],
    args: tuple[Any, ...],
    changes: Mapping[str, str | None],
    timeout: float | None,
    python: Sequence[str] = (sys.executable,),
) -> T:
    merged = {**os.environ, **changes}
    env = {variable: text for variable, text in merged.items() if text is not None}
    name = getattr(function, "__qualname__", repr(function))
    with tempfile.TemporaryDirectory(prefix="gpusetup-call-") as scratch:
        call, outcome = Path(scratch, "call"), Path(scratch, "outcome")
        call.write_bytes(pickle.dumps(sys.path) + cloudpickle.dumps((function, args)))
        command = [*python, "-P", str(_CHILD), str(call), str(outcome)]
        try:
            status = _run(command, env, timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(
                f"{name} did not finish within {timeout} s, and its process was killed."
            ) from None
        if not outcome.exists():
            raise ChildProcessError(f"The process that ran {name} {_ending(status)}.")
        result, failure = pickle.loads(outcome.read_bytes())
    if failure:
        _raise_again(*failure)
    if status:
        raise ChildProcessError(f"{name} returned, but its process {_ending(status)}.")
    return cast(T, result)


def _run(command: list[str], env: Mapping[str, str], timeout: float | None) -> int:
    child = subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        return child.wait(timeout)
    except BaseException:
        # Whatever the function started goes with it.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        raise


def _ending(status: int) -> str:
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def _raise_again(pickled: bytes | None, remote_traceback: str) -> NoReturn:
    error: BaseException = RuntimeError(remote_traceback.strip().splitlines()[-1])
    if pickled is not None:
        # Not every exception can be rebuilt; the stand-in has its type and text.
        with contextlib.suppress(Exception):
            error = pickle.loads(pickled)
    raise error from RemoteTraceback(f"\n{remote_traceback}")
