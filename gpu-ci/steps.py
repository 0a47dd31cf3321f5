"""Run commands, each with a log and a time limit, and leave none of their processes."""

import ctypes
import os
import shlex
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

POLL_SECONDS = 0.1
_TIMED_OUT = 124
_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


class Stop(Exception):
    """Nothing further can run. The text says why, and what to do."""


def clear(output):
    """Remove an earlier run's results, which could be taken for this one's."""
    names = ("report.md", "tests.xml", "tests.log", "install.log", "benchmark*.log")
    for name in names:
        for path in output.glob(name):
            path.unlink()


def _interrupt_when_orphaned():
    # If the run is killed, its commands still get to stop their workers.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGINT)


class Process(subprocess.Popen):
    """A command that appends its output to files. Leaving it as a context ends it."""

    def __init__(self, command, log, errors=None, env=None, cwd=None):
        # Tests start workers in sessions of their own, so a group would miss those.
        self._label = f"GPU_CI_{uuid.uuid4().hex}"
        with log.open("ab") as output, (errors or log).open("ab") as error_output:
            super().__init__(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=error_output,
                env={**(env or os.environ), self._label: "1"},
                cwd=cwd,
                start_new_session=True,
                preexec_fn=_interrupt_when_orphaned,
            )

    def __exit__(self, *_):
        self.end()

    def end(self):
        """Kill it and all that it started: a worker would keep its GPU memory."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        # A process that is stuck in the driver cannot die, and must not stop the run.
        give_up = time.monotonic() + 3
        while (left := self._family()) or self.poll() is None:
            for pid in left:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            if time.monotonic() > give_up:
                break
            time.sleep(0.01)

    def _family(self):
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if self._label.encode() in (path / "environ").read_bytes():
                    found.append(int(path.name))
        return found


def run_logged(command, log, timeout):
    """Run a command and return its status."""
    print(f"$ {shlex.join(map(str, command))}", flush=True)
    with Process(command, log) as process, suppress(subprocess.TimeoutExpired):
        return process.wait(timeout)
    append(log, f"\nStopped after {timeout} s\n")
    return _TIMED_OUT


def read(path):
    """What a command has written to a file so far."""
    return path.read_text(errors="replace") if path.exists() else ""


def append(path, text):
    with path.open("a") as file:
        file.write(text)
