"""Run things in a network namespace that has only loopback.

This is for servers that listen on every address whatever they are told, as UCXX's
listener does.
"""

import functools
import os
import subprocess
import sys

from dask_gpusetup.testing._call import call_in_process
from tests.harness import missing

# Raises the interface itself, since slim images have no `ip`.
_RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""
_PREFIX = [
    *("unshare", "-n" if os.geteuid() == 0 else "-rn"),
    *(sys.executable, "-I", "-S", "-c", _RAISE_LOOPBACK),
]


@functools.cache
def _why_unavailable():
    try:
        trial = subprocess.run([*_PREFIX, "true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else None


def loopback_only(command):
    """Wrap a command so that it runs in a namespace of its own, under the same pid.

    Skips the test where there are no namespaces, except in CI, where it fails.
    """
    if reason := _why_unavailable():
        missing(f"cannot make a network namespace: {reason}")
    return [*_PREFIX, *command]


def run_loopback_only(sim, function, *args, env=None, timeout=120):
    """Do ``sim.run(function, *args)`` in a namespace of its own."""
    python = loopback_only([sys.executable])
    return call_in_process(function, args, {**sim.env, **(env or {})}, timeout, python)
