"""A GPU worker may start processes, and they end with it.

Dask makes a nanny's worker a daemon, which ``multiprocessing`` forbids to have children
because nothing would end them. Here a second process, `guardian_script`, kills them
when the worker dies, so that ban is lifted.
"""

from __future__ import annotations

import fcntl
import multiprocessing
import multiprocessing.util
import os
import resource
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from dask_gpusetup.errors import logger
from dask_gpusetup.runtime import guardian_script
from dask_gpusetup.runtime.guardian_script import GRACE_SECONDS, RLIMIT_LOCKS

# Global, since these changes outlast the worker: until `disown`, or the process's end.
_changes = ExitStack()
_is_owner = False


def own() -> None:
    """Take charge of this process's descendants. The process must be a worker's own."""
    global _is_owner
    if _is_owner:
        return
    try:
        _changes.enter_context(_guarded())
    except (OSError, ValueError) as error:  # The second is for a hard limit on locks.
        logger.warning(
            "Processes that tasks start may outlive this worker (%s). Check its limits "
            "with `ulimit -u -x`, and its temporary directory.",
            error,
        )
        return
    _is_owner = True
    if multiprocessing.current_process().daemon:
        _changes.enter_context(_like_a_script())


def disown() -> None:
    """Undo `own`. No child is ended."""
    global _is_owner
    _is_owner = False
    _changes.close()


def end_at_exit() -> None:
    """Have the exiting process end the children that Python would wait for."""
    if not _is_owner:
        return
    # End daemons later, since a `multiprocessing.Pool` hangs if its own die first.
    # Exit hooks run in reverse, so ours runs before an executor joins its processes.
    with suppress(RuntimeError):  # Python is exiting already.
        threading._register_atexit(_end_children, False)  # type: ignore[attr-defined]
    multiprocessing.util.Finalize(None, _end_children, (True,), exitpriority=0)


def _end_children(daemons_too: bool) -> None:
    started = multiprocessing.active_children()
    children = [child for child in started if daemons_too or not child.daemon]
    for child in children:
        child.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        child.join(max(deadline - time.monotonic(), 0))
        child.kill()


@contextmanager
def _guarded() -> Iterator[None]:
    """Tag this process with an rlimit that descendants inherit; start the guardian."""
    before = resource.getrlimit(RLIMIT_LOCKS)
    mark = 2**61 + secrets.randbits(61)
    with ExitStack() as undo:
        resource.setrlimit(RLIMIT_LOCKS, (mark, before[1]))
        undo.callback(resource.setrlimit, RLIMIT_LOCKS, before)
        # A plain descriptor, which Python's shutdown does not close.
        lock, path = tempfile.mkstemp()
        undo.callback(os.close, lock)
        os.unlink(path)
        fcntl.lockf(lock, fcntl.LOCK_EX)
        # A command may have children from before its `exec`, such as a shell's `tee`.
        if multiprocessing.parent_process():
            for child in psutil.Process().children(recursive=True):
                with suppress(OSError):
                    resource.prlimit(child.pid, RLIMIT_LOCKS, (mark, before[1]))
        script = [guardian_script.__file__, str(os.getpid()), str(mark)]
        guardian = subprocess.Popen(
            [sys.executable, "-P", "-S", *script],
            stdin=lock,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that it survives a signal to the whole group
        )
        # No `finally`: Python's shutdown may close this generator, which ends nothing.
        changes = undo.pop_all()
    yield
    guardian.kill()
    guardian.wait()
    changes.close()


@contextmanager
def _like_a_script() -> Iterator[None]:
    """Allow children, and start them as Python does by default.

    A nanny's worker inherits ``spawn``, which cannot pass on a class from the client's
    script or notebook, such as a ``DataLoader``'s data set.
    """
    process, method = (
        multiprocessing.current_process(),
        multiprocessing.get_start_method(),
    )
    process.daemon = False
    multiprocessing.set_start_method(None, force=True)
    yield
    process.daemon = True
    multiprocessing.set_start_method(method, force=True)
