"""Options for dask-jobqueue's clusters, and for its ``SLURMRunner``."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import dask
from distributed.deploy.utils import nprocesses_nthreads

from dask_gpusetup.deploy import _prologue, _protocols, _rank, _walltime, _worker_flags
from dask_gpusetup.deploy._batch_systems import (
    DIRECTIVES,
    SPEC,
    SYSTEMS,
    BatchSystem,
    own_lines,
)
from dask_gpusetup.deploy._job_shape import JobShape, count, host_memory, size_job, word
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.setup import GPUSetup

__all__ = ["options", "runner_options"]

_ARGS = "worker_extra_args"
_PROLOGUE = "job_script_prologue"
# dask-jobqueue reads the old name only while the new one is empty.
_OLD_NAMES = {_ARGS: "extra", _PROLOGUE: "env_extra", DIRECTIVES: "job_extra"}
# Sites name MIG instances after their profile, as in a100_3g.20gb.
_MIG_PROFILE = re.compile(r"\d+g\.\d+gb")


def options(
    setup: GPUSetup,
    cluster_class: type,
    /,
    *,
    gpus: int | None = None,
    gpu_type: str | None = None,
    threads_per_worker: int | None = None,
    request_gpus: bool = True,
    **own: Any,
) -> dict[str, Any]:
    """Make the arguments of a dask-jobqueue cluster whose jobs have GPUs.

    Parameters
    ----------
    setup
        The workers' set-up.
    cluster_class
        ``SLURMCluster``, ``PBSCluster``, ``LSFCluster``, ``SGECluster`` or
        ``HTCondorCluster``. Only Slurm has been tested with a real server.
    gpus
        For each job. By default what your own directives ask for, or else what one
        worker takes. ``0`` makes CPU workers.
    gpu_type
        The model, as Slurm, LSF or HTCondor names it.
    threads_per_worker
        One for a GPU worker by default. The job still gets all of ``cores``.
    request_gpus
        If false, write no request: for queues that hand out whole nodes, and for
        other batch systems. If Slurm then grants none, the job takes the node's first
        `gpus`.
    **own
        The cluster's own arguments. Directives, the prologue and the worker's flags are
        added to, also if they come from Dask's config. ``memory`` is the whole job's.

    Returns
    -------
    dict
        For ``cluster_class(**...)``. Do not change ``processes`` or ``walltime`` in it,
        since they are also written into the job's script.

    Raises
    ------
    ConfigError
        If ``memory`` is missing, or the arguments contradict your own directives.

    Notes
    -----
    - Near the job's time limit, its workers hand their results to other jobs. A task
      that is still running at the limit runs again elsewhere, and an actor is lost.
    - That limit is ``walltime``, 30 minutes by default, or your own directive: on
      HTCondor, ``allowed_execute_duration``, ``allowed_job_duration`` or
      ``+MaxRuntime``. LSF's scaling by host model is not taken into account.
    - On SGE, write the request yourself if your site counts ``gpu`` for each core. If
      the queue's shell is csh, add the directive ``-S /bin/bash``.

    Examples
    --------
    >>> from dask_jobqueue import SLURMCluster
    >>> from dask_gpusetup import GPUSetup, deploy
    >>> setup = GPUSetup.from_profile("default")
    >>> made = deploy.jobqueue.options(setup, SLURMCluster, gpus=4, memory="256GB")
    >>> made["processes"], made["job_extra_directives"]
    (4, ['--gres=gpu:4'])
    """
    job = _JobOptions(cluster_class, own)
    requested = job.requested()
    shape = size_job(setup, gpus, requested)
    if gpu_type is not None:
        word("gpu_type", gpu_type, "a100")
        if requested is not None or not (request_gpus and shape.gpus):
            raise ConfigError(
                f"gpu_type={gpu_type!r} would be lost, since no request for GPUs is "
                "added here. Drop it, or name the model in your own directive."
            )
    mig = _MIG_PROFILE.search(f"{gpu_type} {job.requests()}")
    shape.check_whole_gpus(bool(mig), f"MIG instances ({mig and mig[0]})")
    job.size(shape)
    if request_gpus and shape.gpus and requested is None:
        job.ask(shape.gpus, gpu_type)
    job.add_flags(_worker_flags.threads(shape, threads_per_worker))
    job.export(shape, whole_node=not request_gpus and requested is None)
    _protocols.check_options(setup, job.protocol_options())
    return job.options


def runner_options(setup: GPUSetup, /, **own: Any) -> dict[str, Any]:
    """Make the arguments of a ``SLURMRunner`` whose worker ranks each take a slot.

    Ask for the GPUs in the ``srun`` or ``sbatch`` command. If Slurm has granted some
    and a worker's rank sees none, it fails.

    Parameters
    ----------
    setup
        The workers' set-up. With ``gpus_per_worker``, start fewer ranks.
    **own
        The runner's own arguments. ``worker_class`` and ``worker_options`` still apply.

    Returns
    -------
    dict
        For ``SLURMRunner(**...)``.
    """
    return _rank.options(setup, own)


def _without_setup(cluster_class: type, own: Mapping[str, Any]) -> dict[str, Any]:
    """A cluster's options without its GPUs, set-up and worker count, for a group."""
    job = _JobOptions(cluster_class, own)
    rest = job.system.without_request(job.options) if job.system else job.options
    return {**rest, "processes": None}


