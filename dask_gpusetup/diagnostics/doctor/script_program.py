"""Run a script until it starts CUDA or Dask: ``RESULT_FILE NAME SCRIPT [ARGUMENTS]``.

This uses only the standard library, so that each import is the script's own.
"""

from __future__ import annotations

import ctypes
import json
import linecache
import os
import re
import runpy
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

_STARTS_DASK = re.compile(
    r"(distributed\.|dask_)\S*:"
    r"\w*(Client|Cluster|Gateway|Nanny|Runner|Scheduler|Worker)\.__init__"
    r"|dask_mpi\S*:initialize|dask_gpusetup\S*:local_cluster"
)


class Tracer:
    """A ``sys.settrace`` hook that asks, after each line, whether CUDA has started."""

    def __init__(self, result_file: str, script: str) -> None:
        self._result_file = result_file
        self._script = script
        self._directory = os.path.dirname(os.path.realpath(script)) + os.sep
        self._count = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount
        self._out = ctypes.byref(ctypes.c_int())
        self._pid = os.getpid()

    def finish(self, **result: Any) -> NoReturn:
        sys.settrace(None)
        if os.getpid() == self._pid:
            with open(self._result_file, "w") as file:
                json.dump(result, file)
        os._exit(0)

    def check(self, frame: FrameType | None, line: int | None = None) -> None:
        """If CUDA has started, blame ``line`` of ``frame`` and its callers."""
        if self._count(self._out) != 0:
            return
        stack = []
        while frame is not None:
            file, number = frame.f_code.co_filename, line or frame.f_lineno
            if self._of_interest(frame):
                stack.append([file, number, linecache.getline(file, number).strip()])
            frame, line = frame.f_back, None
        self.finish(stack=stack[::-1])

    def _of_interest(self, frame: FrameType) -> bool:
        """The user's own code, and the top level of each module that it imports."""
        file = frame.f_code.co_filename
        if file == __file__ or file.startswith("<"):
            return False
        own = file.startswith(self._directory) and "site-packages" not in file
        return own or file == self._script or frame.f_code.co_name == "<module>"

    def on_call(self, frame: FrameType, *_: Any) -> Callable[..., Any] | None:
        name = frame.f_code.co_qualname
        if _STARTS_DASK.fullmatch(f"{frame.f_globals.get('__name__')}:{name}"):
            self.check(frame.f_back)
            self.finish(end=f"{name.removesuffix('.__init__')}()")
        if not self._of_interest(frame):
            return None
        self.check(frame.f_back)
        last_line = frame.f_lineno

        def on_event(frame: FrameType, *_: Any) -> Callable[..., Any]:
            nonlocal last_line
            self.check(frame, last_line)
            last_line = frame.f_lineno
            return on_event

        return on_event


def main(result_file: str, name: str, script: str, *arguments: str) -> None:
    tracer = Tracer(result_file, script)
    # Read now, since the script may change the directory that its path starts from.
    linecache.getlines(script)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    sys.settrace(tracer.on_call)
    try:
        runpy.run_path(script, run_name=name)
    except SystemExit as error:
        if error.code:
            sys.settrace(None)  # Python takes `__file__` away on its way out.
            raise
    except BaseException as error:  # the user's script may raise anything
        tracer.finish(error=f"it raised {type(error).__name__}: {error}")
    tracer.finish(end="finished")


if __name__ == "__main__":
    main(*sys.argv[1:])
