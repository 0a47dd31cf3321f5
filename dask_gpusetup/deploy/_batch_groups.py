"""Start and watch a `WorkerGroup`'s jobs on a dask-jobqueue cluster."""

from __future__ import annotations

import asyncio
import re
import shlex
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from distributed import SpecCluster

from dask_gpusetup.deploy import _worker_flags, jobqueue
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.scheduling.groups.group import GROUP_VARIABLE, WorkerGroup
from dask_gpusetup.scheduling.groups.spec_launcher import SpecLauncher
from dask_gpusetup.settings.travel import SETTINGS_VARIABLE

# By submit command: what lists the ids of the user's waiting and running jobs.
_LISTINGS = {
    "sbatch": ["squeue", "--me", "--noheader", "--format=%i"],
    "qsub": ["qstat"],
    "bsub": ["bjobs", "-noheader", "-o", "jobid"],
    "condor_submit": ["condor_q", "-af", "ClusterId"],
}
# Batch systems are shared: the longer the jobs wait, the less often we ask.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 30.0
_LOG_TAIL_BYTES = 2**16
# Dask's "Nanny failed to start" comes after the cause, and says nothing of it.
_ERROR = re.compile(r"^[\w.]*(?:Error|Exception): (?!\w+ failed to start).*", re.M)


class BatchLauncher(SpecLauncher):
    def __init__(self, cluster: SpecCluster, group: WorkerGroup) -> None:
        super().__init__(cluster, group)
        self.job_class = cluster.new_spec["cls"]
        self.options = self._job_options(type(cluster), cluster.new_spec["options"])
        try:
            sample = self.job_class(self.address, name="sample", **self.options)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"The options of the group {group.name!r} make no job: {error}"
            ) from error
        self.workers_per_job = sample.worker_processes
        flag = _worker_flags.value_of("--nthreads", self.options["worker_extra_args"])
        self.threads = int(flag) if flag else sample.worker_process_threads
        submit = shlex.split(sample.submit_command or "")[:1]
        self._listing = _LISTINGS.get(Path(*submit).name)
        self._logs = Path(sample.log_directory or ".").absolute()
        self._pause = _FIRST_PAUSE
        self._asked_at = 0.0
        self._missed: set[str] = set()

    def _job_options(self, cls: type, own: Mapping[str, Any]) -> dict[str, Any]:
        inherited = jobqueue._without_setup(cls, {**own, "job_cls": self.job_class})
        args = " ".join(map(str, inherited["worker_extra_args"]))
        if "--resources" in args:
            value = r"""(?:"[^"]*"|'[^']*'|\S)+"""
            inherited["worker_extra_args"] = [
                re.sub(rf"--resources[=\s]+{value}", "", args)
            ]
        self._is_local = getattr(self.job_class, "config_name", None) == "local"
        given = {"request_gpus": not self._is_local, **(self.group.options or {})}
        if given.get("gpus") == 0:
            self.has_gpu = False
        if not self.has_gpu and self.group.resources:
            # Run one worker a job: each of several would claim all of the resources.
            inherited["processes"] = 1
        options = jobqueue.options(self.setup, cls, **(inherited | given))
        del options["job_cls"]

        lines = options["job_script_prologue"]
        at = next(i for i, line in enumerate(lines) if SETTINGS_VARIABLE in line)
        verb, equals = lines[at].split()[0], "=" if "=" in lines[at] else " "
        lines.insert(at, f"{verb} {GROUP_VARIABLE}{equals}{self.group.name}")
        return options

    async def start(self, count: int) -> list[str]:
        self._pause = _FIRST_PAUSE
        return await super().start(count)

    async def gone(self, started: Collection[str]) -> Mapping[str, BaseException]:
        if not started or time.monotonic() < self._asked_at + self._pause:
            return {}
        self._asked_at = time.monotonic()
        ids = {name: str(self.jobs[name].job_id) for name in started}
        live = await self._live(ids.values())
        missed = {name for name, job in ids.items() if job.split(".")[0] not in live}
        # A new job may not be listed yet, so it takes two misses in a row.
        ended, self._missed = missed & self._missed, missed
        longer = min(_LONGEST_PAUSE, self._pause * 1.2)
        self._pause = _FIRST_PAUSE if missed else longer
        return {name: await asyncio.to_thread(self._why, ids[name]) for name in ended}

    async def _live(self, ids: Collection[str]) -> Collection[str]:
        """Return the ids that wait or run: all, if the batch system does not say."""
        if self._is_local:
            return [pid for pid in ids if psutil.pid_exists(int(pid))]
        everything = [job.split(".")[0] for job in ids]
        if self._listing is None:
            return everything
        try:
            process = await asyncio.create_subprocess_exec(
                *self._listing,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
            )
        except OSError:
            return everything
        try:
            output, _ = await asyncio.wait_for(process.communicate(), _LONGEST_PAUSE)
        except TimeoutError:
            process.kill()
            return everything
        if process.returncode:
            return everything
        return set(re.findall(r"^\s*(\d+)", output.decode(errors="replace"), re.M))

    def _why(self, job_id: str) -> SetupError:
        own = re.compile(rf"(?<!\d){re.escape(job_id.split('.')[0])}(?!\d)")
        with suppress(OSError):
            logs = [path for path in self._logs.iterdir() if own.search(path.name)]
            # The error stream's file first. Each system has its own way to name it.
            for path in sorted(logs, key=lambda path: ".e" not in path.name):
                if re.search(r"\.(err|out|log|[eo]\d+)$", path.name) and (
                    line := _cause_in(path)
                ):
                    return SetupError(f"job {job_id} ended: {line}", f"See {path}")
        return SetupError(
            f"job {job_id} ended, and left no log in {self._logs}",
            "Pass log_directory=, on a file system that the nodes share",
        )


def _cause_in(path: Path) -> str:
    """A log's last error, or else its last line. Sites append reports of their own."""
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
        text = log.read().decode(errors="replace").strip()
    errors: list[str] = _ERROR.findall(text)
    return errors[-1] if errors else text.rpartition("\n")[2]
