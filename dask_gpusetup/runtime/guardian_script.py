"""Wait for a worker's process to die, and end the processes that descend from it.

This runs beside the worker, since a process that is killed cannot clean up. It is run
as ``guardian_script.py WORKER_PID MARK``, and imports only the standard library.
"""

import fcntl
import os
import resource
import signal
import sys
import time

#: The limit on file locks, which Linux no longer enforces. A worker sets it to a random
#: number. Unlike a parent, a process group or a variable, every descendant keeps that.
RLIMIT_LOCKS = 10
GRACE_SECONDS = 2


def main(worker: int, mark: int) -> None:
    # The worker holds this lock until it dies. A pipe would stay open in its forks.
    fcntl.lockf(sys.stdin, fcntl.LOCK_SH)
    deadline = time.monotonic() + GRACE_SECONDS
    sent = {worker: signal.SIGKILL, os.getpid(): signal.SIGKILL}
    # Look until none is left, since one may start another as it is ended.
    while left := [p for p in _marked(mark) if sent.get(p) is not signal.SIGKILL]:
        for pid in left:
            # The worker's successor needs the GPU's memory now. Others may clean up.
            is_urgent = time.monotonic() > deadline or _has_cuda(pid)
            wanted = signal.SIGKILL if is_urgent else signal.SIGTERM
            if sent.get(pid) is not wanted:
                sent[pid] = wanted
                try:
                    os.kill(pid, wanted)
                except OSError:  # It has just ended.
                    continue
        time.sleep(0.05)  # Poll: `waitpid` works only on a process's own children.


def _marked(mark: int) -> list[int]:
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            if resource.prlimit(pid, RLIMIT_LOCKS)[0] == mark:
                found.append(pid)
        except OSError:  # It has ended, or is another user's.
            continue
    return found


def _has_cuda(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return b"/libcuda.so" in maps.read()
    except OSError:
        return False


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
