"""A scheduler on loopback, and real ``dask worker`` commands that join it.

Dask and pytest are imported only where they are used: many of the tests' processes
import this module and need neither.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager, suppress

PRELOAD = ("--preload", "dask_gpusetup")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
MiB = 2**20


def wait_until(condition, what="the condition", timeout=90):
    """Return the first true value of ``condition()``."""
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return found


def setup_from_flags(argv):
    from dask_gpusetup import GPUSetup
    from dask_gpusetup.routes.command_line import pieces_from_flags

    return GPUSetup(*pieces_from_flags(argv))


def missing(what):
    """Skip for want of something that is not installed. In CI, fail."""
    import pytest

    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


class Command:
    """A process in a group of its own, with its output in a file."""

    def __init__(self, argv, log, env=None, cwd=None):
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [str(word) for word in argv],
                env={**os.environ, **(env or {})},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def failure(self):
        """Wait for the command to fail, and return its last line."""
        assert self.process.wait(120) != 0, self.output
        return self.output.strip().splitlines()[-1]

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Cluster(ExitStack):
    """The scheduler and `client` are in this process, which is not simulated."""

    def __init__(self, directory):
        from distributed import Client, LocalCluster

        super().__init__()
        self._directory = directory
        self._commands = []
        local = LocalCluster(
            n_workers=0,
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            **LOOPBACK,
        )
        self.enter_context(local)
        self.scheduler = local.scheduler
        self.address = local.scheduler_address
        self.client = self.enter_context(Client(local))

    def run(self, *argv, env=None):
        """Start any command. It is killed when the test ends."""
        log = self._directory / f"command-{len(self._commands)}.log"
        command = Command(argv, log, env, cwd=self._directory)
        self._commands.append(command)
        self.callback(command.kill)
        return command

    def worker(self, *flags, nanny=False, address=True, env=None):
        """Start ``dask worker``. A nanny doubles the time that this takes."""
        return self.run(
            *(sys.executable, "-m", "dask", "worker"),
            *([self.address] if address else []),
            *("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"),
            *("--no-dashboard", "--nthreads", "1", "--memory-limit", "0"),
            "--nanny" if nanny else "--no-nanny",
            *flags,
            env=env,
        )

    def wait_for(self, count):
        """Wait for exactly ``count`` running workers, and return their addresses."""

        def ready():
            alive = [c for c in self._commands if c.process.poll() is None]
            assert alive or not count, "\n".join(c.output for c in self._commands)
            return len(self.scheduler.running) == len(self.scheduler.workers) == count

        wait_until(ready, f"{count} workers")
        workers = list(self.scheduler.workers)
        # A nanny hears of its worker's start later than the scheduler, and until then
        # takes its death for a failed start. It answers no request before that.
        ask = {"msg": {"op": "identity"}, "nanny": True, "on_error": "ignore"}
        self.client.sync(self.scheduler.broadcast, callback_timeout=90, **ask)
        return workers

    def wait_for_plugins(self, count):
        """`wait_for`, and for the scheduler's plugins, which come before any task."""
        workers = self.wait_for(count)
        for address in workers:
            self.client.submit(os.getpid, workers=[address], pure=False).result()
        return workers


@asynccontextmanager
async def in_process(**worker_options):
    """A client and a worker in this process: for use inside ``Simulator.run``."""
    from distributed import Client, Scheduler, Worker

    options = {"nthreads": 1, "dashboard": False, **LOOPBACK, **worker_options}
    async with (
        Scheduler(dashboard=False, **LOOPBACK) as scheduler,
        Worker(scheduler.address, **options) as worker,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        yield client, worker