class _JobOptions:
    """A copy of the user's options, filled in from Dask's config, to add to."""

    def __init__(self, cluster_class: type, own: Mapping[str, Any]) -> None:
        job_class = own.get("job_cls") or getattr(cluster_class, "job_cls", None)
        if not isinstance(job_class, type):
            raise ConfigError(
                f"{cluster_class!r} is not a dask-jobqueue cluster class. "
                "Write it like options(setup, SLURMCluster, gpus=4, memory='256GB')."
            )
        names = [getattr(base, "config_name", "") for base in job_class.__mro__]
        self._section = own.get("config_name") or names[0]
        self._kind = next((name for name in names if name in SYSTEMS), self._section)
        self.system: BatchSystem | None = SYSTEMS.get(self._kind)
        self.options = dict(own)
        for name, old_name in _OLD_NAMES.items():
            self.options[name] = self._collection(name, old_name)
        for name in ("cores", "memory", SPEC):
            if (value := self._get(name)) is not None:
                self.options[name] = value
        self._remove_setup()

    def _get(self, name: str) -> Any:
        if self.options.get(name) is not None:
            return self.options[name]
        return dask.config.get(f"jobqueue.{self._section}.{name}", None)

    def _collection(self, name: str, old_name: str) -> Any:
        value = self._get(name) or self._get(old_name) or ()
        kind = dict if (self._kind, name) == ("htcondor", DIRECTIVES) else list
        if value and not isinstance(value, Mapping if kind is dict else list | tuple):
            raise ConfigError(f"{name}={value!r} must be a {kind.__name__}.")
        return kind(value)

    def _remove_setup(self) -> None:
        self.options[_PROLOGUE], had_one = _prologue.without_setup(
            self.options[_PROLOGUE]
        )
        if had_one:
            self.options[_ARGS] = _worker_flags.without_setup(self.options[_ARGS])

    def requested(self) -> int | None:
        return self.system.requested(self.options) if self.system else None

    def requests(self) -> str:
        """The user's own directives and resources, as one text."""
        return f"{self.options[DIRECTIVES]} {self.options.get(SPEC)}"

    def size(self, shape: JobShape) -> None:
        if self.options.get("memory") is None:
            raise ConfigError(
                "The job has no memory. Give that of all its workers together, like "
                f"memory='64GB', or set jobqueue.{self._section}.memory."
            )
        host_memory("memory=", self.options["memory"], may_be_zero=True)  # No limit.
        if self.options.get("processes") is None and shape.gpus:
            self.options["processes"] = shape.workers
        workers = count("processes", self._get("processes") or 1, least=1)
        own = _worker_flags.value_of("--nthreads", self.options[_ARGS]) or ""
        each = max(shape.gpus_per_worker, int(own) if own.isdecimal() else 0)
        default = shape.checked_workers(workers) * each
        cores = count("cores", self.options.get("cores") or default, least=1)
        if cores < workers:
            raise ConfigError(
                f"cores={cores} is too few for the job's {workers} workers. "
                f"Ask for {workers} or more."
            )
        self.options["cores"] = cores
        for flag in ("--worker-port", "--nanny-port"):
            port = _worker_flags.value_of(flag, self.options[_ARGS]) or ""
            if workers > 1 and port.isdecimal() and int(port):
                raise ConfigError(
                    f"{flag} {port} is one port for the job's {workers} workers. "
                    f"Give a range, like {port}:{int(port) + workers - 1}."
                )

    def ask(self, gpus: int, gpu_type: str | None) -> None:
        if self.system is None:
            raise ConfigError(
                f"There is no known way to ask {self._kind!r} for GPUs. Write the "
                "request in job_extra_directives, and pass request_gpus=False."
            )
        self.options |= self.system.ask(self.options, gpus, gpu_type)

    def add_flags(self, threads: int | None) -> None:
        command = self._get("worker_command")
        if command not in (None, _worker_flags.MODULE, _worker_flags.COMMAND):
            raise ConfigError(
                f"worker_command={command!r} is not Dask's own worker, which is what "
                f"takes a set-up. Pass worker_command={_worker_flags.MODULE!r}."
            )
        args, workers = self.options[_ARGS], self._get("processes")
        if self.options.get("nanny", True):
            args.append(_worker_flags.setup_flag(args, workers or 1))
            # dask-jobqueue writes --nworkers only for its default command.
            self.options["worker_command"] = _worker_flags.COMMAND
            processes = workers or nprocesses_nthreads(self.options["cores"])[0]
            if processes > 1 and _worker_flags.value_of("--nworkers", args) is None:
                args.append(f"--nworkers={processes}")
        else:
            args.append(_worker_flags.setup_flag(["--no-nanny", *args], workers or 1))
            self.options["worker_command"] = _worker_flags.MODULE
        # dask-jobqueue divides the cores into threads, and the last flag wins.
        divided = self.options["cores"] // workers if workers else None
        own = _worker_flags.value_of("--nthreads", args)
        if threads not in (None, divided) and own is None:
            args.append(f"--nthreads={threads}")

    def protocol_options(self) -> dict[str, Any]:
        protocol = self.options.get("protocol")
        return {
            "protocol": protocol,
            "scheduler_options": self._get("scheduler_options"),
        }

    def shell(self) -> str:
        if self._kind in ("htcondor", "local"):
            return str(self._kind)
        return "csh" if "csh" in (self._get("shebang") or "") else "sh"

    def _time_limit(self) -> int | None:
        header = list(own_lines(self.options))
        walltime = self._get("walltime")
        if walltime is not None and self._kind in _walltime.DIRECTIVE:
            # Returned too, so that the cluster is not given another beside it.
            self.options["walltime"] = walltime
            line = f"{_walltime.DIRECTIVE[self._kind]}{walltime}"
            skipped = self._get("job_directives_skip") or self._get("header_skip") or ()
            if not any(part in line for part in skipped):
                header.insert(0, line)
        return _walltime.seconds(self._kind, header)

    def export(self, shape: JobShape, whole_node: bool) -> None:
        shell, is_slurm = self.shell(), self._kind == "slurm"
        ours = _prologue.walltime_lines(self._time_limit(), shell, is_slurm)
        ours += _prologue.setup_lines(shape, shell)
        if whole_node and is_slurm and shape.gpus:
            ours += _prologue.whole_node_lines(shape, shell)
        # Insert them before the first command: the last may be a wrapper ending in `\`.
        lines = self.options[_PROLOGUE]
        commands = (at for at, own in enumerate(lines) if not own.startswith("#"))
        first = next(commands, len(lines))
        lines[first:first] = ours
